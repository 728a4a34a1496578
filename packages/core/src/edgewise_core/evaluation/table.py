"""Results as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from edgewise_core.evaluation.results import Results, metric_name, scores


def table(headers: Sequence[str], rows: Sequence[Sequence[Any]], left: int) -> str:
    """The first `left` columns are text, and the rest numbers."""
    align = ["left"] * left + ["right"] * (len(headers) - left) if rows else None
    return str(tabulate(rows, headers, disable_numparse=True, colalign=align))


def score_rows(results: Results) -> list[list[Any]]:
    ours, rows = results["edgewise"], []
    for task, values in results["results"].items():
        shots = results["n-shot"].get(task, "")
        count = results["n-samples"].get(task, {}).get("effective", values.get("sample_len", ""))
        for key, score in scores(results, task).items():
            error = values.get(key.replace(",", "_stderr,", 1))
            shown = f"± {error:.4f}" if isinstance(error, float) else ""
            cut = ours["truncated"].get(task, "")
            rows.append([task, metric_name(key), f"{score:.4f}", shown, shots, count, cut])
    return rows


SCORE_HEADERS = ["Task", "Metric", "Score", "Std. error", "Shots", "Questions", "Truncated"]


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
    return "\n".join([table(SCORE_HEADERS, score_rows(results), 2), "", *describe_run(results)])
