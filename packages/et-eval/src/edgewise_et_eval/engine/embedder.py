"""What comes before a decoder that takes embeddings: the token table and the image encoder."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from edgewise_core.errors import ModelError
from edgewise_core.vision.gallery import Embeddings, Gallery
from edgewise_core.vision.pictures import Size
from edgewise_et_eval.engine.preprocessing import Letterbox, Preprocessor, read_preprocessor

Method = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Encoder:
    run: Method
    shape: Sequence[int]
    """Of its input, which ends in [3, height, width]."""
    dtype: torch.dtype
    rows: int
    """The tokens that one call gives."""
    load: Callable[[], None] = lambda: None
    """Does now what the first call would do besides its work."""

    @property
    def takes_bytes(self) -> bool:
        """As ExecuTorch's LLaVA example does. Others take a batch of normalised floats."""
        return len(self.shape) == 3 or self.dtype == torch.uint8


@dataclass(frozen=True, kw_only=True)
class Sight:
    """Where the processor files are, and whether a picture may be cut into tiles."""

    folder: Path
    split: bool = True


class Embedder:
    def __init__(self, table: Method, widest: int, encoder: Encoder | None, sight: Sight) -> None:
        """`table` takes [1, n] ids, with n up to `widest`."""
        self.encoder = encoder
        self.gallery = Gallery(lambda image, _: self._embed_picture(image))
        self._table, self._widest, self.sight = table, widest, sight

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """From [1, n] ids, those of pictures among them, to [1, n, width]."""
        ids = tokens.numpy()[0]
        if len(ids) <= self._widest and ids.min() >= 0:
            return self._table(tokens)
        parts = tokens.clamp(min=0).split(self._widest, dim=1)
        # A method's result lasts only until its next call.
        rows = torch.cat(
            [self._table(part).to("cpu", torch.float32, copy=True) for part in parts], 1
        )
        self.gallery.fill(ids.astype(np.int64), rows.numpy()[0])
        return rows

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        """Read only when a picture comes, so that text works without the processor's files."""
        assert self.encoder is not None
        if self.encoder.takes_bytes:
            return Letterbox((self.encoder.shape[-1], self.encoder.shape[-2]))
        return read_preprocessor(self.sight.folder, split=self.sight.split)

    def spell(self, size: Size) -> str:
        assert self.encoder is not None
        self.encoder.load()  # now, so that it is not timed as the picture's work
        return self.preprocessor.spell(size, self.encoder.rows)

    def _embed_picture(self, image: Image) -> Embeddings:
        encoder, rows = self.encoder, []
        assert encoder is not None
        for tile in self.preprocessor.tiles(image):
            if [3, tile.height, tile.width] != list(encoder.shape[-3:]):
                raise ModelError(
                    f"The processor files in {self.sight.folder} make {tile.width} by "
                    f"{tile.height} pixels, and the image encoder takes {list(encoder.shape)}. "
                    "Use those of the model that was exported."
                )
            pixels = torch.from_numpy(self.preprocessor.pixels(tile)).to(encoder.dtype)
            result = encoder.run(pixels[(None,) * (len(encoder.shape) - 3)])
            rows.append(result.flatten(0, -2).to("cpu", torch.float32, copy=True).numpy())
        if not all(math.isfinite(part.sum()) for part in rows):
            raise ModelError(
                "The image encoder gave NaN or infinite values. Its weights are damaged or its "
                "arithmetic overflows: export it again."
            )
        return np.concatenate(rows)
