"""Many sequences in one pass of a transformers model, through its attention interface."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from edgewise_core.attention import Pass, SlotCache

_ATTENTION = "edgewise_slots"


def slot_cache(model: Any) -> SlotCache:
    # NumPy takes less time over the many small products, and torch has the threads and the GPU.
    if model.device.type == "cpu" and torch.get_num_threads() == 1:
        return SlotCache()
    return SlotCache(torch, lambda array: torch.from_numpy(array).to(model.device))


@contextlib.contextmanager
def packed(model: Any, run: Pass) -> Iterator[dict[str, Any]]:
    """The inputs that make the model attend through `run`.

    Raises ValueError if the model has a window that only its masks show: a short probe would pass.
    """
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    usual = model.config._attn_implementation
    windows: list[int | None] = []
    model.set_attn_implementation(_ATTENTION)
    try:
        positions = torch.tensor([run.positions], device=model.device)
        yield {"position_ids": positions, "use_cache": False, "edgewise_pass": (run, windows)}
    finally:
        model.set_attn_implementation(usual)
    layers = transformers.DynamicCache(config=model.config).layers
    if windows != [getattr(layer, "sliding_window", None) for layer in layers]:
        raise ValueError("The model's layers do not all tell their windows to its attention.")


def _attention(
    module: Any,
    queries: Any,
    keys: Any,
    values: Any,
    *_: Any,
    edgewise_pass: tuple[Pass, list[int | None]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **__: Any,
) -> tuple[Any, None]:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    run, windows = edgewise_pass
    windows.append(sliding_window)
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    queries, keys, values = (run.own(part[0].transpose(0, 1)) for part in (queries, keys, values))
    mixed = run.attend(queries, keys, values, scale, sliding_window, softcap)
    return torch.as_tensor(mixed)[None], None
