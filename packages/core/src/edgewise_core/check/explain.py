"""Setting the file against its twin: the source, with the file's own weights in place."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from edgewise_core.check.builtin import LONG
from edgewise_core.check.inside import Inside, Question, Twin, UnreadableError
from edgewise_core.check.measure import Measurement, Scored, Source, rows_by_text, work_of
from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.results.grades import LIMITS
from edgewise_core.results.schema import Blame, Parts
from edgewise_core.source.backend import SourceBackend
from edgewise_core.workers.remote import RemoteModel

_FIRST_TOKENS, _TOKENS_RUN = 200, 1000
# Rounding to 4 bits leaves a cosine over 0.99, and to 2 bits over 0.9.
_ALIKE = 0.85
_UNLIKE = (
    "The file's weights are not the source's, rounded. Another tool has transformed them, as AWQ "
    "and rotations do, or they are another model's. So no matrix can be blamed."
)


@dataclasses.dataclass(frozen=True)
class Explanation:
    parts: Parts | None = None
    blame: Sequence[Blame] = ()
    notes: Sequence[str] = ()
    graph_is_wrong: bool | None = None
    """None if that was not tested."""


def explain(
    inside: Inside | None,
    source: Source,
    model: RemoteModel,
    measured: Measurement,
    *,
    blame: bool,
    late: bool,
) -> Explanation:
    """`late` says that the damage lies late in long texts."""
    if inside is None:
        return Explanation(notes=["This runtime cannot read its files' weights, to blame them."])
    # A few texts clear a sound graph. A fault is named only on the evidence of more.
    looks = [_TOKENS_RUN] if blame else [_FIRST_TOKENS, _TOKENS_RUN]
    try:
        for tokens in looks:
            chosen = _chosen(measured, tokens, late)
            twin, parts = _compare(inside, source, model, chosen, blame)
            if twin.likeness < _ALIKE or not _in_doubt(twin, parts):
                break
    except UnreadableError as error:
        return Explanation(notes=[str(error)])
    except EdgewiseError as error:  # the verdict stands without it
        return Explanation(notes=[f"The file's weights could not be set in the source. {error}"])
    if twin.likeness < _ALIKE or _too_far(parts):
        return Explanation(notes=[_UNLIKE])
    notes = []
    wrong = parts.residue > _allowed(parts) if _testable(twin) else None
    if twin.unread:
        notes.append(
            f"{len(twin.unread)} of the source's matrices, such as {twin.unread[0]}, were not "
            "found in the file. Their share is missing, and the graph is not tested."
        )
    total = sum(twin.shares.values())
    # A scale that one matrix gains and the next loses shows as two shares that cancel.
    if -sum(share for share in twin.shares.values() if share < 0) > max(total, 1e-4):
        return Explanation(parts, notes=[_UNLIKE], graph_is_wrong=wrong)
    if total > 0 and not 2 / 3 < total / max(twin.both, 1e-9) < 1.5 and twin.both > 0.002:
        notes.append("The damage is too large to be split exactly. Trust the shares' order only.")
    # The split is of these few texts. It is scaled to all that were measured.
    here = parts.measured
    scale = twin.both / total * measured.kl / here if total > 0 and here > 0 else 0
    shares = [Blame(name=name, kl=share * scale) for name, share in twin.shares.items()]
    return Explanation(parts, shares, notes, wrong)


def _compare(
    inside: Inside, source: Source, model: RemoteModel, chosen: Sequence[Scored], blame: bool
) -> tuple[Twin, Parts]:
    backend, texts = source.remote.backend, [one.encoded for one in chosen]
    assert isinstance(backend, SourceBackend)
    work = work_of([(one.sample, one.encoded) for one in chosen])
    (outcome,) = run_works(model, [work], as_reference=True, progress=False)
    model.unload()  # the twin needs its memory
    question = Question(
        backend.checkpoint,
        texts,
        [one.theirs["sketch"] for one in chosen],
        rows_by_text(work, outcome.rows["sketch"], texts),
        blame,
        source.remote.threads,
    )
    (twin,) = source.remote.call(inside.twin, [(question,)])
    kl = np.concatenate([one.kl for one in chosen])
    return twin, Parts(
        weights=twin.weights,
        activations=twin.activations,
        residue=twin.residue,
        measured=float(kl.mean()),
        tokens=len(kl),
    )


def _allowed(parts: Parts) -> float:
    """A sound file's residue. Rounding's noise cannot be repeated, but its size can."""
    return max(3 * parts.activations + 0.002, parts.measured / 4)


def _testable(twin: Twin) -> bool:
    # Where the rounding of activations is ruinous, which texts it ruins is a matter of chance.
    return not twin.unread and twin.activations < LIMITS["close"]


def _too_far(parts: Parts) -> bool:
    return parts.weights > 2 * parts.measured + 0.005


def _in_doubt(twin: Twin, parts: Parts) -> bool:
    return _too_far(parts) or (_testable(twin) and parts.residue > 2 / 3 * _allowed(parts))


def _chosen(measured: Measurement, tokens: int, late: bool) -> list[Scored]:
    """The first texts, those that collapsed, and the longest if the damage is late."""
    chosen, left = [], tokens
    longest = max(measured.whole, key=lambda one: one.encoded.scored[-1])
    fallen = measured.collapsed[:2]
    for one in measured.whole:
        needed = one.sample in fallen or (late and one is longest)
        if one.sample.kind == LONG:
            if needed or late:  # with the weight that it has in the mean
                chosen.append(one.every(0, max(1, 6 * len(one.ours) // tokens)))
        elif needed or left > 0:
            most = max(tokens, one.encoded.scored[0] + tokens // 4)
            chosen.append(one if needed else one.within(most))
            left -= chosen[-1].encoded.scored[-1]
    return chosen or [longest]
