"""The source with a file's own weights in place, which the file should equal."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise_core.check.inside import Question, Twin, UnreadableError
from edgewise_core.logits import log_normaliser
from edgewise_core.scoring.sketch import SKETCH, sketch, sketched_kl
from edgewise_quant.blame import blame
from edgewise_quant.gptq import round_inputs
from edgewise_quant.matching import Loader, Matcher, Stored, cosine
from edgewise_quant.network import Batch, Network, torch_settings, watching
from edgewise_quant.target import TABLE
from edgewise_quant.transform import Transform

_LOGIT_ROWS = 128


def twin(
    question: Question,
    matrices: Sequence[Stored],
    tables: Sequence[Stored],
    *,
    record: Mapping[str, Any] | None,
    activations: int | None,
    symmetric: bool = False,
) -> Twin:
    """The embedding table is among `tables`. The last three are as for `blame`."""
    if not matrices:
        raise UnreadableError("No matrix of this file is in a form that can be read, or blamed.")
    with torch_settings():
        run = _Run(question, matrices, record)
        plain, rounded = run.through_layers(tables, activations, symmetric)
        tail = run.part(len(run.network.layers))
        sketches, distances = [], []
        expected = np.concatenate(question.sketches)
        rows = zip(run.logits(tail, plain), run.logits(tail, rounded, activations, symmetric))  # noqa: B905
        for source, (row, other) in zip(expected, rows, strict=True):
            total, others = log_normaliser(row)[0], log_normaliser(other)[0]
            sketches.append(own := sketch(row, total))
            pairs = (source, row, total), (own, other, others), (source, other, others)
            distances.append([sketched_kl(*pair) for pair in pairs])
    weights, inputs, both = np.mean(distances, axis=0).tolist()
    shares = {}
    if question.blame:
        shares = blame(
            question.source,
            lambda name: run.loaders[name]() if name in run.loaders else None,
            question.texts,
            record=record,
            activations=activations,
            symmetric=symmetric,
            threads=question.threads,
        )
    ends = np.cumsum([len(text.scored) for text in question.texts])
    return Twin(
        sketches=np.split(np.array(sketches, SKETCH), ends[:-1]),
        weights=weights,
        activations=inputs,
        both=both,
        likeness=statistics.median(run.cosines or [0]),
        unread=run.unread,
        shares=shares,
    )


class _Run:
    """Holds one part in float32 at a time, and each text's stream."""

    def __init__(
        self, question: Question, matrices: Sequence[Stored], record: Mapping[str, Any] | None
    ) -> None:
        self.network = network = Network(question.source, question.threads)
        self._texts, config = question.texts, network.config
        self._transform = Transform.of_record(record, len(network.layers))
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._matcher = Matcher(matrices, size)
        self.loaders: dict[str, Loader] = {}
        self.cosines: list[float] = []
        self.unread: list[str] = []

    def part(self, index: int) -> Any:
        part = self._transform.apply(index, self.network.part(index))
        linears = self.network.linears(index, part)
        sources = {name: linear.weight.cpu().numpy() for name, linear in linears.items()}
        self.loaders |= self._matcher.match(sources)
        for name, linear in linears.items():
            if name in self.loaders:
                values = self.loaders[name]()
                self.cosines.append(cosine(values, sources[name]))
                linear.weight.data = torch.tensor(values, device=linear.weight.device)
            else:
                self.unread.append(name)
        # Experts lie together in one tensor.
        stacks = [name for name, w in part.named_parameters() if w.ndim > 2 and min(w.shape) > 1]
        self.unread += [f"model.layers.{index}.{name}" for name in stacks]
        return part

    def through_layers(
        self, tables: Sequence[Stored], activations: int | None, symmetric: bool
    ) -> tuple[Tensor, Tensor]:
        """The stream where each scored token is predicted: as it is, and with inputs rounded."""
        network, texts = self.network, self._texts
        fitting = [table for table in tables if table[:2] == network.table.weight.shape]
        if fitting:
            self.loaders[TABLE] = lambda: fitting[0].read(slice(None))
        else:
            self.unread.append(TABLE)
        groups = _groups([text.scored[-1] for text in texts])
        batches = []
        for group in groups:
            length = texts[group[0]].scored[-1]
            ids = [[*texts[n].ids, *[0] * length][:length] for n in group]
            batches.append(network.batch(torch.tensor(ids)))
        plain = rounded = [self._embedded(batch, fitting[:1]) for batch in batches]
        for index in range(len(network.layers)):
            part = self.part(index)
            plain = [batch.run(index, part, x) for batch, x in zip(batches, plain, strict=True)]
            if activations is None:
                rounded = plain
                continue
            with self._rounding(index, part, activations, symmetric):
                rounded = [b.run(index, part, x) for b, x in zip(batches, rounded, strict=True)]

        def at_scored(streams: Sequence[Tensor]) -> Tensor:
            pairs = zip(groups, streams, strict=True)
            own = {n: stream[row] for group, stream in pairs for row, n in enumerate(group)}
            return torch.cat([own[n][torch.tensor(t.scored) - 1] for n, t in enumerate(texts)])

        return at_scored(plain), at_scored(rounded)

    def logits(
        self, tail: Any, stream: Tensor, activations: int | None = None, symmetric: bool = False
    ) -> Iterator[Any]:
        for rows in stream.split(_LOGIT_ROWS):
            with self._rounding(len(self.network.layers), tail, activations, symmetric):
                block = self.network.logits(tail(rows))
            yield from block.cpu().numpy()

    def _embedded(self, batch: Batch, tables: Sequence[Stored]) -> Tensor:
        if not tables:
            return self._transform.stream(batch.hidden)
        rows = self.network.table.weight[batch.tokens].float()
        scale = batch.hidden.norm() / rows.norm()  # which some families multiply it by
        stored = torch.tensor(tables[0].read(batch.tokens.ravel().tolist()), device=rows.device)
        error = stored.view_as(rows) - self._transform.stream(rows)
        return self._transform.stream(batch.hidden) + scale * error

    def _rounding(self, index: int, part: Any, group: int | None, symmetric: bool) -> Any:
        linears = self.network.linears(index, part)
        return watching(linears, lambda _, x: round_inputs(x, group, symmetric))


def _groups(lengths: Sequence[int]) -> list[list[int]]:
    """Texts that run together, padded to the first. None is under two thirds of its length."""
    groups: list[list[int]] = []
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        if groups and 3 * lengths[n] >= 2 * lengths[groups[-1][0]]:
            groups[-1].append(n)
        else:
            groups.append([n])
    return groups
