"""Choosing a device and an engine for a model, and handing it to core."""

import dataclasses
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise_core.backend import Model, Opening
from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Engine
from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError, silent
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record, SourceName
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import (
    FileTokenizer,
    find_vocabulary,
    load_tokenizer,
    tokenizer_files,
)
from edgewise_xpu_gen import DEVICES, ENGINES, gpu, ipex, resources
from edgewise_xpu_gen.model.architectures import Inventory, decoder
from edgewise_xpu_gen.model.config import Config, parse_config
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.slots import SlotEngine
from edgewise_xpu_gen.weights.conversion import cached, check_settings
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.kinds import (
    LOW_BIT_KEY,
    Kind,
    converted_size,
    engine_files,
    find_model,
    kind_of,
)

if TYPE_CHECKING:
    from edgewise_core.check.inside import Inside

CACHE_PRECISIONS = ("f32", "f16", "u8")
ACTIVATION_GROUPS = (0, 32, 64, 128)
MOONLIGHT_SYSTEM = "You are a helpful assistant provided by Moonshot-AI."
_MOONLIGHT_CHAT = ChatTemplate(
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
_RUNS_ON = {
    "checkpoint": ("native", "openvino", "ipex-llm"),
    "xpu-convert": ("native", "openvino"),
    "optimum-intel": ("openvino",),
    "save_low_bit": ("ipex-llm",),
}
_SET_KEYS = (
    "engine",
    "device",
    "bits",
    "cache_precision",
    "activation_group",
    "tokenizer",
    "trust_remote_code",
)
_PROCESS_BYTES = 400 * 2**20


@dataclass(frozen=True, kw_only=True)
class XpuBackend:
    """Made by `open_model`, which has checked that these fit together."""

    path: Path
    source: str | None
    model: Checkpoint
    """What runs: for a checkpoint on our own graphs, its conversion in the cache."""
    kind: Kind
    vocabulary: Path
    engine: str
    device: str
    bits: int | None
    cache_precision: str | None
    activation_group: int | None
    trust_remote_code: bool
    scoring: bool

    @property
    def most_workers(self) -> int | None:
        return 1 if self.device == "xpu" else None

    @property
    def libraries(self) -> list[str]:
        engine = {"native": "numba"}.get(self.engine, self.engine)
        return [engine, "ml-dtypes", "safetensors", "tokenizers", "jinja2"]

    def files(self) -> list[Path]:
        own = engine_files(self.model, self.kind, code=self.trust_remote_code)
        return list(dict.fromkeys([*own, *tokenizer_files(self.vocabulary)]))

    def memory(self) -> int:
        size = sum(file.stat().st_size for file in engine_files(self.model, self.kind))
        return _copies(self.engine, self.device) * size + _PROCESS_BYTES

    def inside(self) -> "Inside":
        from edgewise_xpu_gen.inside import XpuInside

        return XpuInside(self)

    def load(self, threads: int) -> Model:
        check_settings(None, threads)
        tokenizer = self._tokenizer()
        engine, rounding = self._engine(threads)
        library = self.libraries[0]
        return Model(
            engine=engine,
            tokenizer=tokenizer,
            runtime="xpu-gen",
            version=f"{_version()} ({library} {metadata.version(library)})",
            device=self.device,
            repetition_penalty=tokenizer.repetition_penalty,
            settings={"engine": self.engine, "bits": self.bits, **rounding},
        )

    def _tokenizer(self) -> FileTokenizer:
        words = load_tokenizer(self.vocabulary)
        family = self.model.model_type
        if family == "deepseek_v3" and len(words.encode("<|im_middle|>", special=False)) == 1:
            chat = dataclasses.replace(words.chat or _MOONLIGHT_CHAT, system=MOONLIGHT_SYSTEM)
            return dataclasses.replace(words, chat=chat)
        return words

    def _engine(self, threads: int) -> tuple[Engine, dict[str, Any]]:
        """The engine, and how it really rounds its cache and its activations."""
        if self.engine == "ipex-llm":
            patched = ipex.IpexEngine(
                self.model,
                saved=self.kind == "save_low_bit",
                bits=self.bits or 4,
                device=self.device,
                threads=threads,
                trust_remote_code=self.trust_remote_code,
            )
            return patched, {"cache_precision": patched.cache_precision}
        if self.engine == "native":
            if vector_path() is None:  # chosen on another machine
                raise EdgewiseError("This worker has no AVX2. Use --set engine=openvino.")
            from edgewise_xpu_gen.native.runner import NativeRunner

            folder = ConvertedFolder(self.model.folder)
            folder.read_ahead()
            native = NativeRunner(folder, lambda ops: decoder(ops, folder.config), threads)
            rounding = {"cache_precision": "f32" if folder.bits == 32 else "f16"}
            return SlotEngine(native, folder.config), rounding
        from edgewise_xpu_gen.ov import runtime
        from edgewise_xpu_gen.ov.exported import ExportedEngine
        from edgewise_xpu_gen.ov.paged import PagedRunner

        # On ARM, paged attention has no cache of float16.
        arm = self.device == "cpu" and platform.machine().lower() in ("aarch64", "arm64")
        wide = self.bits == 32 or (arm and self.kind == "xpu-convert")
        setup = runtime.Setup(
            _openvino_device(self.device),
            threads,
            # OpenVINO's own default of 8 bits changes which tokens come out.
            self.cache_precision or ("f32" if wide else "f16"),
            32 if self.activation_group is None else self.activation_group,
        )
        if self.kind == "optimum-intel":
            exported = ExportedEngine(self.model, setup, scoring=self.scoring)
            return exported, runtime.arithmetic(exported.compiled)
        folder = ConvertedFolder(self.model.folder)
        paged = PagedRunner(folder, setup)
        return SlotEngine(paged, folder.config), runtime.arithmetic(paged.compiled)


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
        _check_choice("cache_precision", cache_precision, CACHE_PRECISIONS)
    if activation_group is not None:
        _check_choice("activation_group", activation_group, ACTIVATION_GROUPS)
    if trust_remote_code and engine != "ipex-llm":
        raise UsageError("Only --engine ipex-llm runs a model's code. Drop --trust-remote-code.")
    found = _find_gpu(device, engine)
    named, named_kind = find_model(name)
    tuned = (cache_precision, activation_group) != (None, None)
    for_cpu = _choose_engine(named, named_kind, engine, "cpu", tuned)
    words = _vocabulary(named, named_kind, tokenizer, reference)
    if words.parent != named.folder and named.vocab_size:
        check_size(load_tokenizer(words), named.vocab_size, "Give --tokenizer the model's own.")

    def on(chosen: gpu.Gpu | None, picked: str) -> XpuBackend:
        model, kind, vocabulary = named, named_kind, words
        source = Record.read(model.folder).source
        if kind == "checkpoint":
            source = SourceName(model.name, model.revision)
            if picked != "ipex-llm":
                size, config = converted_size(model, bits or 4), parse_config(model.config)
                _check_memory(chosen, picked, model, size, config, bits or 4)
                model, kind = find_model(cached(model, bits or 4, cores(), notify))
                vocabulary = words if tokenizer else tokenizer_files(model.folder)[0]
        files = engine_files(model, kind, code=trust_remote_code)
        size, held = sum(file.stat().st_size for file in files), _bits(model, kind, picked, bits)
        ours = ConvertedFolder(model.folder).config if kind == "xpu-convert" else None
        _check_memory(chosen, picked, model, size, ours, held or 4)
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
            backend = on(found, _choose_engine(named, named_kind, engine, "xpu", tuned))
            twin = dataclasses.replace(backend, device="cpu", engine=for_cpu)
            key = repr((found.name, backend.engine, bits, cache_precision, activation_group))
            gpu.check_answers(backend, twin, key + _version(), notify, retry=device == "xpu")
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


def _version() -> str:
    return metadata.version("edgewise-xpu-gen")


def _check_choice(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed or type(value) is not type(allowed[0]):
        raise UsageError(f"{name} is {value!r}; it must be one of {', '.join(map(str, allowed))}.")


def _find_gpu(device: str, engine: str) -> gpu.Gpu | None:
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


def _openvino_device(device: str) -> str:
    from edgewise_xpu_gen.ov import runtime

    if device == "cpu":
        return "CPU"
    if name := runtime.intel_gpu():
        return name
    raise EdgewiseError("This worker has no Intel GPU. Use --set device=cpu.")


def _choose_engine(model: Checkpoint, kind: Kind, engine: str, device: str, tuned: bool) -> str:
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


def _vocabulary(
    model: Checkpoint, kind: Kind, given: str | os.PathLike[str] | None, reference: str | None
) -> Path:
    if given is not None:
        return tokenizer_files(os.fspath(given))[0]
    if find_vocabulary(model.folder) is None:
        original = Path(str(model.config.get("_name_or_path")))
        if kind == "save_low_bit" and original.is_absolute() and find_vocabulary(original):
            return tokenizer_files(original)[0]
        if reference and kind != "checkpoint":
            return tokenizer_files(reference)[0]
        if kind == "save_low_bit":
            raise ModelError(
                f"{model.name} has no tokenizer, as save_low_bit saves none. "
                "Name the original model with --tokenizer."
            )
    return tokenizer_files(model.folder)[0]


def _bits(model: Checkpoint, kind: Kind, engine: str, asked: int | None) -> int | None:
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


def _copies(engine: str, device: str) -> int:
    """OpenVINO's CPU plugin keeps a second, reordered copy of the weights."""
    return 2 if (engine, device) == ("openvino", "cpu") else 1


def _check_memory(
    on: gpu.Gpu | None, engine: str, model: Checkpoint, size: int, ours: Config | None, bits: int
) -> None:
    """`size` is that of the files, and `ours` the config of a model that runs on our graphs."""
    if on and ours:
        needed = gpu.converted_need(on, Inventory(ours), bits, size, ours.context_length)
        gpu.check_room(on, needed)
    elif on and engine == "openvino":
        gpu.check_room(on, gpu.exported_need(model, size))
    resources.check_memory(_copies(engine, "xpu" if on else "cpu") * size)
