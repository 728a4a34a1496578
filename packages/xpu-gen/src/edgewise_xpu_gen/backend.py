"""Choosing a device and an engine for a model, and handing it to core."""

import dataclasses
import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from edgewise_core.backend import Model, Opening
from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Engine
from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError
from edgewise_core.system.hub import source_name
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import (
    FileTokenizer,
    find_vocabulary,
    load_tokenizer,
    tokenizer_files,
)
from edgewise_xpu_gen import DEVICES, ENGINES, ipex, resources
from edgewise_xpu_gen.native.processor import vector_path
from edgewise_xpu_gen.weights.conversion import cached, check_settings, silent
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.kinds import LOW_BIT_KEY, NamedModel, kind_of

CACHE_PRECISIONS = ("f32", "f16", "u8")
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
_SET_KEYS = ("engine", "device", "bits", "cache_precision", "tokenizer", "trust_remote_code")
_PROCESS_BYTES = 400 * 2**20


@dataclass(frozen=True, kw_only=True)
class XpuBackend:
    """Made by `open_model`, which has checked that these fit together."""

    path: Path
    source: str | None
    model: NamedModel
    """What runs: for a checkpoint on our own graphs, its conversion in the cache."""
    vocabulary: Path
    engine: str
    device: str
    bits: int | None
    cache_precision: str | None
    trust_remote_code: bool
    scoring: bool

    @property
    def most_workers(self) -> int | None:
        return 1 if self.device == "xpu" else None

    def files(self) -> list[Path]:
        own = self.model.files(code=self.trust_remote_code)
        return list(dict.fromkeys([*own, *tokenizer_files(self.vocabulary)]))

    def memory(self) -> int:
        size = sum(file.stat().st_size for file in self.model.files())
        return _copies(self.engine, self.device) * size + _PROCESS_BYTES

    def load(self, threads: int) -> Model:
        check_settings(None, threads)
        tokenizer = self._tokenizer()
        engine, cache_precision = self._engine(threads)
        library = {"native": "numba"}.get(self.engine, self.engine)
        return Model(
            engine=engine,
            tokenizer=tokenizer,
            runtime="xpu-gen",
            version=f"{metadata.version('edgewise-xpu-gen')} "
            f"({library} {metadata.version(library)})",
            device=self.device,
            repetition_penalty=tokenizer.repetition_penalty,
            settings={"engine": self.engine, "bits": self.bits, "cache_precision": cache_precision},
        )

    def _tokenizer(self) -> FileTokenizer:
        words = load_tokenizer(self.vocabulary)
        family = self.model.config.get("model_type")
        if family == "deepseek_v3" and len(words.encode("<|im_middle|>", special=False)) == 1:
            chat = dataclasses.replace(words.chat or _MOONLIGHT_CHAT, system=MOONLIGHT_SYSTEM)
            return dataclasses.replace(words, chat=chat)
        return words

    def _engine(self, threads: int) -> tuple[Engine, str]:
        """The engine, and the precision of the cache that it really has."""
        if self.engine == "ipex-llm":
            patched = ipex.IpexEngine(
                self.model,
                bits=self.bits or 4,
                device=self.device,
                threads=threads,
                trust_remote_code=self.trust_remote_code,
            )
            return patched, patched.cache_precision
        if self.model.kind == "optimum-intel":
            from edgewise_xpu_gen.ov.exported import ExportedEngine

            device = _openvino_device(self.device)
            exported = ExportedEngine(self.model, device, threads, self.cache_precision or "f16")
            return exported, exported.cache_precision
        from edgewise_xpu_gen.slots import SlotEngine

        folder = ConvertedFolder(self.model.folder)
        if self.engine == "native":
            from edgewise_xpu_gen.model.architectures import decoder
            from edgewise_xpu_gen.native.runner import NativeRunner

            folder.read_ahead()
            native = NativeRunner(folder, lambda ops: decoder(ops, folder.config), threads)
            return SlotEngine(native, folder.config), "f32" if folder.bits == 32 else "f16"
        from edgewise_xpu_gen.ov.paged import PagedRunner

        precision = self.cache_precision or ("f32" if folder.bits == 32 else "f16")
        paged = PagedRunner(folder, _openvino_device(self.device), threads, precision)
        return SlotEngine(paged, folder.config), paged.cache_precision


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
            f"--set {unknown[0]} is not a setting of this model. Its are: {', '.join(_SET_KEYS)}."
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
    if trust_remote_code and engine != "ipex-llm":
        raise UsageError("Only --engine ipex-llm runs a model's code. Drop --trust-remote-code.")
    chosen = _choose_device(device, engine)
    model = NamedModel.find(name)
    picked = _choose_engine(model, engine, chosen)
    if cache_precision and picked != "openvino":
        raise UsageError(f"Only engine=openvino takes cache_precision, and this would be {picked}.")
    if device == "auto":
        reason = " (found no Intel GPU)" if chosen == "cpu" and engine != "native" else ""
        notify(f"Device: {chosen}{reason}. Engine: {picked}.")
    vocabulary = _vocabulary(model, tokenizer, reference)
    if vocabulary.parent != model.folder and model.vocab_size:
        check_size(
            load_tokenizer(vocabulary), model.vocab_size, "Give --tokenizer the model's own."
        )
    path, source = model.folder, source_name(name) if model.kind == "checkpoint" else None
    if model.kind == "checkpoint" and picked != "ipex-llm":
        _check_memory(model.converted_size(bits or 4), picked, chosen)
        model = NamedModel.find(cached(model.fetch(), bits or 4, cores(), notify))
        if tokenizer is None:
            vocabulary = tokenizer_files(model.folder)[0]
    model.fetch(*["*.py"] * trust_remote_code)
    bits = _bits(model, picked, bits)
    _check_memory(sum(file.stat().st_size for file in model.files()), picked, chosen)
    if picked == "native":
        from edgewise_xpu_gen.native.runner import compile_kernels

        compile_kernels(notify)  # here, or every worker would
    return XpuBackend(
        path=path,
        source=source,
        model=model,
        vocabulary=vocabulary,
        engine=picked,
        device=chosen,
        bits=bits,
        cache_precision=cache_precision,
        trust_remote_code=trust_remote_code,
        scoring=scoring,
    )


