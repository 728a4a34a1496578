"""Float32 arithmetic on 16-bit weights that stay in their file, where they cost no memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from edgewise_core.source.checkpoint import narrow_type, stored_values

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
# Widened at a time: few enough to stay in the processor's cache until they are used.
_VALUES = 2**19
FEW_ROWS = 32
"""With more, `stepping` gains nothing."""
_step_threads = 0
"""Those of `few_rows`, inside `stepping`."""


def stored_dtype(shards: Sequence[Path]) -> Any:
    """The type to load a checkpoint in, so that its matrices are neither copied nor rounded."""
    return _NARROW.get(narrow_type(stored_values(shards)) or "", torch.float32)


def widen(model: Any) -> None:
    """Make a transformers model give the logits that it would if it were loaded in float32.

    No gradient passes its 16-bit matrices.
    """
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point() or parameter.dtype == torch.float32:
                continue
            if type(module) is torch.nn.Linear and parameter.ndim == 2:
                module.__class__ = _Linear
            elif _is_table(module):
                module.__class__ = _Embedding
            elif parameter.ndim == 3 and hasattr(module, "down_proj"):  # a layer's experts
                if not module._forward_pre_hooks:
                    module.register_forward_pre_hook(_widen_experts)
                    module.register_forward_hook(_narrow_experts, always_call=True)
            else:
                parameter.data = parameter.data.float()
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in (torch.bfloat16, torch.float16):
                setattr(module, name, buffer.float())
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounded it to the type of the weights
            module.embed_scale.fill_(module.scalar_embed_scale)


def can_step(model: Any) -> bool:
    return any(type(m) is _Linear and m.weight.dtype == torch.bfloat16 for m in model.modules())


@contextlib.contextmanager
def stepping() -> Iterator[None]:
    """For a step of generation. Its sums may be in another order than a plain pass's."""
    global _step_threads
    # torch's threads would spin on the cores that the kernel's need.
    _step_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(_step_threads)
        _step_threads = 0


def set_threads(count: int) -> None:
    """It may be called in the middle of a pass."""
    global _step_threads
    if _step_threads:
        _step_threads = count
    elif count != torch.get_num_threads():
        torch.set_num_threads(count)


def stays_wide(model: Any) -> bool:
    """False if a widened model rounds a value to the type of its weights, or fails on that."""
    try:
        with torch.inference_mode(), _Watch() as watch:
            model(torch.arange(4)[None], use_cache=False)
    except RuntimeError:
        return False
    return not watch.rounded


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    rounded = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype in _NARROW.values():
            self.rounded |= func.__name__ not in ("embedding", "__get__")
        return result


def _is_table(module: Any) -> bool:
    return type(module) is torch.nn.Embedding or hasattr(module, "scalar_embed_scale")


class _Embedding(torch.nn.Embedding):  # type: ignore[misc]
    def forward(self, ids: Any) -> Any:
        return super().forward(ids).float() * getattr(self, "embed_scale", 1)


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        if self.weight.dtype == x.dtype:
            return super().forward(x)
        if _step_threads and self.weight.dtype == torch.bfloat16 and self.weight.is_contiguous():
            return self._step(x)
        # Whole blocks of rows, with the bias inside the product, keep the bits of one product.
        rows = max(256, _VALUES // self.in_features // 64 * 64)
        inputs = x.reshape(-1, self.in_features)
        # A new block for each product would cost more in page faults than a few rows do in work.
        block = x.new_empty(min(rows, self.out_features), self.in_features)
        outputs = x.new_empty(len(inputs), self.out_features)
        with torch.no_grad():
            for number, part in enumerate(self.weight.split(rows)):
                own = slice(number * rows, (number + 1) * rows)
                wide = block[: len(part)].copy_(part).T
                if self.bias is None:
                    torch.mm(inputs, wide, out=outputs[:, own])
                else:
                    torch.addmm(self.bias[own], inputs, wide, out=outputs[:, own])
        return outputs.view(*x.shape[:-1], self.out_features)

    def _step(self, x: Any) -> Any:
        from edgewise_core.source.few_rows import product  # Numba is slow to import

        inputs = x.reshape(-1, self.in_features).contiguous().numpy()
        weights = self.weight.detach().view(torch.int16).numpy()
        outputs = torch.from_numpy(product(inputs, weights, _step_threads)).contiguous()
        if self.bias is not None:
            outputs += self.bias
        return outputs.view(*x.shape[:-1], self.out_features)


def _widen_experts(module: Any, _: Any) -> None:
    module.narrow = [parameter.data for parameter in module.parameters()]
    for parameter in module.parameters():
        parameter.data = parameter.data.float()


def _narrow_experts(module: Any, *_: Any) -> None:
    for parameter, data in zip(module.parameters(), module.narrow, strict=True):
        parameter.data = data
    del module.narrow
