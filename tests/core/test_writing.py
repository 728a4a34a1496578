"""A task's answers in batches, against the same answers one by one."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgewise_core.engine import BATCH_BYTES, Facts
from edgewise_core.evaluation.batches import plan_batches
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.requests import Rules, prepare
from edgewise_core.evaluation.work import Instance, Windows
from edgewise_core.generation.sampling import Sampling
from edgewise_core.workers.remote import RemoteModel
from edgewise_core.workers.writing import Completion
from fake_backend import FakeBackend, fake_eval, fake_model

# Room for 300 tokens, so that slots are refilled.
BATCHES = {"batches": True, "token_bytes": BATCH_BYTES // 300, "page_tokens": 1, "max_call": 40}
EXAMPLES = "The same examples stand before each question. "


def outcomes(folder, think_end, **options):
    """The source's, and then the model's against it. Both are the same exact engine."""
    rules = [
        {"max_gen_toks": 20, "until": list("abcdefghijkl")},
        {"max_gen_toks": 60, "until": list("0123456789"), "temperature": 1, "do_sample": True},
        {"max_gen_toks": 0},
    ]
    asked = [Instance("generate_until", (f"{EXAMPLES}{n}", rules[n % 3]), n) for n in range(30)]
    backend = FakeBackend(fake_model(folder, facts=BATCHES))
    model = RemoteModel(backend, threads=1, fresh=True, notify=print, **options)
    try:
        work = prepare("task", asked, model, Rules(Windows(200, 200), think_end=think_end))
        source = run_works(model, [work], as_reference=True)
        both = [*source, *run_works(model, [work], reference=source)]
        written = [(*one[:2], one.rows.tobytes()) for side in both for one in side.written]
        return written, model.summary()["batch"], model.totals.tokens_run
    finally:
        model.close()


@pytest.mark.parametrize("think_end", [None, "e"])
def test_texts_and_rows_are_those_of_one_by_one(tmp_path, think_end):
    want, batch, tokens_alone = outcomes(tmp_path, think_end, workers=1, share=False)
    assert batch == 1
    assert len({text for text, _, _ in want}) > 15
    for workers in 1, 2:
        got, batch, tokens = outcomes(tmp_path, think_end, workers=workers)
        assert got == want
        assert batch == 4
        assert tokens < 0.8 * tokens_alone


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 200), st.integers(0, 200)), max_size=80)
)
def test_every_completion_is_planned_once_and_each_batch_fits(asked):
    completions = [
        Completion(np.int32([1] * 20 + [token] * length), budget, (), Sampling(), 0)
        for token, length, budget in asked
    ]
    planned = list(plan_batches(completions, Facts(vocab_size=9, **BATCHES), share=True))
    assert sorted(n for one in planned for n in one.members) == list(range(len(asked)))
    for members, slots, _, _ in planned:
        assert (slots == 1) == (len(members) == 1)
        own = sorted((completions[n] for n in members), key=lambda c: -len(c.tokens) - c.budget)
        held = {c.tokens[:end].tobytes() for c in own[:slots] for end in range(len(c.tokens))}
        assert slots == 1 or len(held) + sum(c.budget for c in own[:slots]) <= 300


def test_results_say_how_many_ran_at_once_even_after_a_resume(tmp_path):
    rows = [{"question": f"{n}?", "answer": "no"} for n in range(16)]
    (data := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "mine", "dataset_path": "json", "test_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}}, "output_type": "generate_until"}
    task |= {"doc_to_text": "question", "doc_to_target": "answer"}
    task |= {"generation_kwargs": {"max_gen_toks": 5, "until": ["."]}}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    model = fake_model(tmp_path, facts=BATCHES)
    options = ["-d", "mine.yaml", "--log-samples", "--workers", 1]
    runs = [fake_eval(model, *options, *more).results for more in ([], [], ["--no-share"])]
    assert [run["edgewise"]["model"]["batch"] for run in runs] == [8, 8, 1]
    assert runs[0]["samples"] == runs[1]["samples"] == runs[2]["samples"]


def test_a_batch_counts_whole_pages():
    facts = Facts(vocab_size=9, batches=True, token_bytes=BATCH_BYTES // 1024, page_tokens=256)
    short = [Completion(np.int32([n]), 5, (), Sampling(), 0) for n in range(64)]
    assert {one.slots for one in plan_batches(short, facts, share=True)} == {4}
