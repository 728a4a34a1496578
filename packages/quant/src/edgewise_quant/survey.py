"""Choosing a model's transform, and proving on a few tokens that it changes nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from edgewise_quant.network import Batch, Network, watching
from edgewise_quant.transform import Levels, Transform, choose_levels, sites

_EXACT = 1e-3
_PROOF_ROWS = 2


def survey(
    network: Network, probe: Batch, *, rotated: bool, bridged: bool, tell: Callable[[], None]
) -> tuple[Transform, list[Tensor]]:
    """The transform, and the transformed model's residual stream before each part.

    A site that fails its proof is left alone, and so is the residual stream.
    """
    transform = Transform(rotated, bridged)
    proof = network.batch(probe.tokens[:_PROOF_ROWS])
    hidden, streams = probe.hidden, [transform.stream(probe.hidden)]
    for index in range(len(network.layers)):
        hidden, levels = _measure(network, probe, index, hidden)
        streams.append(transform.stream(hidden))
        if rotated:  # which evens out the channels of these by itself
            del levels["attention"], levels["mlp"]

        def holds(tried: dict[str, Levels]) -> bool:
            transform.levels[index:] = [tried]  # noqa: B023
            before, after = (stream[:_PROOF_ROWS] for stream in streams[-2:])
            return _holds(network, proof, transform, index, before, after)  # noqa: B023

        if not holds(levels):
            alone = {name: value for name, value in levels.items() if holds({name: value})}
            if not (holds(alone) or holds({})):
                return survey(network, probe, rotated=False, bridged=False, tell=tell)
        tell()
    if rotated:
        tail = network.part(len(network.layers))
        before = tail(hidden[:1, :8])
        after = transform.apply(len(network.layers), tail)(streams[-1][:1, :8])
        del tail
        if not _close(after, before):
            return survey(network, probe, rotated=False, bridged=False, tell=tell)
    return transform, streams


def _measure(
    network: Network, probe: Batch, index: int, hidden: Tensor
) -> tuple[Tensor, dict[str, Levels]]:
    layer = network.part(index)
    found, levels = sites(layer), {}

    def see(name: str, x: Tensor) -> None:
        levels[name] = choose_levels(found[name], x.flatten(0, -2).square().mean(0))

    with watching({name: site.readers[0] for name, site in found.items()}, see):
        return probe.run(index, layer, hidden), levels


def _holds(
    network: Network, probe: Batch, transform: Transform, index: int, before: Tensor, after: Tensor
) -> bool:
    if not (transform.rotated or transform.levels[index]):
        return True
    layer: Any = transform.apply(index, network.part(index))
    return _close(probe.run(index, layer, before), after)


def _close(got: Tensor, expected: Tensor) -> bool:
    """For each token, since the first token's values dwarf the others'."""
    return bool(((got - expected).norm(dim=-1) <= _EXACT * expected.norm(dim=-1)).all())
