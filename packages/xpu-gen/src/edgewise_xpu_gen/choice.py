"""Which device, engine and bits a model can run with."""

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_xpu_gen import gpu, ipex, resources
from edgewise_xpu_gen.loading import copies
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import Config
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.kinds import (
    LOW_BIT_KEY,
    Kind,
)

_RUNS_ON = {
    "checkpoint": ("native", "openvino", "ipex-llm"),
    "xpu-convert": ("native", "openvino"),
    "optimum-intel": ("openvino",),
    "save_low_bit": ("ipex-llm",),
}


def find_gpu(device: str, engine: str) -> gpu.Gpu | None:
    if engine == "native":
        if device == "xpu":
            raise UsageError("--engine native runs on the CPU. Leave out --engine or --device.")
        if vector_path() is None:
            raise EdgewiseError(
                "--engine native needs an x86 processor with AVX2, and Linux or macOS. "
                "Use --engine openvino."
            )
        return None
    found = None
    if engine == "ipex-llm":
        ipex.require()
        found = None if device == "cpu" else ipex.find_xpu()
    elif device != "cpu":
        from edgewise_xpu_gen.ov import runtime

        found = runtime.describe(name) if (name := runtime.intel_gpu()) else None
    if device == "xpu" and not found:
        raise EdgewiseError(
            "--device xpu was asked for, and no Intel GPU was found. Install Intel's GPU compute "
            "driver and check that you may use the device, or use --device cpu."
        )
    return gpu.Gpu(*found) if found else None


def engine_for(model: Checkpoint, kind: Kind, engine: str, device: str, tuned: bool) -> str:
    able = _RUNS_ON[kind]
    # ipex-llm is never chosen unasked: it is not maintained, and its saved weights are a pickle.
    picked = engine
    if engine == "auto":
        native = device == "cpu" and "native" in able and vector_path() and not tuned
        picked = "native" if native else "openvino"
    if tuned and picked != "openvino":
        raise UsageError("Only engine=openvino takes cache_precision and activation_group.")
    if picked not in able:
        raise UsageError(
            f"{model.name} was written by {kind}, so it needs --engine "
            f"{' or '.join(able)}. For another engine, give the original model."
        )
    return picked


def bits_for(model: Checkpoint, kind: Kind, engine: str, asked: int | None) -> int | None:
    """The bits that will run; None where the files do not say."""
    if engine == "ipex-llm" and asked == 32:
        raise UsageError("ipex-llm runs 4 or 8 bits.")
    held = None
    if kind == "checkpoint":
        return asked or 4
    if kind == "xpu-convert":
        held = ConvertedFolder(model.folder).bits
    elif kind == "save_low_bit":
        held = {"sym_int4": 4, "sym_int8": 8}.get(model.config[LOW_BIT_KEY])
    if asked not in (None, held):
        raise UsageError(
            f"{model.name} is already converted{f' to {held} bits' if held else ''}. "
            "Leave out --bits, or give the original model."
        )
    return held


def check_memory(
    on: gpu.Gpu | None, engine: str, model: Checkpoint, size: int, ours: Config | None, bits: int
) -> None:
    """`size` is that of the files, and `ours` the config of a model that runs on our graphs."""
    if on and ours:
        needed = gpu.converted_need(on, Inventory(ours), bits, size, ours.context_length)
        gpu.check_room(on, needed)
    elif on and engine == "openvino":
        gpu.check_room(on, gpu.exported_need(on, model, size))
    resources.check_memory(copies(engine, "xpu" if on else "cpu") * size)
