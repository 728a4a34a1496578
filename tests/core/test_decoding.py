import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from edgewise_core.cursor import Cursor
from edgewise_core.engine import Facts
from edgewise_core.errors import UsageError
from edgewise_core.generation.sequence import Decoding, Request
from edgewise_core.generation.steps import complete
from edgewise_core.testing import FakeEngine
from edgewise_core.tokenizer import TextStream
from tiny_models import VOCAB_SIZE, tiny_tokenizer

PIECES = ["<s>", "▁", "▁a", "a", "b", "ab", "▁ba", "\n", "<0xE2>", "<0x82>", "<0xAC>"]
EURO = [8, 9, 10]


@functools.cache
def byte_level():
    return tiny_tokenizer().backend_tokenizer


@functools.cache
def metaspace():
    """Llama 2's decoder: byte fallback, and no space at the start of a text."""
    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


WORDS = st.lists(st.sampled_from([*([token] for token in range(8)), EURO]), max_size=20).map(
    lambda parts: [token for part in parts for token in part]
)


def streamed(tokenizer, ids):
    stream = TextStream(tokenizer)
    return [*map(stream.push, ids), stream.flush()]


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=40))
def test_any_bytes_stream_as_they_decode(ids):
    assert "".join(streamed(byte_level(), ids)) == byte_level().decode(ids)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=20))
def test_a_character_is_never_split(text):
    *pieces, rest = streamed(byte_level(), byte_level().encode(text).ids)
    assert ("".join(pieces), rest) == (text, "")


@given(WORDS)
def test_leading_spaces_stream_as_they_decode(ids):
    assert "".join(streamed(metaspace(), ids)) == metaspace().decode(ids)


def test_streaming_decodes_a_few_tokens_at_a_time():
    class Watched:
        def decode(self, ids):
            assert len(ids) <= 6
            return metaspace().decode(ids)

    assert "".join(streamed(Watched(), [3, 0, 2, *EURO] * 200)) == "a a€" * 200


class Bytes:
    """Whole and broken characters, one that straddles its tokens, and a special token."""

    PIECES = (b"", b"a", b"\xff", b"\x80", b"\xf0", b"\x9f", b"\xe2\x82", b"\xac\xe2\x82", b"\xac")

    def __init__(self, most):
        self.most = most

    def decode(self, ids):
        assert len(ids) <= self.most
        return b"".join(self.PIECES[id_] for id_ in ids).decode(errors="replace")


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 8), st.sampled_from([1, 1, 1, 2, 7, 9, 40])), max_size=12))
def test_long_runs_of_broken_bytes_and_special_tokens_stream_in_a_short_window(runs):
    ids = [id_ for id_, count in runs for _ in range(count)]
    assert "".join(streamed(Bytes(most=18), ids)) == Bytes(len(ids)).decode(ids)


@given(st.lists(st.sampled_from([[0], [8], [9], [10], EURO]), max_size=30))
def test_text_after_broken_bytes_is_not_lost(parts):
    ids = [3, *(id_ for part in parts for id_ in part), 4, 2]
    assert "".join(streamed(metaspace(), ids)).encode("ascii", "ignore") == b"ab a"


def whole_text_rule(ids, budget, stop_ids, stops):
    """Decode everything again after each token."""
    for size in range(1, budget + 1):
        eos = ids[size - 1] in stop_ids
        text = metaspace().decode(ids[: size - eos])
        if not (eos or size == budget) and text.endswith("\ufffd"):
            continue
        if cuts := [text.index(stop) for stop in stops if stop and stop in text]:
            return ids[:size], text[: min(cuts)], "stop"
        if eos:
            return ids[:size], text, "eos"
    return ids[:budget], metaspace().decode(ids[:budget]), "length"


@given(
    WORDS,
    st.frozensets(st.integers(0, 7), max_size=1),
    st.lists(st.text("ab €\n", max_size=4), max_size=3),
)
def test_stop_rules_equal_whole_text_decoding(ids, stop_ids, stops):
    state = Decoding(len(ids), stop_ids=stop_ids, stop_strings=stops, tokenizer=metaspace())
    shown = ""
    while state.finish_reason is None:
        assert state.push(ids[len(state.tokens)]) == state.finish_reason
        shown += state.new_text()
    want = whole_text_rule(ids, len(ids), stop_ids, stops)
    assert (state.tokens, state.text, state.finish_reason) == want
    assert shown == state.text


def test_only_what_may_become_a_stop_string_is_held_back():
    state, pieces = Decoding(9, stop_strings="ab\n", tokenizer=metaspace()), []
    for token in 4, 2, 4, 3, 4, 7:
        state.push(token)
        pieces.append(state.new_text())
    assert (pieces, state.finish_reason) == (["b", " ", "", "ab", "", ""], "stop")


def test_a_character_cut_by_the_budget_is_shown_as_broken():
    state = Decoding(2, tokenizer=metaspace())
    assert [state.push(3), state.push(EURO[0]), state.text] == [None, "length", "a\ufffd"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "is -1"),
        ({"budget": 2.5}, "is 2.5"),
        ({"budget": None}, "is None"),
        ({"budget": 1, "stop_strings": ["a"]}, "need a tokenizer"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Decoding(**options)


@pytest.mark.parametrize("facts", [{}, {"rewind": True}, {"cached": False}, {"max_call": 1}])
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_generate_equals_whole_passes_after_held_tokens(facts, budget):
    engine, want = FakeEngine(Facts(vocab_size=50, **facts)), [4, 5, 6, 7]
    for _ in range(budget):
        want.append(int(engine.row(want).argmax()))
    cursor = Cursor(engine)
    cursor.last_row([4, 5, 9], 0)
    result = complete(cursor, Request([4, 5, 6, 7], budget), metaspace(), start=2)
    assert (result.tokens, result.finish_reason) == (want[4:], "length")
