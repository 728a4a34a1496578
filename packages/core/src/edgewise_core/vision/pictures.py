"""Pictures as people have them, read as a viewer shows them."""

import hashlib
import io
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgewise_core.errors import EdgewiseError

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""Width and height."""

# Pillow knows more, but runs Ghostscript for one of them.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
# Scaling a thinner picture by its short side would take gigabytes.
MAX_ASPECT = 200


@dataclass(frozen=True)
class Picture:
    """A picture that is known to be readable. A file's content is not kept in memory."""

    digest: str
    """Of the pixels that `read` gives."""
    size: Size
    source: "Path | bytes | Image" = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: Any) -> "Picture":
        """From a path, a file's bytes or a Pillow image."""
        if isinstance(source, cls):
            return source
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser().absolute()
        image = _read(source)
        return cls(hashlib.sha256(image.tobytes()).hexdigest(), image.size, source)

    def read(self) -> "Image":
        """Upright, in RGB, with anything transparent on white."""
        return _read(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker may be on another machine.
        source = self.source
        if not isinstance(source, bytes):
            source = source.read_bytes() if isinstance(source, Path) else self.read()
        return Picture, (self.digest, self.size, source)


def _read(source: Any) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = f"the picture {source}" if isinstance(source, Path) else "a picture"
    if not isinstance(source, Path | bytes | Image.Image):
        raise EdgewiseError(f"{source!r:.60} is not a picture. Give a path or a Pillow image.")
    try:
        if isinstance(source, Image.Image):
            image = ImageOps.exif_transpose(source)
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(file, formats=FORMATS) as opened,
            ):
                image = ImageOps.exif_transpose(opened)
    except FileNotFoundError:
        raise EdgewiseError(f"There is no picture {source}. Check the path.") from None
    except Image.DecompressionBombError:
        raise EdgewiseError(f"Cannot read {name}: it has over 178 megapixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is not a picture of a known kind" if unknown else str(error).rstrip(".")
        raise EdgewiseError(
            f"Cannot read {name}: {reason}. Give a whole file of one of these kinds: "
            f"{', '.join(FORMATS)}."
        ) from error
    if max(image.size) > MAX_ASPECT * min(image.size) or not min(image.size):
        raise EdgewiseError(
            f"Cannot use {name}: it is {image.width} by {image.height}, and one side may be at "
            f"most {MAX_ASPECT} times the other. Crop it."
        )
    # Pillow would clip deep greys at 255, which makes a white picture.
    if image.mode in ("I", "F"):
        raise EdgewiseError(f"Cannot use {name}: its 32-bit values have no fixed white. Use a PNG.")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
