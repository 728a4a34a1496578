"""What a .pte file's program says of its memory and its steps. Nothing here imports torch.

The numbers are those of fields in ExecuTorch's program.fbs. A file that cannot be read so gives
nothing here: loading it says what is wrong.
"""

import contextlib
import math
import struct
from pathlib import Path
from typing import NamedTuple

from edgewise_et_eval.pte.flat import Flat, mapped

_UNREADABLE = (OSError, ValueError, TypeError, LookupError, struct.error)
_KERNEL_CALL, _DELEGATE_CALL = 1, 2
_ITEM_BYTES = {0: 1, 1: 1, 5: 2, 15: 2}
# The operators that write a KV cache, and which of their arguments are caches.
_CACHE_WRITERS = {
    "llama::update_cache": (1,),
    "llama::update_cache_with_indices": (1,),
    "llama::sdpa_with_kv_cache": (3, 4),
}


class Sizes(NamedTuple):
    planned: int
    """Bytes of caches, logits and activations, which the runtime allocates when it loads."""
    per_token: int
    """Of those, the KV cache's for one position."""
    row: int
    """One token's logits."""


class Ending(NamedTuple):
    place: int
    """Where in the file the number of a method's steps stands."""
    steps: int
    needed: int
    """How many of them fill the cache."""


def sizes(path: Path, method: str | None) -> Sizes:
    with contextlib.suppress(*_UNREADABLE):
        plans = _plans(path)
        names = (method, "forward", "text_decoder", "text_model", "prefill", "decode", *plans)
        main = next(plans[name] for name in names if name in plans)
        beside = [plans[n] for n in ("token_embedding",) if n in plans]
        planned = sum(int(plan.array(8, "i8").sum()) for plan in (main, *beside))
        values, per_token = main.children(2), 0
        for name, step in _steps(main):
            for argument in _CACHE_WRITERS.get(name, ()):
                cache = values[step.array(1, "i4")[argument]].child(1)
                # [batch, positions, heads, width]
                count = math.prod(cache.array(2, "i4").tolist()[2:])
                per_token += count * _ITEM_BYTES.get(cache.number(0, "b"), 4)
        logits = values[main.array(4, "i4")[0]].child(1)
        return Sizes(planned, per_token, 4 * int(logits.array(2, "i4")[-1]))
    return Sizes(0, 0, 0)


def ending(path: Path, method: str) -> Ending | None:
    """None unless the steps after the last write to a cache can be seen to keep no state."""
    with contextlib.suppress(*_UNREADABLE):
        plan = _plans(path)[method]
        (chain,) = plan.children(5)
        names = [name for name, _ in _steps(plan)]
        needed = 1 + max(index for index, name in enumerate(names) if name in _CACHE_WRITERS)
        if "other" not in names and not any(name.endswith("_") for name in names[needed:]):
            return Ending(chain.place(2), len(names), needed)
    return None


def _plans(path: Path) -> dict[str, Flat]:
    return {plan.text(0): plan for plan in Flat(mapped(path)).children(1)}


def _steps(plan: Flat) -> list[tuple[str, Flat]]:
    """Each step's operator, or "delegate", or "other" for jumps and the like; and its call."""
    operators = [operator.text(0) for operator in plan.children(6)]
    found = []
    for step in (step for chain in plan.children(5) for step in chain.children(2)):
        kind, call = step.number(0, "B"), step.child(1)
        other = "delegate" if kind == _DELEGATE_CALL else "other"
        found.append((operators[call.number(0)] if kind == _KERNEL_CALL else other, call))
    return found
