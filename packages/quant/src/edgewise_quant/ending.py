"""An export from end to end: round, write, run the file against its source, and publish it."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from edgewise_core.backend import Backend
from edgewise_core.check.measure import Measurement, Yardstick
from edgewise_core.check.user_file import read_samples
from edgewise_core.errors import (
    EdgewiseError,
    ModelError,
    Notify,
    QualityError,
    UsageError,
    require,
    silent,
)
from edgewise_core.source.backend import SourceBackend
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import staged
from edgewise_core.system.machine import cores, give_back_memory
from edgewise_core.workers.process import native_output
from edgewise_quant.budget import MB, size_in_words
from edgewise_quant.options import Effort
from edgewise_quant.stored import Quantised
from edgewise_quant.target import Target

_CALIBRATING = ("torch", "transformers", "filelock", "tqdm")


@dataclass(frozen=True)
class Outcome:
    kl: float | None
    """None if the file could not be run against its source."""
    size: int
    effort: str
    """That of the file that was published."""
    record: Mapping[str, Any] | None
    """`Quantised.record`, if it was calibrated."""


def publish(
    source: Checkpoint | str | os.PathLike[str],
    output: Path,
    write: Callable[[Path, Quantised | None], Backend],
    target: Target | None,
    effort: Effort,
    *,
    reference: Callable[[], Backend | None] | None = None,
    beside: int = 0,
    threads: int | None = None,
    notify: Notify = silent,
) -> Outcome:
    """Put what `write` makes at `output`, unless it is broken.

    `write` makes a file or folder at the path that it is given, and returns a backend on it. Given
    None, it rounds the source by itself. It is called again if a stronger method is needed.
    `target` is None for an export that is not quantised. `reference` gives the model to measure
    against, by default the source in transformers; or None, if that would not fit in memory.
    `beside` is the bytes of what must be shipped with `output`, which count in its size.
    """
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.find(source)
    if target is None and (option := effort.option or "--effort full" * (effort.level == "full")):
        raise UsageError(f"{option} has no meaning for weights that are not quantised.")
    samples = read_samples(Path(effort.calibration)) if effort.calibration else []
    threads = threads or cores()
    target = target and dataclasses.replace(target, other_bytes=target.other_bytes + beside)
    limit = round(effort.max_mb * MB) if effort.max_mb else None

    @functools.cache
    def yardstick() -> Yardstick | None:
        backend = reference() if reference else SourceBackend(checkpoint)
        return Yardstick(backend, threads=threads) if backend else None

    def measure(backend: Backend, size: str) -> Measurement | None:
        try:
            stick = yardstick()
            measured = stick.measure(backend) if stick else None
        except EdgewiseError as error:
            if effort.level == "none":
                notify(f"{size}, NOT checked against its source. {error}")
                return None
            raise (ModelError if isinstance(error, ModelError) else EdgewiseError)(
                f"The export could not be checked, so nothing was written. {error} "
                "To write it unchecked, give --effort none."
            ) from error
        unchecked = "NOT checked against its source, which does not fit in memory"
        notify(f"{size}, {_in_words(measured) if measured else unchecked}.")
        return measured

    level = effort.level
    with staged(output, large=True) as path:
        while True:
            with contextlib.ExitStack() as work:
                quantised = None
                plain = level == "quick" and not effort.option
                if target and level != "none" and not (plain and target.streams):
                    _require_calibration()
                    with native_output(2):  # transformers imports torchao, which is noisy
                        import transformers.modeling_utils  # noqa: F401

                        from edgewise_quant.run import Job, quantising

                    job = Job(checkpoint, target, level, effort.max_mb, samples, threads, notify)
                    quantised = work.enter_context(quantising(job, path.parent))
                    give_back_memory()
                backend = write(path, quantised)
                give_back_memory()  # the file is about to be loaded beside this process
                files = [file for file in [path, *path.rglob("*")] if file.is_file()]
                size = beside + sum(file.stat().st_size for file in files)
                words = f"{size_in_words(size)} MB"
                if target and quantised and limit and size > limit:
                    notify(f"It came to {words}, so it is done again with less to spend.")
                    rest = size - quantised.size
                    target = dataclasses.replace(target, other_bytes=rest + rest // 50)
                else:
                    measured = measure(backend, words)
                    record = quantised.record if quantised else None
                    outcome = Outcome(measured.kl if measured else None, size, level, record)
                    if not measured or not measured.broken or level == "none":
                        return outcome
                    if level == "full" or target is None or not _can_calibrate():
                        raise QualityError(_refusal(measured, outcome, target))
                    notify("Trying again with --effort full, which takes several times as long.")
                    level = "full"
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _require_calibration() -> None:
    require(*_CALIBRATING, package="quant", extra="torch")
    if (version := metadata.version("transformers")).startswith("4."):  # as ipex-llm needs
        raise EdgewiseError(
            f"Calibration needs transformers 5, and this is {version}. Export in an environment "
            "that has edgewise-quant[torch]."
        )


def _can_calibrate() -> bool:
    try:
        _require_calibration()
    except EdgewiseError:
        return False
    return True


def _in_words(measured: Measurement) -> str:
    words = f"KL {measured.kl:.3g} from its source on {measured.tokens} tokens"
    if collapsed := len(measured.collapsed):
        return f"{words}: BROKEN, as {collapsed} of {len(measured.samples)} texts collapse"
    return f"{words}: BROKEN" if measured.broken else words


def _refusal(measured: Measurement, outcome: Outcome, target: Target | None) -> str:
    if target is None:
        cure = "Its weights are not quantised, so the runtime computes something else."
    else:
        cure = f"Try 8-bit weights, or more room: --max-mb {size_in_words(outcome.size * 5 // 4)}."
    if target and outcome.effort != "full":
        cure += " With edgewise-quant[torch] installed, --effort full can calibrate it."
    return (
        f"The export is broken (KL {measured.kl:.3g}), so nothing was written. {cure} "
        "To write it all the same, give --effort none."
    )
