"""The source with a file's own weights in place, which the file should equal."""

import copy
import statistics
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgewise_core.check.inside import Question, Twin, UnreadableError
from edgewise_core.logits import log_normaliser
from edgewise_core.scoring.sketch import sketch, sketched_kl
from edgewise_quant.blame import Blame, Errors, Rounding
from edgewise_quant.gptq import round_inputs
from edgewise_quant.head import Head
from edgewise_quant.matching import Matcher, Stored, cosine, held
from edgewise_quant.network import Batch, Network, torch_settings, watching
from edgewise_quant.target import HEAD, TABLE
from edgewise_quant.transform import Transform

# Of one block of logits. A few are held at once, and the head is read again for each.
_LOGIT_BYTES = 64 * 2**20
Streams = list[Tensor]
"""The residual stream of each batch."""


def twin(
    question: Question,
    matrices: Sequence[Stored],
    tables: Sequence[Stored],
    *,
    record: Mapping[str, Any] | None,
    activations: int | None,
    symmetric: bool = False,
) -> Twin:
    """The embedding table is among `tables`. `record` is the export's `Quantised.record`, if it has
    one. `activations` is as in `Target`, and `symmetric` says that they are rounded about 0."""
    if not matrices:
        raise UnreadableError("No matrix of this file is in a form that can be read, or blamed.")

    def rounding(x: Tensor) -> Tensor:
        return round_inputs(x, activations, symmetric)

    with torch_settings():
        network = Network(question.source, question.threads)
        parts = _Parts(network, Transform.of_record(record, len(network.layers)), matrices)
        return _Run(question, parts, None if activations is None else rounding).twin(tables)


class _Parts:
    """The source's, each beside the file's matrices. The last is all that lies between the layers
    and the head."""

    def __init__(self, network: Network, transform: Transform, matrices: Sequence[Stored]) -> None:
        self.network, self.transform, config = network, transform, network.config
        self.count = len(network.layers) + 1
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._matcher = Matcher(matrices, size)
        self._found: dict[int, dict[str, Stored]] = {}
        self.cosines: list[float] = []
        self.unread: list[str] = []

    def source(self, index: int) -> tuple[Any, Errors]:
        """A float32 copy, and what the file adds to each of its matrices. Ask in order at first."""
        network, last = self.network, index == self.count - 1
        part = self._tail()[:-1] if last else self.transform.apply(index, network.part(index))
        linears = network.linears(index, part)
        sources = {name: linear.weight.numpy() for name, linear in linears.items()}
        if new := index not in self._found:
            found = self._found[index] = self._matcher.match(
                {n: held(v) for n, v in sources.items()}
            )
            # Experts lie together in one tensor.
            stacks = [n for n, w in part.named_parameters() if w.ndim > 2 and min(w.shape) > 1]
            self.unread += [name for name in sources if name not in found]
            self.unread += [f"model.layers.{index}.{name}" for name in stacks]
        errors = {}
        for name, stored in self._found[index].items():
            values = stored.read(slice(None))
            self.cosines += [cosine(values, sources[name])] if new else []
            errors[name] = linears[name], torch.from_numpy(values - sources[name])
        return part, errors

    def head(self) -> Head:
        head = Head(self.network.head, self._tail()[-1].weight)
        if not (found := self._matcher.match({HEAD: head.stored})):
            self.unread.append(HEAD)
        head.file = found.get(HEAD)
        return head

    def _tail(self) -> Any:
        """With the identity for a head, which the transform turns into what it does to each row."""
        width = self.network.head.in_features
        rows = nn.Linear(width, width, bias=False, device="meta")
        rows.weight = nn.Parameter(torch.eye(width), requires_grad=False)
        tail = OrderedDict([("norm", copy.deepcopy(self.network.norm)), (HEAD, rows)])
        return self.transform.apply(self.count - 1, nn.Sequential(tail))


