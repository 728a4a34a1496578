"""Writing a converted folder, at a place that the user names or in the cache."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError, reason, silent
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record
from edgewise_core.system.files import cache_folder, new_folder, staged
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_xpu_gen import resources
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.folder import FORMAT, MANIFEST, WEIGHTS, place
from edgewise_xpu_gen.weights.kinds import converted_size, find_model
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, TILE
from edgewise_xpu_gen.weights.tensors import Tensors

# Values quantised at a time by one thread. This, not the model, sets the peak of memory.
_CHUNK = 2**20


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
    source, kind = find_model(model)
    if kind != "checkpoint":
        raise UsageError(f"{model} is already converted ({kind}). Give the original model.")
    resources.check_disk(converted_size(source, bits), target)
    tensors = Tensors(source)
    record = Record(source.source, {"bits": bits})
    with staged(target) as folder:
        _write(source, tensors, folder, bits, threads, notify)
        record.write(folder)
    return target


def cached(source: Checkpoint, bits: int, threads: int, notify: Notify) -> Path:
    """The conversion of `source`, made now if no model with the same content has one."""
    tensors = Tensors(source)
    target = cache_folder("xpu-gen") / f"{_content_key(source)[:32]}-{bits}bit-format{FORMAT}"
    if not target.exists():
        notify(f"Converting to {bits} bits, once, into {target}")
        try:
            with staged(target) as folder:
                _write(source, tensors, folder, bits, threads, notify)
        except OSError as error:
            if not target.exists():  # else another process finished first
                raise EdgewiseError(
                    f"Cannot write the conversion into the cache ({reason(error)}). Set "
                    "XDG_CACHE_HOME to a folder that you may write, or run xpu-convert."
                ) from error
    return target


def _stamp(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is written or replaced."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    marks = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]


def _content_key(source: Checkpoint) -> str:
    """A hash of the files, remembered so that 32 GB are not read at every start."""
    note = cache_folder("xpu-gen") / "hashes" / _stamp(source.files())
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", key := note.read_text()):
            return key
    with contextlib.suppress(OSError), staged(note) as scratch:
        scratch.write_text(source.content_hash)
    return source.content_hash


def _write(
    source: Checkpoint,
    tensors: Tensors,
    folder: Path,
    bits: int,
    threads: int | None,
    notify: Notify,
) -> None:
    from edgewise_xpu_gen.weights.quantise import quantise

    index, size = place(tensors.inventory, bits)
    texts = source.text_files()
    resources.check_disk(size + sum(file.stat().st_size for file in texts), folder)
    load_tokenizer(source.folder)  # so that a missing one is found before the long work

    def chunk(weight: Weight, start: int, stop: int) -> bytes:
        rows = tensors.rows(weight, start, stop)
        try:
            if not np.isfinite(rows).all():
                raise ValueError("NaN or infinite values")
            return (quantise(rows, index[weight.name][1]) if weight.columns else rows).tobytes()
        except ValueError as error:
            raise ModelError(f"{weight.name} has {error}. Download the model again.") from error

    threads = threads or cores()
    with ThreadPoolExecutor(threads) as pool:
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            tenths = 0
            for name, weight in tensors.inventory.weights.items():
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
        config = tensors.raw_config
        manifest = {"format": FORMAT, "bits": bits, "config": config, "weights": index}
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
