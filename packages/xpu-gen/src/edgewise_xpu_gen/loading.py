"""Choosing a device and an engine, and loading a model on them."""

import os
from pathlib import Path

from edgewise_core.engine import Engine
from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer import Tokenizer, check_size
from edgewise_core.tokenizer_files import find_vocabulary, load_tokenizer
from edgewise_xpu_gen import DEVICES, ENGINES, ipex, resources
from edgewise_xpu_gen.generate import Generator
from edgewise_xpu_gen.model.architectures import decoder
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.slots import SlotEngine
from edgewise_xpu_gen.weights.conversion import Notify, cached, check_settings, silent
from edgewise_xpu_gen.weights.folder import Converted
from edgewise_xpu_gen.weights.source import EXPORT, EXPORT_WEIGHTS, LOW_BIT_KEY, Source

_RUNS_ON = {
    "checkpoint": ("native", "openvino", "ipex-llm"),
    "xpu-convert": ("native", "openvino"),
    "optimum-intel": ("openvino",),
    "save_low_bit": ("ipex-llm",),
}


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    engine: str = "auto",
    bits: int | None = None,
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    notify: Notify = silent,
) -> Generator:
    """Load a folder or Hub id. A checkpoint is converted on first use, by default to 4 bits."""
    check_settings(bits, threads)
    for name, value, allowed in ("device", device, DEVICES), ("engine", engine, ENGINES):
        if value not in allowed:
            raise UsageError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}.")
    if trust_remote_code and engine != "ipex-llm":
        raise UsageError("Only --engine ipex-llm runs a model's code. Drop --trust-remote-code.")
    threads = threads or cores()
    chosen = _choose_device(device, engine)
    source = Source.find(model)
    picked = _choose_engine(source, engine, chosen)
    if device == "auto":
        reason = " (found no Intel GPU)" if chosen == "cpu" and engine != "native" else ""
        notify(f"Device: {chosen}{reason}. Engine: {picked}.")
    words = _tokenizer(source, tokenizer)
    if picked == "ipex-llm":
        loaded = _load_ipex(source, bits, chosen, threads, trust_remote_code)
    elif source.kind == "optimum-intel":
        loaded = _load_export(source, bits, chosen, threads)
    else:
        loaded = _load_converted(source, picked, bits, chosen, threads, notify)
    family = str(source.config.get("model_type"))
    return Generator(loaded, words, engine_name=picked, device=chosen, family=family, notify=notify)


def _choose_device(device: str, engine: str) -> str:
    if engine == "native":
        if device == "xpu":
            raise UsageError("--engine native runs on the CPU. Leave out --engine or --device.")
        if vector_path() is None:
            raise EdgewiseError(
                "--engine native needs an x86 processor with AVX2, and Linux or macOS. "
                "Use --engine openvino."
            )
        return "cpu"
    if engine == "ipex-llm":
        found = ipex.has_xpu()
    else:
        found = device != "cpu" and _openvino_device("xpu") != "CPU"
    if device == "xpu" and not found:
        raise EdgewiseError(
            "--device xpu was asked for, and no Intel GPU was found. Install Intel's GPU compute "
            "driver and check that you may use the device, or use --device cpu."
        )
    return "xpu" if found and device != "cpu" else "cpu"


def _openvino_device(device: str) -> str:
    from edgewise_xpu_gen.ov import runtime

    return (device == "xpu" and runtime.intel_gpu()) or "CPU"


def _choose_engine(source: Source, engine: str, device: str) -> str:
    able = _RUNS_ON[source.kind]
    # ipex-llm is never chosen unasked: it is not maintained, and its saved weights are a pickle.
    picked = engine
    if engine == "auto":
        picked = "native" if device == "cpu" and "native" in able and vector_path() else "openvino"
    if picked not in able:
        raise UsageError(
            f"{source.name} was written by {source.kind}, so it needs --engine "
            f"{' or '.join(able)}. For another engine, give the original model."
        )
    return picked


def _tokenizer(source: Source, given: str | os.PathLike[str] | None) -> Tokenizer:
    if given is not None:
        words = load_tokenizer(os.fspath(given))
        if isinstance(size := source.config.get("vocab_size"), int):
            check_size(words, size, "Give --tokenizer the model's own.")
        return words
    if source.kind == "save_low_bit" and find_vocabulary(source.folder) is None:
        original = Path(str(source.config.get("_name_or_path")))
        if not (original.is_absolute() and find_vocabulary(original)):
            raise ModelError(
                f"{source.name} has no tokenizer, as save_low_bit saves none. "
                "Name the original model with --tokenizer."
            )
        return load_tokenizer(original)
    return load_tokenizer(source.folder)


def _check_bits(source: Source, bits: int | None, held: int | None) -> None:
    if bits not in (None, held):
        raise UsageError(
            f"{source.name} is already converted{f' to {held} bits' if held else ''}. "
            "Leave out --bits, or give the original model."
        )


def _check_memory(size: int, engine: str, device: str) -> None:
    if device == "xpu":
        from edgewise_xpu_gen.ov import runtime

        resources.check_memory(size, runtime.gpu_memory(_openvino_device(device)), "the GPU")
    # OpenVINO's CPU plugin keeps a second, reordered copy of the weights.
    copies = 2 if (engine, device) == ("openvino", "cpu") else 1
    resources.check_memory(copies * size)


def _load_converted(
    source: Source, engine: str, bits: int | None, device: str, threads: int, notify: Notify
) -> Engine:
    if source.kind == "checkpoint":
        _check_memory(source.converted_size(bits or 4), engine, device)
        model = Converted(cached(source.fetch(), bits or 4, threads, notify))
    else:
        model = Converted(source.fetch())
        _check_bits(source, bits, model.bits)
        _check_memory(model.size, engine, device)
    if engine == "native":
        from edgewise_xpu_gen.native.runner import NativeRunner, compile_kernels

        compile_kernels(notify)
        model.read_ahead()
        runner = NativeRunner(model, lambda ops: decoder(ops, model.config), threads)
        return SlotEngine(runner, model.config)
    from edgewise_xpu_gen.ov.paged import PagedRunner

    return SlotEngine(PagedRunner(model, _openvino_device(device), threads), model.config)


def _load_export(source: Source, bits: int | None, device: str, threads: int) -> Engine:
    from edgewise_xpu_gen.ov.exported import ExportedEngine

    _check_bits(source, bits, None)
    folder = source.fetch()
    _check_memory((folder / EXPORT_WEIGHTS).stat().st_size, "openvino", device)
    return ExportedEngine(folder / EXPORT, source.context_length, _openvino_device(device), threads)


def _load_ipex(source: Source, bits: int | None, device: str, threads: int, trust: bool) -> Engine:
    if bits == 32:
        raise UsageError("ipex-llm runs 4 or 8 bits.")
    if source.kind == "save_low_bit":
        _check_bits(source, bits, {"sym_int4": 4, "sym_int8": 8}.get(source.config[LOW_BIT_KEY]))
    # It loads the whole checkpoint before it quantises.
    size = sum(file.stat().st_size for file in source.fetch().glob("*.safetensors"))
    resources.check_memory(size)
    return ipex.IpexEngine(
        source, bits=bits or 4, device=device, threads=threads, trust_remote_code=trust
    )
