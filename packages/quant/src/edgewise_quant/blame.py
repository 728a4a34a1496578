"""Each matrix's share of a file's KL from its source.

KL grows with the square of a small error, so its slope half way from the source to the file is
the whole of it. One backward pass splits that slope among the matrices.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgewise_core.check.samples import Encoded
from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_quant.gptq import round_inputs
from edgewise_quant.gradients import backward
from edgewise_quant.grid import Floats
from edgewise_quant.network import Network, torch_settings
from edgewise_quant.target import HEAD, TABLE
from edgewise_quant.transform import Transform

ACTIVATIONS = "activations"
_BATCH_TOKENS = 1024
Weights = Callable[[str], Floats | None]


def blame(
    source: Checkpoint,
    weights: Weights,
    texts: Sequence[Encoded],
    *,
    record: Mapping[str, Any] | None = None,
    activations: int | None = None,
    symmetric: bool = False,
    threads: int = 1,
) -> dict[str, float]:
    """Shares of the mean KL over the scored tokens, largest first. Small ones can be negative.

    `weights` gives a matrix's values in the file, or None if they are the source's. `record` is the
    export's `Quantised.record`, if it has one. `activations` is as in `Target`, and `symmetric`
    says that they are rounded about 0; their share is under ACTIVATIONS.
    """
    shares: dict[str, float] = collections.defaultdict(float)
    with torch_settings():
        network = Network(source, threads)
        transform = Transform.of_record(record, len(network.layers))
        halfway = _Halfway(network, transform, weights, activations, symmetric, shares)
        for batch in _batches(texts):
            halfway.add(batch)
    tokens = sum(len(text.scored) for text in texts)
    return {name: shares[name] / tokens for name in sorted(shares, key=lambda n: -shares[n])}


def _batches(texts: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    left = sorted((text for text in texts if text.scored), key=lambda text: -text.scored[-1])
    while left:
        count = max(1, _BATCH_TOKENS // left[0].scored[-1])
        yield left[:count]
        del left[:count]


@dataclass(frozen=True)
class _Halfway:
    network: Network
    transform: Transform
    weights: Weights
    activations: int | None
    symmetric: bool
    shares: dict[str, float]

    def add(self, texts: Sequence[Encoded]) -> None:
        network, length = self.network, texts[0].scored[-1]
        tokens = torch.tensor([[*text.ids, *[0] * length][:length] for text in texts])
        batch = network.batch(tokens)
        counted = torch.zeros(*tokens.shape, 1, device=batch.hidden.device)
        for row, text in enumerate(texts):
            counted[row, torch.tensor(text.scored) - 1] = 1
        expected = network.model(batch.tokens, use_cache=False).logits.softmax(-1)

        def at_logits(logits: Tensor) -> Tensor:
            return logits.softmax(-1).sub_(expected).mul_(counted)

        hidden = self.transform.stream(batch.hidden)
        table = self._stored(TABLE, network.table)
        if table is None and network.tied:
            table = self._stored(HEAD, network.table)
        error = torch.zeros_like(hidden)
        if table is not None:
            rows = network.table.weight[batch.tokens].float()
            scale = batch.hidden.norm() / rows.norm()  # which some families multiply it by
            error = scale * (table[batch.tokens] - self.transform.stream(rows))
        gradient = backward(
            network, batch, hidden + error / 2, self._part, at_logits, self._see, lambda: None
        )
        if table is not None:
            self.shares[TABLE] += float((gradient * error).sum())

    def _stored(self, name: str, module: Any) -> Tensor | None:
        if (values := self.weights(name)) is None:
            return None
        if values.shape != module.weight.shape:
            raise ModelError(
                f"{name} is {list(values.shape)} in the file and {list(module.weight.shape)} in "
                "the source. Name the model that it was exported from."
            )
        return torch.tensor(values, dtype=torch.float32, device=module.weight.device)

    def _part(self, index: int) -> Any:
        part = self.transform.apply(index, self.network.part(index))
        for name, linear in self.network.linears(index, part).items():
            if (values := self._stored(name, linear)) is not None:
                linear.error = values.sub_(linear.weight)
                linear.weight.add_(linear.error, alpha=0.5)
                linear.register_forward_pre_hook(self._round_halfway)
        return part

    def _round_halfway(self, linear: Any, args: Any) -> Tensor:
        x = args[0].detach()
        linear.input_error = round_inputs(x, self.activations, self.symmetric) - x
        return args[0] + linear.input_error / 2

    def _see(self, name: str, linear: Any, x: Tensor, gradient: Tensor) -> None:
        if hasattr(linear, "error"):
            self.shares[name] += float((gradient.T @ x).mul_(linear.error).sum())
            if self.activations is not None:
                at_input = gradient @ linear.weight
                self.shares[ACTIVATIONS] += float(
                    at_input.mul_(linear.input_error.view(x.shape)).sum()
                )
