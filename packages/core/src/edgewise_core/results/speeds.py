"""A benchmark's rows as a table, and what casts doubt on them."""

from collections.abc import Sequence

from edgewise_core.results.schema import Results, Timing
from edgewise_core.results.summary import Table, describe_run

RATES = {"prefill_tokens_per_s": "Prefill", "decode_tokens_per_s": "Decode"}
FIGURES = {
    "first_token_seconds": "First token s",
    "prefill_tokens_per_s": "Prefill tok/s",
    "decode_tokens_per_s": "Decode tok/s",
    "peak_memory_mb": "Peak MiB",
}
_UNSTEADY = 0.25


def spread(row: Timing, key: str) -> tuple[float, float]:
    return row.spread.get(key) or (getattr(row, key),) * 2


def width(row: Timing, key: str) -> float:
    """The spread, as a share of the median."""
    low, high = spread(row, key)
    return (high - low) / median if (median := getattr(row, key)) else 0.0


def short(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def cells(row: Timing) -> list[str]:
    return [
        short(getattr(row, key)) + (f" ±{50 * width(row, key):2.0f}%" if row.spread else "")
        for key in FIGURES
    ]


def by_shape(results: Results) -> dict[tuple[int, int], Timing]:
    return {(row.threads, row.prompt_tokens): row for row in results.edgewise.bench}


def machine(results: Results) -> tuple[str, list[str]]:
    """Speeds can be compared only where this is the same."""
    model = results.edgewise.bench_model or results.edgewise.model
    return model.processor, model.hardware


def place(row: Timing) -> str:
    return f"{row.prompt_tokens} tokens on {row.threads} thread{'s' * (row.threads != 1)}"


def doubts(rows: Sequence[Timing]) -> list[str]:
    found = []
    if busy := [row for row in rows if row.busy]:
        worst = max(busy, key=lambda row: row.other_load or 0)
        found.append(
            "The machine was too busy for these figures to mean much: other programs took "
            f"{worst.other_load or 0:.1f} of its {worst.processors} processors at {place(worst)}. "
            "Run again when it is quiet."
        )
    elif shaky := [row for row in rows if any(width(row, key) > _UNSTEADY for key in RATES)]:
        found.append(
            f"The repeats differ by more than {_UNSTEADY:.0%} at {place(shaky[0])}, so the machine "
            "was busy or changed its clock rate. Run again when it is quiet and cool."
        )
    if crowded := [row for row in rows if row.threads > (row.processors or row.threads)]:
        found.append(
            f"The machine has {crowded[0].processors} processors, so {crowded[0].threads} threads "
            "waited for each other."
        )
    return found


def table(results: Results) -> Table:
    rows = results.edgewise.bench
    return Table(
        ["Threads", "Prompt", *FIGURES.values(), "Repeats"],
        [[row.threads, row.prompt_tokens, *cells(row), row.repeats or ""] for row in rows],
        text_columns=0,
    )


def summary(results: Results) -> str:
    ours, rows = results.edgewise, results.edgewise.bench
    first, loads = rows[0], sorted(row.load_seconds or 0 for row in rows)
    assert ours.seconds is not None
    ends = f" ({short(loads[0])} to {short(loads[-1])})" if len(loads) > 1 else ""
    return "\n".join(
        [
            str(table(results)),
            "",
            *describe_run(results),
            f"Medians of {first.loop}, with {first.new_tokens} tokens decoded after the first.",
            f"Files: {ours.model.megabytes:.1f} MB. {'Cold load' if first.cold else 'Load'}: "
            f"{short(ours.seconds.load or 0)} s{ends}. Of the peak, Python and its libraries held "
            f"{first.memory_before_load_mb or 0:.0f} MiB before the load.",
            *ours.model.notices,
            *doubts(rows),
        ]
    )
