"""What can be found wrong within seconds, by setting the shipped files against the source's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from os.path import commonprefix
from typing import Any, NamedTuple

from edgewise_core.chat import ChatTemplate, adds_bos
from edgewise_core.errors import ModelError
from edgewise_core.evaluation.requests import CHAT_DATE, texts_of
from edgewise_core.evaluation.work import Instance, Work
from edgewise_core.tokenizer import Tokenizer, bos_text_of, check_size
from edgewise_core.workers.host import Text
from edgewise_core.workers.remote import RemoteModel

TOLERABLE_SHARE = 0.01
"""Of the requests, that may have other ids than the source gives them."""
_TEXTS, _CHARACTERS = 200, 2000
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Good day."},
    {"role": "user", "content": "What is AI?"},
]
_END_MARK = re.compile(r"<.*(end|eo[mst]).*>", re.IGNORECASE)


class Finding(NamedTuple):
    text: str
    fault: bool
    """The app would not ask or stop as the source does. That breaks any bound."""
    about: str = "tokenizer"


@dataclass(frozen=True)
class _Side:
    """How one of the two turns a conversation or a text into its input."""

    chat: ChatTemplate | None
    bos_text: str
    added: list[int]
    """The ids that its tokenizer puts round a text."""


def other_ids(
    pairs: Sequence[tuple[Work, Work]],
) -> Iterator[tuple[Instance, Instance, list[int], list[int]]]:
    """Each instance that the two works give other ids: as each has it, and then those ids."""
    for work, own in pairs:
        for asked, same, *parts in zip(
            work.instances, own.instances, work.by_owner(), own.by_owner(), strict=True
        ):
            a, b = (_ids(asked, part) for part in parts)
            if a != b:
                yield asked, same, a, b


def _ids(instance: Instance, parts: Sequence[Any]) -> list[int]:
    overlapping = instance.request_type == "loglikelihood_rolling"
    return [n for one in parts for n in one.tokens[-one.scored if overlapping else 0 :].tolist()]


def _weight(instance: Instance, tokens: int) -> int:
    """A document counts as many requests, or one odd character in a book would fail a model."""
    return max(1, tokens // 256) if instance.request_type == "loglikelihood_rolling" else 1


class Checks:
    """`variables` and `system` are the user's --chat-template-args and --system-instruction."""

    def __init__(
        self,
        model: RemoteModel,
        source: Tokenizer,
        variables: Mapping[str, Any],
        system: str | None = None,
    ) -> None:
        self._model, self._source, self._system = model, source, system
        about = model.description
        bare, wrapped = (ids.tolist() for ids in model.encode([Text("a", False), Text("a", True)]))
        plain = source.encode("a", special=False)
        self._ours = _Side(
            about.chat and about.chat.given(variables, CHAT_DATE),
            about.prefix_text,
            [token for token in wrapped if token not in bare],
        )
        self._theirs = _Side(
            source.chat and source.chat.given(variables, CHAT_DATE),
            bos_text_of(source),
            [token for token in source.encode("a") if token not in plain],
        )

    def refuse_another_vocabulary(self, vocab_size: int | None, texts: Sequence[str]) -> None:
        """`vocab_size` is the source model's. It may be padded otherwise, with ids of no text."""
        source, size = self._source, self._model.description.facts.vocab_size
        if vocab_size not in (None, size):
            try:
                check_size(source, size, "")
            except ModelError:
                raise ModelError(
                    f"The model's vocabulary has {size:,} tokens and the reference's has "
                    f"{vocab_size:,}. Give --reference the model that was exported."
                ) from None
        texts = [text[-_CHARACTERS:] for text in texts[:: max(1, len(texts) // _TEXTS)]]
        shipped = self._model.encode([Text(text, False) for text in texts])
        garbled = [
            (ours, theirs)
            for text, ids in zip(texts, shipped, strict=True)
            if (ours := ids.tolist()) != (theirs := source.encode(text, special=False))
            if "".join(self._decode(ours).split()) != "".join(self._decode(theirs).split())
        ]
        if len(garbled) > len(texts) / 2:
            raise ModelError(
                "The shipped tokenizer is not the source's: its ids mean other text. "
                f"{self._parting(*garbled[0])} Ship the source's tokenizer, or give --reference "
                "the model that was exported."
            )

    def findings(self, pairs: Sequence[tuple[Work, Work]], chatting: bool) -> list[Finding]:
        """Faults first. Each pair has a task as the model gets it, and as the source would.
        `chatting` says that the templates made the prompts."""
        ours, theirs = (self._ours.chat, self._theirs.chat or self._ours.chat)
        total = sum(len(work.instances) for work, _ in pairs)
        worded: list[tuple[str, str]] = []
        split: list[str] = []
        begun = places = 0
        for asked, own, a, b in other_ids(pairs):
            mine = self._spelled(self._ours, asked, ours if chatting else None)
            other = self._spelled(self._theirs, own, theirs if chatting else None)
            if mine == other:
                split.append(self._parting(a, b))
                # One place puts several tokens for one, or one for several.
                odd = min(len(a), len(b)) - (Counter(a) & Counter(b)).total()
                places += min(_weight(asked, len(a)), max(1, odd))
            elif chatting and asked.request_type != "loglikelihood_rolling":
                worded.append((mine, other))
            else:
                begun += 1
        found = [*self._template(worded, total), *self._stops()]
        weight = sum(
            _weight(asked, len(_ids(asked, part)))
            for work, _ in pairs
            for asked, part in zip(work.instances, work.by_owner(), strict=True)
        )
        many = begun / max(total, 1) + places / max(weight, 1) > TOLERABLE_SHARE
        if split:
            text = (
                f"The shipped tokenizer splits {len(split)} of {total} requests otherwise than "
                f"the source's. {split[0]}"
            )
            found.append(Finding(text, many))
        found += self._bos(begun, many)
        return sorted(found, key=lambda finding: not finding.fault)

    def _template(self, worded: list[tuple[str, str]], total: int) -> Iterator[Finding]:
        """The app sends conversations whether or not this run does."""
        if self._theirs.chat is None:
            return
        if self._ours.chat is None:
            text = (
                "The model's files hold no chat template, and the source's do. Ship it with them."
            )
            yield Finding(text, True, "template")
            return
        first = [{"role": "system", "content": self._system}] if self._system else []
        samples = [
            (self._render(self._ours, turns), self._render(self._theirs, turns))
            for turns in (first + _TURNS[-1:], first + _TURNS[1:], _TURNS)
        ]
        if differing := worded or [(a, b) for a, b in samples if a != b]:
            ours, theirs = differing[0]
            at = max(0, len(commonprefix([ours, theirs])) - 20)
            where = f" in {len(worded)} of {total} requests" * bool(worded)
            text = (
                f"The chat template differs{where}: the app sends {ours[at : at + 60]!r} where "
                f"the source's gives {theirs[at : at + 60]!r}."
            )
            if self._ours.chat.system and not self._system:
                text += " If its system prompt is meant, give it to both: --system-instruction."
            yield Finding(text, True, "template")

    def _stops(self) -> Iterator[Finding]:
        source, stops = self._source, self._model.description.stop_ids
        if lost := sorted(source.stop_ids - {*stops}):
            text = (
                f"A stop token is lost: generation stops at {self._names(stops)}, but the source "
                f"ends its answers with {self._names(lost)}."
            )
            yield Finding(text, True, "stop tokens")
        # Exporters add end marks of their own, which does no harm.
        extra = {token: source.decode([token]) for token in stops if token not in source.stop_ids}
        if words := [n for n, text in extra.items() if text and not _END_MARK.fullmatch(text)]:
            text = f"Generation stops at {self._names(words)}, which is plain text to the source."
            yield Finding(text, True, "stop tokens")

    def _bos(self, begun: int, many: bool) -> Iterator[Finding]:
        ids = self._model.description.bos_id, self._source.bos_id
        if begun or self._ours.added != self._theirs.added:
            text = (
                f"BOS differs: the shipped tokenizer adds {self._names(self._ours.added)} to a "
                f"text, and the source's adds {self._names(self._theirs.added)}."
            )
            yield Finding(text, many and begun > 0)
        elif ids[0] is not None and ids[1] is not None and ids[0] != ids[1]:
            ours, theirs = self._names([ids[0]]), self._names([ids[1]])
            yield Finding(f"BOS differs: it is {ours}, and {theirs} in the source.", False)

    def _render(self, side: _Side, turns: Sequence[Mapping[str, str]]) -> str:
        assert side.chat is not None
        try:
            text = side.chat.render_task(turns)
        except ModelError:
            return "(an error)"
        return self._decode(side.added) * adds_bos(text, side.bos_text, side.chat) + text

    def _spelled(self, side: _Side, instance: Instance, chat: ChatTemplate | None) -> str:
        """With BOS written out, since a template may print it or leave it to the runtime."""
        whole = texts_of(instance, side.bos_text, chat)[-1]
        return self._decode(side.added) * whole.special + whole.text

    def _parting(self, ours: list[int], theirs: list[int]) -> str:
        at, (mine, other) = next(
            (at, pair) for at, pair in enumerate(zip_longest(ours, theirs)) if pair[0] != pair[1]
        )
        around = self._decode(theirs[max(0, at - 3) : at + 3])
        return f"At {around!r} it gives id {mine} where the source's gives {other}."

    def _names(self, ids: Sequence[int]) -> str:
        return ", ".join(f"{token} {self._decode([token])!r}" for token in ids) or "nothing"

    def _decode(self, ids: Sequence[int]) -> str:
        return self._source.decode([token for token in ids if token >= 0], special=True)
