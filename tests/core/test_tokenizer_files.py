import base64
import io
import itertools
import json
import subprocess
import sys

import pytest
import sentencepiece
from hypothesis import given, strategies
from transformers import AutoTokenizer

from edgewise_core.errors import ModelError
from edgewise_core.tokenizer_files import load_tokenizer, tokenizer_files
from tiny_models import tiny_model, tiny_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    *("", " ", "The water", " The  water ", "a  1\n\n2. b", "tab\there\r\n", "中文 é 😀", "a\0b"),
    *("<s>the</s> river<s> sun", "<|im_start|>user\nHi<|im_end|>\n", "don't 12345"),
]


def write_json(path, **values):
    path.write_text(json.dumps(values))


def assert_same(ours, theirs, texts=TEXTS):
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.vocab_size == len(theirs)
    for text, special in itertools.product(texts, (True, False)):
        ids = theirs.encode(text, add_special_tokens=special)
        assert ours.encode(text, special=special) == ids, text
        assert ours.decode(ids, special=special) == theirs.decode(
            ids, skip_special_tokens=not special
        )


@pytest.fixture(scope="module")
def smollm():
    return load_tokenizer(SMOLLM), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def spm_folder(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The water in the river is colder than the sun warms them"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    return tmp_path


def write_ranks(path, merges, count=0):
    pieces = [bytes([byte]) for byte in range(256)] + merges
    pieces += [b"\xff\xff" + n.to_bytes(3) for n in range(count - len(pieces))]
    path.write_text("".join(f"{base64.b64encode(p).decode()} {n}\n" for n, p in enumerate(pieces)))
    return path


def test_hub_id_equals_transformers(smollm):
    ours, theirs = smollm
    assert_same(ours, theirs)
    assert ours.stop_ids == {2}
    messages = [{"role": "user", "content": "Hi"}]
    want = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ours.chat.render(messages) == want


@given(text=strategies.text(" \n\taZ1²'中<|>"))
def test_any_text_equals_transformers(smollm, text):
    assert smollm[0].encode(text) == smollm[1].encode(text)


@pytest.mark.parametrize("add_bos", [False, True])
def test_folder_equals_transformers(tmp_path, add_bos):
    tiny_tokenizer(add_bos=add_bos).save_pretrained(tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    write_json(tmp_path / "generation_config.json", eos_token_id=[0, 7])
    ours = load_tokenizer(tmp_path)
    assert_same(ours, AutoTokenizer.from_pretrained(tmp_path))
    assert ours.stop_ids == {0, 2, 7}
    assert ours.chat.render([{"role": "user", "content": "Hi"}]).endswith("assistant\n")
    assert ours.decode([40, 9999]) == ours.decode([40])
    files = tokenizer_files(tmp_path)
    assert files[0].name == "tokenizer.json"
    assert set(files) == set(tmp_path.iterdir())


def test_lone_json_with_a_bom_guesses_no_eos_and_does_not_truncate(tmp_path):
    source = tiny_tokenizer(add_bos=True).backend_tokenizer
    want = source.encode("The water in the river").ids
    source.enable_truncation(2)
    (tmp_path / "vocab.JSON").write_text(source.to_str(), encoding="utf-8-sig")
    ours = load_tokenizer(tmp_path / "vocab.JSON")
    assert ours.encode("The water in the river") == want
    assert (ours.bos_id, ours.eos_id, ours.stop_ids, ours.chat) == (1, None, set(), None)


def test_a_null_bos_is_not_taken_from_the_model(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", bos_token=None, eos_token="<|im_end|>")
    write_json(tmp_path / "config.json", bos_token_id=0)
    assert load_tokenizer(tmp_path).bos_id is None


@pytest.mark.parametrize(
    "settings", [{}, {"add_bos_token": True}, {"legacy": True}, {"add_eos_token": True}]
)
def test_sentencepiece_and_its_json_equal_transformers(spm_folder, settings):
    write_json(spm_folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    theirs = AutoTokenizer.from_pretrained(spm_folder)
    assert_same(load_tokenizer(spm_folder), theirs)
    theirs.save_pretrained(spm_folder / "json")
    assert_same(
        load_tokenizer(spm_folder / "json"), AutoTokenizer.from_pretrained(spm_folder / "json")
    )


def test_lone_sentencepiece_equals_its_library_after_bos(spm_folder):
    ours = load_tokenizer(spm_folder / "tokenizer.model")
    library = sentencepiece.SentencePieceProcessor(str(spm_folder / "tokenizer.model"))
    for text in TEXTS[:8]:
        assert ours.encode(text) == [1, *library.encode(text)]
        assert ours.decode(ours.encode(text)) == text
    assert ours.stop_ids == {2}


def test_llama3_tiktoken(tmp_path):
    ours = load_tokenizer(write_ranks(tmp_path / "tokenizer.model", [b"aB", b"34"], 128_000))
    # Letters of both cases stay together, and digits go in threes.
    assert ours.encode("aB1234<|eot_id|>") == [128_000, 256, *b"1234", 128_009]
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (128_256, 128_000, 128_001)
    assert ours.stop_ids == {128_001, 128_008, 128_009}
    assert ours.decode([128_000, 256, 0xE4]) == "aB\ufffd"


def test_moonlight_tiktoken(tmp_path):
    write_ranks(tmp_path / "tiktoken.model", [b"aB", b"ab", b"b\xe4"])
    names = {259: "[BOS]", 260: "[EOS]", 261: "<|im_end|>", 270: "<|im_middle|>"}
    write_json(
        tmp_path / "tokenizer_config.json",
        added_tokens_decoder={n: {"content": text, "special": True} for n, text in names.items()},
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    write_json(tmp_path / "generation_config.json", eos_token_id=261)
    ours = load_tokenizer(tmp_path)
    # A capital and a Han character each start a new piece.
    assert ours.encode("aB ab<|im_middle|>b中") == [*b"aB ", 257, 270, *"b中".encode()]
    assert (ours.bos_id, ours.eos_id, ours.stop_ids) == (259, 260, {260, 261})
    assert ours.decode([259, 257, 265], special=True) == "[BOS]ab<|reserved_token_265|>"


def test_an_unknown_split_pattern_is_asked_for(tmp_path):
    path = write_ranks(tmp_path / "other.tiktoken", [b"a "])
    with pytest.raises(ModelError, match="split_pattern"):
        load_tokenizer(path)
    write_json(tmp_path / "tokenizer_config.json", split_pattern=r"\S+\s*")
    assert load_tokenizer(path).encode("a b") == [256, ord("b")]


@pytest.mark.parametrize("content", [b"", b'{"model": ', b"YQ== 0\nYg==", b"\x00\x01\x02" * 9])
def test_damaged_files_are_named(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ModelError, match=r"tokenizer\.model .* cannot be read"):
        load_tokenizer(tmp_path)


def test_missing_files_are_named(tmp_path):
    with pytest.raises(ModelError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(ModelError, match="no tokenizer file"):
        load_tokenizer(tmp_path / "tokenizer.json")


def test_neither_transformers_nor_torch_is_imported(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    code = (
        "import sys; from edgewise_core.tokenizer_files import load_tokenizer;"
        "load_tokenizer(sys.argv[1]); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize("tools", [None, [{"name": "add"}]])
def test_tools_pick_the_template_that_transformers_picks(tmp_path, tools):
    theirs = tiny_tokenizer()
    theirs.chat_template = {"default": "plain", "tool_use": "with {{ tools | tojson }}"}
    theirs.save_pretrained(tmp_path, save_jinja_files=False)
    messages = [{"role": "user", "content": "Hi"}]
    ours = load_tokenizer(tmp_path).chat.given({"tools": tools}).render(messages)
    assert ours == theirs.apply_chat_template(messages, tools=tools, tokenize=False)


def test_the_repetition_penalty_is_the_generation_configs(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).repetition_penalty == 1
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    assert load_tokenizer(tmp_path).repetition_penalty == 1.1
