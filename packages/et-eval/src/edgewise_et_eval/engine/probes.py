"""What a model's cache allows, found by trial, because no file says it.

Each check repeats a call of the same shape and wants the same bits, so the noise of quantised
activations cannot hide a fault. That takes a single thread.
"""

import math

import numpy as np

from edgewise_core.engine import Logits
from edgewise_core.errors import ModelError
from edgewise_core.logits import check_row
from edgewise_core.probes import probe_tokens
from edgewise_et_eval.engine.callee import CalleeEngine


def prove_restart(engine: CalleeEngine) -> None:
    """Enough for an engine that only ever goes on or starts again, in a few calls."""
    tokens = probe_tokens(engine.facts, 2, seed=3)
    first = engine.forward(tokens[:1], 0, 1).copy()
    check_row(first[0])
    if engine.facts.cached:
        engine.forward(tokens[1:], 1, 0)
        engine.reset_at_start = not np.array_equal(first, engine.forward(tokens[:1], 0, 1))
        engine.amend(max_call=_safe_call(engine))


def prove(engine: CalleeEngine) -> list[str]:
    """Turn on prefix sharing if it is exact here. Return notices about any slower path."""
    facts = engine.facts
    if not facts.cached:
        check_row(engine.forward(probe_tokens(facts, 1, seed=0), 0, 1)[0])
        return ["The model has no KV cache, so every call runs its whole text again."]
    context, safe_call = engine.callee.context_length, _safe_call(engine)
    plain = engine.callee.plain_cache
    kept = max(1, min(4 if plain else math.isqrt(context), context // 4))

    def run(count: int, start: int, seed: int) -> Logits:
        tokens = probe_tokens(facts, count, seed)
        for offset in range(0, count, safe_call):
            logits = engine.forward(tokens[offset : offset + safe_call], start + offset, 1)
        return logits.copy()

    def look_back() -> Logits:
        # From several positions, so that a short window sees every kept slot from one of them.
        return np.concatenate([run(1, position, seed=1) for position in range(kept, 0, -8)])

    first = run(1, 0, seed=3)
    check_row(first[0])
    # A ring buffer of unknown size may wrap anywhere in the context, and filling it would take
    # seconds. One token at every `kept`th position lands on a kept slot of any ring that is
    # larger than that, and a short dense run wraps the smallest ones.
    dense, last = min(4 if plain else 20, context - kept), engine.last_start
    sparse = [] if plain else range(kept + dense, last, max(kept - 1, engine.min_call))
    try:
        run(kept, 0, seed=0)
        before = look_back()
        run(kept, 0, seed=0)
        run(dense, kept, seed=2)
        for position in [*sparse, last]:
            run(1, position, seed=position)
        rewinds = np.array_equal(before, look_back())
    except ModelError:
        rewinds = False  # it refuses gaps or going back
    restarts = np.array_equal(first, run(1, 0, seed=3))

    if rewinds and restarts:
        engine.amend(rewind=True)
        return []
    if engine.min_call > 1:
        raise ModelError(
            f"The model takes {engine.min_call} tokens a call and its cache cannot forget "
            "padding, so it cannot be scored. Export it with dynamic shapes or one token a call."
        )
    engine.amend(max_call=safe_call)
    engine.reset_at_start = not restarts
    return [
        "The model cannot go back to an earlier position (a sliding window or recurrent state), "
        "so shared prefixes are run again"
        + ("." if restarts else ", and it is reset before each text.")
    ]


def _safe_call(engine: CalleeEngine) -> int:
    # A ring buffer holds two windows and may accept calls that long, but a call of more than
    # one window overwrites keys that its own first tokens need.
    return max(engine.min_call, (engine.facts.max_call or 1) // 2)
