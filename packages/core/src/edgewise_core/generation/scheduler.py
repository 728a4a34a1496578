"""A fixed number of slots, each refilled the moment its sequence ends."""

from collections.abc import Callable, Generator, Iterable, Iterator
from operator import attrgetter
from typing import Any, cast

from edgewise_core.errors import UsageError
from edgewise_core.generation.inputs import as_array, token_ids, whole_number
from edgewise_core.generation.sequence import Job, Request, Result
from edgewise_core.tokenizer import Tokenizer

Step = Callable[[list[Job], list[Job]], Any]
"""`step(jobs, new)` advances every running job by one token.

`jobs` is in slot order; `new` holds those of them that have just taken a slot. The answer follows
the order of `jobs`: token ids [len(jobs)], or logits [len(jobs), vocab] for the jobs' samplers,
as a list, an array or a tensor. The lists and the jobs must not be changed.
"""

Results = Generator[Result, None, None]


def run(
    step: Step, requests: Iterable[Request], *, slots: int, tokenizer: Tokenizer | None = None
) -> list[Result]:
    """Every result, in input order. Any exception carries those so far as `error.finished`."""
    return collect(stream(step, requests, slots=slots, tokenizer=tokenizer))


def stream(
    step: Step,
    requests: Iterable[Request],
    *,
    slots: int,
    tokenizer: Tokenizer | None = None,
    ordered: bool = False,
) -> Results:
    """Yield results as they finish, or with `ordered` in input order.

    A request is read only when a slot is free. If reading one fails, those before it are
    completed and yielded before the error is raised.
    """
    results = cast(Results, schedule(step, requests, whole_number("slots", slots, 1), tokenizer))
    return in_order(results) if ordered else results


def collect(results: Iterable[Result]) -> list[Result]:
    finished: list[Result] = []
    try:
        finished.extend(results)
    except BaseException as error:
        # The caller's own exception keeps its type, so that existing handlers still catch it.
        vars(error)["finished"] = finished
        if finished:
            error.add_note(f"{len(finished)} finished results are in this exception's `finished`.")
        raise
    finally:
        finished.sort(key=attrgetter("index"))
    return finished


def in_order(results: Iterable[Result]) -> Results:
    """Sort a stream by index. Results held back when it fails are yielded first, with gaps."""
    held: dict[int, Result] = {}
    due = 0
    source = iter(results)
    while True:
        try:
            result = next(source)
        except StopIteration:
            return
        except BaseException:
            yield from (held[index] for index in sorted(held))
            raise
        held[result.index] = result
        while due in held:
            yield held.pop(due)
            due += 1


def schedule(
    step: Step,
    requests: Iterable[Request],
    slots: int,
    tokenizer: Tokenizer | None,
    *,
    live: bool = False,
) -> Generator[Result | Job, None, None]:
    """The one token loop. With `live` it also yields each job that has just taken a token.

    The caller may end such a job, by setting its `finish_reason`.
    """
    waiting: Iterator[tuple[int, Request]] | None = enumerate(requests)
    failure: Exception | None = None
    jobs: list[Job] = []
    ended: list[Job] = []
    vacant: Iterable[int] = range(slots)
    samples = False
    while True:
        new: list[Job] = []
        for slot in vacant:
            while waiting is not None:
                try:
                    entry = next(waiting, None)
                    job = None if entry is None else Job(entry[1], entry[0], slot, tokenizer)
                except Exception as error:
                    job, failure = None, error
                if job is None:
                    waiting = None
                elif job.finish_reason:
                    yield job.result()
                else:
                    # While requests wait, every slot is taken: a job's place is its slot.
                    jobs[slot : slot + 1] = (job,)
                    new.append(job)
                    samples = samples or not job.greedy
                    break
            else:
                break
        if len(new) < len(ended):
            jobs = [job for job in jobs if not job.finish_reason]
        if not jobs:
            break
        try:
            while not (ended := _advance(jobs, step(jobs, new), samples)) and not live:
                new = []
        except BaseException:
            yield from (job.result() for job in jobs if job.finish_reason)
            raise
        if live:
            yield from jobs
            ended = [job for job in jobs if job.finish_reason]
        for job in ended:
            yield job.result()
        vacant = [job.slot for job in ended]
    if failure is not None:
        raise failure


def _advance(jobs: list[Job], answer: Any, samples: bool) -> list[Job]:
    """Give each job its token, and return those that ended."""
    if type(answer) is not list or len(answer) != len(jobs) or type(answer[0]) is not int:
        answer = as_array(answer)
        if answer.ndim == 2 and len(answer) == len(jobs) and answer.dtype.kind == "f":
            rows = zip(jobs, answer, strict=True)
            return [job for job, row in rows if job.push(job.sampler(row))]
        answer = token_ids(answer, len(jobs)).tolist()
    if samples and not all(job.greedy for job in jobs):
        raise UsageError("A request has a sampler, so the step must return logits, not token ids.")
    return [job for job, token in zip(jobs, answer, strict=True) if job.push(token)]
