"""The whole source as one model, to write a token at a time for a few dozen rows."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

# Widened at a time: few enough to stay in the processor's cache until they are used.
_VALUES = {"cpu": 2**19, "cuda": 2**24}
# On a GPU, beside the weights: the KV cache, and the logits.
_WORKING_BYTES = 2**31


def sampler(model: Any, layers: Any, device: str) -> Any:
    """A copy that computes on `device`. Layers that do not fit there are sent at every step."""
    copies: dict[int, Any] = {
        id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()
    }
    model, layers = copy.deepcopy((model, layers), copies)
    for module in model.modules():
        if isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "_Linear"):
            module.__class__ = _FewRows
    if device == "cpu":
        return model
    homes = {weight: weight.data for weight in layers.parameters()}
    for weight, values in homes.items():
        weight.data = values.new_empty(0)
    model.to(device)

    def send(layer: Any, *_: Any) -> None:
        for weight in layer.parameters():
            weight.data = homes[weight].to(device)

    def drop(layer: Any, *_: Any) -> None:
        for weight in layer.parameters():
            weight.data = weight.new_empty(0)

    for layer in layers:
        size = sum(homes[weight].nbytes for weight in layer.parameters())
        # Room stays for one that is sent, whose experts may be widened.
        if 4 * size + _WORKING_BYTES < torch.cuda.mem_get_info()[0]:
            send(layer)
        else:
            layer.register_forward_pre_hook(send)
            layer.register_forward_hook(drop)
    return model


class _FewRows(nn.Linear):  # type: ignore[misc]
    """With the weights on the left, which for few rows MKL does up to three times as fast."""

    def forward(self, x: Tensor) -> Tensor:
        columns = x.reshape(-1, self.in_features).T.contiguous()
        outputs = x.new_empty(self.out_features, columns.shape[1])
        step = max(16, _VALUES[x.device.type] // self.in_features // 16 * 16)
        for rows, out in zip(self.weight.split(step), outputs.split(step), strict=True):
            torch.mm(rows.to(x.dtype), columns, out=out)
        outputs = outputs.T.contiguous().view(*x.shape[:-1], -1)
        return outputs if self.bias is None else outputs.add_(self.bias)
