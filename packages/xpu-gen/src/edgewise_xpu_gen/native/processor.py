"""Which of the kernels' paths this processor can take."""

import functools
import os
from typing import Literal


@functools.cache
def vector_path() -> Literal["avx512", "avx2"] | None:
    """Follows NUMBA_CPU_FEATURES where that is set, as the compiler does."""
    from llvmlite import binding

    if os.name != "posix":
        return None
    listed = os.environ.get("NUMBA_CPU_FEATURES")
    if listed is None and os.environ.get("NUMBA_CPU_NAME") != "generic":
        listed = binding.get_host_cpu_features().flatten()
    features = {name[1:] for name in (listed or "").split(",") if name.startswith("+")}
    if not features >= {"avx2", "fma", "f16c"}:
        return None
    return "avx512" if features >= {"avx512f", "avx512bw", "avx512vnni"} else "avx2"
