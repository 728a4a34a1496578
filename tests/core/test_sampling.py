import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.generation.sampling import Sampling


def warped(sampling, row):
    """The distribution that `generate` samples from."""
    warpers = [transformers.TemperatureLogitsWarper(sampling.temperature)]
    if sampling.top_k:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(row[None]).double())
    return scores.softmax(-1)[0].numpy()


def distribution(sampling, row):
    ids, weights = sampling.candidates(row)
    return np.bincount(ids, weights / weights.sum(), len(row))


def random_row(seed, size):
    return 3 * np.random.default_rng(seed).standard_normal(size, np.float32)


SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.1, 0.7, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 10**6]),
    top_p=st.sampled_from([1e-6, 0.31, 0.93, 0.9991, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.5]),
)


@given(SAMPLINGS, st.integers(0, 999), st.sampled_from([2, 30, 5000]))
def test_filters_equal_transformers(sampling, seed, size):
    row = random_row(seed, size)
    np.testing.assert_allclose(distribution(sampling, row), warped(sampling, row), rtol=1e-9)
    assert np.array_equal(row, random_row(seed, size))


@given(SAMPLINGS, st.integers(0, 999))
def test_as_many_tied_tokens_are_kept_as_in_transformers(sampling, seed):
    row = random_row(seed, 300).round()
    got, want = distribution(sampling, row), warped(sampling, row)
    np.testing.assert_allclose(np.sort(got), np.sort(want), rtol=1e-9)


def test_draws_follow_the_distribution():
    sampling, row = Sampling(temperature=3.0, top_k=12, top_p=0.9), random_row(0, 40)
    sample, want = sampling.sampler(), warped(sampling, row)
    shares = np.bincount([sample(row) for _ in range(5000)], minlength=40) / 5000
    assert np.array_equal(shares > 0, want > 0)
    np.testing.assert_allclose(shares, want, atol=0.02)


def test_draws_depend_on_the_seed_and_the_stream_alone():
    def draws(seed, stream):
        sample = Sampling(temperature=5.0, seed=seed).sampler(stream)
        return tuple(sample(random_row(0, 100)) for _ in range(12))

    assert draws(1, 2) == draws(1, 2)
    assert len({draws(seed, stream) for seed in range(3) for stream in range(3)}) == 9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"temperature": 1e-320},
        {"temperature": 9.0, "top_k": 1},
        {"temperature": 9.0, "top_p": 1e-300},
        {"temperature": 9.0, "min_p": 1.0},
    ],
)
def test_the_limits_are_greedy(options):
    sampling, row = Sampling(**options), random_row(1, 500)
    assert sampling.sampler()(row) == row.argmax()
    assert distribution(sampling, row)[row.argmax()] == 1


def test_top_p_just_below_one_keeps_the_likely_tokens():
    row = random_row(2, 5000)
    nearly = distribution(Sampling(temperature=1.0, top_p=np.nextafter(1, 0)), row)
    np.testing.assert_allclose(nearly, warped(Sampling(temperature=1.0), row), atol=1e-12)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("row", [[0, np.nan, 1], [0, np.inf, 1], [2, 2, 2]])
def test_a_broken_row_is_an_error(temperature, row):
    with pytest.raises(ModelError):
        Sampling(temperature=temperature).sampler()(np.array(row, np.float32))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, np.nan, np.inf]),
        ("top_k", [-1, 0.5]),
        ("top_p", [0, 1.1, np.nan]),
        ("min_p", [-0.1, 2]),
        ("seed", [-1, 1.5]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(UsageError, match=f"{name} is {value}"):
            Sampling(**{name: value})
