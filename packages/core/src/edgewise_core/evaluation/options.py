"""The options that the evaluation commands share. This module stays light, for --help."""

import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgewise_core.errors import UsageError
from edgewise_core.harness.options import TaskOptions
from edgewise_core.system.command import Command, F, pairs, stacked

_TASK_FLAGS = ("-d", "--tasks")
DATA_DIR = "EDGEWISE_DATA_DIR"
RECORDED_SOURCE = ""
"""The value of a bare --reference."""
on_option = click.option(
    "--on", metavar="[USER@]HOST", help="Run the model on this Linux board, through ssh."
)


@dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """It checks itself, and takes each value as Python gives it or as a command line spells it."""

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
    on: str | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is None and self.__dataclass_fields__[name].default is None:
                continue
            try:
                object.__setattr__(self, name, check(value))
            except (TypeError, ValueError) as error:
                cure = error if isinstance(error, UsageError) else "it is of the wrong type"
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(f"{flag} cannot be {value!r:.80}: {cure}.") from None
        if self.chat_template_args and not self.apply_chat_template:
            raise UsageError("--chat-template-args needs a template. Add --apply-chat-template.")

    @classmethod
    def take(cls, values: dict[str, Any]) -> "Options":
        """Remove the fields from a command's `values`, which keep the runtime's own."""
        given = {name: values.pop(name, None) for name in cls.__dataclass_fields__}
        return cls(**{name: value for name, value in given.items() if value is not None})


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


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | int | os.PathLike) else list(value)


def _tasks(words: Any) -> list[str]:
    parts = [part.strip() for word in _several(words) for part in os.fspath(word).split(",")]
    names = [name for part in parts for name in ([part] if Path(part).is_file() else part.split())]
    if not names:
        raise UsageError("name at least one task, such as edgewise_quick")
    return names


def _limit(limit: float) -> float:
    if 0 < limit < 1:
        return limit
    if limit < 1 or not float(limit).is_integer():
        raise UsageError("give a number of questions, or a fraction between 0 and 1")
    return int(limit)


def _seeds(given: Any) -> list[int]:
    text = ",".join(map(str, _several(given)))
    if not re.fullmatch(r"\d{1,9}((, ?\d{1,9}){3})?", text):
        raise UsageError("give one whole number, or four with commas between them")
    seeds = [int(part) for part in text.split(",")]
    return seeds * (4 // len(seeds))


def _at_least(least: int) -> Callable[[Any], int]:
    def check(count: Any) -> int:
        if operator.index(count) < least:
            raise UsageError(f"give {least} or more")
        return int(count)

    return check


def _bound(bound: float) -> float:
    if not bound >= 0:  # NaN would pass every model
        raise UsageError("give a number, 0 or more")
    return bound


def _folder(name: Any) -> Path:
    if not Path(name).is_dir():
        raise UsageError("there is no such folder")
    return Path(name).resolve()


def _switch(value: Any) -> bool:
    if value not in (True, False):  # "false" would count as true
        raise UsageError("give True or False")
    return bool(value)


def _reference(name: Any) -> str | None:
    return None if name is False else RECORDED_SOURCE if name is True else os.fspath(name)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "tasks": _tasks,
    "limit": _limit,
    "num_fewshot": _at_least(0),
    "seed": _seeds,
    "include_path": lambda names: tuple(map(_folder, _several(names))),
    "data_dir": _folder,
    "max_length": _at_least(2),
    "reference": _reference,
    **dict.fromkeys(["gen_kwargs", "chat_template_args"], pairs),
    **dict.fromkeys(["workers", "threads"], _at_least(1)),
    **dict.fromkeys(["max_kl", "max_drop"], _bound),
    **dict.fromkeys(["output", "report"], Path),
    **dict.fromkeys(["apply_chat_template", "share", "log_samples", "fresh"], _switch),
}


def evaluation_options(
    *, default_tasks: str, aliases: Mapping[str, Sequence[str]] | None = None
) -> Callable[[F], F]:
    """Add the fields of `Options` to a command. `aliases` gives further flags, by field."""
    folder = click.Path(file_okay=False)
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
            metavar="TASKS",
        ),
        option("limit", "The first N of each task.", type=float, metavar="N"),
        option("num_fewshot", "Examples in each prompt.", "-f", type=int),
        option(
            "seed",
            "One seed, or four: for Python, NumPy, sampling and few-shot examples.",
            default="0,1234,1234,1234",
        ),
        option("gen_kwargs", "Such as do_sample=True,temperature=0.7."),
        option("apply_chat_template", "Wrap prompts in the model's chat template.", is_flag=True),
        option("chat_template_args", "Such as enable_thinking=false."),
        option("think_end_token", "Score only what follows this text in an answer."),
        option("system_instruction", "Text to put before each prompt."),
        option("include_path", "A folder of your own task files.", type=folder, multiple=True),
        option(
            "data_dir",
            "Read data sets from DIR/<org>/<name> instead of the Hub.",
            type=folder,
            envvar=DATA_DIR,
            show_envvar=True,
            metavar="DIR",
        ),
        option("max_length", "The window. Default: the model's own.", type=int),
        option("workers", "Processes. Default: one a core, as memory allows.", type=int),
        option("threads", "Threads in each worker.", type=int),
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
        option("max_kl", "Exit 3 if a task's mean KL is above this.", type=float),
        option("max_drop", "Exit 3 if a score drops by more.", type=float),
        option("report", "Write an HTML page of the results.", type=file),
        option("fresh", "Reuse nothing from the journal.", is_flag=True),
        option("ray", "Run on this Ray cluster; `local` starts one.", metavar="ADDRESS"),
        on_option,
    ]
    return stacked(options)
