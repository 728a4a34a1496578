"""Writing a converted folder, and keeping one in the cache."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edgewise_core.errors import EdgewiseError, ModelError, Notify, UsageError, reason
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import cache_folder, staged
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_xpu_gen import resources
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import BRIDGE_KEY, parse_config
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.folder import FORMAT, MANIFEST, WEIGHTS, place
from edgewise_xpu_gen.weights.layout import BLOCK_BYTES, TILE
from edgewise_xpu_gen.weights.tensors import Tensors

if TYPE_CHECKING:
    from edgewise_quant import Quantised, Rounded

# Values quantised at a time by one thread. This, not the model, sets the peak of memory.
_CHUNK = 2**20


def check_settings(bits: int | None, threads: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in BLOCK_BYTES):
        raise UsageError(f"bits is {bits}; it must be 4, 8 or 32 (not quantised).")
    if threads is not None and not 1 <= threads <= 1024:
        raise UsageError(f"threads is {threads}; it must be from 1 to 1024.")


def cached(source: Checkpoint, bits: int, threads: int, notify: Notify) -> Path:
    """The conversion of `source`, made now if no model with the same content has one."""
    target = cache_folder("xpu-gen") / f"{_content_key(source)[:32]}-{bits}bit-format{FORMAT}"
    if not target.exists():
        notify(f"Converting to {bits} bits, once, into {target}")
        try:
            with staged(target, large=True) as folder:
                write_folder(source, folder, bits, threads, notify)
        except OSError as error:
            if not target.exists():  # else another process finished first
                raise EdgewiseError(
                    f"Cannot write the conversion into the cache ({reason(error)}). Set "
                    "XDG_CACHE_HOME to a folder that you may write, or run xpu-convert."
                ) from error
    return target


def stamp(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is written or replaced."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    marks = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]


def _content_key(source: Checkpoint) -> str:
    """A hash of the files, remembered so that 32 GB are not read at every start."""
    note = cache_folder("xpu-gen") / "hashes" / stamp(source.files())
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", key := note.read_text()):
            return key
    with contextlib.suppress(OSError), staged(note) as scratch:
        scratch.write_text(source.content_hash)
    return source.content_hash


def write_folder(
    source: Checkpoint,
    folder: Path,
    bits: int,
    threads: int,
    notify: Notify,
    quantised: "Quantised | None" = None,
) -> None:
    """Matrices that `quantised` does not hold are rounded here, a few rows at a time."""
    from edgewise_quant import BRIDGE
    from edgewise_xpu_gen.weights.quantise import pack, quantise

    tensors = Tensors(Checkpoint.find(quantised.folder) if quantised else source)
    grids = quantised.grids if quantised else {}
    config = tensors.raw_config | ({BRIDGE_KEY: True} if BRIDGE in grids else {})
    inventory = Inventory(parse_config(config))
    modules = {name: _modules(weight, grids) for name, weight in inventory.weights.items()}
    chosen = {name: grids[parts[0]].bits for name, parts in modules.items() if parts[0] in grids}
    index, size = place(inventory, bits, chosen)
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

    with ThreadPoolExecutor(threads) as pool:
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            tenths = 0
            for name, weight in inventory.weights.items():
                file.seek(index[name][0])
                if quantised and name in chosen:
                    file.write(pack(_calibrated(quantised, modules[name], weight)).data)
                else:
                    step = max(1, _CHUNK // TILE // (weight.columns or 1)) * TILE
                    starts = range(0, weight.rows, step)
                    stops = [*starts[1:], weight.rows]
                    file.writelines(pool.map(chunk, [weight] * len(starts), starts, stops))
                if size > 2**30 and 10 * file.tell() // size > tenths:
                    tenths = 10 * file.tell() // size
                    notify(f"Converted {10 * tenths}%")
            file.truncate(size)
            os.fsync(file.fileno())
        for text in texts:
            shutil.copyfile(text, folder / text.name)
        manifest = {"format": FORMAT, "bits": bits, "config": config, "weights": index}
        (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _modules(weight: Weight, calibrated: Container[str]) -> list[str]:
    """Its parts, as edgewise-quant names them. A tied table goes by the head's name there."""
    from edgewise_quant import HEAD, TABLE

    names = [part.removesuffix(".weight") for part in weight.parts]
    return [HEAD] if names == [TABLE] and TABLE not in calibrated else names


def _calibrated(quantised: "Quantised", modules: Sequence[str], weight: Weight) -> "Rounded":
    from edgewise_quant import stack

    whole = stack([quantised.matrix(name) for name in modules])
    return whole if weight.order is None else whole.take(weight.order)
