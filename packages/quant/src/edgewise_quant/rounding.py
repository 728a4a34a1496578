"""Rounding one part of a model, each matrix on the inputs that the rounded ones before it give."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgewise_core.errors import ModelError
from edgewise_quant.gptq import Inputs, in_threads, round_inputs
from edgewise_quant.grid import Floats, Grid, Rounded, stack
from edgewise_quant.network import Batch, Network, watching
from edgewise_quant.search import round_matrix
from edgewise_quant.target import HEAD
from edgewise_quant.transform import sites

# How far a matrix moves toward its least-squares fit. The whole way would overfit.
_REFIT = 0.6
# Random directions, which give a token's length within 6% for a small part of the work.
_DIRECTIONS = 128


class _AtHead(Exception):
    """Spares the logits of every token, which nothing needs."""


@dataclass(frozen=True)
class Rounder:
    network: Network
    batch: Batch
    grids: Mapping[str, Grid]
    activations: int | None
    head_is_table: bool
    keep: Callable[[str, Rounded], None]

    def round(
        self, index: int, part: Any, ours: Tensor, source: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """From the residual stream before a part, to the one after it. Given the `source`'s stream
        too, each matrix is first refitted to make up for the errors so far."""
        linears = {n: m for n, m in self.network.linears(index, part).items() if n in self.grids}
        writers = _writers(part)
        middle = {"middle": sites(part)["mlp"].maker} if writers else {}
        wanted: dict[str, Tensor] = {}
        streams: dict[str, tuple[Tensor, Tensor | None]] = {"values": (ours, source)}

        def note(name: str, x: Tensor) -> None:
            wanted[name] = x
            if name == HEAD:
                raise _AtHead

        if source is not None:
            with watching(linears | middle, note), contextlib.suppress(_AtHead):
                source = self.batch.run(index, part, source)

        site: _Site | None = None
        waiting, refits = set(linears), source is not None

        def visit(name: str, x: Tensor) -> Tensor | None:
            nonlocal site
            if name == "middle":
                streams["inner"] = x, wanted.pop(name, None)
                return None
            linear, writes = linears[name], writers.get(linears[name])
            if site is None or site.given is not x:
                site = None  # frees its memory first
                site = _Site(x, self.activations, linear, streams.get(writes or ""), refits)
            if name in waiting:
                waiting.remove(name)
                goal = wanted.pop(name, None)
                # Refitting a table would change what every token means.
                if goal is not None and not (name == HEAD and self.head_is_table):
                    site.refit(linear, goal)
                self._settle(name, linear, site.inputs.round)
            if name == HEAD:
                raise _AtHead
            return site.x.view(x.shape)

        with watching(linears | middle, visit), contextlib.suppress(_AtHead):
            ours = self.batch.run(index, part, ours)
        for name in sorted(waiting):  # such as an expert that no token chose
            self.round_blind(name, linears[name].weight)
        return ours, source

    def round_blind(self, name: str, weight: Tensor) -> None:
        self.keep(name, nearest(name, weight, self.grids[name]))

    def _settle(self, name: str, linear: Any, method: Callable[[Tensor, Grid], Rounded]) -> None:
        with _naming(name):
            rounded = method(linear.weight, self.grids[name])
        self.keep(name, rounded)
        if name != HEAD:
            linear.weight.copy_(torch.from_numpy(rounded.values()))


class _Site:
    """An input that one or more matrices read. `streams` are ours and the source's, just before a
    matrix that adds to them."""

    def __init__(
        self,
        given: Tensor,
        activations: int | None,
        linear: Any,
        streams: tuple[Tensor, Tensor | None] | None,
        refits: bool,
    ) -> None:
        self.given, self.x = given, round_inputs(given, activations).reshape(-1, given.shape[-1])
        self._weights = self._drift = self._mixer = None
        if streams:
            ours, source = streams
            # The next norm divides by this, and a first token's can be a thousand times the rest.
            shape, draws = (len(linear.weight), _DIRECTIONS), torch.Generator().manual_seed(0)
            onto = torch.randn(shape, generator=draws).to(ours.device)
            after = ours.flatten(0, -2) @ onto + self.x @ (linear.weight.T @ onto)
            sizes = after.norm(dim=1, keepdim=True)
            self._weights = sizes.median() / sizes.clamp(min=1e-10)
            self._drift = None if source is None else (source - ours).flatten(0, -2)
        self.inputs = Inputs(self.x, self._weights, solves=refits)

    def refit(self, linear: Any, goal: Tensor) -> None:
        """Toward the output that it gives for `goal`, which is the source's input."""
        weight, goal = linear.weight, goal.reshape(self.x.shape)
        if self._drift is not None and self._weights is not None:
            missing = self._drift.addmm(goal - self.x, weight.T).mul_(self._weights.square())
            weight.add_(self.inputs.solve(missing.T @ self.x), alpha=_REFIT)
            return
        if self._mixer is None:
            self._mixer = self.inputs.solve((goal - self.x).T @ self.x)
        for rows in weight.split(4096):
            rows.add_(rows @ self._mixer, alpha=_REFIT)


def _writers(part: Any) -> dict[Any, str]:
    """The matrices whose output is added to the residual stream as it is, and their sites."""
    found = sites(part)
    norms = sum(type(child).__name__.endswith("Norm") for child in part.children())
    if norms != 2 or "mlp" not in found or getattr(part, "residual_multiplier", 1) != 1:
        return {}
    return {found[name].readers[0]: name for name in ("values", "inner") if name in found}


def nearest(name: str, weight: Tensor, grid: Grid, importance: Floats | None = None) -> Rounded:
    with _naming(name):
        values = weight.cpu().numpy()
        return stack(in_threads(lambda part: round_matrix(part, grid, importance), values))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{name} has {error}. Download the model again.") from error
