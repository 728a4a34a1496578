"""OpenVINO itself, imported without its telemetry, and its devices."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from edgewise_core.errors import ModelError, reason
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

__all__ = [
    "Setup",
    "arithmetic",
    "compile_model",
    "core",
    "describe",
    "explained",
    "intel_gpu",
    "keep_float32",
    "ov",
    "router_precision",
]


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


def describe(device: str) -> tuple[str, int, bool]:
    """A GPU's name, its memory, and whether it has matrix units."""
    keys = "FULL_DEVICE_NAME", "GPU_DEVICE_TOTAL_MEM_SIZE", "OPTIMIZATION_CAPABILITIES"
    name, memory, abilities = (core().get_property(device, key) for key in keys)
    return f"{name}, OpenVINO {ov.__version__}", int(memory), "GPU_HW_MATMUL" in abilities


@dataclass(frozen=True)
class Setup:
    device: str
    """OpenVINO's name for it."""
    threads: int
    cache_precision: str
    activation_group: int
    """How many inputs of a quantised matrix share the scale of their 8 bits; 0 leaves floats."""


def compile_model(model: Any, setup: Setup) -> Any:
    settings: dict[str, Any] = {
        "KV_CACHE_PRECISION": setup.cache_precision,
        # An Arc would take one scale for a whole token, which does ten times the damage.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": setup.activation_group,
    }
    if setup.device == "CPU":
        # Otherwise newer processors compute in bfloat16, and others in float32.
        settings |= {"INFERENCE_NUM_THREADS": setup.threads, "INFERENCE_PRECISION_HINT": "f32"}
        # Every process would pin its threads to the same first cores, and leave the others idle.
        settings["ENABLE_CPU_PINNING"] = False
    else:
        folder = cache_folder("openvino") / "compiled"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                settings["CACHE_DIR"] = str(folder)
    return core().compile_model(model, setup.device, settings)


_MARKED = b"""<net version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="DisablePrecisionConversion" version="0" value="dynamic:f16"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def keep_float32(last: Any, before: Any) -> None:
    """Keep a GPU from running in float16 what leads from the node `before` to the node `last`.

    Python cannot make the mark that says so, but it can read one from a model file.
    """
    marks = core().read_model(_MARKED).get_parameters()[0].get_rt_info()
    nodes, seen = [last], {before}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            for key, mark in marks.items():
                node.set_rt_info(mark, key)
            nodes += [x.node for x in node.input_values()]


def arithmetic(compiled: Any) -> dict[str, Any]:
    """How the compiled model rounds. A plugin heeds KV_CACHE_PRECISION only in the attention that
    it could fuse, so the cache's type is read from the graph that runs."""
    caches = {
        port.element_type.get_type_name()
        for port in compiled.inputs
        if port.any_name.startswith(("key_cache.", "value_cache."))
    }
    for node in [] if caches else compiled.get_runtime_model().get_ops():
        if _fact(node, "layerType") in ("MemoryInput", "ReadValue"):
            users = {_fact(port.get_node(), "layerType") for port in node.output(0).target_inputs}
            # The CPU's fused attention keeps the state itself, behind a port of another type.
            asked = compiled.get_property("KV_CACHE_PRECISION").get_type_name()
            fused = "ScaledDotProductAttention" in users
            caches.add(asked if fused else _fact(node, "outputPrecisions"))
    return {
        "cache_precision": "+".join(sorted(caches)) or None,
        "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
        "activation_group": int(compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")),
    }


def router_precision(compiled: Any) -> str:
    """The type of the scores among which the graph that runs picks its experts."""
    kinds = {
        node.input_value(0).element_type.get_type_name()
        for node in compiled.get_runtime_model().get_ops()
        if _fact(node, "layerType") in ("TopK", "ArgMax", "moe_router_fused")
    }
    return "+".join(sorted(kinds))


def _fact(node: Any, name: str) -> str:
    return str(node.get_rt_info()[name].astype(str))


@contextlib.contextmanager
def explained(doing: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
        cause = reason(RuntimeError(" ".join(lines)))
        if re.search("allocate|bad_alloc|out.of.(host.)?(memory|resources)", cause, re.IGNORECASE):
            cure = "Free some memory, or lower --batch-size."
        elif "AttentionExecutor creation fails" in " ".join(lines):
            cure = (
                "It has no paged attention for this processor (on ARM it needs SVE). Export the "
                "model with `optimum-cli export openvino`, and give that folder."
            )
        raise ModelError(f"OpenVINO could not {doing} ({cause}). {cure}".strip()) from error
