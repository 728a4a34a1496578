"""Float32 arithmetic on 16-bit weights that stay in their file, where they cost no memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

# Widened at a time: few enough to stay in the processor's cache until they are used.
_VALUES = 2**19


def stored_dtype(shards: Sequence[Path]) -> Any:
    """The type to load a checkpoint in, so that its matrices are neither copied nor rounded."""
    kinds = set()
    for shard in shards:
        with safetensors.safe_open(shard, framework="pt") as file:
            # transformers keeps a router in float32, whatever the others are.
            names = [name for name in file.keys() if not name.endswith(".gate.weight")]  # noqa: SIM118
            parts = map(file.get_slice, names)
            kinds |= {part.get_dtype() for part in parts if len(part.get_shape()) > 1}
    narrow = {"BF16": torch.bfloat16, "F16": torch.float16}
    return narrow.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32


def widen(model: Any) -> None:
    """Make a transformers model give the logits that it would if it were loaded in float32."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point() or parameter.dtype == torch.float32:
                continue
            if type(module) is torch.nn.Linear and parameter.ndim == 2:
                module.__class__ = _Linear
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


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        if self.weight.dtype == x.dtype:
            return super().forward(x)
        parts = self.weight.split(max(256, _VALUES // self.in_features))
        y = torch.cat([x @ part.to(x.dtype).T for part in parts], -1)
        return y if self.bias is None else y + self.bias


def _widen_experts(module: Any, _: Any) -> None:
    module.narrow = [parameter.data for parameter in module.parameters()]
    for parameter in module.parameters():
        parameter.data = parameter.data.float()


def _narrow_experts(module: Any, *_: Any) -> None:
    for parameter, data in zip(module.parameters(), module.narrow, strict=True):
        parameter.data = data
    del module.narrow
