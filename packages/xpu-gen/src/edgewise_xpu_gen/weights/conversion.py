"""Writing a converted folder, at a place that the user names or in the cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from edgewise_core.errors import ModelError, Notify, UsageError
from edgewise_core.system.files import cache_folder, content_hash, new_folder, staged
from edgewise_core.system.hub import TEXT_FILES
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_xpu_gen import resources
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.checkpoint import Checkpoint
from edgewise_xpu_gen.weights.folder import FORMAT, MANIFEST, WEIGHTS, place, stored_bits
from edgewise_xpu_gen.weights.kinds import NamedModel
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, TILE

# Values quantised at a time by one thread. This, not the model, sets the peak of memory.
_CHUNK = 2**20


def silent(message: str) -> None:
    pass


def check_settings(bits: int | None, threads: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in BLOCK_BYTES):
        raise UsageError(f"bits is {bits}; it must be 4, 8 or 32 (not quantised).")
    if threads is not None and not 1 <= threads <= 1024:
        raise UsageError(f"threads is {threads}; it must be from 1 to 1024.")


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    bits: int = 4,
    threads: int | None = None,
    notify: Notify = silent,
) -> Path:
    """Quantise a Hugging Face folder or Hub id into `output`, which appears whole or not at all."""
    check_settings(bits, threads)
    target = new_folder(output)
    source = NamedModel.find(model)
    if source.kind != "checkpoint":
        raise UsageError(f"{model} is already converted ({source.kind}). Give the original model.")
    resources.check_disk(source.converted_size(bits), target)
    _write(Checkpoint(source.fetch()), target, bits, threads, notify)
    return target


def cached(source: Path, bits: int, threads: int, notify: Notify) -> Path:
    """The conversion of `source`, made now if no model with the same content has one."""
    checkpoint = Checkpoint(source)
    key = _content_key([*checkpoint.shards, *_text_files(source)], threads)
    target = cache_folder("xpu-gen") / f"{key[:32]}-{bits}bit-format{FORMAT}"
    if not target.exists():
        notify(f"Converting to {bits} bits, once, into {target}")
        try:
            _write(checkpoint, target, bits, threads, notify)
        except OSError:
            if not target.exists():  # else another process finished first
                raise
    return target


def _stamp(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is written or replaced."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    marks = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]


def _content_key(files: Sequence[Path], threads: int) -> str:
    """A hash of the files, remembered so that 32 GB are not read at every start."""
    note = cache_folder("xpu-gen") / "hashes" / _stamp(files)
    if not note.exists():
        with ThreadPoolExecutor(threads) as pool:
            hashes = list(pool.map(lambda file: file.name + content_hash([file]), files))
        with staged(note) as scratch:
            scratch.write_text(hashlib.sha256(json.dumps(hashes).encode()).hexdigest())
    return note.read_text()


def _text_files(source: Path) -> list[Path]:
    files = {file for pattern in TEXT_FILES for file in source.glob(pattern) if file.is_file()}
    return sorted(file for file in files if not file.name.endswith(".index.json"))


def _write(
    checkpoint: Checkpoint, target: Path, bits: int, threads: int | None, notify: Notify
) -> None:
    from edgewise_xpu_gen.weights.quantise import quantise

    index, size = place(checkpoint.inventory, bits)
    texts = _text_files(checkpoint.path)
    resources.check_disk(size + sum(file.stat().st_size for file in texts), target)
    load_tokenizer(checkpoint.path)  # so that a missing one is found before the long work

    def chunk(weight: Weight, start: int, stop: int) -> bytes:
        rows = checkpoint.rows(weight, start, stop)
        try:
            if not np.isfinite(rows).all():
                raise ValueError("NaN or infinite values")
            return (quantise(rows, stored_bits(weight, bits)) if weight.columns else rows).tobytes()
        except ValueError as error:
            raise ModelError(f"{weight.name} has {error}. Download the model again.") from error

    threads = threads or cores()
    with staged(target) as folder, ThreadPoolExecutor(threads) as pool:
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            tenths = 0
            for name, weight in checkpoint.inventory.weights.items():
                step = max(1, _CHUNK // TILE // (weight.columns or 1)) * TILE
                starts = range(0, weight.rows, step)
                stops = [*starts[1:], weight.rows]
                file.seek(index[name][0])
                file.writelines(pool.map(chunk, [weight] * len(starts), starts, stops))
                if size > 2**30 and 10 * file.tell() // size > tenths:
                    tenths = 10 * file.tell() // size
                    notify(f"Converted {10 * tenths}%")
            file.truncate(size)
            os.fsync(file.fileno())
        for text in texts:
            shutil.copyfile(text, folder / text.name)
        config = checkpoint.raw_config
        manifest = {"format": FORMAT, "bits": bits, "config": config, "weights": index}
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
