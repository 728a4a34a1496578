"""The three kinds of model, as the evaluation sees them. Nothing here imports torch."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.backend import Model, Opening
from edgewise_core.bench.loop import Bare
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record
from edgewise_core.system.memory import Footprint
from edgewise_core.tokenizer_files import tokenizer_files
from edgewise_core.workers.process import thread_limits
from edgewise_et_eval.engine.vocabulary import tokenizer_beside

if TYPE_CHECKING:
    from edgewise_core.check.inside import Inside

_TORCH_BYTES = 200 * 2**20
_WORKER_BYTES = 50 * 2**20
_SETTINGS: Mapping[str, click.ParamType[Any]] = {
    "tokenizer": click.STRING,
    "ptd": click.Path(path_type=Path),
    "method": click.STRING,
    "runner": click.BOOL,
    "tokenizer_bin": click.Path(path_type=Path),
    "device": click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    "image_splitting": click.BOOL,
}


@dataclass(frozen=True, kw_only=True)
class PteBackend:
    path: Path
    tokenizer: Path
    ptd: Path | None = None
    device_tokenizer: Path | None = None
    """The file for ExecuTorch's C++ tokenizer and runner, if they are to be used."""
    max_length: int | None = None
    share: bool = True
    scoring: bool = True
    """False when the model only generates, so that going back need not be proved."""
    image_splitting: bool = True
    method: str | None = None
    libraries = ("executorch", "torch", "tokenizers", "pillow", "jinja2", "click")

    @property
    def source(self) -> str | None:
        return Record.read(self.path).source

    def files(self) -> list[Path]:
        others = filter(None, (self.ptd, self.device_tokenizer))
        return list(dict.fromkeys([self.path, *tokenizer_files(self.tokenizer), *others]))

    def memory(self) -> int:
        return self.footprint().one

    def footprint(self) -> Footprint:
        from edgewise_et_eval.pte import layout

        # XNNPACK repacks the weights. The C++ runner loads all of it again.
        sizes, copies = layout.sizes(self.path, self.method), 2 if self.device_tokenizer else 1
        weights = _size([self.path, *filter(None, [self.ptd])])
        return Footprint(
            shared=_TORCH_BYTES + copies * (weights + sizes.planned),
            own=_WORKER_BYTES + 2 * 64 * sizes.row,
            per_token=sizes.per_token,
            reserved=True,
            forks=True,
        )

    def inside(self) -> "Inside":
        from edgewise_et_eval.inside import PteInside

        return PteInside(self.path, self.ptd, self.method)

    def load(self, threads: int) -> Model:
        # The attention kernel calls torch's BLAS from each of ExecuTorch's threads. If every one
        # starts threads of its own, two are slower than one. BLAS reads this when it is loaded.
        os.environ.update(thread_limits(1))
        from edgewise_et_eval.pte.loading import load

        return load(**vars(self), threads=threads)

    def bare(self) -> Bare | None:
        os.environ.update(thread_limits(1))
        from edgewise_et_eval.pte.bare import RunnerLaps, bindings

        files = (self.path, self.device_tokenizer or self.tokenizer, self.ptd)
        laps = functools.partial(RunnerLaps, bindings(), files)
        return laps if self.method in (None, "forward") else None  # the runner calls no other


@dataclass(frozen=True, kw_only=True)
class ProgramBackend:
    """A .pt2 file, as torch.export.save writes it."""

    path: Path
    tokenizer: Path
    max_length: int | None = None
    device: str = "auto"
    source: None = None

    def files(self) -> list[Path]:
        return [self.path, *tokenizer_files(self.tokenizer)]

    def memory(self) -> int:
        # Weights stored in a byte each are expanded to four more.
        return 4 * _TORCH_BYTES + 7 * _size([self.path])

    def load(self, threads: int) -> Model:
        from edgewise_et_eval.pre_export.program import load

        return load(self.path, self.tokenizer, self.max_length, self.device, threads)


