"""What can be told from a user's task file, before its data is read."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import lm_eval.utils
from lm_eval.api.registry import metric_registry
from lm_eval.config.task import TaskConfig

from edgewise_core.errors import UsageError

_FIELDS = ("doc_to_text", "doc_to_target", "doc_to_choice", "doc_to_image")
# lm-eval leaves any other out of the results, or fails on it after the run.
_METRICS = {
    "loglikelihood": "perplexity acc",
    "loglikelihood_rolling": "word_perplexity byte_perplexity bits_per_byte",
    "multiple_choice": "acc acc_norm acc_bytes acc_mutual_info exact_match f1 mcc brier_score",
    "generate_until": "exact_match bleu chrf chrf++ ter bypass",
}
# The values at which they ask for nothing.
_SAMPLING = {"temperature": (0,), "top_k": (0, 1), "top_p": (1,), "min_p": (0,)}


def is_template(source: object) -> bool:
    return isinstance(source, str) and ("{{" in source or "{%" in source)


def variables(template: str) -> set[str]:
    try:
        return jinja2.meta.find_undeclared_variables(lm_eval.utils.env.parse(template))
    except jinja2.TemplateSyntaxError:  # it is reported when it is used
        return set()


def columns(config: Mapping[str, Any]) -> list[str]:
    """The columns that the task names. With process_docs these are not the file's."""
    if config.get("process_docs"):
        return []
    names = set()
    for key in *_FIELDS, "description", "gen_prefix":
        if is_template(source := config.get(key)):
            names |= variables(str(source))
        elif key in _FIELDS and isinstance(source, str) and source:
            names.add(source)
    return sorted(names)


def check(config: Mapping[str, Any], file: Path) -> None:
    keys = [field.name for field in dataclasses.fields(TaskConfig)]
    for key in config.keys() - keys:
        nearest = difflib.get_close_matches(str(key).lower(), keys, 1)
        cure = f"Did you mean {nearest[0]}?" if nearest else "Delete it."
        raise UsageError(f"{file}: A task has no key {key!r}. {cure}")
    for key, least in ("num_fewshot", 0), ("repeats", 1):
        if (count := config.get(key)) is not None and (type(count) is not int or count < least):
            raise UsageError(
                f"{file}: {key} is {count!r}. Give a whole number from {least}, without quotes."
            )
    choices = config.get("doc_to_choice")
    if isinstance(choices, list) and not all(isinstance(choice, str) for choice in choices):
        raise UsageError(f"{file}: YAML read doc_to_choice as {choices}. Put each in quotes.")
    if choices is not None and "output_type" not in config:
        raise UsageError(
            f"{file} has doc_to_choice and no output_type, so the model would write text and not "
            "choose. Add `output_type: multiple_choice`."
        )
    kind = config.get("output_type", "generate_until")
    if kind not in _METRICS:
        raise UsageError(f"{file}: output_type is {kind!r}. Give one of {', '.join(_METRICS)}.")
    if kind == "multiple_choice" and choices is None:
        raise UsageError(f"{file} gives no doc_to_choice. Add it.")
    if config.get("process_results") is None:
        for entry in config.get("metric_list") or ():
            _check_metric(entry, kind, file)
    given = config.get("generation_kwargs") or {}
    check_sampling(given, given if kind == "generate_until" else None, str(file))


def _check_metric(entry: Any, kind: str, file: Path) -> None:
    if not isinstance(entry, dict) or "metric" not in entry:
        raise UsageError(f"{file}: Write each line of metric_list as `- metric: acc`.")
    if not isinstance(better := entry.get("higher_is_better"), bool | None):
        raise UsageError(f"{file}: higher_is_better is {better!r}. Give true or false, unquoted.")
    metric, known = entry["metric"], _METRICS[kind].split()
    if metric in known or (metric, kind) == ("likelihood", "multiple_choice"):
        return
    # Generated text may also go to a function, or to a metric from the Hub.
    ours = any(metric in names.split() for names in _METRICS.values())
    if kind != "generate_until" or ours:
        raise UsageError(
            f"{file}: The metric {getattr(metric, '__name__', metric)} cannot score {kind}. Use "
            f"{', '.join(known)}, or compute it in process_results."
        )
    nearest = isinstance(metric, str) and difflib.get_close_matches(metric.lower(), known, 1, 0.8)
    if nearest and metric not in metric_registry and not entry.get("hf_evaluate"):
        raise UsageError(f"{file}: There is no metric {metric}. Did you mean {nearest[0]}?")


def check_sampling(given: Mapping[str, Any], whole: Mapping[str, Any] | None, place: str) -> None:
    """Refuse options in `given` that do nothing. `whole` is all the settings of a task that
    generates, and None if there is no such task."""
    idle = [name for name, off in _SAMPLING.items() if given.get(name) not in (None, *off)]
    if whole is None:
        if idle or given.get("do_sample"):
            raise UsageError(
                f"{place}: {(idle or ['do_sample'])[0]} would have no effect, since no text is "
                "generated. Leave it out, or run a generate_until task."
            )
    elif idle and not _samples(whole):
        raise UsageError(
            f"{place}: {idle[0]} would have no effect, since decoding is greedy. To sample, give "
            "do_sample=True and a temperature above 0. Otherwise leave it out."
        )


def _samples(settings: Mapping[str, Any]) -> bool:
    asked = settings.get("do_sample")
    return bool(settings.get("temperature") if asked is None else asked)
