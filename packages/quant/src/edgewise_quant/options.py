"""The options that all exporters share."""

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import click

from edgewise_core.errors import UsageError
from edgewise_core.system.command import FILE, F, stacked

LEVELS = ("none", "quick", "full")


@dataclass(frozen=True)
class Effort:
    level: str = "quick"
    max_mb: float | None = None
    """In millions of bytes."""
    calibration: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise UsageError(f"The effort is {self.level!r}; it must be none, quick or full.")
        if self.max_mb is not None and not 0 < self.max_mb < math.inf:
            raise UsageError(f"--max-mb is {self.max_mb}; it must be a number above 0.")
        if self.level == "none" and self.option:
            raise UsageError(f"{self.option} needs --effort quick or full, and not none.")
        if self.calibration is not None and not Path(self.calibration).is_file():
            raise UsageError(f"There is no file {self.calibration}. Check the path.")

    @property
    def option(self) -> str | None:
        """One that was given, and that only calibration can meet."""
        return "--max-mb" if self.max_mb else "--calibration" if self.calibration else None


def export_options(command: F) -> F:
    """Gives a click command the arguments effort, max_mb and calibration, for an `Effort`."""
    options = [
        click.option(
            "--effort",
            type=click.Choice(LEVELS, case_sensitive=False),
            default="quick",
            show_default=True,
            help="How much work goes into rounding the weights. With none, the file is written "
            "even if it is broken.",
        ),
        click.option(
            "--max-mb",
            type=float,
            metavar="N",
            help="The most that the export may take, in millions of bytes. Spare room gives 8 bits "
            "to the matrices that gain most.",
        ),
        click.option(
            "--calibration",
            type=FILE,
            metavar="FILE",
            help="Your own text, or chats as JSON Lines, beside the model's own samples.",
        ),
    ]

    @functools.wraps(command)
    def with_huge_pages(*args: Any, **kwargs: Any) -> Any:
        # torch reads this as it is imported. A large tensor is then made seven times as fast.
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        return command(*args, **kwargs)

    return stacked(options)(cast(F, with_huge_pages))
