"""The compiled loops, against slow and plain ones."""

import numpy as np
import pytest
import torch

from edgewise_quant import Grid, factors, gptq, round_matrix, stack
from edgewise_quant.rotation import rotate

GRIDS = [
    Grid(4, 64, zero=True),
    Grid(4, 64, "float16", zero=True),
    Grid(8, 64, "float16", zero=True),
    Grid(4, 32, "bfloat16"),
    Grid(8, 0),
    Grid(4, 32, "float16", signed=True),
    Grid(8, 32, "float16", signed=True),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def on_grid(values, scales, zeros, grid):
    return np.clip(np.rint((values - zeros) / scales), *grid.codes) * scales + zeros


def unsearched(values, grid):
    groups = values.reshape(len(values), -1, grid.width(values.shape[1]))
    low, high = grid.codes
    scales, zeros = np.abs(groups).max(-1, keepdims=True) / high, 0
    if grid.zero:
        scales = np.ptp(groups, -1, keepdims=True) / (high - low)
        zeros = groups.min(-1, keepdims=True) - low * scales
    return on_grid(groups, scales, zeros, grid).reshape(values.shape)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_search_stays_on_the_grid_and_beats_plain_rounding(grid):
    values = normal(70, 256)
    rounded = round_matrix(values, grid)
    assert grid.codes[0] <= rounded.codes.min() <= rounded.codes.max() <= grid.codes[1]
    for numbers in rounded.scales, rounded.zeros if grid.zero else rounded.scales:
        stored = torch.from_numpy(numbers).to(getattr(torch, grid.scale)).float().numpy()
        np.testing.assert_array_equal(stored, numbers)
    assert grid.signed or rounded.scales.min() > 0
    width = grid.width(256)
    zeros = rounded.zeros.repeat(width, 1) if grid.zero else 0
    best = on_grid(values, rounded.scales.repeat(width, 1), zeros, grid)
    errors = [
        np.square(v - values).sum() for v in (rounded.values(), best, unsearched(values, grid))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=1e-4)
    assert errors[0] < errors[2] * (0.92 if grid.bits == 4 else 1.01)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_zeros_constants_and_a_short_last_group(grid):
    values = normal(5, 70)
    values[0], values[1], values[2], values[3] = 0, 0.5, 1e-30, np.abs(values[3])
    rounded = round_matrix(values, grid)
    np.testing.assert_allclose(rounded.values()[:3], values[:3], atol=5e-3)
    assert np.abs(rounded.values() - values).max() < 6 / 2**grid.bits
    joined = stack([rounded.take(slice(2)), rounded.take(np.arange(2, 5))])
    np.testing.assert_array_equal(joined.values(), rounded.values())


@pytest.mark.parametrize(("value", "words"), [(np.nan, "NaN"), (-np.inf, "NaN"), (1e9, "large")])
def test_values_that_no_grid_holds(value, words):
    values = normal(4, 64)
    values[2, 3] = value
    with pytest.raises(ValueError, match=words):
        round_matrix(values, Grid(4, 32, "float16", signed=True))


@pytest.mark.parametrize("grid", [GRIDS[0], GRIDS[3]], ids=str)
def test_an_important_column_is_rounded_better(grid):
    values, importance = normal(200, 64), np.ones(64, np.float32)
    importance[5] = 1000
    even, weighted = (round_matrix(values, grid, i).values() - values for i in (None, importance))
    assert np.square(weighted[:, 5]).sum() < 0.2 * np.square(even[:, 5]).sum()


@pytest.mark.parametrize(
    ("grid", "tokens", "kind"),
    [
        (GRIDS[0], 900, factors.Dense),
        (GRIDS[5], 900, factors.Dense),
        (GRIDS[3], 50, factors.LowRank),
    ],
    ids=str,
)
def test_gptq_is_the_papers(grid, tokens, kind, monkeypatch):
    monkeypatch.setattr(factors, "PANEL", 72)  # so that panels and blocks both end short
    monkeypatch.setattr(gptq, "_VALUES", 1)  # so that the rows are taken in two parts
    x = torch.from_numpy(normal(tokens, 40, seed=1) @ normal(40, 160, seed=2) + normal(tokens, 160))
    weight, inputs = normal(300, 160, seed=3), gptq.Inputs(x)
    assert isinstance(inputs.factor, kind)
    rounded = inputs.round(torch.from_numpy(weight), grid)

    moments = (x.T @ x).double().numpy()
    np.fill_diagonal(moments, inputs.importance)
    inverse, left = np.linalg.inv(moments), weight.astype(np.float64)
    for column in reversed(inputs.order.tolist()):
        group = column // grid.group
        zeros = rounded.zeros[:, group] if grid.zero else 0
        error = left[:, column] - on_grid(left[:, column], rounded.scales[:, group], zeros, grid)
        shares = inverse[column] / inverse[column, column]
        left -= np.outer(error, shares)
        inverse -= np.outer(inverse[:, column], shares)
    # Where float32 tips one code, the rest of its row differs.
    assert np.isclose(left, rounded.values(), atol=1e-4).all(1).mean() > 0.97

    def loss(values):
        return np.square(x.numpy() @ (values - weight).T).sum()

    assert loss(rounded.values()) < 0.5 * loss(round_matrix(weight, grid).values())


def test_solving_inverts_the_damped_moments(monkeypatch):
    monkeypatch.setattr(factors, "PANEL", 72)
    x, wanted = torch.from_numpy(normal(50, 160) + 2), torch.from_numpy(normal(7, 160, seed=1))
    inputs, moments = gptq.Inputs(x, solves=True), x.T @ x
    moments.diagonal().copy_(torch.from_numpy(inputs.importance))
    torch.testing.assert_close(inputs.solve(wanted @ moments), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [16, 24, 576, 960, 2048])
def test_rotations_are_orthogonal_and_even(size):
    matrix = rotate(torch.eye(size), "seed")
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), rtol=0, atol=1e-5)
    assert matrix.abs().max() <= 1.001 * (2 / size) ** 0.5
