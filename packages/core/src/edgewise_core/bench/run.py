"""One benchmark, from the options to the results."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgewise_core.backend import Backend
from edgewise_core.bench import timing
from edgewise_core.bench.timing import Measured
from edgewise_core.engine import Facts
from edgewise_core.errors import EdgewiseError, Notify, UsageError
from edgewise_core.results import schema
from edgewise_core.system import machine
from edgewise_core.workers.process import LinkLostError, WorkerDiedError
from edgewise_core.workers.remote import RemoteModel

PROMPT_TOKENS = (128, 512, 1024)
NEW_TOKENS = 32
# The fast cores of a phone, and what MNN's exports ask for.
THREADS = 4
_MB = 2**20


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is left out is chosen to suit the model and the machine."""

    prompt_tokens: Sequence[int] = ()
    threads: Sequence[int] = ()
    new_tokens: int | None = None
    repeats: int | None = None
    on: str | None = None


def bench(backend: Backend, plan: Plan, notify: Notify) -> schema.Results:
    started = time.perf_counter()
    model = RemoteModel(backend, workers=1, threads=1, on=plan.on, notify=notify)
    with contextlib.closing(model):
        # This loads and checks the model, and waits until its files have been hashed.
        ran = schema.Ran(**model.summary())
        model.unload()
        lengths, new = shapes(plan, model.description.facts)
        counts = sorted(set(plan.threads)) or [min(THREADS, model.once(machine.cores))]
        rows = _rows(model, lengths, counts, new, plan.repeats, ran.notices)
        model.files.check_same()
    ran.threads, ran.sharing = max(counts), "none"
    load = statistics.median(row.load_seconds or 0 for row in rows)
    seconds = schema.Seconds(load=load, total=time.perf_counter() - started)
    return schema.Results(edgewise=schema.About(model=ran, seconds=seconds, bench=rows))


def shapes(plan: Plan, facts: Facts) -> tuple[list[int], int]:
    """The prompts' lengths, and how many tokens to decode after the first."""
    context = facts.context_length or 2**30
    # Without a cache, each step costs as much as the prompt.
    new = plan.new_tokens or max(1, min(NEW_TOKENS if facts.cached else 2, context // 4))
    room = context - new - 1
    if (longest := max(plan.prompt_tokens, default=1)) > room:
        raise UsageError(
            f"A prompt of {longest} tokens and the {new + 1} after it do not fit the model's "
            f"context of {context}. Lower --prompt-tokens or --new-tokens."
        )
    # Powers of two, so that models of different contexts have rows in common.
    usual = [min(length, 1 << room.bit_length() - 1) for length in PROMPT_TOKENS]
    return sorted(set(plan.prompt_tokens or usual)), new


def _rows(
    model: RemoteModel,
    lengths: list[int],
    counts: list[int],
    new: int,
    repeats: int | None,
    notices: list[str],
    own: bool = True,
) -> list[schema.Timing]:
    rows = []
    # The longest first: it is the likeliest to fail.
    for length in reversed(lengths):
        for threads in counts:
            model.notify(f"Timing {length} + {new} tokens on {threads} thread{'s' * (threads > 1)}")
            job = (timing.measure, model.backend, own, threads, length, new, repeats)
            try:
                # A process for each row, since memory never goes back to where it was.
                measured, why_not = model.once(*job, threads=threads)
            except LinkLostError as lost:
                raise EdgewiseError(
                    f"The worker {lost} again. Check the link and run again."
                ) from None
            except WorkerDiedError as death:
                measured, why_not = None, f"the worker with {length} tokens {death}"
                if not (own and hasattr(model.backend, "bare")):
                    raise EdgewiseError(
                        f"Timing failed: {why_not}. Try a shorter prompt."
                    ) from None
            if measured is None:
                notices.append(f"Edgewise's loop was timed instead of the runtime's: {why_not}.")
                return _rows(model, lengths, counts, new, repeats, notices, own=False)
            rows.append(summarise(measured, length, threads))
    return sorted(rows, key=lambda row: (row.threads, row.prompt_tokens))


def summarise(measured: Measured, length: int, threads: int) -> schema.Timing:
    laps = measured.laps
    samples = {
        "first_token_seconds": [lap.first_token_seconds for lap in laps],
        "prefill_tokens_per_s": [length / lap.first_token_seconds for lap in laps],
        "decode_tokens_per_s": [lap.decoded / lap.decode_seconds for lap in laps],
        "peak_memory_mb": [peak / _MB for peak in measured.peaks],
    }
    medians = {key: statistics.median(values) for key, values in samples.items()}
    # Others may have half of the idle processors: they still take memory's bandwidth.
    spare = max(0, measured.processors - threads)
    return schema.Timing(
        prompt_tokens=length,
        threads=threads,
        first_token_seconds=medians["first_token_seconds"],
        prefill_tokens_per_s=medians["prefill_tokens_per_s"],
        decode_tokens_per_s=medians["decode_tokens_per_s"],
        peak_memory_mb=medians["peak_memory_mb"],
        spread={key: _spread(values) for key, values in samples.items()},
        new_tokens=statistics.median_low(lap.decoded for lap in laps),
        repeats=len(laps),
        loop=measured.loop,
        load_seconds=measured.load_seconds,
        cold=measured.cold,
        memory_before_load_mb=measured.memory_before / _MB,
        processors=measured.processors,
        other_load=measured.others,
        busy=measured.others > 0.2 + spare / 2,
    )


def _spread(values: list[float]) -> tuple[float, float]:
    """The range, less the highest and the lowest tenth."""
    return (
        float(np.quantile(values, 0.1, method="lower")),
        float(np.quantile(values, 0.9, method="higher")),
    )
