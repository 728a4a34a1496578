"""What Edgewise asks of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import ModelError

_BROKEN = "\ufffd"
# The most tokens that one character can take: its bytes in UTF-8.
_CHARACTER_TOKENS = 4


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int:
        """One more than the largest id, special tokens included."""
        ...

    @property
    def bos_id(self) -> int | None:
        """The BOS token, whether or not `encode` adds it."""
        ...

    @property
    def eos_id(self) -> int | None: ...

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every id that ends generation."""
        ...

    @property
    def chat(self) -> ChatTemplate | None: ...

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, add what the model expects around a text, such as BOS."""
        ...

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """With `special`, spell special tokens out. Broken UTF-8 becomes U+FFFD."""
        ...


def spelled_bos(tokenizer: Tokenizer) -> str:
    """Empty if it has none."""
    return "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id], special=True)


def prefix_id(tokenizer: Tokenizer) -> int | None:
    """Stands for an empty context, as in lm-eval's hf backend: BOS, or else EOS."""
    return tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id


def bos_text_of(tokenizer: Tokenizer) -> str:
    """The text of `prefix_id`, which that backend takes for BOS."""
    prefix = prefix_id(tokenizer)
    return "" if prefix is None else tokenizer.decode([prefix], special=True)


def check_size(tokenizer: Tokenizer, vocab_size: int, cure: str) -> None:
    """A tokenizer with a smaller vocabulary gives no error at run time, only wrong scores."""
    extra = range(vocab_size, tokenizer.vocab_size)
    # Gemma 3's text models lack their tokenizer's image token. Padding adds up to a few percent.
    too_large = len(extra) > 1 or any(tokenizer.decode([id_]) for id_ in extra)
    if too_large or vocab_size - tokenizer.vocab_size > max(128, vocab_size // 20):
        raise ModelError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens and the model's vocabulary has "
            f"{vocab_size:,}, so they do not belong together. {cure}"
        )


class TextStream:
    """Decodes token by token, in time that does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A token's spelling can depend on the one before it (a leading space is dropped at the
        # start of a text), so the tokens of the last piece stay in the window.
        self._window: list[int] = []
        self._read = 0
        self._text = self._read_text = ""

    def push(self, token: int) -> str:
        """The text that `token` completes: empty in the middle of a character."""
        decode = self._tokenizer.decode
        self._window.append(token)
        text, before = decode(self._window), self._text
        self._text = text
        if text == before and not decode([token, token]):  # a special token, which is not shown
            self._window.pop()
            return ""
        piece = self._unread(text)
        if piece and not piece.endswith(_BROKEN):
            del self._window[: self._read]
            self._read_text = self._text = decode(self._window)
        elif len(self._window) - self._read > 2 * _CHARACTER_TOKENS:
            # Of a long run of broken characters, only the last can still become whole.
            del self._window[:-_CHARACTER_TOKENS]
            self._text = decode(self._window)
            piece, self._read_text = piece.removesuffix(_BROKEN), self._text.removesuffix(_BROKEN)
        else:
            return ""
        self._read = len(self._window)
        return piece

    def flush(self) -> str:
        """What is left when no more tokens come."""
        return self._unread(self._text)

    def _unread(self, text: str) -> str:
        # Llama 2's decoder spells a whole run of bytes as broken until its last character ends.
        read = (
            self._read_text if text.startswith(self._read_text) else self._read_text.rstrip(_BROKEN)
        )
        return text[len(read) :]
