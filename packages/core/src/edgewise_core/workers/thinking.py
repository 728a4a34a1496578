"""The answer in the text of a model that thinks first."""

from collections.abc import Sequence

from edgewise_core.tokenizer import Tokenizer

_MARKS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis", "<|channel|>final"),
]
# Enough for a template's last line, which may open or close the thinking for the model.
_PROMPT_TOKENS = 32


class Thinking:
    """`end` is lm-eval's think_end_token: a text, or a token's id in digits."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], end: str | None) -> None:
        self._tokenizer = tokenizer
        tail = [token for token in prompt[-_PROMPT_TOKENS:] if token >= 0]
        self._prompt_end = tokenizer.decode(tail, special=True).rstrip()
        self._end, self._end_id = end, None
        if end and end.isdecimal():
            self._end_id = int(end)
            self._end = tokenizer.decode([self._end_id], special=True)
        elif end and len(ids := tokenizer.encode(end, special=False)) == 1:
            # A special token is not in the text.
            self._end_id = None if tokenizer.decode(ids) else ids[0]

    def answer(self, text: str, tokens: Sequence[int]) -> str | None:
        """What follows the last end mark, if there is one."""
        if self._end_id is not None and tokens:
            if self._end_id not in tokens:
                return None
            start = len(tokens) - [*tokens][::-1].index(self._end_id)
            return self._tokenizer.decode(tokens[start:]).lstrip()
        if self._end and self._end in text:
            return text.rpartition(self._end)[2].lstrip()
        # The template has ended the thinking already.
        return text.lstrip() if self._end and self._prompt_end.endswith(self._end) else None

    def unfinished(self, text: str, tokens: Sequence[int], out_of_budget: bool) -> bool:
        if self.answer(text, tokens) is not None:
            return False
        spelled = self._tokenizer.decode(tokens, special=True) if tokens else text
        return (out_of_budget and bool(self._end)) or any(
            (self._prompt_end.endswith(start) or start in spelled) and end not in spelled
            for start, end in _MARKS
        )
