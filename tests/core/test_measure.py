import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.chat import ChatTemplate
from edgewise_core.check import jobs
from edgewise_core.check.builtin import builtin_samples
from edgewise_core.check.lineup import MOST_TEXTS, user_lineup
from edgewise_core.check.measure import Yardstick
from edgewise_core.check.samples import LONGEST, Sample, encode
from edgewise_core.check.user_file import MOST_MB, read_samples
from edgewise_core.cursor import Cursor
from edgewise_core.errors import UsageError
from edgewise_core.generation.sequence import Request
from edgewise_core.generation.steps import complete
from edgewise_core.logits import kl_divergence
from edgewise_core.probes import probe_tokens
from edgewise_core.source.backend import SourceBackend
from edgewise_core.testing import all_logits
from edgewise_core.workers import host
from fake_backend import ByteTokenizer
from families import save_family
from fuzzing import capped, damaged_bytes, damaged_json
from noisy_backend import NoisyBackend

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "So long"},
]


def test_mean_kl_is_that_of_whole_rows_of_logits():
    source, model = NoisyBackend(), NoisyBackend(noise=0.5)
    samples = builtin_samples()[-6:]
    measured = Yardstick(source, samples, threads=1).measure(model)
    exact = []
    for sample in samples:
        ids, scored = encode(sample, ByteTokenizer())
        rows = [all_logits(backend.load(1).engine, ids) for backend in (source, model)]
        exact += list(kl_divergence(*rows)[np.array(scored) - 1])
    assert measured.tokens == len(exact)
    assert measured.kl == pytest.approx(np.mean(exact), rel=0.03)
    assert not measured.broken


def test_one_collapsed_text_is_broken_though_the_mean_is_low():
    stick = Yardstick(NoisyBackend(), threads=1)
    measured = stick.measure(NoisyBackend(noise=5, after="48"))
    assert [sample.kind for sample in measured.collapsed] == ["arithmetic"]
    assert measured.kl < 1
    assert measured.broken
    short = stick.measure(NoisyBackend(context=16))
    assert short.kl < 1e-6
    assert {len(one.kl) for one in short.samples} == {15}


def test_built_in_texts_start_differently():
    starts = [sample.text.split()[0] for sample in builtin_samples(chats=False)]
    assert len(set(starts)) == len(starts) == 40


def scored_text(sample, tokenizer):
    ids, scored = encode(sample, tokenizer)
    return tokenizer.decode([ids[place] for place in scored], special=True)


def test_only_the_assistants_turns_are_scored():
    sample = Sample(place="here", kind="chat", messages=CHAT)
    assert scored_text(sample, ByteTokenizer()) == "Hello<|im_end|>\nSo long<|im_end|>\n"
    waiting = dataclasses.replace(sample, messages=CHAT[:2])
    ids, scored = encode(waiting, ByteTokenizer())
    assert ByteTokenizer().decode(ids).endswith("assistant\n")
    assert not scored


def test_a_turn_that_is_written_differently_when_it_is_last():
    class Thinker(ByteTokenizer):
        stop_ids = frozenset([ord("$") + 3])
        chat = ChatTemplate(
            "{% for m in messages %}{{ m.role }}:"
            "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}${% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}"
        )

    sample = Sample(place="here", kind="chat", messages=CHAT)
    assert scored_text(sample, Thinker()) == "Hello$<think>So long$"


