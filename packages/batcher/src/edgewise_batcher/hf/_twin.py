"""A private copy of a model's modules that shares its weights, with quicker CPU kernels."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from edgewise_core.generation.inputs import as_array
from edgewise_core.logits import check_row

_BLOCK = 32
_FEW_ROWS, _DOZENS_OF_ROWS = range(4, 12), range(12, 257)
_MOST_ROWS_BY_BLOCKS = 40
_RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm")

_Forward = Callable[[Tensor], Tensor]


def twin(model: Any) -> Any:
    """Changes to the twin's modules and configs never reach `model`, even while it runs."""
    configs: dict[int, Any] = {}

    def clone(module: Any) -> Any:
        new = object.__new__(type(module))  # copy.copy refuses some modules
        state = vars(new)
        state.update(vars(module), training=False, _compiled_call_impl=None)
        state["_modules"] = {
            name: None if child is None else clone(child) for name, child in module._modules.items()
        }
        state.update(state["_modules"])  # spares a slow __getattr__ on each use
        if "config" in state:
            state["config"] = copy.deepcopy(module.config, configs)
        if type(module) is NewGELUActivation and model.dtype == torch.float32:
            state["forward"] = nn.GELU("tanh").forward
        elif type(module) is nn.Linear and _suits_blocks(module.weight):
            state["forward"] = _blocked_linear(module.weight.detach(), module.bias)
        elif type(module).__name__ in _RMS_NORMS and _is_cpu_float(module.weight):
            state["forward"] = _rms_norm(module.weight.detach(), module.variance_epsilon)
        elif type(module).__name__ in _RMS_NORMS and is_accelerator(model.device):
            state["forward"] = _fused_rms_norm(module)
        return new

    # Freeing one large block makes glibc keep smaller ones, where it would hand each activation
    # back to the system and fault its pages in again.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    return clone(model)


def is_accelerator(device: Any) -> bool:
    return bool(device.type != "cpu")


def pass_tokens(device: Any) -> int:
    """The most prompt tokens in one forward pass. On a CPU, activations should stay in cache."""
    return 16384 if is_accelerator(device) else 1024


def _is_cpu_float(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


def _suits_blocks(weight: Tensor) -> bool:
    return bool(
        _is_cpu_float(weight)
        and weight.is_contiguous()
        and len(weight) % _BLOCK == 0
        and torch.backends.mkl.is_available()
    )


def _blocked_linear(weight: Tensor, bias: Tensor | None) -> _Forward:
    """For a few dozen rows, MKL's matrix product spends most of its time repacking the weight.

    Its batched kernels read small blocks of the weight where they lie. The result may be stored
    feature by feature, which elementwise operations keep and the next product wants.
    """
    outputs, inputs = weight.shape
    blocks = weight.view(-1, _BLOCK, inputs)
    turned, count = blocks.mT, len(blocks)

    def forward(x: Tensor) -> Tensor:
        shape = x.shape
        rows = shape[-2] if shape[:-2] in ((), (1,)) and len(shape) > 1 else 0
        if rows in _FEW_ROWS:
            y = torch.bmm(x.contiguous().expand(count, rows, inputs), turned)
            y = y.transpose(0, 1).reshape(*shape[:-1], outputs)
        elif rows in _DOZENS_OF_ROWS:
            features = x.mT.contiguous().view(inputs, rows)
            if rows <= _MOST_ROWS_BY_BLOCKS:
                y = torch.bmm(blocks, features.expand(count, inputs, rows))
            else:
                y = weight @ features  # threads share out the weight, and each packs only its part
            y = y.as_strided((*shape[:-1], outputs), (rows * outputs, 1, rows)[-len(shape) :])
        else:
            return nn.functional.linear(x, weight, bias)
        return y if bias is None else y.add_(bias)

    return forward


def _rms_norm(weight: Tensor, epsilon: float) -> _Forward:
    """transformers' formula in five operations, not nine."""
    mean = torch.full((len(weight), 1), 1 / len(weight), dtype=weight.dtype)
    floor = weight.new_tensor(epsilon)

    def forward(x: Tensor) -> Tensor:
        if x.shape[-2] in _DOZENS_OF_ROWS and x.ndim < 4:
            x = x.mT.contiguous().mT  # once here, and not in each product that follows
        return (x * ((x * x) @ mean).add_(floor).rsqrt_()).mul_(weight)

    return forward


def _fused_rms_norm(module: Any) -> _Forward:
    """One kernel, not eight."""
    weight, epsilon = module.weight.detach(), module.variance_epsilon

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype:
            return module.forward(x)
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)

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
    found = as_array(torch.stack([high.float(), low.float(), best.float()], 1))  # one transfer
    for extremes in found[:, :2]:
        check_row(extremes)
    return found[:, 2].astype(int).tolist()
