"""Each kernel of the native engine against NumPy, through programs of a few operations."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.engine import Segment
from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.system.jit import is_cached
from edgewise_core.testing import all_logits, check_engine
from edgewise_xpu_gen import Options, choice, load
from edgewise_xpu_gen.model.config import Mixture
from edgewise_xpu_gen.model.operations import Attention, Experts, Weight
from edgewise_xpu_gen.model.rope import Rope
from edgewise_xpu_gen.native import jit
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.native.runner import NativeRunner
from edgewise_xpu_gen.weights import layout
from edgewise_xpu_gen.weights.quantise import quantise

quick = settings(max_examples=40)
ROWS, WIDTHS, THREADS = st.integers(1, 40), st.integers(1, 140), st.integers(1, 3)
SIZES = st.sampled_from([0, 1e-12, 1, 1e4, 1e12])


class Bench:
    """Weights in memory. A program's input is a table with one row for each token."""

    def __init__(self, bits=32):
        self.bits, self.arrays, self.random = bits, {}, np.random.default_rng(0)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weight(self, values, bits=32):
        name = f"w{len(self.arrays)}"
        self.arrays[name] = (quantise(values, bits), bits) if values.ndim == 2 else values
        return Weight(name, {name: len(values)}, *values.shape[1:])

    def stack(self, matrices, bits):
        weights = [self.weight(matrix, bits) for matrix in matrices]
        joined = np.stack([self.blocks(weight)[0] for weight in weights])
        self.arrays |= {w.name: (blocks, bits) for w, blocks in zip(weights, joined, strict=True)}
        return weights

    def vector(self, weight):
        return self.arrays[weight.name]

    blocks = vector

    def held(self, weight):
        return layout.values(*self.blocks(weight))[: weight.rows, : weight.columns].astype(float)

    def runner(self, x, network, threads=1, bits=32):
        table = self.weight(x, bits)
        return NativeRunner(self, lambda ops: ops.wanted(network(ops, ops.embed(table))), threads)

    def run(self, x, network, threads=1):
        return self.runner(x, network, threads).run([Segment(0, range(len(x)), 0, len(x))])


def close(got, expected, tolerance=1e-5):
    assert got.shape == expected.shape
    np.testing.assert_allclose(
        got, expected, rtol=0, atol=tolerance * np.abs(expected).max() + 1e-30
    )


def rounded(x, bits):
    """Activations as a quantised layer sees them."""
    if bits == 32:
        return x
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    peak = np.maximum(np.abs(groups).max(2, keepdims=True), 1e-20).astype(np.float32)
    codes = np.rint(groups.astype(float) * (np.float32(127) / peak))
    return (codes * peak / 127).reshape(len(x), -1)[:, : x.shape[1]]


def swiglu(x):
    gate, up = np.split(x.astype(float), 2, axis=1)
    return gate * up * np.exp(-np.logaddexp(0, -gate))


@quick
@given(ROWS, WIDTHS, WIDTHS, st.sampled_from([4, 8, 32]), SIZES, THREADS)
def test_linear(rows, columns, outputs, bits, size, threads):
    bench = Bench()
    x, bias = size * bench.normal(rows, columns), size * bench.normal(outputs)
    weight = bench.weight(bench.normal(outputs, columns), bits)
    got = bench.run(x, lambda ops, x: ops.linear(x, weight, bench.weight(bias)), threads)
    close(got, rounded(x, bits) @ bench.held(weight).T + bias)