def read(tmp_path, text, name="chats.jsonl"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_samples(tmp_path / name)


def test_openais_and_sharegpts_forms_give_one_conversation(tmp_path):
    tool = {"name": "weather", "parameters": {}}
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    openai = {
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
            {"role": "tool", "content": "-3"},
        ],
    }
    sharegpt = {
        "system": "Be brief.",
        "tools": json.dumps([tool]),
        "Conversations": [
            {"from": "Human", "value": "Cold?"},
            {"from": "function_call", "value": json.dumps(call)},
            {"from": "observation", "value": "-3"},
        ],
    }
    text = f"\ufeff{json.dumps(openai)}\r\n\r\n{json.dumps(sharegpt)}\r\n"
    first, second = read(tmp_path, text, "chats.txt")
    assert (first.messages, first.tools) == (second.messages, second.tools)
    assert [message["role"] for message in first.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert first.messages[2]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    assert second.place.endswith("line 3")


def test_plain_text_is_read_by_paragraph(tmp_path):
    samples = read(tmp_path, "\ufeff\r\nOne\r\n  two\r\n \r\n\r\n{three}\r\n", "notes.txt")
    assert [sample.text for sample in samples] == ["One\n  two", "{three}"]
    assert samples[1].place.endswith("line 6")


@pytest.mark.parametrize("unit", ["word ", "a line\n", "字"])
def test_a_book_in_one_paragraph_is_read_in_parts(tmp_path, unit):
    text = (unit * 9000).strip()
    samples = read(tmp_path, text, "book.txt")
    assert "".join(sample.text for sample in samples) == text
    assert max(len(sample.text) for sample in samples) <= 4000
    assert {word for sample in samples for word in sample.text.split()} <= {
        *unit.split(),
        "字" * 4000,
        "字" * 1000,
    }
    assert samples[1].place.endswith("line 1, part 2")


def test_a_sorted_file_with_copies_is_mixed_and_every_kind_comes_first(tmp_path):
    lines = [json.dumps({"text": f"Text {n}"}) for n in range(5) for _ in range(100)]
    lines.append(json.dumps({"messages": [{"role": " User ", "content": "Hi"}]}))

    def lineup(lines):
        samples = read(tmp_path, " ".join(lines))
        assert len({sample.place for sample in samples}) == len(lines)
        return user_lineup(lambda some: [encode(s, ByteTokenizer()) for s in some], 99, samples)

    first = [entry.sample for entry in lineup(lines).entries[:18]]
    assert len({sample.text for sample in first}) == 6
    assert len(lineup(lines).entries) == MOST_TEXTS
    assert lineup(lines).fingerprint == lineup(lines[::-1]).fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "Hi"}', "neither a conversation nor a text"),
        ('{"messages": "Hi"}', "neither a conversation nor a text"),
        ('{"messages": ["Hi"]}', "must be an object"),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "role 'robot'"),
        ('{"messages": [{"role": "user"}]}', "no text"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ('{"messages": [{"role": "system", "content": "Hi"}]}', "no turn of the user's"),
        ('{"messages": [{"role": "user", "content": "Hi"}], "tools": "{"}', "not valid JSON"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "has no name"),
        ('{"messages": [', "not valid JSON"),
    ],
)
def test_errors_name_the_line(tmp_path, line, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        read(tmp_path, f'{{"text": "Fine"}}\n{line}\n')


@pytest.mark.parametrize(("data", "message"), [(" \n", "empty"), ("é".encode("utf-16"), "UTF-8")])
def test_files_with_no_text(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, data, "notes.txt")


@pytest.mark.parametrize(
    ("name", "unit", "count", "message"),
    [
        ("notes.txt", "a", MOST_MB * 2**20 + 1, "over 64 MB"),
        ("notes.txt", "a\n\n", 2**24, "over 200,000 texts"),
        ("chats.jsonl", json.dumps({"messages": [CHAT[1]] * 400_000}), 1, "line 1: .* 1,000,000"),
    ],
    ids=["bytes", "texts", "turns"],
)
def test_a_file_past_a_limit_is_refused_quickly(tmp_path, name, unit, count, message):
    with capped(seconds=10), pytest.raises(UsageError, match=message):
        read(tmp_path, unit * count, name)


def test_a_long_conversation_is_rendered_only_as_far_as_it_is_scored():
    turns = [{"role": "user", "content": "word " * 40}, CHAT[2]]
    short, long = (Sample(place="", kind="chat", messages=turns * count) for count in (30, 2000))
    with capped():
        encoded = encode(long, ByteTokenizer())
    assert encoded.within(LONGEST) == encode(short, ByteTokenizer()).within(LONGEST)


WORDS = st.text(st.characters(codec="utf-8"), max_size=30)


@given(
    chats=st.lists(st.lists(WORDS, min_size=1, max_size=4), min_size=1, max_size=4),
    sharegpt=st.booleans(),
    escaped=st.booleans(),
    frame=st.sampled_from([("", "\n", ""), ("\ufeff", "\r\n\r\n", "\r\n"), ("[", ",\n", "]")]),
)
def test_every_form_gives_back_the_users_words(tmp_path_factory, chats, sharegpt, escaped, frame):
    def turns(chat, role, content, *speakers):
        return [{role: speakers[n % 2], content: words} for n, words in enumerate(chat)]

    wanted = [turns(chat, "role", "content", "user", "assistant") for chat in chats]
    values = [{"messages": messages} for messages in wanted]
    if sharegpt:
        values = [{"conversations": turns(c, "from", "value", "human", "gpt")} for c in chats]
    text = frame[0] + frame[1].join(json.dumps(v, ensure_ascii=escaped) for v in values) + frame[2]
    assert [one.messages for one in read(tmp_path_factory.getbasetemp(), text)] == wanted


@given(st.data())
@settings(max_examples=300)
def test_a_damaged_file_is_read_or_refused_by_its_name(tmp_path_factory, data):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    whole = {
        "system": "Be brief.",
        "tools": [{"name": "weather"}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"from": "function_call", "value": json.dumps(call)},
        ],
    }
    text = damaged_bytes(data.draw, json.dumps(damaged_json(data.draw, whole)).encode())
    name = data.draw(st.sampled_from(["chats.jsonl", "chats.txt"]))
    try:
        samples = read(tmp_path_factory.getbasetemp(), text, name)
    except UsageError as error:
        assert name in str(error)
    else:
        assert all(encode(sample, ByteTokenizer()).ids for sample in samples)


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2", "gpt2"])
def test_replies_written_together_are_those_written_alone(family, tmp_path, monkeypatch):
    save_family(tmp_path, family, dtype="bfloat16")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9}')
    model = SourceBackend(str(tmp_path)).load(1)
    prompts = [probe_tokens(model.engine.facts, length, seed=length) for length in (3, 20, 130)]

    def alone(stops):
        requests = (Request(prompt, 12, stop_ids=stops) for prompt in prompts)
        return [complete(Cursor(model.engine), one, model.tokenizer).tokens for one in requests]

    stops = {alone(())[0][4]}
    monkeypatch.setattr(host, "borrow", lambda: (model, Cursor(model.engine)))
    monkeypatch.setattr(type(model.tokenizer), "stop_ids", stops, raising=False)
    monkeypatch.setitem(vars(model.tokenizer), "stop_ids", stops)
    assert jobs.write(prompts, 12) == alone(stops)
