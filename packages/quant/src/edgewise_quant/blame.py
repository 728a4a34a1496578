"""Each matrix's share of a file's KL from its source.

KL grows with the square of a small error, so its slope half way from the source to the file is
the whole of it. One backward pass splits that slope among the matrices.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise_core.check.inside import ACTIVATIONS
from edgewise_core.scoring.sketch import SAMPLED, TOP
from edgewise_quant.head import Head
from edgewise_quant.network import Batch
from edgewise_quant.target import HEAD

Errors = Mapping[str, tuple[Any, Tensor]]
"""By name: a linear module, and what the file adds to its weight."""
Rounding = Callable[[Tensor], Tensor]


class Blame:
    """Call `forward` for each part, then `at_head` for each scored row, then `backward`."""

    def __init__(self, batches: Sequence[Batch], rounding: Rounding | None) -> None:
        self._batches, self._rounding = batches, rounding
        self._inputs: list[list[Tensor]] = []
        self._sums: dict[str, float] = collections.defaultdict(float)

    def add(self, name: str, share: Any) -> None:
        self._sums[name] += float(share)

    def per_token(self, tokens: int) -> dict[str, float]:
        """Largest first. Small ones can be negative."""
        return {n: self._sums[n] / tokens for n in sorted(self._sums, key=lambda n: -self._sums[n])}

    def forward(self, index: int, part: Any, errors: Errors, streams: list[Tensor]) -> list[Tensor]:
        """It leaves the weights of the source's `part` half way."""
        self._inputs.append(streams)
        with self._halfway(errors, None):
            return [b.run(index, part, x) for b, x in zip(self._batches, streams, strict=True)]

    def at_head(
        self, head: Head, to_logits: Callable[[Tensor], Tensor], x: Tensor, sketches: np.ndarray
    ) -> Tensor:
        """The gradient at some rows, for which the source gave these `sketches`."""
        noise = self._rounding(x) - x if self._rounding else torch.zeros_like(x)
        x = x + noise / 2
        scores = head.of_source(x)
        error = head.of_file(x).sub_(scores)
        with torch.enable_grad():
            logits = to_logits(scores.add_(error, alpha=0.5).requires_grad_())
        (gradient,) = torch.autograd.grad(logits, scores, kl_gradient(sketches, logits.detach()))
        if head.file:
            self.add(HEAD, error.mul_(gradient).sum())
        at_input = head.back_halfway(gradient)
        if self._rounding:
            self.add(ACTIVATIONS, (at_input * noise).sum())
        return at_input

    def backward(
        self, source: Callable[[int], tuple[Any, Errors]], gradients: list[Tensor]
    ) -> list[Tensor]:
        """From the gradients after the last part to those before the first."""
        for index in reversed(range(len(self._inputs))):
            (part, errors), streams = source(index), self._inputs.pop()
            dials = collections.defaultdict[str, Tensor](
                lambda: torch.zeros((), requires_grad=True)
            )
            with self._halfway(errors, dials), torch.enable_grad():
                for n, (batch, x) in enumerate(zip(self._batches, streams, strict=True)):
                    batch.run(index, part, x := x.detach().requires_grad_()).backward(gradients[n])
                    gradients[n] = x.grad
            for name, dial in dials.items():
                self.add(name, 0 if dial.grad is None else dial.grad)
            del part, errors
        return gradients

    @contextlib.contextmanager
    def _halfway(self, errors: Errors, dials: Mapping[str, Tensor] | None) -> Iterator[None]:
        """The `dials`, at 0, would each add more of an error. Their gradients are the shares."""

        def round_input(rounding: Rounding, _: Any, args: Any) -> Tensor:
            x = args[0].detach()
            amount = 0.5 if dials is None else 0.5 + dials[ACTIVATIONS]
            return args[0] + amount * (rounding(x) - x)

        def add_error(dial: Tensor, error: Tensor, _: Any, args: Any, output: Tensor) -> Tensor:
            return output + dial * torch.nn.functional.linear(args[0].detach(), error)

        with contextlib.ExitStack() as hooks:
            for name, (linear, error) in errors.items():
                linear.weight.add_(error, alpha=0.5)
                if self._rounding:
                    before = functools.partial(round_input, self._rounding)
                    hooks.enter_context(linear.register_forward_pre_hook(before))
                if dials is not None:
                    after = functools.partial(add_error, dials[name], error)
                    hooks.enter_context(linear.register_forward_hook(after))
            yield


def kl_gradient(sketches: np.ndarray, logits: Tensor) -> Tensor:
    """That of `sketched_kl` at each row of `logits`, which spares a pass of the source."""
    ids, logp, tail = (torch.tensor(sketches[key].copy()) for key in ("ids", "logp", "tail"))
    (top, drawn), tail = ids.long().split([TOP, SAMPLED], 1), tail[:, None]
    gradient = logits.softmax(-1)
    at_top = gradient.gather(1, top) - logp[:, :TOP].exp()
    gradient.scatter_(1, top, 0)
    gradient *= 1 - tail / gradient.sum(1, keepdim=True).clamp(min=1e-30)
    gradient.scatter_(1, top, at_top)
    ratios = (logits.gather(1, drawn) - logp[:, TOP:]).softmax(-1)
    return gradient.scatter_add_(1, drawn, tail * (ratios * SAMPLED - 1) / (SAMPLED - 1))