@dataclass(frozen=True, kw_only=True)
class EagerBackend:
    """A Hugging Face folder, or a checkpoint with its `params`, before export."""

    path: Path
    tokenizer: Path
    params: Path | None = None
    source: str | None = None
    flags: tuple[str, ...] = ()
    """For the parser of ExecuTorch's export_llama."""
    file_flags: Mapping[str, Path] = field(default_factory=dict)
    max_length: int | None = None
    device: str = "auto"
    save_to: str | None = None
    image_splitting: bool = True

    def files(self) -> list[Path]:
        weights = [self.path, self.params] if self.params else Checkpoint.find(self.path).files()
        tokenizer = tokenizer_files(self.tokenizer)
        return list(dict.fromkeys([*weights, *tokenizer, *self.file_flags.values()]))

    def memory(self) -> int:
        # 16-bit weights become float32, beside the checkpoint and any quantised and expanded copy.
        # Tracing and quantising a graph make further copies.
        traced = any(flag.startswith("--pt2e_quantize") for flag in self.flags)
        return 4 * _TORCH_BYTES + (14 if traced else 6) * _size(self.files())

    def load(self, threads: int) -> Model:
        from edgewise_et_eval.pre_export.eager import load

        arguments = {name: value for name, value in vars(self).items() if name != "source"}
        return load(**arguments, threads=threads)


def find_tokenizer(named: str | Path | None, model_file: Path, source: str | None = None) -> Path:
    """The one that the user named, else the one beside the file, else its source's."""
    if found := None if named else tokenizer_beside(model_file):
        return found
    if chosen := named or source:
        return tokenizer_files(chosen)[0]
    raise UsageError(
        f"There is no tokenizer beside {model_file}. Give --tokenizer (for `edgewise`, --set "
        "tokenizer=...) a Hub id, a folder, a tokenizer.json, or a SentencePiece or tiktoken file."
    )


def open_model(name: str, opening: Opening) -> PteBackend | ProgramBackend | None:
    """This package's entry point in `edgewise.runtimes`."""
    path = Path(name)
    if not (_pte_files(path) if path.is_dir() else path.suffix.lower() in (".pte", ".pt2")):
        return None
    settings = {}
    for key, value in opening.settings.items():
        if key not in _SETTINGS:
            raise UsageError(f"ExecuTorch has no setting {key}. It has: {', '.join(_SETTINGS)}.")
        try:
            settings[key] = _SETTINGS[key].convert(str(value), None, None)
        except click.BadParameter as error:
            raise UsageError(f"The setting {key} is wrong: {error.message}") from error
    return open_file(
        path,
        max_length=opening.max_length,
        share=opening.share,
        scoring=opening.scoring,
        reference=opening.reference,
        **settings,
    )


def open_file(
    path: Path,
    *,
    tokenizer: str | Path | None = None,
    tokenizer_bin: Path | None = None,
    ptd: Path | None = None,
    runner: bool = False,
    max_length: int | None = None,
    share: bool = True,
    scoring: bool = True,
    device: str = "auto",
    image_splitting: bool = True,
    method: str | None = None,
    reference: str | None = None,
) -> PteBackend | ProgramBackend:
    """`path` is a .pte or .pt2 file, or a folder with one .pte file in it."""
    path = path.absolute()
    if path.is_dir():
        found = _pte_files(path)
        if len(found) != 1:
            raise UsageError(f"{path} holds {len(found)} .pte files. Name the file itself.")
        (path,) = found
    for file in filter(None, (path, ptd, tokenizer_bin)):
        if not file.is_file():
            raise ModelError(f"There is no file {file}. Check the path.")
    vocabulary = find_tokenizer(tokenizer or tokenizer_bin, path, reference)
    if path.suffix.lower() == ".pt2":
        if ptd or runner or tokenizer_bin or method:
            raise UsageError(
                "ptd, runner, tokenizer_bin and method have no meaning for a .pt2 file."
            )
        return ProgramBackend(path=path, tokenizer=vocabulary, max_length=max_length, device=device)
    if device == "cuda":
        raise UsageError("A .pte file runs where it was lowered to. Drop --device.")
    ptd = ptd or next(filter(Path.is_file, [path.with_suffix(".ptd")]), None)
    device_tokenizer = tokenizer_bin or (vocabulary if runner else None)
    return PteBackend(
        path=path,
        tokenizer=vocabulary,
        ptd=ptd and ptd.absolute(),
        device_tokenizer=device_tokenizer and device_tokenizer.absolute(),
        max_length=max_length,
        share=share,
        scoring=scoring,
        image_splitting=image_splitting,
        method=method,
    )


def hub_model(name: str, tokenizer: str | Path | None) -> tuple[Path, Path, str]:
    """A Hugging Face model's folder, its vocabulary, and the name to record as its source."""
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise UsageError(
            f"{name} has no config.json, so it is not a Hugging Face model. Give an exported file "
            "with --pte, or a checkpoint with --checkpoint and --params."
        )
    checkpoint = Checkpoint.find(name)
    checkpoint.files()  # fetches the weights
    return checkpoint.folder, tokenizer_files(tokenizer or checkpoint.folder)[0], checkpoint.source


def _pte_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".pte")


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
