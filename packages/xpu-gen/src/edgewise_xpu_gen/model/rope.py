"""Rotary position embeddings: their frequencies under each scaling, and their tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.model.values import Values, refuse

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the last `2 * len(frequencies)` values of each query and key, half with half."""

    frequencies: Floats
    factor: float = 1
    """Multiplies the values that are turned."""
    switch: int | None = None
    """longrope: a sequence that grows past this length takes `far_frequencies` from its start."""
    far_frequencies: Floats | None = None

    def table(self, positions: Sequence[int], far: Sequence[bool]) -> tuple[Floats, Floats]:
        """Cosines and sines, [len(positions), len(frequencies)]."""
        frequencies = self.frequencies
        if self.far_frequencies is not None:
            frequencies = np.where(np.array(far)[:, None], self.far_frequencies, frequencies)
        angles = np.array(positions, np.float32)[:, None] * frequencies
        return np.cos(angles) * self.factor, np.sin(angles) * self.factor


def rope_kind(values: Values) -> object:
    old = values.get("type")
    return values.get("rope_type") or old or "default"


def parse_rope(values: Values, kind: object, dim: int, context: int, trained: int) -> Rope:
    """`trained` is the context before scaling."""
    theta = values.number("rope_theta")
    # In float32, as the models were trained: far positions multiply any difference.
    steps = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    plain = 1 / (theta ** steps.astype(np.float64)).astype(np.float32)

    def scaled(share: NDArray[np.floating] | float) -> Floats:
        return np.asarray(plain * share, np.float32)

    if kind == "default":
        return Rope(scaled(1))
    if kind == "linear":
        return Rope(scaled(1 / values.number("factor")))
    if kind == "llama3":
        low, high = values.number("low_freq_factor"), values.number("high_freq_factor")
        turns = trained * plain / (2 * math.pi)
        return Rope(scaled(np.interp(turns, [low, high], [1 / values.number("factor"), 1])))
    stretch = values.number("factor", context / trained)
    if kind == "longrope":
        near, far = (
            scaled(1 / np.array(values.numbers(key, dim // 2)))
            for key in ("short_factor", "long_factor")
        )
        usual = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(trained))
        return Rope(near, values.number("attention_factor", usual), trained, far)
    if kind != "yarn" or theta <= 1:
        refuse(f"the RoPE scaling {kind!r} (rope_scaling or rope_parameters)")
    values.only("truncate", True)
    first, last = (
        dim * math.log(trained / (2 * math.pi * values.number(key, turns))) / (2 * math.log(theta))
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    first, last = max(math.floor(first), 0), min(math.ceil(last), dim - 1)
    ramp = np.clip((np.arange(dim // 2) - first) / ((last - first) or 0.001), 0, 1)
    usual = yarn_scale(stretch, 1)
    if all([values.get("mscale"), values.get("mscale_all_dim")]):
        usual = yarn_scale(stretch, values.number("mscale"))
        usual /= yarn_scale(stretch, values.number("mscale_all_dim"))
    return Rope(scaled(1 - ramp + ramp / stretch), values.number("attention_factor", usual))


def yarn_scale(stretch: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(stretch, 1))
