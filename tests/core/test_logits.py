import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from edgewise_core import logits
from edgewise_core.errors import ModelError
from edgewise_core.scoring.sketch import sketch, sketched_kl


def rows(seed, count=4, vocab=300, scale=3.0):
    return (scale * np.random.default_rng(seed).standard_normal((count, vocab))).astype(np.float32)


def estimate(reference, other):
    return [
        sketched_kl(sketch(p, logits.log_normaliser(p)[0]), q, logits.log_normaliser(q)[0])
        for p, q in zip(reference, other, strict=True)
    ]


@given(seed=st.integers(0, 99), scale=st.sampled_from([0.01, 1, 50]))
def test_log_probabilities_and_kl_agree_with_scipy(seed, scale):
    a, b = rows(seed, scale=scale), rows(seed + 1, scale=scale)
    p, q = (scipy.special.log_softmax(x.astype(float), axis=1) for x in (a, b))
    np.testing.assert_allclose(logits.log_softmax(a), p, atol=1e-5)
    np.testing.assert_allclose(logits.kl_divergence(a, b), (np.exp(p) * (p - q)).sum(1), 1e-5, 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e13])
def test_a_broken_row_is_an_error(value):
    block = rows(0)
    block[2, 7] = value
    with pytest.raises(ModelError, match="NaN, infinite"):
        logits.log_softmax(block)


def test_a_constant_row_is_an_error():
    with pytest.raises(ModelError, match="same logit"):
        logits.check_row(np.zeros(9, np.float32))


@pytest.mark.parametrize("spread", [1.0, 3.0, 30.0])
@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_kl_from_a_sketch_is_close_to_the_exact_value(spread, noise):
    reference = rows(0, 300, 5000, spread)
    other = reference + rows(1, 300, 5000, noise)
    exact = logits.kl_divergence(reference, other).mean()
    assert np.mean(estimate(reference, other)) == pytest.approx(exact, rel=0.06, abs=1e-6)


def test_a_sketch_finds_no_damage_in_its_own_row():
    assert max(estimate(rows(0), rows(0) + np.float32(5))) < 1e-5
