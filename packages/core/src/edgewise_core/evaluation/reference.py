"""The steps that --reference adds to a run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgewise_core.backend import Backend
from edgewise_core.errors import Notify
from edgewise_core.evaluation.checks import Checks, Finding, other_ids
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.requests import CHAT_DATE, Rules, prepare, texts_of
from edgewise_core.evaluation.room import longest_request
from edgewise_core.evaluation.source_pass import open_source, recall_source, run_source
from edgewise_core.evaluation.work import Instance, Outcome, Work
from edgewise_core.source.backend import source_of
from edgewise_core.system.memory import Room
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.remote import RemoteModel


class Reference:
    """The source model, which is asked with its own template and tokenizer."""

    def __init__(
        self, backend: Backend, options: Options, notify: Notify, room: Room | None = None
    ) -> None:
        self._options, self._notify = options, notify
        self.backend = source_of(backend, options.reference)
        self.model = open_source(self.backend, options, notify)
        if room:  # as it was before the model began to load
            self.model.room = room
        self.model.whose = "The source model"
        self.together = False
        """Whether the model stays in memory while the source runs."""
        self.tokenizer = load_tokenizer(self.backend.path)
        chat = self.tokenizer.chat
        self.chat = chat and chat.given(options.chat_template_args, CHAT_DATE)
        self.findings: list[Finding] = []
        self.outcomes: list[Outcome] = []
        """For each work, with a row for each token that the model will be scored on."""
        self.answers: list[list[Any]] = []

    def start(self, model: RemoteModel) -> None:
        """Load the source beside the model, if both fit and the journal may not have it all."""
        self.model.fit(0)
        if self._both_fit(model) and not recall_source(self.model):
            self.model.start()

    def _both_fit(self, model: RemoteModel) -> bool:
        # The model's room was measured before either was loaded.
        if not model.local or model.room is None:
            return True
        return model.room.holds(model.need(idle=True), self.model.need())

    def run(
        self,
        model: RemoteModel,
        works: Sequence[Work],
        instances: Sequence[Sequence[Instance]],
        rules: Rules,
    ) -> None:
        """`instances` are each work's, but from the source's template if `rules` has one."""
        asked = self._options
        checks = Checks(model, self.tokenizer, asked.chat_template_args, asked.system_instruction)
        texts = [texts_of(one, "", None)[-1].text for work in works for one in work.instances]
        checks.refuse_another_vocabulary(self.backend.vocab_size, texts)
        rules = dataclasses.replace(rules, chat=rules.chat and (self.chat or rules.chat))

        def paired_with(tokenizer: Tokenizer) -> list[tuple[Work, Work]]:
            return [
                (work, prepare(work.task, own, model, rules, tokenizer))
                for work, own in zip(works, instances, strict=True)
            ]

        pairs = paired_with(self.tokenizer)
        if count := sum(1 for _ in other_ids(pairs)):
            # transformers 5 overrules some tokenizer.json files, SmolLM2's among them, and
            # runtimes do not. Either reading is the source's own.
            written = paired_with(load_tokenizer(self.backend.path, as_written=True))
            pairs = written if sum(1 for _ in other_ids(written)) < count else pairs
        self.findings = checks.findings(pairs, chatting=rules.chat is not None)
        for finding in self.findings:
            self._notify(finding.text)

        aligned, rest = zip(*(_align(*pair) for pair in pairs), strict=True)
        writing = sum(len(work.completions) for work in aligned) if asked.share else 0
        self.model.fit(longest_request([*aligned, *rest]), writing)
        self.together = self._both_fit(model)
        if not self.together:
            self.model.unload()
            self.model.before_start = model.unload
        outcomes = run_source(self.model, [*aligned, *rest])
        self.outcomes = outcomes[: len(works)]
        for index, (paired, apart) in enumerate(zip(aligned, rest, strict=True)):
            answers, own = (
                paired.answers(outcomes[index]),
                apart.answers(outcomes[len(works) + index]),
            )
            for owner in apart.query_owners:
                answers[owner] = own[owner]
            self.answers.append(answers)


def _align(work: Work, own: Work) -> tuple[Work, Work]:
    """The source's work in two parts. KL needs both models to predict the same tokens, each after
    its own context. Where the tokens differ, the first part has the model's ids, for KL alone,
    and the second has the source's own, for its score."""
    paired = dataclasses.replace(own, queries=[], query_owners=work.query_owners)
    apart = Work(own.task, own.instances, own.shown)
    for owner, (ours, theirs) in enumerate(zip(work.by_owner(), own.by_owner(), strict=True)):
        if work.instances[owner].request_type == "generate_until":
            continue
        if len(ours) == len(theirs) and all(
            np.array_equal(a.tokens[-a.scored :], b.tokens[-b.scored :])
            for a, b in zip(ours, theirs, strict=True)
        ):
            paired.queries += theirs
        else:
            paired.queries += ours
            apart.queries += theirs
            apart.query_owners += [owner] * len(theirs)
    return paired, apart
