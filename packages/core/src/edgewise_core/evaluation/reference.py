"""The steps that --reference adds to a run."""

from collections.abc import Callable, Mapping, Sequence

from edgewise_core.backend import Backend
from edgewise_core.errors import UsageError
from edgewise_core.evaluation.checks import check_against_source
from edgewise_core.evaluation.damage import assess
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.source_pass import open_source, run_source
from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.results import verdict
from edgewise_core.results.file import Results, plain
from edgewise_core.source.backend import source_of
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.remote import Runner


class Reference:
    def __init__(self, backend: Backend, options: Options, notify: Callable[[str], None]) -> None:
        self._options, self._notify = options, notify
        self._backend = source_of(backend, options.reference)
        self._runner = open_source(self._backend, options, notify)
        self._tokenizer = load_tokenizer(self._backend.path)
        self._findings: list[str] = []
        self.outcomes: dict[str, Outcome] = {}

    def run(self, model: Runner, works: Sequence[Work]) -> None:
        if self._options.max_kl is not None and not any(work.requests for work in works):
            raise UsageError(
                "--max-kl needs a task that scores text, and these only generate. Add one, such "
                "as edgewise_quick."
            )
        vocab_size = self._backend.vocab_size
        self._findings = check_against_source(model, works, self._tokenizer, vocab_size)
        for finding in self._findings:
            self._notify(finding)
        self.outcomes = run_source(self._runner, model, works, self._notify)

    def add_to(
        self,
        results: Results,
        source: Results,
        works: Sequence[Work],
        outcomes: Mapping[str, Outcome],
    ) -> None:
        ours = results["edgewise"]
        assessed = assess(results, source, works, outcomes, self.outcomes, self._tokenizer)
        ours["reference"] = plain(assessed)
        ours["reference_model"] = plain({"name": self._backend.name, **self._runner.summary()})
        ours["checks"] = self._findings
        ours["verdict"] = verdict.sentence(results)
