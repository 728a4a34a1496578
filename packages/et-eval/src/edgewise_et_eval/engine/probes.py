"""What a model's cache allows, found by trial, because no file says it.

Each check repeats a call of the same shape and wants the same bits, so the noise of quantised
activations cannot hide a fault. That takes a single thread.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from edgewise_core.errors import ModelError
from edgewise_core.logits import check_row
from edgewise_core.probes import probe_tokens, rewind_is_exact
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
    token = probe_tokens(facts, 1, seed=3)
    first = engine.forward(token, 0, 1).copy()
    engine.amend(max_call=_safe_call(engine))
    rewinds = rewind_is_exact(engine, "never wraps" if engine.callee.plain_cache else "takes gaps")
    restarts = np.array_equal(first, engine.forward(token, 0, 1))

    if rewinds and restarts:
        engine.amend(rewind=True, max_call=facts.max_call)
        return []
    if engine.min_call > 1:
        raise ModelError(
            f"The model takes {engine.min_call} tokens a call and its cache cannot forget "
            "padding, so it cannot be scored. Export it with dynamic shapes or one token a call."
        )
    engine.reset_at_start = not restarts
    return [
        "The model cannot go back to an earlier position (a sliding window or recurrent state), "
        "so shared prefixes are run again"
        + ("." if restarts else ", and it is reset before each text.")
    ]


def skipping_is_exact(
    engine: CalleeEngine, without_logits: Callable[[], AbstractContextManager[None]]
) -> bool:
    """Whether a call that ends early leaves the cache as a whole call does."""
    count = min(3, engine.facts.max_call or 1, (engine.facts.context_length or 2) - 1)
    *prompt, last = probe_tokens(engine.facts, count + 1, seed=4)
    engine.forward(prompt, 0, 0)
    whole = engine.forward([last], count, 1).copy()
    engine.forward(probe_tokens(engine.facts, count, seed=5), 0, 0)
    engine.without_logits = without_logits
    try:
        engine.forward(prompt, 0, 0)
        return np.array_equal(whole, engine.forward([last], count, 1))
    except ModelError:
        return False
    finally:
        engine.without_logits = None


def _safe_call(engine: CalleeEngine) -> int | None:
    if engine.callee.plain_cache:
        return engine.facts.max_call
    # A ring buffer holds two windows and may accept calls that long, but a call of more than
    # one window overwrites keys that its own first tokens need.
    return max(engine.min_call, (engine.facts.max_call or 1) // 2)
