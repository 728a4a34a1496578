"""xpu-convert's job: a folder to ship, run against its source before it is published."""

import importlib.util
import os
from importlib import metadata
from pathlib import Path

from edgewise_core.backend import Backend
from edgewise_core.errors import EdgewiseError, Notify, UsageError, silent
from edgewise_core.source.backend import SourceBackend
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record
from edgewise_core.system.files import large_scratch, new_folder, staged
from edgewise_core.system.machine import cores, free_memory
from edgewise_quant import BRIDGE, HEAD, TABLE, Effort, Grid, Matrix, Quantised, Target, publish
from edgewise_xpu_gen import resources
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.weights.conversion import check_settings, write_folder
from edgewise_xpu_gen.weights.folder import place, usual_bits
from edgewise_xpu_gen.weights.kinds import converted_size, find_model
from edgewise_xpu_gen.weights.layout import GROUP
from edgewise_xpu_gen.weights.quantise import GRIDS
from edgewise_xpu_gen.weights.tensors import Tensors

# In the manifest and the record together.
_BYTES_FOR_EACH_WEIGHT = 400


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    bits: int = 4,
    effort: str = "quick",
    max_mb: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    notify: Notify = silent,
) -> Path:
    """Quantise a Hugging Face folder or Hub id into `output`, which appears whole or not at all."""
    check_settings(bits, threads)
    wanted = Effort(effort, max_mb, calibration)
    folder = new_folder(output)
    source, kind = find_model(model)
    if kind != "checkpoint":
        raise UsageError(f"{model} is already converted ({kind}). Give the original model.")
    resources.check_disk(converted_size(source, bits), folder)
    tensors, name, threads = Tensors(source), source.source, threads or cores()

    def write(path: Path, quantised: Quantised | None) -> Backend:
        write_folder(source, path, bits, threads, notify, quantised)
        recipe = {"quantisation": quantised.record} if quantised else {}
        Record(name, {"bits": bits, **recipe}).write(path)
        return open_model(path, device="cpu", notify=notify)

    if bits == 32 and effort != "full" and not wanted.option and not _has_transformers():
        with staged(folder, large=True) as path:
            write(path, None)  # it would be its own source
        return folder
    with large_scratch(folder.parent) as scratch:
        publish(
            source,
            folder,
            write,
            None if bits == 32 else _target(source, tensors, bits),
            wanted,
            reference=lambda: _reference(source, scratch / "source", threads),
            threads=threads,
            notify=notify,
        )
    return folder


def _target(source: Checkpoint, tensors: Tensors, bits: int) -> Target:
    inventory = tensors.inventory
    weights = {
        part.removesuffix(".weight"): weight
        for weight in inventory.weights.values()
        if usual_bits(weight, bits) < 32 and weight.name not in inventory.routed
        for part in weight.parts
    }

    def grids(matrix: Matrix) -> list[Grid]:
        if matrix.name in (TABLE, BRIDGE):
            return [GRIDS[8]]
        known = matrix.name == HEAD or matrix.name in weights
        return [GRIDS[n] for n in GRIDS if n >= bits] if known else []

    def usual(matrix: Matrix) -> Grid:
        return GRIDS[usual_bits(weights[matrix.name], bits) if matrix.name in weights else 8]

    counted = {
        weight.name: GRIDS[usual_bits(weight, bits)].size(weight.rows, weight.columns or 0)
        for weight in weights.values()
    }
    rest = place(inventory, bits)[1] - sum(counted.values())
    rest += sum(file.stat().st_size for file in source.text_files())
    return Target(
        grids=grids,
        usual=usual,
        activations=GROUP,
        tied="bridge",
        together=lambda matrix: weights[matrix.name].name if matrix.name in weights else matrix,
        other_bytes=rest + _BYTES_FOR_EACH_WEIGHT * len(inventory.weights),
        streams=True,
    )


def _has_transformers() -> bool:
    """Beside ipex-llm there is one that lacks most of our families."""
    found = all(map(importlib.util.find_spec, ["torch", "transformers"]))
    return found and not metadata.version("transformers").startswith("4.")


def _reference(source: Checkpoint, scratch: Path, threads: int) -> Backend | None:
    """transformers, which proves our architecture too; or else our own unquantised engine."""
    if _has_transformers():
        backend = SourceBackend(source)
        if backend.memory() - backend.footprint().mapped < free_memory():
            return backend
    size = converted_size(source, 32)
    try:
        resources.check_memory(size, free_memory())
        resources.check_disk(size, scratch)
    except EdgewiseError:
        return None
    write_folder(source, scratch, 32, threads, silent)
    return open_model(scratch, device="cpu")
