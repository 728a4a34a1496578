"""Results as text for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from edgewise_core.results.schema import Results, metric_name


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: int = 1
    """How many columns hold text. The rest hold numbers."""

    def __str__(self) -> str:
        align = ["left" if i < self.text_columns else "right" for i in range(len(self.headers))]
        return str(tabulate(self.rows, self.headers, disable_numparse=True, colalign=align))


def figure(value: Any, sign: str = "") -> str:
    if not isinstance(value, int | float):
        return "not finite" if value is None else "no number"
    return format(value, f"{sign}.4f" if abs(value) < 1e6 else f"{sign}.3e")


def score_table(results: Results) -> Table:
    rows = []
    for task, values in results.results.items():
        shots, cut = results.shots.get(task, ""), results.edgewise.truncated.get(task, "")
        counts = results.counts.get(task)
        count = counts.effective if counts else values.get("sample_len", "")
        for key, score in results.metrics(task).items():
            error = values.get(key.replace(",", "_stderr,", 1))
            shown = f"± {figure(error)}" if isinstance(error, float) else ""
            rows.append([task, metric_name(key), figure(score), shown, shots, count, cut])
    headers = ["Task", "Metric", "Score", "Std. error", "Shots", "Questions", "Truncated"]
    return Table(headers, rows, text_columns=2)


def describe_run(results: Results) -> list[str]:
    ours, model = results.edgewise, results.edgewise.model
    settings = ", ".join(f"{key}={value}" for key, value in model.known_settings.items())
    lines = [f"{model.runtime} {model.version} on {model.device}: {settings}"]
    if model.processor:
        lines.append(f"Processor: {model.processor}.")
    if ours.window:
        window = f"Window: {ours.window} tokens"
        if ours.perplexity_window != ours.window:
            window += f", and {ours.perplexity_window} for perplexity"
        lines += [
            f"{window}. Chat template: {'on' if ours.options.apply_chat_template else 'off'}."
        ]
    if ours.tokens and ours.seconds:
        lines.append(
            f"Ran {ours.tokens.run:,} tokens for {ours.tokens.requested:,} requested, in "
            f"{ours.seconds.total:.1f} s, on {model.workers} x {model.threads} threads."
        )
    if ours.speed:
        lines.append(
            f"One worker: prefill {ours.speed.prefill_tokens_per_s:.0f} tokens/s, "
            f"decode {ours.speed.decode_tokens_per_s:.1f} tokens/s."
        )
    return lines + [
        f"{task}: {count} of the answers were cut off while the model was still thinking."
        for task, count in ours.unfinished.items()
        if count
    ]


def summary(results: Results) -> str:
    return "\n".join([str(score_table(results)), "", *describe_run(results)])
