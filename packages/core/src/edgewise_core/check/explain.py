"""Setting the file against its twin: the source, with the file's own weights in place."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from edgewise_core.check.builtin import LONG
from edgewise_core.check.inside import Inside, Question, Twin, UnreadableError
from edgewise_core.check.measure import Measurement, Scored, Source, rows_by_text, work_of
from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.work import Outcome
from edgewise_core.results.grades import LIMITS
from edgewise_core.results.schema import Blame, Parts
from edgewise_core.scoring.sketch import SKETCH
from edgewise_core.source.backend import SourceBackend
from edgewise_core.workers.remote import RemoteModel

_TOKENS_RUN = 1000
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
    graph_is_wrong: bool = False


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
    backend, chosen = source.remote.backend, _chosen(measured, late)
    assert isinstance(backend, SourceBackend)
    texts, sketches = [one.encoded for one in chosen], [one.theirs["sketch"] for one in chosen]
    question = Question(backend.checkpoint, texts, sketches, blame, source.remote.threads)
    try:
        (twin,) = source.remote.call(inside.twin, [(question,)])
    except UnreadableError as error:
        return Explanation(notes=[str(error)])
    except EdgewiseError as error:  # the verdict stands without it
        return Explanation(notes=[f"The file's weights could not be set in the source. {error}"])
    here = float(np.concatenate([one.kl for one in chosen]).mean())
    if twin.likeness < _ALIKE or twin.weights > 2 * here + 0.005:
        return Explanation(notes=[_UNLIKE])
    parts = Parts(
        weights=twin.weights,
        activations=twin.activations,
        residue=_from_twin(model, chosen, twin),
        measured=here,
        tokens=sum(len(one.ours) for one in chosen),
    )
    notes = []
    # Rounding's noise cannot be repeated, but its size can.
    wrong = not twin.unread and parts.residue > max(3 * parts.activations + 0.002, here / 4)
    # Where it is ruinous by itself, which texts it ruins is a matter of chance.
    wrong &= parts.activations < LIMITS["close"]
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
    scale = twin.both / total * measured.kl / here if total > 0 and here > 0 else 0
    shares = [Blame(name=name, kl=share * scale) for name, share in twin.shares.items()]
    return Explanation(parts, shares, notes, wrong)


def _chosen(measured: Measurement, late: bool) -> list[Scored]:
    """The first texts, those that collapsed, and the longest if the damage is late."""
    chosen, left = [], _TOKENS_RUN
    longest = max(measured.whole, key=lambda one: one.encoded.scored[-1])
    fallen = measured.collapsed[:2]
    for one in measured.whole:
        if one.sample.kind == LONG:
            if late or one.sample in fallen:  # with the weight that it has in the mean
                chosen.append(one.every(0, max(1, 6 * len(one.ours) // _TOKENS_RUN)))
        elif left > 0 or one.sample in fallen or (late and one is longest):
            chosen.append(one)
            left -= one.encoded.scored[-1]
    return chosen or [longest]


def _from_twin(model: RemoteModel, chosen: Sequence[Scored], twin: Twin) -> float:
    """The file's mean KL from it."""
    texts = [one.encoded for one in chosen]
    work = work_of([(one.sample, one.encoded) for one in chosen])
    rows = np.zeros(work.offsets()[-1], [("sketch", SKETCH)])
    places = np.concatenate(rows_by_text(work, np.arange(len(rows)), texts))
    rows["sketch"][places] = np.concatenate(twin.sketches)
    (outcome,) = run_works(model, [work], reference=[Outcome(rows)], progress=False)
    return float(outcome.rows["kl"][places].mean())
