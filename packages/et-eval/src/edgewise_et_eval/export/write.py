"""The whole export: prove, calibrate, lower, check, and publish the file with its tokenizer."""

import filecmp
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from edgewise_core.backend import Backend
from edgewise_core.engine import Engine
from edgewise_core.errors import Notify, silent
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.proof import LENGTH, prove
from edgewise_core.source.record import Record
from edgewise_core.system.files import staged
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import VOCABULARY_FILES, load_tokenizer, tokenizer_files
from edgewise_core.tokenizer_files.config import CONFIG_FILES
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.engine.embedder import Sight
from edgewise_et_eval.engine.preprocessing import read_preprocessor
from edgewise_et_eval.engine.vocabulary import own_tokenizer_folder
from edgewise_et_eval.export.lower import lower, step_count
from edgewise_et_eval.export.recipe import Recipe, recipe_for, target_for
from edgewise_et_eval.pre_export.huggingface import Converted, convert
from edgewise_et_eval.pre_export.structure import CURE, describe
from edgewise_et_eval.pte.methods import engine_of
from edgewise_et_eval.pte.runtime import PteFile
from edgewise_quant import TABLE, Effort, Outcome, Quantised, publish


def export(
    model: str,
    output: Path,
    *,
    effort: Effort | None = None,
    max_length: int | None = None,
    notify: Notify = silent,
    **choices: Any,
) -> Outcome:
    """`choices` are those of `recipe_for`."""
    checkpoint = Checkpoint.find(model)
    folder, shape = checkpoint.folder, describe(checkpoint, max_length)
    tokenizer = load_tokenizer(folder)
    check_size(tokenizer, shape.config.vocab_size, f"Put the right one in {folder}.")
    if shape.sees:
        read_preprocessor(folder)  # a file that could be shown no picture is not worth the wait
    recipe = recipe_for(shape, tokenizer, **choices)
    checkpoint.files()  # fetches the weights
    name = checkpoint.source
    target = target_for(shape, recipe, _encoder_bytes(convert(folder, max_length)))
    prove_structure(checkpoint)

    def write(path: Path, quantised: Quantised | None) -> Backend:
        source = convert(quantised.folder if quantised else folder, max_length)
        write_file(source, recipe, quantised, path)
        return open_file(path, tokenizer=folder)

    files, effort = tokenizer_files(folder), effort or Effort()
    size = sum(file.stat().st_size for file in files)
    outcome = publish(checkpoint, output, write, target, effort, beside=size, notify=notify)
    beside = copy_tokenizer(files, output)
    fields = {
        "quantize": f"8da{recipe.linear.bits}w" if recipe.linear else "none",
        "group_size": (recipe.linear and recipe.linear.group) or None,
        "quantize_embedding": bool(recipe.table),
        "effort": outcome.effort,
        "kl": outcome.kl,
        "quantisation": outcome.record,
    }
    Record(name, fields).write(output)
    notify(_weights_in_words(recipe, outcome, shape.sees))
    notify(f"Wrote {output} (context {shape.length}); its tokenizer is in {beside}.")
    return outcome


def write_file(source: Converted, recipe: Recipe, quantised: Quantised | None, path: Path) -> None:
    """The bare .pte file, unproved and unchecked."""
    form = "{desc:20} {bar} {n}/{total} [{elapsed}]"
    with tqdm(total=step_count(source), bar_format=form, leave=False, disable=None) as bar:

        def step(name: str) -> None:
            bar.update()
            bar.set_description_str(name)

        with path.open("wb") as file:
            lower(source, recipe, quantised, step).write_to_file(file)


def prove_structure(checkpoint: Checkpoint) -> None:
    prove(
        checkpoint.config,
        _twin_engine,
        exporter="et-export",
        cure=CURE,
        packages=["edgewise_et_eval"],
        libraries=["executorch"],
    )


def _twin_engine(folder: Path, output: Path) -> Engine:
    source = convert(folder, min(LENGTH, describe(Checkpoint.find(folder), None).length))
    recipe = recipe_for(source.structure, load_tokenizer(folder), quantize="none")
    write_file(source, recipe, None, output)
    return engine_of(PteFile(output), None, Sight(folder=folder))


def _encoder_bytes(source: Converted) -> int:
    """With its linear layers at 8 bits. Their scales and the program take a little more."""
    if source.encoder is None:
        return 0
    stem = source.encoder.stem
    floats = sum(tensor.numel() for tensor in [*stem.parameters(), *stem.buffers()])
    rest = [*source.encoder.blocks.parameters(), *source.encoder.top.parameters()]
    return int(4 * floats + 1.02 * sum(w.numel() * (1 if w.ndim == 2 else 4) for w in rest))


def _weights_in_words(recipe: Recipe, outcome: Outcome, sees: bool) -> str:
    kinds = []
    if linear := recipe.linear:
        groups = f", in groups of {linear.group}" * bool(linear.group)
        kinds.append(f"{linear.bits}-bit in the decoder's linear layers{groups}")
        chosen = outcome.record["bits"] if outcome.record else {}
        counts = Counter(bits for name, bits in chosen.items() if name != TABLE)
        if linear.bits == 4 and counts[8]:
            kinds.append(f"8-bit in {counts[8]} of those {counts.total()}")
        kinds += ["8-bit in the image encoder's"] * sees
    kinds += ["8-bit in the embedding table"] * bool(recipe.table)
    return f"Weights are {'; '.join([*kinds, 'float32 elsewhere' if kinds else 'all float32'])}."


def copy_tokenizer(files: list[Path], output: Path) -> Path:
    """Beside the output, or in a folder of its own if another model's files are there."""
    ours = {file.name: file for file in files}
    present = [
        path for n in (*VOCABULARY_FILES, *CONFIG_FILES) if (path := output.parent / n).exists()
    ]
    own_folder = own_tokenizer_folder(output)
    clash = own_folder.exists() or not all(
        path.name in ours and filecmp.cmp(path, ours[path.name], shallow=False) for path in present
    )
    folder = own_folder if clash else output.parent
    for file in files:
        with staged(folder / file.name) as path:
            shutil.copyfile(file, path)
    for name in {*VOCABULARY_FILES, *CONFIG_FILES} - set(ours):
        (own_folder / name).unlink(missing_ok=True)  # left by the export that this one replaces
    return folder
