"""The sentence and the bounds, on stored results with their figures changed."""

from pathlib import Path

import pytest

from edgewise_core.results import file, schema, verdict

CHOICE, TEXT = "edgewise_quick_choice", "edgewise_quick_text"


@pytest.fixture
def results():
    """A model that is close to its source, on a large sample."""
    results = file.read(Path(__file__).parent / "fixtures/results-1-int4.json")
    for one in results.edgewise.reference.values():
        one.kl = 0.01
        for metric in one.metrics.values():
            metric.score, metric.difference, metric.interval = metric.reference, 0, (-0.001, 0.001)
    return results


def accuracy(results, difference, interval):
    metric = results.edgewise.reference[CHOICE].metrics["acc,none"]
    metric.score, metric.difference = metric.reference + difference, difference
    metric.interval = interval


@pytest.mark.parametrize(
    ("difference", "interval", "words"),
    [
        (0, (-0.01, 0.01), "no score is worse by more than 2%"),
        (0, (-0.1, 0.1), "stayed at 0.725, but a sample of 40 is too small to rule out a drop"),
        (-0.1, (-0.3, 0.1), "to 0.625, but a sample of 40 is too small to tell"),
        (-0.1, None, "no interval"),
        (-0.1, (-0.15, -0.05), f"is worse than its source: acc on {CHOICE}"),
    ],
)
def test_the_sentence(results, difference, interval, words):
    accuracy(results, difference, interval)
    assert words in verdict.sentence(results)


@pytest.mark.parametrize("interval", [(-0.01, 0.01), (-0.3, 0.3)])
@pytest.mark.parametrize(("kl", "words"), [(0.5, "far from its source"), (2.5, "ruined")])
def test_kl_is_evidence(results, interval, kl, words):
    accuracy(results, 0, interval)
    results.edgewise.reference[TEXT].kl = kl
    sentence = verdict.sentence(results)
    assert f"The model is {words}" in sentence
    assert "too small" not in sentence
    assert "confidence" not in sentence
    assert bool(verdict.broken_bounds(results, None, 0.02)) == (words == "ruined")
    assert verdict.broken_bounds(results, 3, 0.02) == []


def test_a_collapsed_text_is_never_cleared(results):
    lost = schema.Collapsed(count=1, texts=400, kl=20, kl_of_rest=0.001)
    results.edgewise.reference[TEXT].collapsed = lost
    assert "1 of 400 texts collapsed), and its means hide" in verdict.sentence(results)


def test_a_drop_is_in_points_or_a_share(results):
    accuracy(results, -0.1, None)
    assert [len(verdict.broken_bounds(results, None, bound)) for bound in (0.09, 0.1)] == [1, 0]
    accuracy(results, 0.1, None)
    perplexity = results.edgewise.reference[TEXT].metrics["byte_perplexity,none"]
    perplexity.reference, perplexity.difference = 50, 2
    assert [len(verdict.broken_bounds(results, None, bound)) for bound in (0.03, 0.05)] == [1, 0]


def test_a_score_that_the_source_lacks_cannot_be_judged(results):
    del results.edgewise.reference[CHOICE].metrics["acc,none"]
    assert "not a finite number for the source" in verdict.broken_bounds(results, None, 1)[0]
    assert "cannot judge" in verdict.sentence(results)


def test_what_gives_access_to_data_is_not_recorded():
    given = {
        "token": "hf_secret",
        "storage_options": {"anything": "secret"},
        "data_files": {"test": ["https://ann:secret@host/a.csv?signature=secret", "b.csv"]},
    }
    config = {"dataset_kwargs": given, "metadata": {"version": 1, "api_key": "secret"}}
    scored = {"configs": {"mine": config}, "n-samples": {}, "n-shot": {}}
    kept = file.from_lm_eval(scored, None).configs["mine"]
    assert "secret" not in str(kept)
    assert kept["dataset_kwargs"]["data_files"] == {"test": ["https://host/a.csv", "b.csv"]}
    assert given["token"] == "hf_secret"
