"""A task's requests as token ids, and the way from their outcome back to lm-eval's answers."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from edgewise_core.errors import UsageError
from edgewise_core.scoring.plan import Query
from edgewise_core.vision.gallery import Shown
from edgewise_core.workers.rows import ROW
from edgewise_core.workers.writing import Completion, Written


class Instance(NamedTuple):
    """All that is read of lm-eval's own, so that a caller can do without lm-eval."""

    request_type: str
    """loglikelihood, loglikelihood_rolling or generate_until."""
    args: tuple[Any, ...]
    doc_id: int | None


@dataclass(frozen=True)
class Windows:
    """The most tokens that the model is fed at once."""

    request: int
    perplexity: int

    @classmethod
    def choose(
        cls, asked: int | None, context_length: int | None, source_length: int | None = None
    ) -> "Windows":
        if context_length and asked == context_length + 1:
            asked = context_length  # ExecuTorch exports for a length of N hold N - 1 tokens
        for whose, length in (("model", context_length), ("source", source_length)):
            if asked and length and asked > length:
                raise UsageError(
                    f"--max-length is {asked}, but the {whose}'s context is {length}. "
                    "Lower it, or leave it out."
                )
        known = asked or context_length
        request, perplexity = known or 32_768, known or 2_048
        return cls(
            min(request, source_length or request), min(perplexity, source_length or request)
        )


@dataclass
class Outcome:
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, ROW))
    """A `ROW` for each scored token of each query in turn."""
    written: list[Written] = field(default_factory=list)
    """One for each completion."""

    @property
    def unfinished(self) -> int:
        return sum(one.unfinished for one in self.written)


@dataclass
class Work:
    """One task's instances, as queries to score and completions to write."""

    task: str
    instances: Sequence[Instance]
    shown: Sequence[Sequence[Shown]]
    """Each instance's pictures."""
    queries: list[Query] = field(default_factory=list)
    query_owners: list[int] = field(default_factory=list)
    """The index of each query's instance."""
    completions: list[Completion] = field(default_factory=list)
    completion_owners: list[int] = field(default_factory=list)
    truncated: int = 0
    straddled: int = 0
    """Requests in which one token spans the end of the context and the start of the answer."""

    def name(self, owner: int) -> str:
        instance = self.instances[owner]
        text = instance.args[0]
        place = "request" if instance.doc_id is None else f"{self.task}, question {instance.doc_id}"
        return f"{place} ({'...' * (len(text) > 60)}{text[-60:]!r})"

    def by_owner(self) -> list[list[Any]]:
        """Each instance's queries, or its completion."""
        parts: list[list[Any]] = [[] for _ in self.instances]
        owners = [*self.query_owners, *self.completion_owners]
        for owner, part in zip(owners, [*self.queries, *self.completions], strict=True):
            parts[owner].append(part)
        return parts

    def cuts(self) -> str:
        """A hash of where the window cut the text; the same for any window that cuts nothing."""
        windows = Counter(self.query_owners)
        split = any(count > 1 for count in windows.values())
        lengths = [len(query.tokens) for query in self.queries]
        lengths += [n for one in self.completions for n in (len(one.tokens), one.budget)]
        return f"{zlib.crc32(repr(lengths).encode()):08x}" if self.truncated or split else "none"

    def offsets(self) -> list[int]:
        """Where each query's rows start among all of the task's, and where the last ends."""
        return [0, *np.cumsum([query.scored for query in self.queries], dtype=int).tolist()]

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

    def thinking_warnings(self, outcome: Outcome) -> list[str]:
        of = f"of {len(outcome.written)} answers"
        cut = (
            f"{self.task}: {outcome.unfinished} {of} were cut off while the model was still "
            "thinking, and are scored as they stand. Give --think-end-token and a larger "
            "--gen-kwargs max_gen_toks=N, or --chat-template-args enable_thinking=false."
        )
        whole = sum("</think>" in one.text for one in outcome.written)
        kept = (
            f"{self.task}: {whole} {of} are scored with the thinking in them. Give "
            "--think-end-token '</think>'."
        )
        return [cut] * bool(outcome.unfinished) + [kept] * bool(whole)

    def answers(self, outcome: Outcome) -> list[Any]:
        """What lm-eval expects for each instance."""
        totals = [0.0] * len(self.instances)
        greedy = [True] * len(self.instances)
        logprobs, hits = outcome.rows["logprob"], outcome.rows["best"] == outcome.rows["token"]
        for query, owner, start in zip(
            self.queries, self.query_owners, self.offsets(), strict=False
        ):
            span = slice(start, start + query.scored)
            totals[owner] += float(logprobs[span].sum())
            greedy[owner] &= bool(hits[span].all())
        answers: list[Any] = [
            (total, flag) if instance.request_type == "loglikelihood" else total
            for instance, total, flag in zip(self.instances, totals, greedy, strict=True)
        ]
        for owner, written in zip(self.completion_owners, outcome.written, strict=True):
            answers[owner] = written.text
        return answers
