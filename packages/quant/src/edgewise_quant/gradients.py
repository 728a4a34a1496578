"""Gradients at every matrix of a model, with one part of it in memory at a time."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from edgewise_quant.calibration import draw
from edgewise_quant.gptq import rows_at_a_time
from edgewise_quant.grid import Grid
from edgewise_quant.network import Batch, Network
from edgewise_quant.rounding import nearest
from edgewise_quant.target import TABLE
from edgewise_quant.transform import Transform

See = Callable[[str, Any, Tensor, Tensor], None]
"""Gets a matrix's name, its module, its input, and the gradient at its output."""


def back_through(
    network: Network,
    batch: Batch,
    streams: list[Tensor],
    part: Callable[[int], Any],
    at_logits: Callable[[Tensor], Tensor],
    see: See,
    tell: Callable[[], None],
) -> Tensor:
    """Returns the gradient at the first of `streams`, the inputs of the parts, and empties them.

    `at_logits` gives the gradient at the logits from them.
    """
    gradient = None
    for index in reversed(range(len(streams))):
        module, calls = part(index), []

        def note(name: str, linear: Any, args: Any, output: Tensor) -> None:
            calls.append((name, linear, args[0].detach(), output))  # noqa: B023

        with torch.enable_grad(), contextlib.ExitStack() as hooks:
            for name, linear in network.linears(index, module).items():
                hooks.enter_context(linear.register_forward_hook(functools.partial(note, name)))
            before = streams.pop().detach().requires_grad_()
            after = batch.run(index, module, before)
            after = network.logits(after) if gradient is None else after
        gradient = at_logits(after.detach()) if gradient is None else gradient
        gradient, *at_outputs = torch.autograd.grad(
            after, [before, *(call[3] for call in calls)], gradient, materialize_grads=True
        )
        del after
        for (name, linear, x, _), at_output in zip(calls, at_outputs, strict=True):
            see(name, linear, x.flatten(0, -2), at_output.flatten(0, -2))
        calls.clear()
        del module, at_outputs, linear  # before the next part is made
        tell()
    return gradient


def losses(
    network: Network,
    batch: Batch,
    streams: list[Tensor],
    transform: Transform,
    choices: Mapping[str, Sequence[Grid]],
    tell: Callable[[], None],
) -> dict[tuple[str, Grid], float]:
    """About how much KL each choice adds: its squared errors, times the Fisher information of the
    outputs that they land on. The finest choice counts as free."""
    found: dict[tuple[str, Grid], float] = {}

    def at_logits(logits: Tensor) -> Tensor:
        uniform = torch.rand(logits.shape[:-1], generator=torch.Generator().manual_seed(1))
        gradient = logits.softmax(-1)
        for own, row, numbers in zip(gradient, logits, uniform, strict=True):
            own[torch.arange(len(own)), draw(row, numbers).cpu()] -= 1
        return gradient

    def add(name: str, grid: Grid, errors: Tensor, gradient: Tensor) -> None:
        loss = float(errors.mul_(gradient).square_().sum()) / 2 / batch.tokens.numel()
        found[name, grid] = found.get((name, grid), 0) + loss

    def see(name: str, linear: Any, x: Tensor, gradient: Tensor) -> None:
        for grid in choices.get(name, [])[:-1]:
            importance, step = x.square().mean(0).cpu().numpy(), rows_at_a_time(linear.weight)
            for rows, at_rows in zip(
                linear.weight.split(step), gradient.split(step, 1), strict=True
            ):
                errors = torch.from_numpy(nearest(name, rows, grid, importance).values())
                add(name, grid, x @ errors.to(x.device).sub_(rows).T, at_rows)

    def part(index: int) -> Any:
        return transform.apply(index, network.part(index))

    rows = streams[0].flatten(0, -2)
    gradient = back_through(network, batch, streams, part, at_logits, see, tell).flatten(0, -2)
    for grid in choices.get(TABLE, [])[:-1]:
        errors = torch.from_numpy(nearest(TABLE, rows, grid).values()).to(rows.device) - rows
        add(TABLE, grid, errors, gradient)
    return found
