"""A task's requests as token ids, and the way from their outcome back to lm-eval's answers."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgewise_core.errors import UsageError
from edgewise_core.scoring.plan import Request
from edgewise_core.vision.gallery import Shown
from edgewise_core.workers.host import Prompt


@dataclass(frozen=True)
class Windows:
    """The most tokens that the model is fed at once."""

    request: int
    perplexity: int

    @classmethod
    def choose(cls, asked: int | None, context_length: int | None) -> "Windows":
        if context_length and asked == context_length + 1:
            asked = context_length  # ExecuTorch exports for a length of N hold N - 1 tokens
        if asked and context_length and asked > context_length:
            raise UsageError(
                f"--max-length is {asked}, but the model's context is {context_length}. "
                "Lower it, or leave it out."
            )
        known = asked or context_length
        return cls(known or 32_768, known or 2_048)


@dataclass
class Outcome:
    rows: np.ndarray
    """A `session.ROW` for each scored token of each request in turn."""
    texts: list[str]


@dataclass
class Work:
    """One task's instances, as requests to score and prompts to continue."""

    task: str
    instances: Sequence[Any]
    shown: Sequence[Sequence[Shown]]
    """Each instance's pictures."""
    requests: list[Request] = field(default_factory=list)
    request_owners: list[int] = field(default_factory=list)
    """The index of each request's instance."""
    prompts: list[Prompt] = field(default_factory=list)
    prompt_owners: list[int] = field(default_factory=list)
    truncated: int = 0
    straddled: int = 0
    """Requests in which one token spans the end of the context and the start of the answer."""

    def name(self, owner: int) -> str:
        instance = self.instances[owner]
        text = instance.args[0]
        place = "request" if instance.doc_id is None else f"{self.task}, question {instance.doc_id}"
        return f"{place} ({'...' * (len(text) > 60)}{text[-60:]!r})"

    def cuts(self) -> str:
        """A hash of where the window cut the text; the same for any window that cuts nothing."""
        windows = Counter(self.request_owners)
        split = any(count > 1 for count in windows.values())
        lengths = [len(request.tokens) for request in self.requests]
        lengths += [n for prompt in self.prompts for n in (len(prompt.tokens), prompt.budget)]
        return f"{zlib.crc32(repr(lengths).encode()):08x}" if self.truncated or split else "none"

    def offsets(self) -> list[int]:
        """Where each request's rows start among all of the task's, and where the last ends."""
        return [0, *np.cumsum([request.scored for request in self.requests], dtype=int).tolist()]

    def warnings(self, windows: Windows) -> list[str]:
        of = f"of {len(self.instances)} requests"
        cut = (
            f"{self.task}: {self.truncated} {of} do not fit the window of {windows.request} "
            "tokens, and are cut."
        )
        straddled = (
            f"{self.task}: in {self.straddled} {of} a token spans the end of the prompt and the "
            "start of the answer. As in lm-eval, that token is not scored."
        )
        return [cut] * bool(self.truncated) + [straddled] * bool(self.straddled)

    def answers(self, outcome: Outcome) -> list[Any]:
        """What lm-eval expects for each instance."""
        totals = [0.0] * len(self.instances)
        greedy = [True] * len(self.instances)
        logprobs, best = outcome.rows["logprob"], outcome.rows["best"]
        for request, owner, start in zip(
            self.requests, self.request_owners, self.offsets(), strict=False
        ):
            span = slice(start, start + request.scored)
            totals[owner] += float(logprobs[span].sum())
            greedy[owner] &= bool((best[span] == request.tokens[-request.scored :]).all())
        answers: list[Any] = [
            (total, flag) if instance.request_type == "loglikelihood" else total
            for instance, total, flag in zip(self.instances, totals, greedy, strict=True)
        ]
        for owner, text in zip(self.prompt_owners, outcome.texts, strict=True):
            answers[owner] = text
        return answers
