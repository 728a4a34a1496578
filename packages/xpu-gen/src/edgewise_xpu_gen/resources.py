"""Refusing a job that this machine cannot hold."""

import shutil
from pathlib import Path

from edgewise_core.errors import EdgewiseError
from edgewise_core.system.machine import total_memory
from edgewise_core.system.memory import in_words


def check_memory(needed: int, memory: int | None = None) -> None:
    memory = total_memory() if memory is None else memory
    if needed > memory:
        raise EdgewiseError(
            f"The model needs {in_words(needed)} of memory, and this machine has "
            f"{in_words(memory)}. Use fewer bits, a smaller model or a device with more memory."
        )


def check_disk(needed: int, target: Path) -> None:
    existing = next(folder for folder in target.absolute().parents if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise EdgewiseError(
            f"The model needs {in_words(needed)} of disk under {existing}, which has "
            f"{in_words(free)} free. Make room, or write elsewhere (XDG_CACHE_HOME moves the "
            "cache)."
        )
