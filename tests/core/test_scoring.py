import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.cursor import Cursor
from edgewise_core.engine import LOGITS_BYTES, Facts
from edgewise_core.errors import ModelError
from edgewise_core.probes import rewind_is_exact, tree_is_exact
from edgewise_core.scoring.plan import Query, plan
from edgewise_core.scoring.walk import Walker
from edgewise_core.testing import FakeEngine, check_engine

KINDS = [
    {},
    {"rewind": True},
    {"rewind": True, "max_tree": 256},
    {"rewind": True, "max_call": 7},
    {"rewind": True, "all_rows": False},
    {"max_call": 1, "all_rows": False, "rewind": True},
    {"cached": False},
    {"cached": False, "all_rows": False},
]
# A few long runs of tokens, so that requests share stems of every length.
PIECES = [[0], [1], [2, 3], [4] * 30, [5] * 70, [1, 2] * 100, [256]]


def fake(**kind):
    return FakeEngine(Facts(vocab_size=257, **kind))


def request(tokens, scored):
    return Query(np.array(tokens, np.int32), scored)


@st.composite
def requests(draw):
    pieces = draw(st.lists(st.sampled_from(PIECES), min_size=2, max_size=4))
    tokens = [token for piece in pieces for token in piece]
    return request(tokens, draw(st.integers(1, min(40, len(tokens) - 1))))


def walk(engine, batch, **options):
    """Each request's target logits, and the walker that got them."""
    walker, found = Walker(engine), {}
    for unit, members in plan(batch, engine.facts, **options):
        values = np.full(len(unit.targets), np.nan)
        for row, places in walker.rows(unit):
            values[places] = row[unit.targets[places]]
        ends = np.cumsum([batch[index].scored for index in members])
        assert not found.keys() & set(members)
        found.update(zip(members, np.split(values, ends[:-1]), strict=True))
    return [found[index].tolist() for index in range(len(batch))], walker


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_fake_engine_meets_the_contract(kind):
    engine = fake(**kind)
    check_engine(engine, lambda ids: np.stack([engine.row(ids[: i + 1]) for i in range(len(ids))]))


@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(max_examples=25)
@given(batch=st.lists(requests(), max_size=12), share=st.booleans())
def test_any_plan_gives_the_logits_of_separate_passes(kind, batch, share):
    engine = fake(**kind)
    expected = [
        [engine.row(one.tokens[:end])[one.tokens[end]] for end in range(-one.scored, 0)]
        for one in batch
    ]
    assert walk(engine, batch, share=share)[0] == expected


def test_a_long_preamble_runs_once_for_all_units():
    preamble = list(range(200)) * 2
    batch = [request([*preamble, *[q] * 50, choice], 1) for q in range(40) for choice in range(4)]
    engine = fake(rewind=True, max_tree=256)
    assert len(list(plan(batch, engine.facts))) > 10
    assert walk(engine, batch)[1].cursor.tokens_run == 400 + 40 * 50
    assert walk(engine, batch, share=False)[1].cursor.tokens_run == 160 * 450


def test_short_questions_go_as_trees_that_run_each_token_once():
    batch = [request([*[q] * 20, c, c, c], 3) for q in range(30) for c in range(100, 104)]
    engine = fake(rewind=True, max_tree=256)
    assert all(unit.as_tree for unit, _ in plan(batch, engine.facts))
    assert walk(engine, batch)[1].cursor.tokens_run == 30 * (20 + 4 * 2)


def test_no_call_asks_for_more_than_a_chunk_of_logits():
    class Counting:
        facts = Facts(vocab_size=49152)

        def forward(self, tokens, start, rows):
            return np.broadcast_to(np.float32(0), (rows, 49152))

    sizes = [len(block) for block in Cursor(Counting()).feed([0] * 8192, 0, 8192)]
    assert sum(sizes) == 8192
    assert max(sizes) * 49152 * 4 <= LOGITS_BYTES


@pytest.mark.parametrize("kind", [{}, {"max_tree": 64}])
@pytest.mark.parametrize("tokens", [[1, 257, 1], [1, 1, 257], [-1, 1, 1]])
def test_ids_outside_the_vocabulary_are_refused(kind, tokens):
    with pytest.raises(ModelError, match="outside the model's vocabulary"):
        walk(fake(**kind), [request(tokens, 1), request([0, 0, 0], 1)])


def test_the_probes_tell_a_sound_engine_from_one_with_hidden_state():
    class Recurrent(FakeEngine):
        seen = 0

        def forward(self, tokens, start, rows):
            self.seen = self.seen * bool(start) + sum(tokens)
            return super().forward(tokens, start, rows) + np.float32(self.seen)

        def forward_tree(self, tokens, parents, rows):
            return super().forward_tree(tokens, range(-1, len(tokens) - 1), rows)

    sound = fake(rewind=True, max_tree=64)
    assert rewind_is_exact(sound)
    assert tree_is_exact(sound)
    assert not rewind_is_exact(Recurrent(sound.facts))
    assert not tree_is_exact(Recurrent(sound.facts))
    with pytest.raises(AssertionError):
        check_engine(Recurrent(sound.facts))


def test_a_large_vocabulary_still_gets_trees():
    draw = np.random.default_rng(0).integers
    contexts = [draw(1000, size=12) for _ in range(50)]
    queries = [Query(np.int32([*one, *draw(1000, size=8)]), 8) for one in contexts for _ in "abcd"]
    units = [
        unit for unit, _ in plan(queries, Facts(vocab_size=152_000, rewind=True, max_tree=384))
    ]
    assert all(unit.as_tree for unit in units)
    assert len(units) <= 27
