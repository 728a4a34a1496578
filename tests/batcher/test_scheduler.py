import itertools
import sys
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgewise_batcher import Request, Sampling, run, stream
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.generation.sequence import Decoding
from edgewise_core.testing import FakeEngine

FACTS = Facts(vocab_size=6)
IDS = st.integers(0, 5)
REQUESTS = st.lists(
    st.builds(
        Request,
        st.lists(IDS, min_size=1, max_size=4),
        st.integers(0, 9),
        stop_ids=st.frozensets(IDS, max_size=2),
        stop_strings=st.lists(st.text("abcdef", min_size=1, max_size=2), max_size=2),
        sampler=st.sampled_from([None, Sampling(), Sampling(temperature=2, top_k=4, seed=3)]),
    ),
    max_size=12,
)


class Letters:
    def decode(self, ids, *, special=False):
        return "".join("abcdef"[token] for token in ids)


def logits_step(jobs, new):
    return [FakeEngine(FACTS).row([*job.prompt, *job.tokens]) for job in jobs]


def count_up(jobs, new):
    return [job.prompt + len(job.tokens) for job in jobs]


def alone(index, request):
    state = Decoding(
        request.max_new_tokens,
        stop_ids=request.stop_ids,
        stop_strings=request.stop_strings,
        tokenizer=Letters(),
        sampler=(request.sampler or Sampling()).sampler(index),
    )
    while state.finish_reason is None:
        state.push(state.sampler(FakeEngine(FACTS).row([*request.prompt, *state.tokens])))
    return index, state.tokens, state.finish_reason, state.text


@given(REQUESTS, st.integers(1, 14))
def test_results_equal_one_request_at_a_time(requests, slots):
    options = {"slots": slots, "tokenizer": Letters()}
    results = run(logits_step, iter(requests), **options)
    got = [(r.index, r.tokens, r.finish_reason, r.text) for r in results]
    assert got == [alone(*entry) for entry in enumerate(requests)]
    assert list(stream(logits_step, requests, ordered=True, **options)) == results
    assert sorted(stream(logits_step, requests, **options), key=lambda r: r.index) == results


@given(st.lists(st.integers(0, 6), max_size=20), st.integers(1, 6))
def test_slots_are_stable_and_refilled_at_once_and_input_is_read_lazily(budgets, slots):
    read, homes = [], {}

    def requests():
        for budget in budgets:
            read.append(budget)
            yield Request(0, budget)

    def step(jobs, new):
        taken = [job.slot for job in jobs]
        assert taken == sorted(set(taken)) and set(taken) <= set(range(slots))
        assert len(jobs) == slots or len(read) == len(budgets)
        assert new == [job for job in jobs if not job.tokens]
        assert all(homes.setdefault(job.index, job.slot) == job.slot for job in jobs)
        assert len(homes) == np.count_nonzero(read)
        return count_up(jobs, new)

    assert [len(result.tokens) for result in run(step, requests(), slots=slots)] == budgets


def test_a_short_request_overtakes_a_long_one():
    requests = [Request(0, 9), Request(0, 1), Request(0, 2)]
    assert [result.index for result in stream(count_up, requests, slots=2)] == [1, 2, 0]


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_finished_results_outlive_a_failing_model(kind):
    def step(jobs, new):
        if len(jobs[0].tokens) == 4:
            raise kind
        return count_up(jobs, new)

    requests = [Request(0, 9), Request(5, 1), Request(7, 2), Request(0, 9)]
    with pytest.raises(kind) as caught:
        run(step, requests, slots=2)
    assert [(r.index, r.tokens) for r in caught.value.finished] == [(1, [5]), (2, [7, 8])]
    seen = []
    with pytest.raises(kind):
        seen.extend(stream(step, requests, slots=2, ordered=True))
    assert seen == caught.value.finished


def test_a_result_outlives_a_broken_row_in_the_same_step():
    rows = np.array([[0, 1], [np.nan, 0]], np.float32)
    with pytest.raises(ModelError) as caught:
        run(lambda jobs, new: rows, [Request(0, 1)] * 2, slots=2)
    assert [result.tokens for result in caught.value.finished] == [[1]]


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_every_request_before_a_failing_input_is_completed(slots):
    def requests():
        yield from (Request(0, 3), Request(5, 1), Request(7, 2))
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable") as caught:
        run(count_up, requests(), slots=slots)
    assert [result.tokens for result in caught.value.finished] == [[0, 1, 2], [5], [7, 8]]


@pytest.mark.parametrize(
    ("request_", "slots", "answer", "message"),
    [
        (Request(0, 1), 0, [0], "slots is 0"),
        (Request(0, 1), 1.5, [0], "slots is 1.5"),
        (Request(0, -1), 1, [0], "Request 0: .* -1"),
        (Request(0, 1, stop_strings=["a"]), 1, [0], "need a tokenizer"),
        (Request(0, 1, sampler=Sampling(temperature=1)), 1, [0], "must return logits"),
        (Request(0, 1), 1, [0, 1], r"shape \[2\] for 1"),
        (Request(0, 1), 1, [0.5], "float64"),
        (Request(0, 1), 1, None, "object"),
    ],
)
def test_mistakes_are_named(request_, slots, answer, message):
    with pytest.raises(UsageError, match=message):
        run(lambda jobs, new: answer, [request_], slots=slots)


@pytest.mark.parametrize("ordered", [False, True])
def test_memory_is_flat_over_a_million_requests(ordered):
    requests = (Request(index, 1 + index % 2) for index in range(10**6))
    results = stream(count_up, requests, slots=64, ordered=ordered)
    deque(itertools.islice(results, 1000), maxlen=0)
    before = sys.getallocatedblocks()
    deque(itertools.islice(results, 990_000), maxlen=0)
    assert sys.getallocatedblocks() - before < 2000
    assert len(list(results)) == 9000
