import numpy as np
import pytest
import scipy.stats

from edgewise_core.results.schema import Results
from edgewise_core.results.statistics import collapsed, interval, mean_interval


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


def test_the_perplexity_interval_covers_the_true_ratio():
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        words = random.integers(100, 3000, 62)
        base = random.normal(-3, 0.3, 62) * words
        worse = base + random.normal(-0.2, 0.05, 62) * words
        scores = [np.exp(-side.sum() / words.sum()) for side in (worse, base)]
        low, high = interval(np.c_[worse, words], np.c_[base, words], *scores)
        hits += low <= scores[1] * np.expm1(0.2) <= high
    assert 930 <= hits <= 975


def test_an_interval_never_puts_a_perplexity_below_zero():
    base, worse = (
        np.array([[-300, 100], [-200, 60], [-90, 30]]),
        np.array([[-2000, 100], [-700, 60], [-500, 30]]),
    )
    scores = [np.exp(-side[:, 0].sum() / 190) for side in (worse, base)]
    low, high = interval(worse, base, *scores)
    assert -scores[1] < low < scores[0] - scores[1] < high


@pytest.mark.parametrize("texts", [5, 40])
def test_the_kl_interval_covers_the_truth_when_texts_differ(texts):
    random, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        sizes = random.integers(20, 400, texts)
        sums = random.gamma(0.5 * sizes, 2 * random.lognormal(-2, 0.5, texts))
        low, high = mean_interval(sums, sizes)
        assert low > 0
        hits += low <= np.exp(-2 + 0.5**2 / 2) <= high
    assert 920 <= hits <= 975
    assert mean_interval(sums[:1], sizes[:1]) is None
    assert mean_interval(0 * sums, sizes) == (0, 0)


@pytest.mark.parametrize(
    ("means", "count"),
    [([0.1, 0.2, 0.1, 3], 1), ([1.5, 1.8, 2.5], 0), ([20, 18, 0.3], 2), ([1e-6, 1e-6, 0.1], 0)],
)
def test_collapsed_texts(means, count):
    assert collapsed(np.array(means)).sum() == count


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
    assert Results(**results, edgewise=None).headline() == ["c", "out"]
