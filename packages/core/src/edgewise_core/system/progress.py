"""How far a long job has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from edgewise_core.errors import Notify

_LOG_SECONDS = 30


@contextlib.contextmanager
def progress(total: float, notify: Notify | None, **style: Any) -> Iterator[Callable[..., None]]:
    """A bar on a terminal. A log gets a whole line now and then, as CI ends a job that is silent.

    It yields `advance(amount, label=None)`. `style` is for tqdm.
    """
    done, label = 0.0, style.get("desc", "")
    started = told = time.monotonic()
    bar = tqdm(total=total, leave=False, **style) if notify and sys.stderr.isatty() else None

    def advance(amount: float, name: str | None = None) -> None:
        nonlocal done, told, label
        amount = min(amount, total - done)
        done, label = done + amount, name or label
        if bar is not None:
            bar.set_description_str(label, refresh=bool(name))
            bar.update(amount)
        elif notify and done and (now := time.monotonic()) > told + _LOG_SECONDS:
            told = now
            left = tqdm.format_interval((now - started) * (total - done) / done)
            notify(f"{label}: {done / total:.0%}, about {left} left.")

    with contextlib.nullcontext() if bar is None else bar:
        yield advance
