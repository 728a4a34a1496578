"""What this machine has."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

import numpy as np
import psutil

from edgewise_core.errors import UsageError
from edgewise_core.system import cgroups

_ARM_PARTS = {
    "0xd03": "Cortex-A53",
    "0xd05": "Cortex-A55",
    "0xd07": "Cortex-A57",
    "0xd08": "Cortex-A72",
    "0xd09": "Cortex-A73",
    "0xd0b": "Cortex-A76",
    "0xd41": "Cortex-A78",
    "0xd42": "Cortex-A78AE",
    "0xd0c": "Neoverse-N1",
    "0xd40": "Neoverse-V1",
    "0xd49": "Neoverse-N2",
}


def cores() -> int:
    count: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    return min([count, *cgroups.core_limits()])


def free_memory() -> int:
    available: int = psutil.virtual_memory().available
    left = (max(0, limit - used) for limit, used in cgroups.memory_limits())
    return _stated_memory() or min([available, *left])


def total_memory() -> int:
    """The machine's memory, or the tightest limit of a container or a job if that is less."""
    total: int = psutil.virtual_memory().total
    return _stated_memory() or min([total, *(limit for limit, _ in cgroups.memory_limits())])


def _stated_memory() -> int | None:
    if not (text := os.environ.get("EDGEWISE_MEMORY_GB")):
        return None
    with contextlib.suppress(ValueError):
        if 1e-9 < float(text) < 1e9:
            return int(float(text) * 1e9)
    raise UsageError(f"EDGEWISE_MEMORY_GB is {text!r}. Give a number of gigabytes, such as 7.5.")


def instruction_set() -> str:
    """The processor features that choose a runtime's kernels, and so its rounding."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    features = [*extensions.get("baseline", ()), *extensions.get("found", ())]
    with contextlib.suppress(OSError):
        # NumPy reports only what it uses itself, which leaves out integer dot products.
        prefixes = ("avx_vnni", "avx512_vnni", "amx_", "asimddp", "i8mm", "sme2")
        flags = set(Path("/proc/cpuinfo").read_text().split())
        features += sorted(flag for flag in flags if flag.startswith(prefixes))
    return " ".join([platform.machine(), *features])


def processor() -> str:
    """Its name for people, with the board's if it has one."""
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        return platform.processor() or platform.machine()
    fields = [(key.strip(), value.strip()) for key, _, value in (s.partition(":") for s in lines)]
    if platform.machine() == "aarch64":
        # Linux gives only numbers here, for each core, and big and little ones differ.
        makers, parts = ([v for k, v in fields if k == f"CPU {n}"] for n in ("implementer", "part"))
        names = [
            _ARM_PARTS.get(part, f"ARM {part}") if maker == "0x41" else f"{maker}:{part}"
            for maker, part in zip(makers, parts, strict=False)
        ]
    else:
        names = [value for key, value in fields if key == "model name"]
    name = " + ".join(dict.fromkeys(names)) or platform.machine()
    return "".join([name, *(f" ({value})" for key, value in fields if key == "Model")])


def give_back_memory() -> None:
    """Return what this process has freed. glibc keeps gigabytes of it, out of others' reach."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "linux":
        # ru_maxrss would start from the parent's size.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
