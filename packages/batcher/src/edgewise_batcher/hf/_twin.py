"""A private copy of a model's modules that shares its weights, with quicker CPU kernels."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from edgewise_batcher._inputs import as_array
from edgewise_core.logits import check_row

_BLOCK = 32
_BLOCKED_ROWS = range(9, 129)


def twin(model: Any) -> Any:
    """Changes to the twin's modules and configs never reach `model`, even while it runs."""
    configs: dict[int, Any] = {}

    def clone(module: Any) -> Any:
        new = copy.copy(module)
        state = vars(new)
        state["training"] = False
        state["_modules"] = {
            name: None if child is None else clone(child) for name, child in module._modules.items()
        }
        if "config" in state:
            state["config"] = copy.deepcopy(module.config, configs)
        if type(module) is NewGELUActivation and model.dtype == torch.float32:
            state["forward"] = nn.GELU("tanh").forward
        elif type(module) is nn.Linear and _suits_blocks(module.weight):
            state["forward"] = _blocked_linear(module.weight.detach(), module.bias)
        return new

    return clone(model)


def pass_tokens(device: Any) -> int:
    """The most prompt tokens in one forward pass. On a CPU, activations should stay in cache."""
    return 512 if device.type == "cpu" else 4096


def _suits_blocks(weight: Tensor) -> bool:
    return bool(
        type(weight) is nn.Parameter
        and weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and weight.is_contiguous()
        and len(weight) % _BLOCK == 0
        and torch.backends.mkl.is_available()
    )


def _blocked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """For a few dozen rows, MKL's matrix product spends most of its time repacking the weight.

    Its batched kernel reads small blocks of the weight where they lie. The result is stored
    feature by feature, which elementwise operations keep and the next such product wants.
    """
    outputs, inputs = weight.shape
    blocks = weight.view(-1, _BLOCK, inputs)
    count = len(blocks)

    def forward(x: Tensor) -> Tensor:
        rows = x.numel() // inputs
        if rows not in _BLOCKED_ROWS:
            return nn.functional.linear(x, weight, bias)
        columns = x.reshape(rows, inputs).T.contiguous().expand(count, inputs, rows)
        y = torch.bmm(blocks, columns).view(outputs, rows).T.view(*x.shape[:-1], outputs)
        return y if bias is None else y.add_(bias)

    return forward


def answer(logits: Tensor, greedy: bool) -> Any:
    """[jobs, vocab] logits for samplers; if all are greedy, the ids, chosen on the device."""
    in_rows = logits.is_contiguous()
    if not greedy:
        return as_array(logits.contiguous().float())
    if in_rows and logits.device.type == "cpu":
        return [check_row(row) for row in as_array(logits.float())]
    if in_rows or logits.shape[1] % _BLOCK:
        (high, best), low = logits.max(1), logits.amin(1)
    else:
        # On a CPU amax is vectorised and argmax is not, so find the best block first.
        blocks = logits.T.view(-1, _BLOCK, len(logits))
        (high, block), low = blocks.amax(1).max(0), blocks.amin(1).amin(0)
        best = block * _BLOCK + blocks[block, :, torch.arange(len(logits))].argmax(1)
    for extremes in as_array(torch.stack([high, low], 1).float()):
        check_row(extremes)
    return best.tolist()