def _check_choice(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise UsageError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}.")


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
        ipex.require()
        found = device != "cpu" and ipex.has_xpu()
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


def _choose_engine(model: NamedModel, engine: str, device: str) -> str:
    able = _RUNS_ON[model.kind]
    # ipex-llm is never chosen unasked: it is not maintained, and its saved weights are a pickle.
    picked = engine
    if engine == "auto":
        picked = "native" if device == "cpu" and "native" in able and vector_path() else "openvino"
    if picked not in able:
        raise UsageError(
            f"{model.name} was written by {model.kind}, so it needs --engine "
            f"{' or '.join(able)}. For another engine, give the original model."
        )
    return picked


def _vocabulary(
    model: NamedModel, given: str | os.PathLike[str] | None, reference: str | None
) -> Path:
    if given is not None:
        return tokenizer_files(os.fspath(given))[0]
    if find_vocabulary(model.folder) is None:
        original = Path(str(model.config.get("_name_or_path")))
        if model.kind == "save_low_bit" and original.is_absolute() and find_vocabulary(original):
            return tokenizer_files(original)[0]
        if reference and model.kind != "checkpoint":
            return tokenizer_files(reference)[0]
        if model.kind == "save_low_bit":
            raise ModelError(
                f"{model.name} has no tokenizer, as save_low_bit saves none. "
                "Name the original model with --tokenizer."
            )
    return tokenizer_files(model.folder)[0]


def _bits(model: NamedModel, engine: str, asked: int | None) -> int | None:
    """The bits that will run; None where the files do not say."""
    if engine == "ipex-llm" and asked == 32:
        raise UsageError("ipex-llm runs 4 or 8 bits.")
    held = None
    if model.kind == "checkpoint":
        return asked or 4
    if model.kind == "xpu-convert":
        held = ConvertedFolder(model.folder).bits
    elif model.kind == "save_low_bit":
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


def _check_memory(size: int, engine: str, device: str) -> None:
    if (engine, device) == ("openvino", "xpu"):
        from edgewise_xpu_gen.ov import runtime

        resources.check_memory(size, runtime.gpu_memory(_openvino_device(device)), "the GPU")
    resources.check_memory(_copies(engine, device) * size)
