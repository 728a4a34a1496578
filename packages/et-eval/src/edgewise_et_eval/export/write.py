"""The whole export: convert, lower, check, and write the file with its tokenizer."""

import filecmp
import shutil
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.system.files import staged
from edgewise_core.system.hub import model_folder, source_name
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import VOCABULARY_FILES, load_tokenizer, tokenizer_files
from edgewise_core.tokenizer_files.config import CONFIG_FILES
from edgewise_et_eval.engine.embedder import Sight
from edgewise_et_eval.engine.preprocessing import read_preprocessor
from edgewise_et_eval.engine.probes import prove
from edgewise_et_eval.engine.vocabulary import own_tokenizer_folder
from edgewise_et_eval.export.lower import Recipe, lower, step_count
from edgewise_et_eval.export.record import write_record
from edgewise_et_eval.pre_export.huggingface import Converted, convert
from edgewise_et_eval.pte.methods import engine_of
from edgewise_et_eval.pte.runtime import PLAIN_CACHE, PteFile


def export(
    model: str,
    output: Path,
    *,
    quantize: str = "8da4w",
    group_size: int | None = None,
    quantize_embedding: bool = False,
    max_length: int | None = None,
    max_call: int | None = None,
    logits: str = "all",
    tell: Callable[[str], None] = lambda _: None,
) -> None:
    folder = model_folder(model)
    source = convert(folder, max_length)
    tokenizer = load_tokenizer(folder)
    check_size(tokenizer, source.params["vocab_size"], f"Put the right one in {folder}.")
    if source.encoder:
        read_preprocessor(folder)  # a file that could be shown no picture is not worth the wait
    group_size = None if quantize == "none" else _group_size(source, group_size)
    # torch.export cannot make a call as long as the cache.
    max_call = min(max_call or source.length, source.length - 1)
    metadata = {
        # The C++ runner cuts a prompt into calls of this length, so it must be the true bound.
        "get_max_seq_len": max_call,
        "get_max_context_len": source.length,
        "get_n_layers": source.params["n_layers"],
        "get_vocab_size": source.params["vocab_size"],
        "get_bos_id": tokenizer.bos_id,
        "get_eos_ids": sorted(tokenizer.stop_ids) or None,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
        PLAIN_CACHE: True,
    }
    recipe = Recipe(
        group_size=group_size,
        quantize_embedding=quantize_embedding,
        max_call=max_call,
        all_rows=logits == "all",
        metadata={name: value for name, value in metadata.items() if value is not None},
    )
    form = "{desc:20} {bar} {n}/{total} [{elapsed}]"
    with (
        staged(output) as path,
        tqdm(total=step_count(source), bar_format=form, leave=False, disable=None) as bar,
    ):

        def step(name: str) -> None:
            bar.update()
            bar.set_description_str(name)

        with path.open("wb") as file:
            lower(source, recipe, step).write_to_file(file)
        prove(engine_of(PteFile(path), None, Sight(folder=folder)))
    beside = _copy_tokenizer(tokenizer_files(folder), output)
    settings = {"group_size": group_size, "quantize_embedding": quantize_embedding}
    write_record(output, source=source_name(model), quantize=quantize, **settings)
    tell(_weights_in_words(source, recipe))
    size = output.stat().st_size / 1e6
    tell(f"Wrote {output} ({size:.0f} MB, context {source.length}); its tokenizer is in {beside}.")


def _weights_in_words(source: Converted, recipe: Recipe) -> str:
    kinds = []
    if recipe.group_size:
        kinds.append(f"4-bit in the decoder's linear layers, in groups of {recipe.group_size}")
        kinds += ["8-bit in the image encoder's"] * bool(source.encoder)
    kinds += ["8-bit in the embedding table"] * recipe.quantize_embedding
    text = f"Weights are {'; '.join([*kinds, 'float32 elsewhere' if kinds else 'all float32'])}."
    if recipe.group_size and not recipe.quantize_embedding:
        spared = 3 * source.weights["tok_embeddings.weight"].numel() / 1e6
        text += f" --quantize-embedding would save {spared:.0f} MB."
    return text


def _group_size(source: Converted, asked: int | None) -> int:
    """Upstream skips in silence each layer whose width the group does not divide."""
    widths = sorted({weight.shape[1] for weight in source.weights.values() if weight.ndim == 2})
    # XNNPACK takes multiples of 32. The smallest loses the least.
    fitting = [size for size in range(32, widths[0] + 1, 32) if not any(w % size for w in widths)]
    if not fitting:
        raise ModelError(
            f"The model's layers are {widths} wide, and 4-bit weights need multiples of 32. "
            "Use --quantize none."
        )
    if asked is not None and asked not in fitting:
        raise UsageError(
            f"Groups of {asked} do not fit layers that are {widths} wide. "
            f"Use one of {fitting} for --group-size."
        )
    return asked or fitting[0]


def _copy_tokenizer(files: list[Path], output: Path) -> Path:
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
