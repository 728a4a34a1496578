import numpy as np
import pytest
import scipy.stats

from edgewise_core.results.statistics import headline, interval


def test_means_get_scipys_paired_t_interval():
    a, b = np.random.default_rng(0).random((2, 30))
    expected = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert interval(a.tolist(), b.tolist(), a.mean(), b.mean()) == pytest.approx(tuple(expected))


def test_accuracy_nears_scipys_interval_and_has_width_without_flips():
    a, b = (np.random.default_rng(0).random((2, 5000)) < 0.4).astype(float)
    expected = scipy.stats.ttest_rel(a, b).confidence_interval()
    assert interval(a, b, a.mean(), b.mean()) == pytest.approx(tuple(expected), abs=1e-4)
    low, high = interval([1, 0] * 5, [1, 0] * 5, 0.5, 0.5)
    assert low < -0.1 < 0.1 < high


@pytest.mark.parametrize(
    ("count", "won", "lost"), [(40, 0.1, 0.2), (200, 0.02, 0.05), (1000, 0.1, 0.1)]
)
def test_the_accuracy_interval_covers_the_truth(count, won, lost):
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        draw = random.random(count)
        a, b = (draw < won) * 1.0, (draw > 1 - lost) * 1.0
        low, high = interval(a, b, a.mean(), b.mean())
        hits += low <= won - lost <= high
    assert 930 <= hits <= 975


def test_the_perplexity_interval_covers_the_truth():
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        words = random.integers(100, 3000, 62)
        base = random.normal(-3, 0.3, 62) * words
        worse = base + random.normal(-0.2, 0.05, 62) * words
        scores = [np.exp(-side.sum() / words.sum()) for side in (worse, base)]
        low, high = interval(np.c_[worse, words], np.c_[base, words], *scores)
        hits += low <= np.exp(3.2) - np.exp(3) <= high
    assert 930 <= hits <= 975


def test_other_metrics_get_no_interval():
    assert interval([["a", "b"]] * 3, [["a", "c"]] * 3, 30, 20) is None
    assert interval([1, 2, 9], [1, 3, 9], 2, 3) is None  # medians
    assert interval([1], [0], 1, 0) is None


def test_a_group_with_a_score_stands_for_its_tasks():
    scored = {"acc,none": 0.5}
    results = {
        "results": {"a": scored, "b": scored, "c": scored, "in": scored, "out": scored, "bare": {}},
        "group_subtasks": {"in": ["a"], "out": ["in", "b"], "bare": ["c"], "a": []},
    }
    assert headline(results) == ["c", "out"]
