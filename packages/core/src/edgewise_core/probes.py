"""Checks at load that an engine's shortcuts give right results on this very model.

Each compares calls of the same shape, so that rounding is the same on both sides and quantised
activations cannot hide a fault.
"""

import random

import numpy as np

from edgewise_core.engine import Engine, Facts, Logits, TreeEngine
from edgewise_core.logits import check_row


def probe_tokens(facts: Facts, count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(facts.vocab_size), k=count)


def rewind_is_exact(engine: Engine) -> bool:
    """Whether running a few tokens and going back over them leaves no trace.

    This finds recurrent state. A ring-buffer cache needs a probe that wraps it.
    """
    kept = dropped = 6
    facts = engine.facts

    def run(count: int, start: int, seed: int) -> Logits:
        tokens, step = probe_tokens(facts, count, seed), facts.max_call or count
        for offset in range(0, count, step):
            logits = engine.forward(tokens[offset : offset + step], start + offset, 1)
        return logits.copy()

    run(kept, 0, seed=0)
    plain = run(2, kept, seed=1)
    check_row(plain[0])
    run(kept, 0, seed=0)
    run(dropped, kept, seed=2)
    return np.array_equal(plain, run(2, kept, seed=1))


def tree_is_exact(engine: TreeEngine) -> bool:
    """Whether a branch's logits stay the same when its sibling's tokens change."""
    parents = [-1, 0, 1, 2, 3, 1, 5]
    trunk, branch = probe_tokens(engine.facts, 2, 0), probe_tokens(engine.facts, 2, 1)

    def run(seed: int) -> Logits:
        tokens = trunk + probe_tokens(engine.facts, 3, seed) + branch
        return engine.forward_tree(tokens, parents, [5, 6]).copy()

    return np.array_equal(run(2), run(3))
