"""Tasks' work as jobs for the workers, done through the journal."""

import contextlib
import dataclasses
import hashlib
import io
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from edgewise_core.engine import Facts
from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.batches import plan_batches
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.scoring.plan import Stem, plan
from edgewise_core.system import progress as meter
from edgewise_core.workers import host
from edgewise_core.workers.pool import JobError
from edgewise_core.workers.remote import RemoteModel
from edgewise_core.workers.rows import read_rows
from edgewise_core.workers.writing import Batch, Written, read_written


@dataclass(slots=True)
class _Job:
    work: Work
    args: tuple[Any, ...]
    """For `host.perform`."""
    owners: list[int]
    places: np.ndarray
    """Where its rows go among the task's, or which of the task's texts it makes."""
    tokens: int
    slots: int
    follows: bool
    """Whether it may reuse a prefix or a picture that its neighbour left in the worker."""
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = _digest(self.args)


def run_works(
    model: RemoteModel,
    works: Sequence[Work],
    *,
    as_reference: bool = False,
    reference: Sequence[Outcome] | None = None,
    progress: bool = True,
) -> list[Outcome]:
    """An outcome for each work. `reference` has the source's, from a call with `as_reference`."""
    facts, share = model.description.facts, model.share
    sources: Sequence[Outcome | None] = reference or [None for _ in works]
    planned = [
        (
            list(_scoring_jobs(work, facts, share, as_reference, source)),
            list(_writing_jobs(work, facts, share, as_reference, source)),
        )
        for work, source in zip(works, sources, strict=True)
    ]
    jobs = [job for scoring, writing in planned for job in scoring + writing]
    with contextlib.closing(Journal(model.notify)) as journal:
        payloads = _complete(model, jobs, journal, progress, as_reference)

    outcomes = []
    for work, (scoring, writing) in zip(works, planned, strict=True):
        written: dict[int, Written] = {}
        for job in writing:
            written.update(zip(job.places, read_written(payloads[job.digest]), strict=True))
            model.totals.batch = max(model.totals.batch, job.slots)
        outcome = Outcome(written=[written[index] for index in range(len(written))])
        for job in scoring:
            rows = read_rows(io.BytesIO(payloads[job.digest]))
            if not len(outcome.rows):
                outcome.rows = np.zeros(work.offsets()[-1], rows.dtype)
            outcome.rows[job.places] = rows
        if scoring:
            outcome.rows["token"] = np.concatenate([q.tokens[-q.scored :] for q in work.queries])
        outcomes.append(outcome)
    return outcomes


def _job(
    work: Work,
    owners: list[int],
    share: bool,
    call: tuple[Callable[..., bytes], *tuple[Any, ...]],
    places: np.ndarray,
    tokens: int,
    stem: Stem,
    slots: int = 1,
) -> _Job:
    shown = list(dict.fromkeys(one for owner in owners for one in work.shown[owner]))
    return _Job(work, (shown, share, *call), owners, places, tokens, slots, bool(stem or shown))


def _scoring_jobs(
    work: Work, facts: Facts, share: bool, as_reference: bool, reference: Outcome | None
) -> Iterable[_Job]:
    spans = list(pairwise(work.offsets()))
    for unit, members in plan(work.queries, facts, share=share):
        places = np.concatenate([np.arange(*spans[index]) for index in members])
        sketches = None if reference is None else reference.rows["sketch"][places]
        owners = [work.query_owners[index] for index in members]
        call = (host.score, unit, as_reference, sketches)
        yield _job(work, owners, share, call, places, len(unit.tokens), unit.stem)


def _writing_jobs(
    work: Work, facts: Facts, share: bool, as_reference: bool, reference: Outcome | None
) -> Iterable[_Job]:
    sources: list[np.ndarray | None] = [None for _ in work.completions]
    for index, written in enumerate(reference.written if reference else []):
        # As far as the model has room for it, and the same padding of its vocabulary.
        rows = written.rows[: work.completions[index].budget]
        sources[index] = rows[np.logical_and.accumulate(rows["token"] < facts.vocab_size)]
    # A worker's gallery holds the pictures of one request.
    together = not any(work.shown)
    planned = plan_batches(
        work.completions, facts, share=share, together=together, large=as_reference
    )
    for members, slots, stem, tokens in planned:
        asked = [work.completions[index] for index in members]
        batch = Batch(asked, [sources[index] for index in members], slots, stem)
        owners = [work.completion_owners[index] for index in members]
        call = (host.complete, batch, as_reference)
        yield _job(work, owners, share, call, np.array(members), tokens, stem, slots)


def _complete(
    model: RemoteModel, jobs: list[_Job], journal: Journal, progress: bool, as_reference: bool
) -> dict[bytes, bytes]:
    distinct = {job.digest: job for job in jobs}
    label = "Source" if as_reference else "Model"
    # Only one thread repeats bit for bit. How many more there are depends on free memory,
    # and must not cost a resumed run its work, nor anyone the source's float32 pass.
    single_thread = as_reference or model.threads == 1
    identity = _digest([model.content_hash, model.description.behaviour(), single_thread])

    def key(job: _Job, hardware: str, build: str) -> bytes:
        return hashlib.sha256(identity + f"{hardware} {build}".encode() + job.digest).digest()

    payloads = {
        digest: payload
        for platform in ([] if model.fresh else model.platforms())
        for digest, job in distinct.items()
        if (payload := journal.get(key(job, *platform))) is not None
    }
    model.totals.units += len(distinct)
    model.totals.resumed_units += len(payloads)
    if payloads and progress:
        model.notify(f"{label}: reusing {len(payloads)} of {len(distinct)} units of work.")
    todo = [job for digest, job in distinct.items() if digest not in payloads]
    if not todo:
        return payloads
    # The longest first, so that no worker is left with one while the others wait.
    if apart := not any(job.follows for job in todo):
        todo.sort(key=lambda job: -job.tokens)
    pool = model.start()
    pool.ready()
    started = time.perf_counter()
    total = sum(job.tokens for job in todo)
    style = {"desc": label, "unit": "tok", "unit_scale": True, "smoothing": 0.02}
    try:
        with meter.progress(total, model.notify if progress else None, **style) as advance:
            for index, reply in pool.map(host.perform, [job.args for job in todo], apart):
                model.files.check_not_overwritten()
                job = todo[index]
                payloads[job.digest] = reply.payload
                journal.put(key(job, reply.hardware, reply.build), reply.payload)
                for message in set(reply.notices) - model.totals.notices:
                    model.notify(message)
                model.totals.add(reply)
                advance(job.tokens)
    except JobError as error:
        raise _named(todo[error.index], error.cause) from error.cause
    finally:
        model.totals.seconds += time.perf_counter() - started
        while pool.losses:
            model.notify(pool.losses.pop(0))
    return payloads


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, default=_plain, sort_keys=True).encode()).digest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if callable(value):
        return value.__name__
    return [getattr(value, part.name) for part in dataclasses.fields(value) if part.compare]


def _named(job: _Job, cause: BaseException) -> EdgewiseError:
    work = job.work
    questions = sorted({work.instances[owner].doc_id or 0 for owner in job.owners})
    together = f"{work.task}, questions {', '.join(map(str, questions))}, which run together"
    kind = type(cause) if isinstance(cause, EdgewiseError) else EdgewiseError
    return kind(f"Stopped at {together if questions[1:] else work.name(job.owners[0])}. {cause}")
