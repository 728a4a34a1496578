"""CUDA graphs: a step that keeps its shape is recorded once, and then launched as one kernel."""

from collections.abc import Callable, Hashable
from functools import cache
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

_PLAIN_RUNS = 2
"""Recording costs about two steps, so a shape must first show that it stays."""
_ROUTED = ("mixtral", "qwen3_moe")
"""The host may read which experts were chosen."""
_KNOWN = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
)


class Replay:
    """Keeps the graph of the latest shape."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shape: Hashable = None
        self._runs = 0
        self._recorded: tuple[Tensor, Callable[[], Tensor]] | None = None

    def __call__(self, shape: Hashable, run: Callable[[Tensor], Tensor], numbers: Tensor) -> Tensor:
        """`run(numbers)`, good until the next call. `shape` names all else that `run` rests on."""
        if shape != self._shape:
            self._shape, self._runs, self._recorded = shape, 0, None
        self._runs += 1
        if self._runs <= _PLAIN_RUNS:
            return run(numbers.to(self._device))
        if self._recorded is None:
            inputs = numbers.to(self._device)
            self._recorded = inputs, record(run, inputs)
        inputs, replay = self._recorded
        inputs.copy_(numbers)
        return replay()


def can_record(model: Any) -> bool:
    """A step that reads from the device cannot be recorded, and foreign layers or weights may."""
    return (
        model.device.type == "cuda"
        and model.config.model_type not in _ROUTED
        and all(type(module).__module__.startswith(_KNOWN) for module in model.modules())
        and all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    )


def record(run: Callable[[Tensor], Tensor], inputs: Tensor) -> Callable[[], Tensor]:
    """A function that does `run(inputs)` again, on what `inputs` then holds."""
    graph = torch.cuda.CUDAGraph()
    # The caller's other threads may use the device meanwhile.
    with (
        torch.cuda.device(inputs.device),
        torch.inference_mode(False),  # or the random state that all graphs share is frozen
        torch.cuda.graph(
            graph, stream=_stream(inputs.device, get_ident()), capture_error_mode="thread_local"
        ),
        torch.inference_mode(),
    ):
        output = run(inputs)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for good for each stream that it meets, so each thread has one."""
    return torch.cuda.Stream(device)
