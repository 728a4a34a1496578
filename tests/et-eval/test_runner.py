"""ExecuTorch's C++ tokenizers and runner."""

import contextlib
import io

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_tokenizers import Llama2cTokenizer

from edgewise_core.chat import adds_bos
from edgewise_core.cursor import Cursor
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import Decoding, Request
from edgewise_core.generation.steps import complete
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.engine.device_tokenizer import read_tokenizer
from fuzzing import capped, damaged_bytes
from tiny_models import CHAT_TEMPLATE, VOCAB_SIZE, tiny_tokenizer

PROMPTS = ["The water", "One two three", "What is the capital of France?", "the sun", "is", "air"]


@pytest.fixture(scope="module")
def llama2c(tmp_path_factory):
    """A llama2.c file, with the SentencePiece file that it was made from beside it."""
    folder, model = tmp_path_factory.mktemp("llama2c"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(PROMPTS)] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    Llama2cTokenizer(str(folder / "tokenizer.model")).export(str(folder / "tokenizer.bin"))
    return folder / "tokenizer.bin"


def test_llama2c_equals_sentencepiece(llama2c):
    ours, source = read_tokenizer(llama2c), read_tokenizer(llama2c.with_suffix(".model"))
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (VOCAB_SIZE, 1, 2)
    for text in [*PROMPTS, "", "the 中 é"]:
        assert ours.encode(text) == source.encode(text)
        assert ours.decode(ours.encode(text)) == text


def test_a_cut_llama2c_file_is_refused(llama2c, tmp_path):
    (tmp_path / "tokenizer.bin").write_bytes(llama2c.read_bytes()[:-3])
    with pytest.raises(ModelError, match="cannot be read"):
        read_tokenizer(tmp_path / "tokenizer.bin")


def state(model, budget=3, stops=()):
    tokenizer = model.tokenizer
    return Decoding(budget, stop_ids=tokenizer.stop_ids, stop_strings=stops, tokenizer=tokenizer)


@pytest.mark.parametrize("form", ["ours", "last", "llama2c"])
def test_runner_generates_what_the_module_does(models, llama2c, form):
    path = models.pte("last") if form == "last" else models.ours
    model = open_file(path, runner=True, tokenizer_bin=llama2c if form == "llama2c" else None).load(
        1
    )
    by_runner = 0
    for text in [*PROMPTS, *(f"{a} {b}" for a in PROMPTS for b in PROMPTS)]:
        prompt, used, cursor = model.tokenizer.encode(text), state(model, 2), Cursor(model.engine)
        want = complete(cursor, Request(prompt, 2, stop_ids=used.stop_ids), model.tokenizer)
        got, tokens_run = model.generate(prompt, used, Sampling())
        assert got.lstrip(" ") == want.text.lstrip(" ")
        if not used.tokens and got.strip():
            by_runner += 1
            assert tokens_run == cursor.tokens_run
            stop = got.strip()[-1]
            cut, _ = model.generate(prompt, state(model, 9, [stop]), Sampling())
            assert cut == got[: got.index(stop)]
    # A random model often picks half a character, which only the module API can return.
    assert by_runner >= 2
    assert "through the module API" in model.notices[-1]
    with pytest.raises(UsageError, match="temperature alone"):
        model.generate(prompt, state(model), Sampling(temperature=1, top_k=3))


@pytest.mark.parametrize("prints_bos", [False, True])
@pytest.mark.parametrize("add_bos", [False, True])
def test_a_chats_ids_are_those_that_the_runner_sends(models, tmp_path, add_bos, prints_bos):
    """The runner tells only how many it sent, and what the model made of them."""
    source = tiny_tokenizer(add_bos=add_bos)
    source.chat_template = "{{ bos_token }}" * prints_bos + "Chat: " + CHAT_TEMPLATE
    source.save_pretrained(tmp_path)
    model = open_file(models.ours, tokenizer=tmp_path).load(1)
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner = TextLLMRunner(str(models.ours), str(tmp_path / "tokenizer.json"))
    config = GenerationConfig(max_new_tokens=1, temperature=0, echo=False)
    tokenizer, counts, answers = model.tokenizer, [], []
    for prompt in PROMPTS:
        text = tokenizer.chat.render([{"role": "user", "content": prompt}])
        ids = tokenizer.encode(text, special=adds_bos(text, source.bos_token, tokenizer.chat))
        runner.reset()
        runner.generate(text, config, None, lambda stats: counts.append(stats.num_prompt_tokens))
        assert counts[-1] == len(ids)
        want = tokenizer.decode([Cursor(model.engine).last_row(ids, 0).argmax()], special=True)
        if "\ufffd" not in want:  # the bindings cannot return part of a character
            runner.reset()
            runner.generate(text, config, answers.append)
            assert answers[-1] == want
    assert answers


@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_llama2c_file_works_or_is_refused(llama2c, data):
    damaged = llama2c.with_name("damaged.bin")
    damaged.write_bytes(damaged_bytes(data.draw, llama2c.read_bytes()))
    with capped(), contextlib.suppress(ModelError):
        tokenizer = read_tokenizer(damaged)
        ids = tokenizer.encode("the 中 water")
        assert max(ids) < tokenizer.vocab_size
        tokenizer.decode([*ids, *range(tokenizer.vocab_size)], special=True)
