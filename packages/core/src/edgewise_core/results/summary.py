"""Results as text for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from edgewise_core.results.file import Results, metric_name, scores


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: int = 1
    """How many columns hold text. The rest hold numbers."""

    def __str__(self) -> str:
        align = ["left" if i < self.text_columns else "right" for i in range(len(self.headers))]
        return str(tabulate(self.rows, self.headers, disable_numparse=True, colalign=align))


def score_table(results: Results) -> Table:
    ours, rows = results["edgewise"], []
    for task, values in results["results"].items():
        shots = results["n-shot"].get(task, "")
        count = results["n-samples"].get(task, {}).get("effective", values.get("sample_len", ""))
        for key, score in scores(results, task).items():
            error = values.get(key.replace(",", "_stderr,", 1))
            shown = f"± {error:.4f}" if isinstance(error, float) else ""
            cut = ours["truncated"].get(task, "")
            rows.append([task, metric_name(key), f"{score:.4f}", shown, shots, count, cut])
    headers = ["Task", "Metric", "Score", "Std. error", "Shots", "Questions", "Truncated"]
    return Table(headers, rows, text_columns=2)


def describe_run(results: Results) -> list[str]:
    ours = results["edgewise"]
    model, speed, tokens = ours["model"], ours["speed"], ours["tokens"]
    settings = ", ".join(f"{key}={value}" for key, value in model["settings"].items())
    window = f"Window: {ours['window']} tokens"
    if ours["perplexity_window"] != ours["window"]:
        window += f", and {ours['perplexity_window']} for perplexity"
    chat = "on" if ours["options"]["apply_chat_template"] else "off"
    return [
        f"{model['runtime']} {model['version']} on {model['device']}: {settings}",
        f"{window}. Chat template: {chat}.",
        f"Ran {tokens['run']:,} tokens for {tokens['requested']:,} requested, in "
        f"{ours['seconds']['total']:.1f} s, on {model['workers']} x {model['threads']} threads.",
        f"One worker: prefill {speed['prefill_tokens_per_s']:.0f} tokens/s, "
        f"decode {speed['decode_tokens_per_s']:.1f} tokens/s.",
    ]


def summary(results: Results) -> str:
    return "\n".join([str(score_table(results)), "", *describe_run(results)])