@pytest.mark.parametrize("columns", [32, 512, 513, 1100])
def test_many_rows_have_the_bits_of_one(columns):
    """They take another loop, which cuts wide matrices into pieces."""
    bench = Bench()
    x, weight = bench.normal(39, columns), bench.weight(bench.normal(70, columns), 4)
    runner = bench.runner(x, lambda ops, x: ops.linear(x, weight))
    alone = [runner.run([Segment(0, [row], 0, 1)])[0].copy() for row in range(39)]
    close(np.array(alone), rounded(x, 4) @ bench.held(weight).T)
    for count in 3, 15, 16, 17, 18, 39:
        assert np.array_equal(runner.run([Segment(0, range(count), 0, count)]), alone[:count])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_overflow(bits):
    bench = Bench()
    weight = bench.weight(np.ones((32, 4096), np.float32), bits)
    codes = bench.blocks(weight)[0][..., layout.SCALE_BYTES :]
    x = np.repeat(np.float32([[1], [-1]] * 8), 4096, axis=1)
    for code, rows in itertools.product((0, 255), (x, x[:2])):
        codes[:] = code
        close(bench.run(rows, lambda ops, x: ops.linear(x, weight)), rows @ bench.held(weight).T)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflow_is_not_rounded_away(value):
    bench = Bench()
    x = bench.normal(2, 40)
    x[1, 35] = value
    weight = bench.weight(bench.normal(8, 40), 4)
    got = bench.run(x, lambda ops, x: ops.linear(x, weight))
    assert np.isfinite(got[0]).all() and not np.isfinite(got[1]).any()


@quick
@given(st.integers(1, 70), WIDTHS, st.sampled_from([4, 8]))
def test_embedding_from_codes(rows, width, bits):
    bench = Bench()
    x = bench.normal(rows, width)
    got = bench.runner(x, lambda ops, x: x, bits=bits).run([Segment(0, range(rows), 0, rows)])
    close(got, layout.values(quantise(x, bits), bits)[:rows, :width])


@quick
@given(ROWS, WIDTHS, st.integers(1, 3), SIZES, THREADS)
def test_norm(rows, width, runs, size, threads):
    bench = Bench()
    x, scales = size * bench.normal(rows, runs, width), bench.normal(width)
    weight = bench.weight(scales)
    got = bench.run(x.reshape(rows, -1), lambda ops, x: ops.norm(x, weight, 1e-5), threads)
    expected = x / np.sqrt(np.square(x, dtype=float).mean(2, keepdims=True) + 1e-5) * scales
    close(got, expected.reshape(rows, -1))


@quick
@given(ROWS, WIDTHS, st.sampled_from([0, 1e-6, 1, 30, 1e4]))
def test_swiglu_and_add(rows, width, size):
    bench = Bench()
    x = size * bench.normal(rows, 2 * width)
    got = bench.run(x, lambda ops, x: ops.add(ops.swiglu(x), ops.split(x, [width] * 2)[1]))
    close(got, swiglu(x) + x[:, width:])


@quick
@given(
    length=st.sampled_from([1, 2, 31, 33, 257, 600]),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3, 9]),
    pairs=st.sampled_from([1, 5, 32, 40]),
    plain=st.sampled_from([0, 3, 40]),
    value_dim=st.sampled_from([1, 32, 50]),
    piece=st.sampled_from([7, 256]),
    window=st.sampled_from([None, 1, 20, 256, 300]),
    size=st.sampled_from([1, 30]),
    bits=st.sampled_from([4, 32]),
    threads=THREADS,
)
def test_attention(
    length, kv_heads, group, pairs, plain, value_dim, piece, window, size, bits, threads
):
    bench, heads, dim = Bench(bits), kv_heads * group, plain + 2 * pairs
    shared = 2 * pairs if plain else 0
    widths = [heads * dim, kv_heads * (dim - shared), kv_heads * value_dim, shared or 1]
    x = bench.normal(length, sum(widths))
    x[:, : widths[0]] *= size
    frequencies = bench.random.random(pairs, np.float32)
    shape = Attention(
        heads=heads,
        kv_heads=kv_heads,
        key_dim=dim,
        value_dim=value_dim,
        scale=dim**-0.5,
        rope=Rope(frequencies),
        window=window,
    )

    def network(ops, x):
        q, k, v, end = ops.split(x, widths)
        return ops.attention(q, k, v, shape, end if shared else None)

    runner = bench.runner(x, network, threads)
    calls = [range(start, min(length, start + piece)) for start in range(0, length, piece)]
    got = np.concatenate([runner.run([Segment(0, c, c[0], len(c))]).copy() for c in calls])

    angles = (np.arange(length, dtype=np.float32)[:, None, None] * frequencies).astype(float)

    def rotate(x):
        turned = (x[..., plain:-pairs] + 1j * x[..., -pairs:]) * np.exp(1j * angles)
        return np.concatenate([x[..., :plain], turned.real, turned.imag], 2)

    q, k, v, end = np.split(x, np.cumsum(widths)[:-1], axis=1)
    k, v = k.reshape(length, kv_heads, -1), v.reshape(length, kv_heads, -1)
    k = np.concatenate([k, np.repeat(end[:, None, :shared], kv_heads, 1)], 2)
    q, k = rotate(q.reshape(length, heads, dim)).transpose(1, 0, 2), rotate(k)
    k, v = (np.repeat(part, group, 1).transpose(1, 0, 2) for part in (k, v))
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)
    scores = np.where(seen, q @ k.transpose(0, 2, 1) / dim**0.5, -np.inf)
    shares = np.exp(scores - scores.max(2, keepdims=True))
    expected = (shares / shares.sum(2, keepdims=True) @ v).transpose(1, 0, 2).reshape(length, -1)
    # A quantised model's cache is float16.
    close(got, expected, size * (1e-5 if bits == 32 else 2e-3))


