"""OpenVINO itself, imported without its telemetry, and its devices."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from edgewise_core.errors import ModelError
from edgewise_core.system.files import cache_folder

# Importing openvino reports to Google Analytics. Only recent versions honour this variable, but
# all fall back to a stub when their telemetry package cannot be imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
_telemetry = sys.modules.get("openvino_telemetry")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
try:
    import openvino as ov
finally:
    del sys.modules["openvino_telemetry"]
    if _telemetry:
        sys.modules["openvino_telemetry"] = _telemetry

__all__ = ["compile_model", "core", "explained", "gpu_memory", "intel_gpu", "ov"]


@functools.cache
def core() -> Any:
    return ov.Core()


def intel_gpu() -> str | None:
    """OpenVINO's name for the best Intel GPU. It lists other makers' OpenCL devices too."""
    gpus = [
        name
        for name in core().available_devices
        if name.startswith("GPU") and "Intel" in core().get_property(name, "FULL_DEVICE_NAME")
    ]
    discrete = ov.properties.device.Type.DISCRETE
    return max(gpus, key=lambda n: core().get_property(n, "DEVICE_TYPE") == discrete, default=None)


def gpu_memory(device: str) -> int:
    return int(core().get_property(device, "GPU_DEVICE_TOTAL_MEM_SIZE"))


def compile_model(model: Any, device: str, threads: int, cache_precision: str) -> Any:
    settings: dict[str, Any] = {"KV_CACHE_PRECISION": cache_precision}
    if device == "CPU":
        # Otherwise newer processors compute in bfloat16, and others in float32.
        settings |= {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    else:
        settings |= {"CACHE_DIR": str(cache_folder("openvino") / "compiled")}
    return core().compile_model(model, device, settings)


@contextlib.contextmanager
def explained(doing: str, cure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        reason = " ".join(line for line in lines if not line.startswith("Exception from"))
        raise ModelError(f"OpenVINO could not {doing} ({reason[:400]}). {cure}") from error
