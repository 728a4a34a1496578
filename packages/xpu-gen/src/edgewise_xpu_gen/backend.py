"""Opening a model: its settings are checked, and a GPU that fails is left for the CPU."""

import dataclasses
import os
from pathlib import Path

from edgewise_core.backend import Opening
from edgewise_core.errors import ModelError, Notify, UsageError, silent
from edgewise_core.source.record import Record, SourceName
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import (
    load_tokenizer,
    tokenizer_files,
)
from edgewise_xpu_gen import DEVICES, ENGINES, choice, gpu
from edgewise_xpu_gen.loading import CACHE_BYTES, XpuBackend, version
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights.conversion import cached, check_settings
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.kinds import (
    converted_size,
    engine_files,
    find_model,
    kind_of,
)
from edgewise_xpu_gen.words import vocabulary_of

__all__ = ["XpuBackend", "open_model", "opener"]

ACTIVATION_GROUPS = (0, 32, 64, 128)
_SET_KEYS = (
    "engine",
    "device",
    "bits",
    "cache_precision",
    "activation_group",
    "tokenizer",
    "trust_remote_code",
)


def opener(name: str, opening: Opening) -> XpuBackend | None:
    """The entry point. A plain checkpoint is ours only with `--set engine`, since we would run a
    4-bit conversion in its place."""
    settings = dict(opening.settings)
    if "engine" not in settings and kind_of(Path(name)) == "checkpoint":
        return None
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        return None
    if unknown := [key for key in settings if key not in _SET_KEYS]:
        raise UsageError(
            f"--set {unknown[0]} is not a setting of this model. It has: {', '.join(_SET_KEYS)}."
        )
    if not isinstance(settings.get("trust_remote_code", False), bool):
        raise UsageError("trust_remote_code must be true or false.")
    if "tokenizer" in settings:
        settings["tokenizer"] = str(settings["tokenizer"])
    return open_model(
        name,
        **settings,
        reference=opening.reference,
        scoring=opening.scoring and opening.share,
        notify=opening.notify,
    )


def open_model(
    name: str | os.PathLike[str],
    *,
    device: str = "auto",
    engine: str = "auto",
    bits: int | None = None,
    cache_precision: str | None = None,
    activation_group: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    reference: str | None = None,
    scoring: bool = False,
    notify: Notify = silent,
) -> XpuBackend:
    """Check a folder or Hub id. A checkpoint is converted on first use, by default to 4 bits."""
    check_settings(bits, None)
    _check_choice("device", device, DEVICES)
    _check_choice("engine", engine, ENGINES)
    if cache_precision is not None:
        _check_choice("cache_precision", cache_precision, tuple(CACHE_BYTES))
    if activation_group is not None:
        _check_choice("activation_group", activation_group, ACTIVATION_GROUPS)
    if trust_remote_code and engine != "ipex-llm":
        raise UsageError("Only --engine ipex-llm runs a model's code. Drop --trust-remote-code.")
    found = choice.find_gpu(device, engine)
    named, named_kind = find_model(name)
    tuned = (cache_precision, activation_group) != (None, None)
    for_cpu = choice.engine_for(named, named_kind, engine, "cpu", tuned)
    words = vocabulary_of(named, named_kind, tokenizer, reference)
    if words.parent != named.folder and named.vocab_size:
        check_size(load_tokenizer(words), named.vocab_size, "Give --tokenizer the model's own.")

    def on(chosen: gpu.Gpu | None, picked: str) -> XpuBackend:
        model, kind, vocabulary = named, named_kind, words
        source = Record.read(model.folder).source
        if kind == "checkpoint":
            source = SourceName(model.name, model.revision)
            if picked != "ipex-llm":
                size, config = converted_size(model, bits or 4), parse_config(model.config)
                choice.check_memory(chosen, picked, model, size, config, bits or 4)
                model, kind = find_model(cached(model, bits or 4, cores(), notify))
                vocabulary = words if tokenizer else tokenizer_files(model.folder)[0]
        files = engine_files(model, kind, code=trust_remote_code)
        size = sum(file.stat().st_size for file in files)
        held = choice.bits_for(model, kind, picked, bits)
        ours = ConvertedFolder(model.folder).config if kind == "xpu-convert" else None
        choice.check_memory(chosen, picked, model, size, ours, held or 4)
        if picked == "native":
            from edgewise_xpu_gen.native.runner import compile_kernels

            compile_kernels(notify)  # here, or every worker would
        return XpuBackend(
            path=named.folder,
            source=source,
            model=dataclasses.replace(model, revision=None),  # all is fetched
            kind=kind,
            vocabulary=vocabulary,
            engine=picked,
            device="xpu" if chosen else "cpu",
            bits=held,
            cache_precision=cache_precision,
            activation_group=activation_group,
            trust_remote_code=trust_remote_code,
            scoring=scoring,
        )

    why = "" if engine == "native" else " (found no Intel GPU)"
    if found:
        try:
            if device == "auto":
                gpu.check_experts(found, named)
            backend = on(found, choice.engine_for(named, named_kind, engine, "xpu", tuned))
            twin = dataclasses.replace(backend, device="cpu", engine=for_cpu)
            key = repr((found.name, backend.engine, bits, cache_precision, activation_group))
            gpu.check_answers(backend, twin, key + version(), notify, retry=device == "xpu")
        except gpu.UnfitError as error:
            if device == "xpu":
                raise ModelError(
                    f"The GPU cannot run this model, as {error}. Use --device cpu, or try a newer "
                    "GPU driver."
                ) from None
            why = f" (not the GPU, as {error}; --device xpu tries it again)"
        else:
            if device == "auto":
                notify(f"Device: xpu. Engine: {backend.engine}.")
            return backend
    if device == "auto":
        notify(f"Device: cpu{why}. Engine: {for_cpu}.")
    return on(None, for_cpu)


def _check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed or type(value) is not type(allowed[0]):
        raise UsageError(f"{name} is {value!r}; it must be one of {', '.join(map(str, allowed))}.")
