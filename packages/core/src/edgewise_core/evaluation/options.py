"""The options that the evaluation commands share. This module stays light, for --help."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgewise_core.harness.options import TaskOptions
from edgewise_core.system.command import Command, F, stacked

_TASK_FLAGS = ("-d", "--tasks")
RECORDED_SOURCE = ""
"""The value of a bare --reference."""


@dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    think_end_token: str | None = None
    max_length: int | None = None
    workers: int | None = None
    threads: int | None = None
    share: bool = True
    output: Path | None = None
    log_samples: bool = False
    reference: str | None = None
    max_kl: float | None = None
    max_drop: float | None = None
    report: Path | None = None
    fresh: bool = False
    ray: str | None = None


class EvaluationCommand(Command):
    """Lets --tasks take several words, as argparse's nargs="+" does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        in_tasks = False
        for word in args:
            if word.startswith("-"):
                in_tasks = word.partition("=")[0] in _TASK_FLAGS
            elif in_tasks and spread[-1] not in _TASK_FLAGS:
                spread.append("--tasks")
            spread.append(word)
        return super().parse_args(ctx, spread)


def _tasks(_ctx: click.Context, _param: click.Parameter, words: Sequence[str]) -> list[str]:
    parts = [part.strip() for word in words for part in word.split(",")]
    names = [name for part in parts for name in ([part] if Path(part).is_file() else part.split())]
    if not names:
        raise click.BadParameter("name at least one task, such as edgewise_quick.")
    return names


def _limit(_ctx: click.Context, _param: click.Parameter, limit: float | None) -> float | None:
    if limit is None or 0 < limit < 1:
        return limit
    if limit < 1 or not limit.is_integer():
        raise click.BadParameter("give a number of questions, or a fraction between 0 and 1.")
    return int(limit)


def _seeds(_ctx: click.Context, _param: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}((, ?\d{1,9}){3})?", text):
        raise click.BadParameter("give one whole number, or four with commas between them.")
    seeds = [int(part) for part in text.split(",")]
    return seeds * (4 // len(seeds))


def _pairs(_ctx: click.Context, _param: click.Parameter, text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        if "=" not in text:
            raise ValueError
        from lm_eval.utils import simple_parse_args_string

        return {k: None if v == "None" else v for k, v in simple_parse_args_string(text).items()}
    except ValueError:
        raise click.BadParameter("write temperature=0.7,top_p=0.9, or a JSON object.") from None


def _bound(_ctx: click.Context, _param: click.Parameter, bound: float | None) -> float | None:
    if bound is not None and not bound >= 0:  # NaN would pass every model
        raise click.BadParameter("give a number, 0 or more.")
    return bound


def evaluation_options(
    *, default_tasks: str, aliases: Mapping[str, Sequence[str]] | None = None
) -> Callable[[F], F]:
    """Add the fields of `Options` to a command. `aliases` gives further flags, by field."""
    count = click.IntRange(min=1)
    folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
    file = click.Path(dir_okay=False, path_type=Path)

    def option(name: str, text: str, *flags: str, **settings: Any) -> Callable[[F], F]:
        dashed = f"--{name.replace('_', '-')}"
        flags = (*flags, dashed, f"--{name}", *(aliases or {}).get(name, ()))
        return click.option(*dict.fromkeys(flags), name, help=text, **settings)

    options: list[Callable[[F], F]] = [
        option(
            "tasks",
            "lm-eval tasks, groups or YAML files, separated by commas or spaces.",
            *_TASK_FLAGS,
            multiple=True,
            default=[default_tasks],
            show_default=True,
            callback=_tasks,
            metavar="TASKS",
        ),
        option("limit", "The first N of each task.", type=float, callback=_limit, metavar="N"),
        option("num_fewshot", "Examples in each prompt.", "-f", type=click.IntRange(min=0)),
        option(
            "seed",
            "One seed, or four: for Python, NumPy, sampling and few-shot examples.",
            default="0,1234,1234,1234",
            callback=_seeds,
        ),
        option("gen_kwargs", "Such as do_sample=True,temperature=0.7.", callback=_pairs),
        option("apply_chat_template", "Wrap prompts in the model's chat template.", is_flag=True),
        option("chat_template_args", "Such as enable_thinking=false.", callback=_pairs),
        option("think_end_token", "Score only what follows this text in an answer."),
        option("system_instruction", "Text to put before each prompt."),
        option("include_path", "A folder of your own task files.", type=folder, multiple=True),
        option(
            "data_dir",
            "Read data sets from DIR/<org>/<name> instead of the Hub.",
            type=folder,
            envvar="EDGEWISE_DATA_DIR",
            show_envvar=True,
            metavar="DIR",
        ),
        option("max_length", "The window. Default: the model's own.", type=click.IntRange(min=2)),
        option("workers", "Processes. Default: one a core, as memory allows.", type=count),
        option("threads", "Threads in each worker.", type=count),
        click.option(
            "--share/--no-share",
            default=True,
            help="Run shared prefixes once, or each request on its own (slow).",
        ),
        option("output", "The results file. Default: results.json.", "-o", type=file),
        option("log_samples", "Add every prompt and answer to the results file.", is_flag=True),
        option(
            "reference",
            "Compare with this source model (Hub id or folder); alone, with the recorded one.",
            is_flag=False,
            flag_value=RECORDED_SOURCE,
            metavar="[MODEL]",
        ),
        option("max_kl", "Exit 3 if a task's mean KL is above this.", type=float, callback=_bound),
        option("max_drop", "Exit 3 if a score drops by more.", type=float, callback=_bound),
        option("report", "Write an HTML page of the results.", type=file),
        option("fresh", "Reuse nothing from the journal.", is_flag=True),
        option("ray", "Run on this Ray cluster; `local` starts one.", metavar="ADDRESS"),
    ]
    return stacked(options)
