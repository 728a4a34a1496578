"""Checks at load that an engine's shortcuts give right results on this very model.

Each compares calls of the same shape, so that rounding is the same on both sides and quantised
activations cannot hide a fault.
"""

import math
import random
from typing import Literal

import numpy as np

from edgewise_core.engine import Engine, Facts, Logits, TreeEngine
from edgewise_core.errors import ModelError
from edgewise_core.logits import check_row

# Past two windows of 4,096, the largest ring that a published model is given.
_LONGEST_FILL = 8448


def probe_tokens(facts: Facts, count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(facts.vocab_size), k=count)


def rewind_is_exact(
    engine: Engine, cache: Literal["unknown", "takes gaps", "never wraps"] = "unknown"
) -> bool:
    """Whether running ahead and going back leaves no trace. Recurrent state and rings leave one.

    Only wrapping a ring shows it, so an unknown cache is filled, up to 8,448 tokens. Say what you
    know to spare that. One that "never wraps" has a slot for every position, and takes a few calls.
    One that "takes gaps" writes a token at any position, and takes the root of its length.
    """
    facts = engine.facts
    context = facts.context_length or _LONGEST_FILL
    kept = max(1, min(math.isqrt(context) if cache == "takes gaps" else 4, context // 4))
    dense = {"unknown": _LONGEST_FILL, "takes gaps": 20, "never wraps": 6}[cache]
    dense = min(dense, context - kept)
    step = min(facts.max_call or 256, 256)

    def run(count: int, start: int, seed: int, rows: int = 0) -> Logits:
        tokens = probe_tokens(facts, count, seed)
        for offset in range(0, count, step):
            logits = engine.forward(tokens[offset : offset + step], start + offset, rows)
        return logits.copy()

    def look_back() -> Logits:
        # From several positions, so that a short window sees every kept slot from one of them.
        return np.concatenate([run(1, start, seed=1, rows=1) for start in range(kept, 0, -8)])

    check_row(run(kept, 0, seed=0, rows=1)[0])
    try:
        before = look_back()
        run(kept, 0, seed=0)
        run(dense, kept, seed=2)
        if cache == "takes gaps":
            # The dense run wraps the smallest rings. These land on a kept slot of any other.
            for start in [*range(kept + dense, context - 1, max(1, kept - 1)), context - 1]:
                run(1, start, seed=start)
        return np.array_equal(before, look_back())
    except ModelError:
        return False  # it refuses to go back


def tree_is_exact(engine: TreeEngine) -> bool:
    """Whether a branch's logits stay the same when its sibling's tokens change."""
    parents = [-1, 0, 1, 2, 3, 1, 5]
    trunk, branch = probe_tokens(engine.facts, 2, 0), probe_tokens(engine.facts, 2, 1)

    def run(seed: int) -> Logits:
        tokens = trunk + probe_tokens(engine.facts, 3, seed) + branch
        return engine.forward_tree(tokens, parents, [5, 6]).copy()

    return np.array_equal(run(2), run(3))