class _Run:
    """The texts go through as they are, with each matrix's input rounded, and for blame half way
    from the source. One part is in float32 at a time, and the head never is."""

    def __init__(self, question: Question, parts: _Parts, rounding: Rounding | None) -> None:
        self._question, self._parts, self._rounding = question, parts, rounding
        self._network, texts = parts.network, question.texts
        groups = _groups([text.scored[-1] for text in texts])
        self._batches: list[Batch] = []
        starts, done = dict[int, int](), 0
        for group in groups:
            length = texts[group[0]].scored[-1]
            ids = [[*texts[n].ids, *[0] * length][:length] for n in group]
            self._batches.append(self._network.batch(torch.tensor(ids)))
            starts |= {n: done + row * length for row, n in enumerate(group)}
            done += len(group) * length
        places = [starts[n] + place - 1 for n, text in enumerate(texts) for place in text.scored]
        self._scored = torch.tensor(places)
        """Where each scored token is predicted, among the rows of all batches."""
        self._blame = Blame(self._batches, rounding) if question.blame else None

    def twin(self, tables: Sequence[Stored]) -> Twin:
        parts, blame = self._parts, self._blame
        fitting = [table for table in tables if table[:2] == self._network.table.weight.shape]
        parts.unread += [TABLE] * (not fitting)
        first = [parts.transform.stream(batch.hidden) for batch in self._batches]
        moved = [self._table_error(batch, fitting[:1]) for batch in self._batches]
        plain = rounded = [x + error for x, error in zip(first, moved, strict=True)]
        halfway = [x + error / 2 for x, error in zip(first, moved, strict=True)]
        for index in range(parts.count):
            part, errors = parts.source(index)
            if blame:
                halfway = blame.forward(index, part, errors, halfway)
            for linear, error in errors.values():
                linear.weight.add_(error, alpha=0.5 if blame else 1)
            plain = self._through(index, part, plain)
            rounded = self._rounded(index, part, rounded) or plain
            del part, errors
        distances, gradient = self._at_head(parts.head(), plain, rounded, halfway)
        shares = {}
        if blame:
            at_table = blame.backward(parts.source, gradient)
            if fitting:
                blame.add(TABLE, sum(map(Tensor.sum, map(Tensor.mul, at_table, moved))))
            shares = blame.per_token(len(self._scored))
        weights, activations, both, residue = np.mean(distances, axis=0).tolist()
        return Twin(
            weights=weights,
            activations=activations,
            both=both,
            residue=residue,
            likeness=statistics.median(parts.cosines or [0]),
            unread=parts.unread,
            shares=shares,
        )

    def _through(self, index: int, part: Any, streams: Streams) -> Streams:
        return [batch.run(index, part, x) for batch, x in zip(self._batches, streams, strict=True)]

    def _rounded(self, index: int, part: Any, streams: Streams) -> Streams:
        if not (rounding := self._rounding):
            return []
        with watching(self._network.linears(index, part), lambda _, x: rounding(x)):
            return self._through(index, part, streams)

    def _at_head(
        self, head: Head, plain: Streams, rounded: Streams, halfway: Streams
    ) -> tuple[list[list[float]], Streams]:
        """Each token's distances, and for blame the gradient at `halfway`."""
        question, blame, rounding = self._question, self._blame, self._rounding
        theirs, files = np.concatenate(question.sources), np.concatenate(question.files)
        exact, rough, half = (
            torch.cat([x.flatten(0, 1) for x in streams]) for streams in (plain, rounded, halfway)
        )
        distances, gradient = list[list[float]](), torch.zeros_like(half)
        step = max(1, _LOGIT_BYTES // (4 * head.stored.rows))
        for start in range(0, len(self._scored), step):
            rows, own = self._scored[start : start + step], slice(start, start + step)
            inputs = [exact[rows], *([rounding(rough[rows])] if rounding else [])]
            logits = self._network.logits(head.of_file(torch.cat(inputs))).numpy()
            distances += _distances(theirs[own], files[own], logits)
            del logits
            if blame:
                gradient[rows] = blame.at_head(head, self._network.logits, half[rows], theirs[own])
        pieces = gradient.split([x.shape[0] * x.shape[1] for x in halfway])
        return distances, [piece.view_as(x) for piece, x in zip(pieces, halfway, strict=True)]

    def _table_error(self, batch: Batch, tables: Sequence[Stored]) -> Tensor:
        if not tables:
            return torch.zeros_like(batch.hidden)
        rows = self._network.table.weight[batch.tokens].float()
        scale = batch.hidden.norm() / rows.norm()  # which some families multiply it by
        stored = torch.tensor(tables[0].read(batch.tokens.ravel().tolist()))
        return scale * (stored.view_as(rows) - self._parts.transform.stream(rows))


def _distances(sources: np.ndarray, files: np.ndarray, logits: np.ndarray) -> Iterator[list[float]]:
    """In the order of `Twin`'s. The twin's rows are the first, and those with rounding the last."""
    count = len(sources)
    for source, file, row, other in zip(sources, files, logits, logits[-count:], strict=False):
        plain, rounded = (row, log_normaliser(row)[0]), (other, log_normaliser(other)[0])
        yield [
            sketched_kl(source, *plain),
            sketched_kl(sketch(*rounded), *plain),
            sketched_kl(source, *rounded),
            sketched_kl(file, *plain),
        ]


def _groups(lengths: Sequence[int]) -> list[list[int]]:
    """Texts that run together, padded to the first. None is under two thirds of its length."""
    groups: list[list[int]] = []
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        if groups and 3 * lengths[n] >= 2 * lengths[groups[-1][0]]:
            groups[-1].append(n)
        else:
            groups.append([n])
    return groups
