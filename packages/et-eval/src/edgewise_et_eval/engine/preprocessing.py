"""From a picture to an image encoder's input.

These are the steps of transformers' Pillow processors, whose import takes three seconds.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from edgewise_core.chat import IMAGE_MARK
from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object
from edgewise_core.tokenizer_files.config import PROCESSOR_FILES
from edgewise_core.vision.pictures import Size

_LONGEST_EDGE = 4096


class Preprocessor(Protocol):
    def tiles(self, image: Image.Image) -> list[Image.Image]:
        """What the encoder is shown, one call each."""
        ...

    def pixels(self, tile: Image.Image) -> np.ndarray:
        """[3, height, width]"""
        ...

    def spell(self, size: Size, rows: int) -> str:
        """What stands for a picture in the prompt, if a tile gives `rows` tokens."""
        ...


class Letterbox:
    """For ExecuTorch's LLaVA example, whose encoder takes bytes and normalises them itself."""

    def __init__(self, canvas: Size) -> None:
        self._canvas = canvas

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        ratio = max(have / want for have, want in zip(image.size, self._canvas, strict=True))
        width, height = (max(1, int(side / ratio)) for side in image.size)
        # The encoder would add this border itself, but only to sides of even length.
        canvas = Image.new("RGB", self._canvas)
        corner = (canvas.width - width) // 2, (canvas.height - height) // 2
        canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), corner)
        return [canvas]

    def pixels(self, tile: Image.Image) -> np.ndarray:
        return np.ascontiguousarray(np.asarray(tile).transpose(2, 0, 1))

    def spell(self, size: Size, rows: int) -> str:
        return IMAGE_MARK * rows


class _Normalising:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._resample = Image.Resampling(settings["resample"])
        scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        self._levels = np.tile(np.arange(256) * scale, (3, 1)).astype(np.float32)
        if settings.get("do_normalize", True):
            self._levels -= np.array(settings["image_mean"], np.float32).reshape(-1, 1)
            self._levels /= np.array(settings["image_std"], np.float32).reshape(-1, 1)
        if not np.isfinite(self._levels).all():
            raise ValueError("image_mean and image_std must be numbers, and image_std not 0")

    def pixels(self, tile: Image.Image) -> np.ndarray:
        return np.stack([self._levels[n].take(band) for n, band in enumerate(tile.split())])


class Crop(_Normalising):
    """CLIP, SigLIP and LLaVA: scale, and keep the middle."""

    def __init__(self, settings: dict[str, Any], kind: str) -> None:
        super().__init__(settings)
        self._border = None
        if kind == "Llava" and settings.get("do_pad"):
            self._border = tuple(int(level * 255) for level in settings["image_mean"])
        self._shortest: int | None = None
        self._exact: Size | None = None
        if settings.get("do_resize", True):
            size = settings["size"]
            if isinstance(size, int) and kind != "Siglip":
                self._shortest = size
            elif isinstance(size, dict) and set(size) == {"shortest_edge"}:
                self._shortest = int(size["shortest_edge"])
            else:
                self._exact = _size(size)
        cropped = settings.get("do_center_crop", kind != "Siglip")
        self._crop = _size(settings["crop_size"]) if cropped else None

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        if self._border:
            left, top = ((max(image.size) - side) // 2 for side in image.size)
            right, bottom = (max(image.size) - a - b for a, b in zip(image.size, (left, top)))  # noqa: B905
            image = ImageOps.expand(image, (left, top, right, bottom), self._border)
        if self._shortest:
            width, height = (int(self._shortest * side / min(image.size)) for side in image.size)
            image = image.resize((width, height), self._resample)
        elif self._exact:
            image = image.resize(self._exact, self._resample)
        if self._crop:
            width, height = self._crop
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return [image]

    def spell(self, size: Size, rows: int) -> str:
        return IMAGE_MARK * rows


class Grid(_Normalising):
    """SmolVLM and Idefics3: a grid of square tiles, and then the whole picture as one more."""

    def __init__(self, settings: dict[str, Any], split: bool) -> None:
        super().__init__(settings)
        self._split = split and settings.get("do_image_splitting", True)
        self._tile = int(settings["max_image_size"]["longest_edge"])
        resized = settings.get("do_resize", True)
        self._longest = int(settings["size"]["longest_edge"]) if resized else None

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        side, (columns, rows) = self._tile, self._grid(image.size)
        for size in self._scaled(image.size), (columns * side, rows * side):
            image = image.resize(size, self._resample)
        if columns * rows == 1:
            return [image]
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*tiles, image.resize((side, side), self._resample)]

    def spell(self, size: Size, rows: int) -> str:
        edge, tile = "<fake_token_around_image>", IMAGE_MARK * rows
        across, down = self._grid(size)
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(across))
            for row in range(down)
        ]
        grid = "\n".join([*lines, "", ""]) if across * down > 1 else ""
        return f"{grid}{edge}<global-img>{tile}{edge}"

    def _scaled(self, size: Size) -> Size:
        if self._longest is None:
            return size
        wide, short = size[0] >= size[1], min(_with_long_side(size, self._longest))
        short = max(1, short + short % 2)
        width, height = (self._longest, short) if wide else (short, self._longest)
        if self._longest > _LONGEST_EDGE:
            return _with_long_side((width, height), _LONGEST_EDGE)
        return width, height

    def _grid(self, size: Size) -> Size:
        """Columns and rows."""
        if not self._split:
            return 1, 1
        size = self._scaled(size)
        long_side = math.ceil(max(size) / self._tile) * self._tile
        columns, rows = (math.ceil(side / self._tile) for side in _with_long_side(size, long_side))
        return columns, rows


def read_preprocessor(folder: Path, *, split: bool = True) -> Preprocessor:
    """The one that the processor files in `folder` describe."""
    plain, nested = (folder / name for name in PROCESSOR_FILES)
    settings = read_json_object(nested).get("image_processor") if nested.is_file() else None
    path = nested if settings else plain
    if not path.is_file():
        raise ModelError(
            f"There is no {path}, which says how to prepare a picture. Copy it from the source "
            "model, or give --tokenizer that model's Hub id or folder."
        )
    settings = {k: v for k, v in (settings or read_json_object(path)).items() if v is not None}
    name = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    kind = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    try:
        _refuse_quoted(settings)
        if kind in ("Idefics3", "SmolVLM"):
            return Grid(settings, split)
        if kind in ("CLIP", "Siglip", "Llava"):
            return Crop(settings, kind)
    except (KeyError, TypeError, ValueError) as error:
        fault = f"lacks the setting {error}" if isinstance(error, KeyError) else f"is bad: {error}"
        raise ModelError(f"{path} {fault}. Copy it from the source model again.") from error
    raise ModelError(
        f"{path} names {name}, and only the processors of LLaVA (CLIP, SigLIP) and SmolVLM are "
        "known. This file can be given text alone."
    )


def _refuse_quoted(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name.startswith("do_") and not isinstance(value, bool):  # "false" would be true
            raise ValueError(f"{name} must be true or false, without quotes")


def _size(setting: Any) -> Size:
    if isinstance(setting, int):
        return setting, setting
    return int(setting["width"]), int(setting["height"])


def _with_long_side(size: Sequence[int], long_side: int) -> Size:
    # The order of these divisions decides the rounding.
    ratio = size[0] / size[1]
    if size[0] >= size[1]:
        return long_side, int(long_side / ratio)
    return int(long_side * ratio), long_side
