"""MNN's own tokenizer, since that is the one that ships."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_mnn_eval.engine.chat import app_template
from edgewise_mnn_eval.files import mtok
from edgewise_mnn_eval.files.folder import ModelFolder

TEXT_PREFIX = "plain_text_prefix"
"""Our key in llm_config.json: the ids that the app puts before plain text. MNN's own prefix would
go before chats too."""
_SAMPLE = "The quick brown fox, aged 12, jumps over the lazy dog's back."


def read_header(folder: ModelFolder) -> tuple[list[int], list[int], list[int]]:
    """The special, stop and prefix ids, from the three text lines that open the file."""
    path = folder.file("tokenizer_file")
    try:
        with path.open("rb") as file:
            kind, counts, ids = ([*map(int, file.readline(2**20).split())] for _ in range(3))
        special, stop, prefix = counts
        sane = all(0 <= number < 2**31 for number in counts + ids)
        if kind[0] == 430 and len(ids) == special + stop + prefix and sane:
            return ids[:special], ids[special : special + stop], ids[special + stop :]
    except (ValueError, IndexError):
        pass
    raise ModelError(f"{path} is damaged or not an MNN tokenizer. Copy or export it again.")


def check_whole(folder: ModelFolder) -> None:
    """Before MNN reads it."""
    read_header(folder)
    path = folder.file("tokenizer_file")
    kind, *_, body = path.read_bytes().split(b"\n", 3)
    if kind.split()[1:] == [b"4"] and mtok.is_cut(body):
        raise ModelError(f"{path} is cut short. Copy or export it again.")


class MnnTokenizer:
    def __init__(self, llm: Any, folder: ModelFolder, model_vocab: int) -> None:
        self._llm = llm
        special, stop, self._prefix = read_header(folder)
        self._special = frozenset(special)
        self.stop_ids = frozenset(stop)
        self._piece = functools.cache(self._read_piece)
        # MNN cuts text at a NUL, crashes on a surrogate, and opens or downloads what a tag names.
        media = folder.config.get("is_visual") or folder.config.get("is_audio")
        self._unsafe = re.compile("[\0\ud800-\udfff]" + ("|<(img|audio|video)>" if media else ""))

        self.chat, self.notice = app_template(llm, folder)
        self._text_prefix: list[int] = []
        # Without `use_template`, response() itself sends plain text, and adds nothing to it.
        if self.chat and not self._prefix and folder.config.get("use_template", True):
            self._text_prefix = folder.config.get(TEXT_PREFIX, [])
        if self.chat and self._text_prefix:
            self.chat = dataclasses.replace(self.chat, bos="never")
        jinja = folder.config.get("jinja", {})
        self.bos_id = self._single(jinja.get("bos"), self._prefix or self._text_prefix)
        self.eos_id = self._single(jinja.get("eos"), stop)
        # Unknown ids decode to nothing. A few known ones do too, but never 16 in a row.
        self.vocab_size = bisect.bisect(
            range(2 * model_vocab), False, key=lambda i: not any(map(self._piece, range(i, i + 16)))
        )
        text = self.decode(self.encode(_SAMPLE))
        # Special tokens are stored last, so they are the first to go when the file is cut.
        ends = [
            token in self.encode(self.decode([token], special=True), special=False)
            for token in self.stop_ids & self._special
        ]
        if "".join(text.split()) != "".join(_SAMPLE.split()) or (ends and not any(ends)):
            raise ModelError(
                f"{folder.file('tokenizer_file')} is cut short or damaged: it does not give back "
                "the text that it is given. Copy or export it again."
            )

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        if found := self._unsafe.search(text):
            around = text[max(0, found.start() - 30) : found.end() + 30]
            raise EdgewiseError(
                f"MNN's tokenizer cannot be given {found[0]!r}. Remove it from the task's text, "
                f"where it stands in {around!r}."
            )
        ids: list[int] = self._llm.tokenizer_encode(text)
        return self._text_prefix + ids if special else ids[len(self._prefix) :]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        pieces = (self._piece(token) for token in ids if special or token not in self._special)
        return b"".join(pieces).decode(errors="replace")

    def _read_piece(self, token: int) -> bytes:
        try:
            piece: str = self._llm.tokenizer_decode(token)
        except UnicodeDecodeError as partial:
            return bytes(partial.object)
        return piece.encode()

    def _single(self, text: str | None, otherwise: Sequence[int]) -> int | None:
        ids = self.encode(text, special=False) if text else []
        return ids[0] if len(ids) == 1 else next(iter(otherwise), None)
