"""How far a model is from its source, task by task: the `reference` key of the results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.results import schema
from edgewise_core.results.statistics import collapsed, differences, mean_interval
from edgewise_core.scoring.plan import Ids
from edgewise_core.system.text import from_a_word, to_a_word
from edgewise_core.tokenizer import Tokenizer

_EXAMPLES, _TOKENS_SHOWN, _CONTEXT_SHOWN = 5, 48, 64


class Stretch(NamedTuple):
    """Tokens in a row that both models predicted, as `ROW`s."""

    context: Ids
    ours: np.ndarray
    theirs: np.ndarray


@dataclass(frozen=True)
class Paired:
    """One task, as the model and its source did it."""

    work: Work
    ours: Outcome
    theirs: Outcome
    source_answers: Sequence[Any]

    def texts(self) -> dict[Any, list[Stretch]]:
        """By question: tokens of one text are not independent of each other."""
        texts: dict[Any, list[Stretch]] = {}
        for owner, stretch in self._stretches():
            texts.setdefault(self.work.instances[owner].doc_id, []).append(stretch)
        return texts

    def _stretches(self) -> Iterator[tuple[int, Stretch]]:
        work, ours, theirs = self.work, self.ours, self.theirs
        spans = (slice(*ends) for ends in pairwise(work.offsets()))
        for owner, query, span in zip(work.query_owners, work.queries, spans, strict=True):
            yield owner, Stretch(query.tokens[: -query.scored], ours.rows[span], theirs.rows[span])
        for owner, asked, a, b in zip(
            work.completion_owners, work.completions, ours.written, theirs.written, strict=True
        ):
            if len(a.rows):
                yield owner, Stretch(asked.tokens, a.rows, b.rows[: len(a.rows)])


def assess(
    results: schema.Results, source: schema.Results, tasks: Sequence[Paired], tokenizer: Tokenizer
) -> dict[str, schema.Comparison]:
    by_name = {task.work.task: task for task in tasks}
    texts = {name: task.texts() for name, task in by_name.items()}
    changed = {name: _changed(task) for name, task in by_name.items()}
    assessed = {}
    for name in results.results:
        if name not in by_name and not results.metrics(name):
            continue
        members = results.members(name)
        metrics = differences(results, source, name)
        flips = (
            (one.to_wrong or 0) + (one.to_right or 0)
            for one in metrics.values()
            if one.to_wrong is not None
        )
        assessed[name] = entry = schema.Comparison(
            metrics=metrics,
            flipped=next(flips, 0),
            changed=sum(changed[member] for member in members),
            **distance([text for member in members for text in texts[member].values()]),
        )
        if name in by_name and texts[name]:
            means = {doc_id: _mean_kl(text) for doc_id, text in texts[name].items()}
            worst = sorted(means, key=means.__getitem__, reverse=True)[:_EXAMPLES]
            entry.worst = [_example(n, means[n], texts[name][n], tokenizer) for n in worst]
        if name in by_name and by_name[name].work.completions:
            entry.generation = _partings(by_name[name])
    return assessed


def distance(texts: Sequence[Sequence[Stretch]]) -> dict[str, Any]:
    """The fields of a `schema.Comparison` that come from the rows."""
    if not texts:
        return {"positions": 0, **dict.fromkeys(["kl", "kl_p99", "kl_max", "top1", "ppl_ratio"])}
    stretches = [stretch for text in texts for stretch in text]

    def column(side: str, name: str) -> np.ndarray:
        return np.concatenate([getattr(stretch, side)[name] for stretch in stretches])

    kl = column("ours", "kl").astype(float)
    sizes = np.array([sum(len(stretch.ours) for stretch in text) for text in texts])
    sums = np.add.reduceat(kl, sizes.cumsum() - sizes)
    fallen = collapsed(sums / sizes)
    lost = float((column("theirs", "logprob") - column("ours", "logprob")).mean())
    edges = schema.KL_EDGES
    return {
        "positions": len(kl),
        "kl": float(kl.mean()),
        "kl_interval": mean_interval(sums, sizes),
        "kl_p99": float(np.percentile(kl, 99)),
        "kl_max": float(kl.max()),
        "top1": float((column("ours", "best") == column("theirs", "best")).mean()),
        "ppl_ratio": math.exp(np.clip(lost, -700, 700)),
        "kl_histogram": np.histogram(kl.clip(edges[0], edges[-1]), edges)[0].tolist(),
        "collapsed": schema.Collapsed(
            count=int(fallen.sum()),
            texts=len(texts),
            kl=float(sums[fallen].sum() / sizes[fallen].sum()) if fallen.any() else None,
            kl_of_rest=None if fallen.all() else float(sums[~fallen].sum() / sizes[~fallen].sum()),
        ),
    }


def _mean_kl(text: Sequence[Stretch]) -> float:
    return float(np.concatenate([stretch.ours["kl"] for stretch in text]).mean())


def _changed(task: Paired) -> int:
    """Questions with another likeliest choice or another text, whether right or wrong."""

    def picks(given: Sequence[Any]) -> list[Any]:
        answers: dict[int | None, list[Any]] = {}
        for instance, answer in zip(task.work.instances, given, strict=True):
            if instance.request_type != "loglikelihood_rolling":
                answers.setdefault(instance.doc_id, []).append(answer)
        return [
            int(np.argmax([answer[0] for answer in own]))
            if all(isinstance(answer, tuple) for answer in own)
            else [answer for answer in own if isinstance(answer, str)]
            for own in answers.values()
        ]

    ours, theirs = picks(task.work.answers(task.ours)), picks(task.source_answers)
    return sum(a != b for a, b in zip(ours, theirs, strict=True))


def _example(
    doc_id: Any, mean: float, text: Sequence[Stretch], tokenizer: Tokenizer
) -> schema.Damaged:
    """A question, shown around its worst token."""
    stretch = max(text, key=lambda one: one.ours["kl"].max())
    skipped = max(0, int(stretch.ours["kl"].argmax()) - _TOKENS_SHOWN // 2)
    before = np.concatenate([stretch.context, stretch.ours["token"][:skipped]])[-_CONTEXT_SHOWN:]
    context = [token for token in before.tolist() if token >= 0]  # the others are pictures
    pieces, worst = [], 0.0
    pending: list[int] = []
    # After another token, so that a leading space is kept.
    last = tokenizer.decode(context[-1:], special=True)
    for row in stretch.ours[skipped : skipped + _TOKENS_SHOWN]:
        pending, worst = [*pending, int(row["token"])], max(worst, float(row["kl"]))
        piece = tokenizer.decode([*context[-1:], *pending], special=True)
        if not piece.endswith("\ufffd") or len(pending) > 3:
            pieces.append((piece[len(commonprefix([last, piece])) :], worst))
            pending, worst = [], 0.0
    shown = tokenizer.decode(context, special=True)
    if len(stretch.context) + skipped > _CONTEXT_SHOWN:
        shown = from_a_word(shown)
    if skipped + _TOKENS_SHOWN < len(stretch.ours):  # its last word may go on
        starts = [n for n, (piece, _) in enumerate(pieces) if piece[:1].isspace()]
        pieces = pieces[: starts[-1]] if starts and len(pieces) - starts[-1] < 8 else pieces
    return schema.Damaged(doc_id=doc_id, kl=mean, context=shown, tokens=pieces)


def _partings(task: Paired) -> schema.Generation:
    work = task.work
    parted = sorted(
        (len(commonprefix([a.text, b.text])), work.instances[owner].doc_id, a.text, b.text)
        for owner, a, b in zip(
            work.completion_owners, task.ours.written, task.theirs.written, strict=True
        )
        if a.text != b.text
    )
    return schema.Generation(
        texts=len(work.completions),
        identical=len(work.completions) - len(parted),
        median_parting=float(np.median([at for at, *_ in parted])) if parted else None,
        source_unfinished=task.theirs.unfinished,
        earliest=[
            schema.Parted(
                doc_id=doc_id,
                character=at,
                shared=from_a_word(text[at - 120 : at]) if at > 120 else text[:at],
                model=_start(text[at:]),
                reference=_start(other[at:]),
            )
            for at, doc_id, text, other in parted[:_EXAMPLES]
        ],
    )


def _start(text: str) -> str:
    return to_a_word(text[:120]) if len(text) > 120 else text