def latent_attention(x, heads, rank, pieces, threads=1):
    """Ours in calls of each size in `pieces`, and NumPy's on expanded heads."""
    bench, length, widths = Bench(4), len(x), [heads * 64, rank, 32]
    up = bench.weight(bench.normal(heads * 64, rank) / rank**0.5)
    frequencies = bench.random.random(16, np.float32)
    sizes = {"heads": heads, "kv_heads": heads, "key_dim": 64, "value_dim": 32}
    shape = Attention(**sizes, scale=1 / 8, rope=Rope(frequencies))
    runner = bench.runner(
        x, lambda ops, x: ops.latent_attention(*ops.split(x, widths), up, shape), threads
    )
    assert runner.token_bytes == 2 * (rank + 32) + 12
    got = []
    for piece in pieces:
        calls = [range(start, min(length, start + piece)) for start in range(0, length, piece)]
        got.append(
            np.concatenate([runner.run([Segment(0, c, c[0], len(c))]).copy() for c in calls])
        )

    angles = (np.arange(length, dtype=np.float32)[:, None] * frequencies).astype(float)
    q, latent, end = np.split(x.astype(float), np.cumsum(widths)[:-1], axis=1)
    q = q.reshape(length, heads, 64).swapaxes(0, 1)
    k, v = (latent @ bench.held(up).T).reshape(length, 2, heads, 32).transpose(1, 2, 0, 3)
    q_end, end = ((a[..., -32:-16] + 1j * a[..., -16:]) * np.exp(1j * angles) for a in (q, end))
    scores = (q[..., :32] @ k.swapaxes(1, 2) + (q_end @ end.conj().T).real) / 8
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(2, keepdims=True))
    return got, (shares / shares.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(length, -1)


@settings(max_examples=20)
@given(
    length=st.sampled_from([1, 2, 9, 33, 257, 530]),
    heads=st.sampled_from([4, 16, 20]),
    rank=st.sampled_from([32, 512]),
    sharpness=st.sampled_from([0, 1, 5]),
    end_size=st.sampled_from([1e-3, 1, 1e3]),
    threads=THREADS,
)
def test_latent_attention(length, heads, rank, sharpness, end_size, threads):
    x = Bench().normal(length, heads + 1, 64)
    x[:, :heads] *= sharpness
    x[:, :heads, 32:] /= end_size
    latent = np.random.default_rng(1).standard_normal((length, rank), np.float32)
    x = np.hstack([x[:, :heads].reshape(length, -1), latent, end_size * x[:, heads, 32:]])
    (whole, cut), expected = latent_attention(x, heads, rank, [256, 7], threads)
    # The bound of a float16 cache, in `test_attention`.
    close(whole, expected, 2e-3)
    assert np.array_equal(whole, cut)


@pytest.mark.parametrize("spike", [0, 1e4])
def test_equal_latents_do_not_overflow_and_a_nan_is_not_lost(spike):
    """Every weight is the same, so the sum of the values is as large as it can be."""
    x = np.ones((300, 4 * 64 + 64 + 32), np.float32)
    x[:, -32:], x[:, 4 * 64] = 0, 1 + spike
    (got,), expected = latent_attention(x, 4, 64, [256])
    close(got, expected, 2e-3)
    x[200, 4 * 64 + 5] = np.nan
    (spoilt,), _ = latent_attention(x, 4, 64, [256])
    assert np.array_equal(spoilt[:200], got[:200]) and np.isnan(spoilt[200:]).all()


def test_the_largest_latent_scores_do_not_overflow():
    """A query that lies along a key, with a key that opposes it."""
    bench = Bench(4)
    latent = bench.normal(64) * np.float32([[1], [-1]])
    x = np.hstack([np.tile(np.eye(1, 64, dtype=np.float32), (2, 4)), latent, np.zeros((2, 32))])
    up = bench.weight(np.tile(latent[0], (4 * 64, 1)))
    shape = Attention(heads=4, kv_heads=4, key_dim=64, value_dim=32, scale=1, rope=None)
    got = bench.run(
        x.astype(np.float32),
        lambda ops, x: ops.latent_attention(*ops.split(x, [256, 64, 32]), up, shape),
    )
    close(got, np.full((2, 128), latent[0] @ latent[0]), 2e-3)


@quick
@given(ROWS, WIDTHS, WIDTHS, st.integers(1, 4), st.integers(2, 12), THREADS, st.data())
def test_experts(rows, width, inner, groups, per_group, threads, data):
    count, kept = groups * per_group, data.draw(st.integers(1, groups))
    picks, normalise = data.draw(st.integers(1, min(6, kept * per_group))), data.draw(st.booleans())
    bits = data.draw(st.sampled_from([4, 32]))
    bench = Bench()
    x, bias = bench.normal(rows, width), 0.2 * bench.normal(count)
    sizes = {"groups": groups, "kept_groups": kept, "experts": count, "per_token": picks}
    experts = Experts(
        mixture=Mixture(
            layers={0}, softmax=False, shared=0, width=inner, normalise=normalise, factor=2, **sizes
        ),
        router=bench.weight(bench.normal(count, width) / width**0.5),
        choice_bias=bench.weight(bias),
        gate_up=bench.stack(bench.normal(count, 2 * inner, width), bits),
        down=bench.stack(bench.normal(count, width, inner), bits),
    )
    expected, used = np.zeros((rows, width)), set()
    for row, scores in enumerate(1 / (1 + np.exp(-x @ bench.held(experts.router).T))):
        choices = (scores + bias).reshape(groups, per_group)
        choices[np.argsort(-np.sort(choices)[:, -2:].sum(1))[kept:]] = -np.inf
        chosen = np.argsort(-choices.ravel())[:picks]
        used.update(chosen)
        for e in chosen:
            hidden = swiglu(rounded(x[row : row + 1], bits) @ bench.held(experts.gate_up[e]).T)
            share = 2 * scores[e] / (scores[chosen].sum() if normalise else 1)
            expected[row] += share * rounded(hidden, bits)[0] @ bench.held(experts.down[e]).T
    # An expert that ran without being chosen would now leave NaN.
    for e in set(range(count)) - used:
        bench.blocks(experts.down[e])[0][:] = 255
    got = bench.run(x, lambda ops, x: ops.experts(x, experts), threads)
    close(got, expected, 1e-5 if bits == 32 else 5e-3)


def test_shapes_are_checked_before_they_become_addresses():
    bench = Bench()
    x, cut = bench.normal(4, 64), bench.weight(bench.normal(64, 64), 4)
    bench.arrays[cut.name] = bench.blocks(cut)[0][:1], 4
    shape = Attention(
        heads=2, kv_heads=1, key_dim=32, value_dim=32, scale=1, rope=Rope(np.ones(16))
    )
    for network in (
        lambda ops, x: ops.linear(x, bench.weight(bench.normal(8, 65))),
        lambda ops, x: ops.linear(x, cut),
        lambda ops, x: ops.norm(x, bench.weight(bench.normal(48)), 1e-5),
        lambda ops, x: ops.split(x, [60, 5])[0],
        lambda ops, x: ops.add(*ops.split(x, [60, 4])),
        lambda ops, x: ops.attention(x, x, x, shape),
    ):
        with pytest.raises(ModelError, match="do not fit"):
            bench.runner(x, network)
    runner = bench.runner(x, lambda ops, x: x)
    for tokens, start, rows in (
        ([4], 0, 1),
        ([-1], 0, 1),
        ([0], -1, 1),
        ([0], 0, 2),
        ([0] * 257, 0, 1),
    ):
        with pytest.raises(UsageError):
            runner.run([Segment(0, tokens, start, rows)])


@pytest.mark.parametrize(
    ("name", "bits"), [("llama", 4), ("odd-sizes", 8), ("moonlight", 4), ("deepseek-latent", 4)]
)
def test_logits_do_not_depend_on_the_batch_or_the_threads(name, bits, converted):
    one, three = (load(converted(name, bits), engine="native", threads=n) for n in (1, 3))
    check_engine(three.engine, lambda tokens: all_logits(one.engine, tokens), atol=0)
    prompts, options = ["z?" * size for size in (3, 120, 50, 1, 200)], Options(ignore_eos=True)
    together = three.generate_many(prompts, options, batch_size=4)
    assert [r.tokens for r in together] == [one.generate(p, options).tokens for p in prompts]


def test_auto_follows_the_processor(converted, monkeypatch):
    assert load(converted("llama", 4), device="cpu").engine_name == "native"
    monkeypatch.setattr(choice, "vector_path", lambda: None)
    assert load(converted("llama", 4), device="cpu").engine_name == "openvino"
    with pytest.raises(EdgewiseError, match="AVX2"):
        load(converted("llama", 4), engine="native")


def test_the_kernel_cache_survives_damage_and_a_place_that_cannot_be_written(tmp_path, monkeypatch):
    def compile_once():
        def double(x):
            return 2 * x

        compiled = jit.entry(double)
        cached = is_cached(compiled)
        assert compiled(21) == 42
        assert bool(compiled.stats.cache_hits) == cached
        return cached

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [compile_once(), compile_once()] == [False, True]
    (file,) = (tmp_path / "edgewise/kernels").iterdir()
    whole = file.read_bytes()
    for damaged in b"", whole[:100], whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]:
        file.write_bytes(damaged)
        assert [compile_once(), compile_once()] == [False, True]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert [compile_once(), compile_once()] == [False, False]


COMPILE_AVX512 = """
import numba, numpy as np
from edgewise_xpu_gen.native.instructions import INSTRUCTION, PASS, STAGE
from edgewise_xpu_gen.native.machine import execute
arrays = [np.zeros(1, kind) for kind in (INSTRUCTION, STAGE, PASS)] + [np.zeros((2, 1), np.int64)]
execute.compile(tuple(map(numba.typeof, [*arrays, 0, 0])))
"""


def test_the_other_path(tmp_path):
    """With AVX-512, these tests run again for AVX2. Without it, its kernels are only compiled:
    `emulated_avx512.py` says how to run them."""
    chosen = "not other_path and not batch and not auto"
    line = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", chosen]
    name, features = "haswell", "+avx2,+fma,+f16c"
    if vector_path() == "avx2":
        line, name = ["-c", COMPILE_AVX512], "cascadelake"
        features += ",+avx512f,+avx512bw,+avx512vnni"
    env = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *line], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    assert any((tmp_path / "edgewise/kernels").glob("execute-*"))
