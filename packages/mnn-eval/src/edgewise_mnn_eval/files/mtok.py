"""Whether a binary tokenizer is whole. MNN reads past a short one's end, into whatever was in its
memory, so no trial of it gives the same answer twice."""

import struct
from collections.abc import Mapping

# By the byte that opens a part, what follows it. A digit is so many bytes, "s" is a string after
# its length, "t" is a table of code points and strings, and "*" is a list of parts of that kind.
_NORMALISERS = {0: "", 2: "s", 3: "ss", 4: "*", 5: "4", 6: "t", 7: "4t", 8: "2"}
_SPLITTERS = {0: "", 1: "1", 2: "1", 3: "s1", 4: "s2", 5: "", 6: "*"}
_DECODERS = {0: "", 1: "", 2: "s1", 3: "s1", 4: "", 5: "ss", 6: "s8", 7: "*"}
_MODELS = {0: ("2", "s4"), 1: ("ss4", "s4"), 2: ("5", "s48")}
"""BPE, WordPiece and Unigram: their settings, and each token."""


def is_cut(body: bytes) -> bool:
    """`body` follows the three lines of text. A part of an unknown kind ends the search."""
    reader = _Reader(body)
    try:
        reader.part(_NORMALISERS)
        reader.part(_SPLITTERS)
        kind, tokens = reader.number("B"), reader.number("I")
        settings, token = _MODELS[kind]
        reader.skip(settings)
        merges = reader.number("I") if kind == 0 else 0
        reader.skip(token, tokens)
        reader.at += 12 * merges
        reader.part(_DECODERS)
        reader.skip("7s", reader.number("I"))  # the added tokens
    except struct.error:
        return True
    except (KeyError, RecursionError):
        return False
    return reader.at > len(body)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def number(self, form: str) -> int:
        (value,) = struct.unpack_from(f"<{form}", self._data, self.at)
        self.at += struct.calcsize(form)
        return int(value)

    def part(self, kinds: Mapping[int, str]) -> None:
        if (fields := kinds[self.number("B")]) != "*":
            return self.skip(fields)
        for _ in range(self.number("I")):
            self.part(kinds)
        return None

    def skip(self, fields: str, times: int = 1) -> None:
        for _ in range(times):
            for field in fields:
                if field == "t":
                    self.skip("4s", self.number("I"))
                else:
                    size = self.number("H") if field == "s" else int(field)
                    self.at += size
