"""Finding a model's tokenizer, and checking that the two belong together."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgewise_core.errors import ModelError
from edgewise_core.tokenizer import check_size
from edgewise_core.tokenizer_files import FileTokenizer, find_vocabulary

_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def own_tokenizer_folder(model_file: Path) -> Path:
    """Where et-export puts the tokenizer when another model's is beside the file."""
    return model_file.with_suffix(".tokenizer")


def tokenizer_beside(model_file: Path) -> Path | None:
    for folder in (own_tokenizer_folder(model_file), model_file.parent):
        if found := find_vocabulary(folder):
            return found
    return next(filter(Path.is_file, [model_file.with_name("tokenizer.bin")]), None)


def fit(
    tokenizer: FileTokenizer, vocab_size: int, metadata: Mapping[str, Sequence[int]]
) -> tuple[FileTokenizer, list[str]]:
    """Check the tokenizer against a model, and take the special ids that it lacks from there."""
    check_size(tokenizer, vocab_size, "Give --tokenizer the one that the model was trained with.")
    notices = []
    special_ids = tokenizer.vocabulary.special_ids

    def spelled(ids: Sequence[int]) -> str:
        return ", ".join(f"{n} ({tokenizer.decode([n] * (n >= 0), special=True)!r})" for n in ids)

    def sound(name: str, stated: Sequence[int], own: Sequence[int]) -> Sequence[int]:
        special = all(id_ in special_ids or id_ in own for id_ in stated)
        if not stated or (special and (not own or set(own) & set(stated))):
            return stated
        notices.append(
            f"The file's {name} is {spelled(stated)}, but "
            + (f"the tokenizer's is {spelled(own)}" if own else "that is not a special token")
            + ". Scores follow the tokenizer and a device follows the file: check the tokenizer, "
            "or export with the right ids."
        )
        return []

    own_bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    bos = sound("BOS", metadata.get("get_bos_id", []), own_bos)
    stops = sorted(tokenizer.stop_ids)
    # ExecuTorch's runner stops at these ids and no others. It does not read `get_eos_id`.
    if device_stops := metadata.get("get_eos_ids", []):
        eos: Sequence[int] = [id_ for id_ in device_stops if id_ in special_ids or id_ in stops]
        if len(eos) < len(device_stops) or not set(stops) <= set(eos):
            notices.append(
                f"The file's EOS is {spelled(device_stops)}"
                + f", but the tokenizer's is {spelled(stops)}" * bool(stops)
                + ". Generation stops where a device does, at the file's: check the tokenizer, or "
                "export with the right ids."
            )
    else:
        eos = sound("EOS", metadata.get("get_eos_id", []), stops)
    if tokenizer.eos_id is not None:
        stop_ids = frozenset(device_stops or [*stops, *eos])
        return dataclasses.replace(tokenizer, stop_ids=stop_ids), notices

    if not eos:
        eos = [n for text in _USUAL_EOS if (n := tokenizer.vocabulary.token_id(text)) is not None]
        if not (eos := eos[:1]):
            raise ModelError(
                "Neither the model nor the tokenizer says which token is EOS. Put the model's "
                "tokenizer_config.json beside the tokenizer, or give --tokenizer its Hub id."
            )
        notices.append(
            f"Neither the model nor the tokenizer says which token is EOS, so {spelled(eos)} is "
            "taken. To be sure, put the model's tokenizer_config.json beside the tokenizer."
        )
    bos_id = next(iter([*own_bos, *bos]), None)
    completed = dataclasses.replace(
        tokenizer, bos_id=bos_id, eos_id=eos[0], stop_ids=frozenset(device_stops or eos)
    )
    return completed, notices
