"""Tasks' work as jobs for the workers, done through the journal."""

import contextlib
import dataclasses
import hashlib
import io
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from edgewise_core.engine import Facts
from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.scoring.plan import Request, group, plan
from edgewise_core.workers import host
from edgewise_core.workers.pool import JobError
from edgewise_core.workers.remote import Runner, code_hash


@dataclass(slots=True)
class _Job:
    work: Work
    args: tuple[Any, ...]
    """For `host.perform`."""
    owners: list[int]
    places: np.ndarray | int
    """Where its rows go among the task's, or which of the task's texts it makes."""
    tokens: int
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = _digest(self.args)


def run_works(
    runner: Runner,
    works: Sequence[Work],
    *,
    as_reference: bool = False,
    reference: Mapping[str, Outcome] | None = None,
    progress: bool = True,
) -> dict[str, Outcome]:
    facts, share = runner.description.facts, runner.share
    jobs: list[_Job] = []
    for work in works:
        source = reference[work.task] if reference else None
        jobs += _scoring_jobs(work, facts, share, as_reference, source)
        jobs += _generation_jobs(work, facts, share)
    with contextlib.closing(Journal(runner.notify)) as journal:
        payloads = _complete(runner, jobs, journal, progress, as_reference)

    outcomes = {w.task: Outcome(np.zeros(0, host.ROW), [""] * len(w.prompts)) for w in works}
    for job in jobs:
        outcome, payload = outcomes[job.work.task], payloads[job.digest]
        if isinstance(job.places, int):
            outcome.texts[job.places] = json.loads(payload)
            continue
        rows = np.load(io.BytesIO(payload), allow_pickle=False)
        if not len(outcome.rows):
            outcome.rows = np.zeros(job.work.offsets()[-1], rows.dtype)
        outcome.rows[job.places] = rows
    return outcomes


def _job(
    work: Work,
    owners: list[int],
    share: bool,
    call: tuple[Callable[..., bytes], *tuple[Any, ...]],
    places: np.ndarray | int,
    tokens: int,
) -> _Job:
    shown = list(dict.fromkeys(one for owner in owners for one in work.shown[owner]))
    return _Job(work, (shown, share, *call), owners, places, tokens)


def _scoring_jobs(
    work: Work, facts: Facts, share: bool, as_reference: bool, reference: Outcome | None
) -> Iterable[_Job]:
    spans = list(pairwise(work.offsets()))
    for unit, members in plan(work.requests, facts, share=share):
        places = np.concatenate([np.arange(*spans[index]) for index in members])
        sketches = None if reference is None else reference.rows["sketch"][places]
        owners = [work.request_owners[index] for index in members]
        call = (host.score, unit, as_reference, sketches)
        yield _job(work, owners, share, call, places, len(unit.tokens))


def _generation_jobs(work: Work, facts: Facts, share: bool) -> Iterable[_Job]:
    # Prompts share stems just as requests that score one more token do.
    stand_ins = [Request(np.pad(prompt.tokens, (0, 1)), 1) for prompt in work.prompts]
    for stem, members in group(stand_ins, facts):
        stem = stem if share else ()
        for index in members:
            prompt = work.prompts[index]
            tokens = len(prompt.tokens) - sum(map(len, stem)) + prompt.budget
            call = (host.continue_prompt, stem, prompt)
            yield _job(work, [work.prompt_owners[index]], share, call, index, tokens)


def _complete(
    runner: Runner, jobs: list[_Job], journal: Journal, progress: bool, as_reference: bool
) -> dict[bytes, bytes]:
    distinct = {job.digest: job for job in jobs}
    label = "Source" if as_reference else "Model"
    # Only one thread repeats bit for bit. How many more there are depends on free memory,
    # and must not cost a resumed run its work, nor anyone the source's float32 pass.
    single_thread = as_reference or runner.threads == 1
    model = [runner.content_hash, runner.description.behaviour()]
    identity = _digest([model, code_hash(runner.backend), single_thread])

    def key(job: _Job, hardware: str) -> bytes:
        return hashlib.sha256(identity + hardware.encode() + job.digest).digest()

    payloads = {
        digest: payload
        for hardware in ([] if runner.fresh else runner.hardware())
        for digest, job in distinct.items()
        if (payload := journal.get(key(job, hardware))) is not None
    }
    runner.totals.units += len(distinct)
    runner.totals.resumed_units += len(payloads)
    if payloads:
        runner.notify(f"{label}: reusing {len(payloads)} of {len(distinct)} units of work.")
    todo = [job for digest, job in distinct.items() if digest not in payloads]
    if not todo:
        return payloads
    pool = runner.start()
    with tqdm(
        desc=label,
        total=sum(job.tokens for job in todo),
        unit="tok",
        unit_scale=True,
        smoothing=0.02,
        leave=False,
        disable=not progress,
        **({} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}),
    ) as bar:
        try:
            for index, reply in pool.map(host.perform, [job.args for job in todo]):
                job = todo[index]
                payloads[job.digest] = reply.payload
                journal.put(key(job, reply.hardware), reply.payload)
                for message in set(reply.notices) - runner.totals.notices:
                    runner.notify(message)
                runner.totals.add(reply)
                bar.update(job.tokens)
        except JobError as error:
            raise _named(todo[error.index], error.cause) from error.cause
        finally:
            bar.close()
            while pool.losses:
                runner.notify(pool.losses.pop(0))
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
