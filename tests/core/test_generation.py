"""The one token loop, against whole passes of an exact engine."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgewise_core import Options, Prompt
from edgewise_core.chat import ChatTemplate
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.generation.generator import Generator
from edgewise_core.generation.prompts import read_prompts
from edgewise_core.generation.sampling import penalised
from edgewise_core.generation.speaker import Speaker
from edgewise_core.logits import check_row
from edgewise_core.system.command import pairs
from edgewise_core.testing import FakeEngine
from fake_backend import ByteTokenizer

FORMS = [
    {},
    {"rewind": True},
    {"cached": False},
    {"max_call": 1},
    {"batches": True, "max_call": 5, "token_bytes": 8},
]


class Counting(FakeEngine):
    tokens_run = 0

    def forward(self, tokens, start, rows):
        self.tokens_run += len(tokens)
        return super().forward(tokens, start, rows)


def generator_of(facts, tokenizer=None, notify=print):
    speaker = Speaker(
        engine=Counting(Facts(vocab_size=259, **facts)), tokenizer=tokenizer or ByteTokenizer()
    )
    return Generator(lambda method, *args: method(speaker, *args), notify), speaker.engine


def greedy(ids, count):
    engine, new = FakeEngine(Facts(vocab_size=259)), []
    for _ in range(count):
        new.append(int(engine.row([*ids, *new]).argmax()))
    return new


@given(
    st.sampled_from(FORMS),
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=12), st.integers(0, 6)), max_size=6),
    st.integers(1, 4),
)
def test_two_batches_and_single_prompts_may_take_turns(facts, asked, slots):
    generator, _ = generator_of(facts)
    options = Options(raw=True, ignore_eos=True)
    prompts = [Prompt(text, n_predict=count) for text, count in asked]
    batches = [generator.generate_many(prompts, options, batch_size=slots) for _ in range(2)]
    for prompt, *answers in zip(prompts, *batches, strict=True):
        pieces = []
        answers.append(generator.generate(prompt, options, on_text=pieces.append))
        want = greedy(ByteTokenizer().encode(prompt.prompt), prompt.n_predict)
        assert [answer.tokens for answer in answers] == [want] * 3
        assert "".join(pieces) == answers[0].text


@pytest.mark.parametrize("facts", FORMS)
def test_a_chat_answers_as_a_fresh_prompt_does(facts):
    generator, engine = generator_of(facts)
    chat = generator.chat(Options(n_predict=4, ignore_eos=True))
    chat.say("One")
    for text in "Two", "Three":
        before = engine.tokens_run
        answer = chat.say(text)
        assert answer.tokens == greedy(answer.prompt_tokens, 4)
        assert ByteTokenizer().decode(answer.prompt_tokens).count("user") == len(chat.messages) / 2
        if facts.get("rewind"):
            new = answer.prompt_token_count - answer.cached_token_count
            assert engine.tokens_run - before == new + 3 < 80


def test_the_answer_ends_with_the_context():
    notices = []
    generator, _ = generator_of({"context_length": 8}, notify=notices.append)
    options = Options(raw=True, ignore_eos=True)
    assert len(generator.generate("abcdef", options).tokens) == 3
    assert notices == ["The context of 8 had room for only 3 new tokens."]
    with pytest.raises(UsageError, match="context of 8"):
        generator.generate("abcdefghi", options)


@pytest.mark.parametrize(
    ("template", "rule", "count"),
    [("x", "never", 0), ("x", "if missing", 1), ("<1>", "if missing", 1), ("<1>", "always", 2)],
)
def test_bos_is_added_as_the_app_adds_it(template, rule, count):
    class Words(ByteTokenizer):
        chat = ChatTemplate(template, bos=rule)

        def encode(self, text, *, special=True):
            return [1] * special + ([1] if text == "<1>" else super().encode(text))

    assert generator_of({}, Words())[0].generate("Hi").prompt_tokens.count(1) == count


def test_a_template_gets_its_arguments_system_prompt_and_date():
    source = (
        "{{ strftime_now('%Y') }}{{ think }}{% for m in messages %} {{ m.content }}{% endfor %}"
    )
    chat = dataclasses.replace(ChatTemplate(source), system="S").given({"think": 1}, "1999-01-02")
    assert Prompt("U").text(chat, None) == "19991 S U"
    assert Prompt("U").text(chat, "T") == "19991 T U"


def test_the_repetition_penalty_is_transformers():
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    ids, random = [3, 4, 4], np.random.default_rng(0)
    sampler = penalised(check_row, 1.7, ids)
    for row in random.standard_normal((40, 12), np.float32) - 1:
        theirs = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([ids]), torch.tensor(row[None]))
        ids.append(int(theirs.argmax()))
        assert sampler(row) == ids[-1]


@pytest.mark.parametrize("shape", [(1, 50), (50,), (3, 49)])
def test_an_answer_of_another_shape_is_refused(shape):
    engine = FakeEngine(Facts(vocab_size=50))
    engine.forward = lambda *_: np.ones(shape, np.float32)
    with pytest.raises(ModelError, match=r"\[3, 50\] were asked for"):
        list(Cursor(engine).feed([1, 2, 3], 0, 3))


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("a=False, b=.5,c=None,d=high", {"a": False, "b": 0.5, "c": None, "d": "high"}),
        ('until=["a,b", "c"],n=3,', {"until": ["a,b", "c"], "n": 3}),
        ('{"a": null}', {"a": None}),
        ("on=TRUE,path=a b/c.json,quoted='7'", {"on": True, "path": "a b/c.json", "quoted": "7"}),
    ],
)
def test_pairs(text, want):
    assert pairs(text) == want


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,prompt,n_predict\n007,"One, two",3\n'),
        ("a.CSV", "My prompts;;\r\n;;\r\nID;Prompt ;N Predict\r\n007;One, two;3\r\n;;\r\n"),
        ("a.txt", "id\tprompt\tn_predict\n007\tOne, two\t3\n"),
    ],
)
def test_a_sheet_of_prompts_does_not_run_its_header(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    got = list(read_prompts(tmp_path / name).values())
    assert got == [Prompt("One, two", id="007", n_predict=3)]


def test_a_sheet_without_prompts_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("question\nOne\n")
    with pytest.raises(UsageError, match="no column `prompt`, only 'question'"):
        read_prompts(tmp_path / "a.csv")


@pytest.mark.parametrize(("free", "most"), [(2**29, 0), (2**32, 2), (2**40, 5)])
def test_many_prompts_run_at_once_as_far_as_memory_allows(monkeypatch, free, most):
    monkeypatch.setattr("edgewise_core.generation.speaker.free_memory", lambda: free)
    engine, sizes = FakeEngine(Facts(vocab_size=259)), [0]
    many = engine.forward_many
    engine.forward_many = lambda segments: sizes.append(len(segments)) or many(segments)

    def extend():
        engine.facts = Facts(vocab_size=259, batches=True, token_bytes=2**25)
        return []

    speaker = Speaker(engine=engine, tokenizer=ByteTokenizer(), extend=extend, extension=2**28)
    generator = Generator(lambda method, *args: method(speaker, *args), print)
    options = Options(raw=True, ignore_eos=True, n_predict=3)
    answers = generator.generate_many(list("abcde"), options)
    assert [one.tokens for one in answers] == [greedy([ord(c) + 3], 3) for c in "abcde"]
    assert max(sizes) == most
