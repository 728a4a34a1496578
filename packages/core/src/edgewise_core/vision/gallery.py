"""Pictures among tokens.

Each row of a picture's embedding gets a negative token id. So planning, sharing and positions need
not know of pictures, and an engine looks the rows up in a `Gallery`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise_core.chat import IMAGE_MARK as MARK
from edgewise_core.errors import ModelError
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.vision.pictures import Picture, Size

if TYPE_CHECKING:
    from PIL.Image import Image

Embeddings = NDArray[np.float32]
MODEL_TYPES = ("llava", "idefics3", "smolvlm")
"""The Hugging Face models whose pictures enter the decoder as plain rows of embeddings."""
MAX_ROWS = 2**13
MAX_PICTURES = 2**31 // MAX_ROWS
_CACHE_BYTES = 256 * 2**20
_Key = tuple[str, Size, int]


class Slot(NamedTuple):
    """A picture's place in a text."""

    number: int
    text: str
    """What the model's processor puts there: a MARK for each row, among tags."""

    @property
    def rows(self) -> int:
        return self.text.count(MARK)


def encode_shown(
    tokenizer: Tokenizer, text: str, special: bool, shown: Sequence[Slot] = ()
) -> list[int]:
    """The ids of a text that has one MARK for each picture."""
    if not shown:
        return tokenizer.encode(text, special=special)
    if any(one.rows > MAX_ROWS for one in shown):
        raise ModelError(f"A picture takes over {MAX_ROWS} tokens. Turn image splitting off.")
    first, *rest = text.split(MARK)
    text = first + "".join(one.text + after for one, after in zip(shown, rest, strict=True))
    rows = (~(one.number * MAX_ROWS + row) for one in shown for row in range(one.rows))
    mark = tokenizer.encode(MARK, special=False)[-1]
    if tokenizer.decode([mark], special=True).strip() == MARK:
        ids = tokenizer.encode(text, special=special)
        return [next(rows) if id_ == mark else id_ for id_ in ids]
    # A bare SentencePiece file has no such token. ExecuTorch's runner too encodes piece by piece.
    first, *rest = text.split(MARK)
    ids = tokenizer.encode(first, special=special)
    for piece in rest:
        ids += [next(rows), *(tokenizer.encode(piece, special=False) if piece else [])]
    return ids


Shown = tuple[Slot, Picture]


class Gallery:
    """The pictures of the job in hand, each encoded when it is first needed."""

    def __init__(self, embed: Callable[["Image", int], Embeddings]) -> None:
        """`embed` gives a picture's [rows, width] embedding, and is told how many rows are due."""
        self.encoded = 0
        self._embed = embed
        self._shown: dict[int, Shown] = {}
        self._meanings: dict[int, _Key] = {}
        self._cache: dict[_Key, Embeddings] = {}

    def show(self, shown: Sequence[Shown], *, reuse: bool = True) -> bool:
        """Return whether a number has changed its picture, so that held tokens are stale."""
        self._shown = {slot.number: (slot, picture) for slot, picture in shown}
        meanings = {number: _key(*one) for number, one in self._shown.items()}
        stale = any(self._meanings.get(number, key) != key for number, key in meanings.items())
        self._meanings |= meanings
        size = sum(rows.nbytes for rows in self._cache.values())
        while size > (_CACHE_BYTES if reuse else 0):
            size -= self._cache.pop(next(iter(self._cache))).nbytes
        return stale

    def embedding(self, number: int) -> Embeddings:
        slot, picture = self._shown[number]
        if (rows := self._cache.pop(_key(slot, picture), None)) is None:
            rows = self._embed(picture.read(), slot.rows)
            self.encoded += 1
            if len(rows) != slot.rows:
                raise ModelError(
                    f"The image encoder gives {len(rows)} tokens for a picture that takes "
                    f"{slot.rows} in the prompt. Use the processor files of the exported model."
                )
        self._cache[_key(slot, picture)] = rows  # last, as the most recently used
        return rows

    def fill(self, tokens: NDArray[np.int64], embeddings: Embeddings) -> None:
        """Overwrite the rows of the [tokens, width] `embeddings` that belong to pictures."""
        numbers, rows = np.divmod(~tokens, MAX_ROWS)
        for number in np.unique(numbers[tokens < 0]).tolist():
            places = numbers == number
            embeddings[places] = self.embedding(number)[rows[places]]


def _key(slot: Slot, picture: Picture) -> _Key:
    return picture.digest, picture.size, slot.rows
