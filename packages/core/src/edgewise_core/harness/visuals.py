"""The pictures in lm-eval's requests."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.chat import IMAGE_MARK as MARK
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.vision.pictures import Picture


def take_pictures(
    task: str, instances: Sequence[Any], folders: Sequence[Path] = ()
) -> list[list[Picture]]:
    """Each instance's pictures, one for each mark. Relative paths start here, or in `folders`."""
    known: dict[object, Picture] = {}

    def picture(value: Any) -> Picture:
        if isinstance(value, Mapping):  # an Image column that datasets has not decoded
            value = value.get("bytes") or value.get("path")
        key = value if isinstance(value, str) else id(value)
        if key not in known:
            known[key] = Picture.of(_find(value, folders) if isinstance(value, str) else value)
        return known[key]

    taken = []
    for instance in instances:
        try:
            taken.append([picture(value) for value in _visuals(instance)])
        except EdgewiseError as error:
            raise type(error)(f"In {task}, question {instance.doc_id}: {error}") from error
    return taken


def settle_pictures(task: str, instances: Sequence[Any], folders: Sequence[Path]) -> list[Path]:
    """Put `Picture`s into the instances, so that lm-eval's hashes of them follow the pixels and
    not an object's address. Returns the files among them."""
    files: dict[Path, None] = {}
    for instance, pictures in zip(instances, take_pictures(task, instances, folders), strict=True):
        instance.arguments = (*instance.args[:-1], {"visual": pictures})
        instance.doc = _without_pixels(instance.doc)
        files |= {one.source: None for one in pictures if isinstance(one.source, Path)}
    return list(files)


def _visuals(instance: Any) -> list[Any]:
    rolling = instance.request_type == "loglikelihood_rolling"
    if len(instance.args) <= (1 if rolling else 2):
        return []
    text, extras = instance.args[0], instance.args[-1]
    if rolling or set(extras) != {"visual"}:
        raise UsageError("Sound, and perplexity with pictures, cannot be scored. Drop this task.")
    if not text:  # acc_mutual_info asks for each choice without the question
        return []
    given = extras["visual"]
    values = [
        value for value in (given if isinstance(given, list) else [given]) if value is not None
    ]
    if (marks := text.count(MARK)) != len(values):
        raise UsageError(
            f"The prompt has {marks} {MARK} marks for {len(values)} pictures. Put one in "
            "doc_to_text for each, and use no few-shot examples: lm-eval leaves their pictures out."
        )
    if instance.request_type == "loglikelihood" and MARK in instance.args[1]:
        raise UsageError(f"An answer holds {MARK}, and only text can be scored. Move it.")
    return values


def _find(name: str, folders: Sequence[Path]) -> Path:
    places = {(folder / Path(name).expanduser()).resolve() for folder in [Path(), *folders]}
    found = sorted(place for place in places if place.is_file())
    if len(found) > 1:
        raise UsageError(f"{name} may be {found[0]} or {found[1]}. Run from another folder.")
    return found[0] if found else Path(*folders[:1], name)


def _without_pixels(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_pixels(item) for item in value]
    return "(picture)" if hasattr(value, "getpixel") else value
