"""Which choice an answer in a user's data means: by its text, its number or its letter."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgewise_core.errors import UsageError

Doc = Mapping[str, Any]

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})(\.0+)?")
_LETTER = re.compile(r"\(?([a-z])[.)]?")
_CURES = {
    "number": "Write every answer as a letter, with A for the first choice. If all are numbers "
    'from 0, say so in doc_to_target, as in "{{answer | int}}".',
    "letter": "Write every answer as a number, with 0 for the first choice.",
}
_TRUTH = {True: ("true", "yes"), False: ("false", "no")}


def _plain(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().casefold()


@dataclass(frozen=True)
class Answer:
    value: Any
    choices: Sequence[str]
    doc: Doc

    @property
    def _word(self) -> str:
        return _plain(self.value)

    @property
    def number(self) -> int | None:
        return int(match[1]) if (match := _NUMBER.fullmatch(self._word)) else None

    def readings(self) -> dict[str, int]:
        """The choice that it picks, for each way in which it can be read."""
        found = {"text": self._by_text(), "number": self.number, "letter": self._by_letter()}
        return {way: at for way, at in found.items() if at is not None and at < len(self.choices)}

    def _by_text(self) -> int | None:
        words = list(map(_plain, self.choices))
        if isinstance(self.value, bool):
            for at, word in enumerate(words):
                if word in _TRUTH[self.value]:
                    return at
            return int(self.value)
        if str(self.value) in self.choices:
            return self.choices.index(str(self.value))
        # A spreadsheet may write 2 as 2.0.
        forms = (self._word, self._word if self.number is None else str(self.number))
        alike = [at for at, word in enumerate(words) if word in forms]
        return alike[0] if len(alike) == 1 else None

    def _by_letter(self) -> int | None:
        if not (match := _LETTER.fullmatch(self._word)):
            return None
        at = ord(match[1]) - ord("a")
        # With the choices [b, a], the answer A could mean the first or the column.
        column = str(self.doc.get(match[1], self.doc.get(match[1].upper())))
        return None if column in self.choices and column not in self.choices[at : at + 1] else at


def way_of(answers: Sequence[Answer], place: Callable[[Doc], str]) -> str:
    """The one way in which all of a task's answers are written."""
    readings = [answer.readings() for answer in answers]
    fits = {way: sum(way in one for one in readings) for way in ("text", "number", "letter")}
    best = max(fits, key=fits.__getitem__)
    if fits[best] < len(answers):
        raise _misfit(answers, best, place)
    # Other rows can show that digits are text. They cannot show that each row gives a number.
    rivals = [way for way in fits if fits[way] == len(answers)] + ["text"] * (best == "number")
    for answer, one in zip(answers, readings, strict=True):
        for way in rivals:
            if one.get(way, one[best]) != one[best]:
                other = best if way == "text" else way
                raise UsageError(
                    f"{place(answer.doc)}: The answer {answer.value!r} is the text of one of the "
                    f"choices {answer.choices!r:.400}, and the {other} of another. {_CURES[other]}"
                )
    return best


def _misfit(answers: Sequence[Answer], way: str, place: Callable[[Doc], str]) -> UsageError:
    odd = next(answer for answer in answers if way not in answer.readings())
    if all(answer.number and answer.number <= len(answer.choices) for answer in answers):
        odd = next((one for one in answers if one.number == len(one.choices)), odd)
        return UsageError(
            f"{place(odd.doc)}: The answer is {odd.value!r} and none is 0, so the answers are "
            "counted from 1. Count from 0, write A, B, C, or subtract in doc_to_target, as in "
            '"{{answer - 1}}".'
        )
    start = f"{place(odd.doc)}: The answer {odd.value!r:.200} is"
    if other := next(iter(odd.readings()), None):
        return UsageError(
            f"{start} a choice's {other}, and other rows give its {way}. Write them all alike."
        )
    return UsageError(
        f"{start} none of the choices {odd.choices!r:.400}. Give a choice's text, its letter, "
        f"or its number from 0 to {len(odd.choices) - 1}."
    )
