"""One evaluation, from the options to the results file."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.backend import Backend
from edgewise_core.errors import QualityError, UsageError
from edgewise_core.evaluation.options import Options
from edgewise_core.results import file as results_file
from edgewise_core.results.file import Results
from edgewise_core.system import machine
from edgewise_core.system.command import notice
from edgewise_core.workers import host
from edgewise_core.workers.remote import Runner

if TYPE_CHECKING:
    from edgewise_core.evaluation.work import Outcome, Windows, Work
    from edgewise_core.harness.tasks import Tasks

_RECORDED_OPTIONS = ("limit", "seed", "gen_kwargs", "apply_chat_template", "system_instruction")


def run(backend: Backend, options: Options, *, piped: Callable[[Results], str]) -> Results:
    """Evaluate, write the files, and print tables, or `piped(results)` to a pipe."""
    if options.reference is None and (options.max_kl, options.max_drop) != (None, None):
        raise UsageError("--max-kl and --max-drop compare with the source model. Add --reference.")
    output = options.output or results_file.DEFAULT_PATH
    results_file.check_writable(output, backend.files())
    if options.report:
        from edgewise_core.results import page

        page.check_ready(options.report, [*backend.files(), output])

    results = evaluate(backend, options)
    terminal = sys.stdout.isatty()
    from edgewise_core.results.summary import summary

    try:
        results_file.write(results, options.output)
    finally:  # a full disk must not cost the scores as well
        click.echo(summary(results) if terminal else piped(results))
    if options.report:
        name = backend.path.parent if backend.path.suffix in (".json", ".mnn") else backend.path
        page.write({name.resolve().name: results}, options.report)
    notice(f"Wrote {output}" + (f" and {options.report}" if options.report else ""))
    if options.reference is not None:
        from edgewise_core.results.tables import reference_tables
        from edgewise_core.results.verdict import broken_bounds

        for part in [*reference_tables(results), results["edgewise"]["verdict"]]:
            click.echo(f"\n{part}", err=not terminal)
        if broken := broken_bounds(results, options.max_kl, options.max_drop):
            raise QualityError(f"The model fails the gate: {'; '.join(broken)}.")
    return results


def evaluate(backend: Backend, options: Options) -> Results:
    started = time.perf_counter()
    # lm-eval would otherwise download and run the code of a metric that it does not know.
    os.environ.setdefault("HF_EVALUATE_OFFLINE", "1")
    runner = Runner(
        backend,
        workers=options.workers,
        threads=options.threads,
        share=options.share,
        fresh=options.fresh,
        ray=options.ray,
        notify=notice,
    )
    with contextlib.closing(runner):
        # The model loads while lm-eval is imported.
        runner.start()
        from edgewise_core.evaluation.jobs import run_works
        from edgewise_core.evaluation.requests import chat_of, prepare
        from edgewise_core.evaluation.work import Windows
        from edgewise_core.harness.tasks import Tasks

        reference = None
        if options.reference is not None:
            from edgewise_core.evaluation.reference import Reference

            reference = Reference(backend, options, notice)
        tasks = Tasks(options, notice)
        model = runner.description
        windows = Windows.choose(options.max_length, model.facts.context_length)
        built = tasks.build(chat_of(model) if options.apply_chat_template else None)
        works = [prepare(name, built[name], runner, windows, options.seed[2]) for name in built]
        for message in [*model.notices, *(line for w in works for line in w.warnings(windows))]:
            notice(message)
        if reference:
            reference.run(runner, works)

        scoring = time.perf_counter()
        outcomes = run_works(runner, works, reference=reference.outcomes if reference else None)
        scoring = time.perf_counter() - scoring
        (speed,) = runner.call(host.measure_speed, [()])

    results = _score(tasks, works, outcomes, options.log_samples)
    ours = results["edgewise"]
    results["edgewise"] = results_file.plain(_about(runner, options, windows, works)) | ours
    if reference:
        reference.add_to(results, _score(tasks, works, reference.outcomes, False), works, outcomes)
    seconds = {"load": runner.load_seconds, "score": scoring}
    seconds["total"] = time.perf_counter() - started
    results["edgewise"] |= {"speed": speed, "seconds": seconds}
    return results


def _score(
    tasks: "Tasks", works: Sequence["Work"], outcomes: Mapping[str, "Outcome"], keep_samples: bool
) -> Results:
    results = tasks.score({work.task: work.answers(outcomes[work.task]) for work in works})
    samples = results["samples"] if keep_samples else results.pop("samples")
    results["edgewise"] = {
        "fingerprints": {
            work.task: {**results_file.fingerprint(samples[work.task]), "cuts": work.cuts()}
            for work in works
        },
        "per_document": {task: results_file.per_document(samples[task]) for task in samples},
    }
    finished: Results = results_file.plain(results)
    return finished


def _about(
    runner: Runner, options: Options, windows: "Windows", works: Sequence["Work"]
) -> dict[str, Any]:
    requested = sum(len(request.tokens) - 1 for work in works for request in work.requests)
    requested += sum(len(prompt.tokens) for work in works for prompt in work.prompts)
    totals = runner.totals
    return {
        "format": results_file.FORMAT,
        "model": runner.summary(),
        "options": {name: getattr(options, name) for name in _RECORDED_OPTIONS},
        "window": windows.request,
        "perplexity_window": windows.perplexity,
        "truncated": {work.task: work.truncated for work in works},
        "straddled": {work.task: work.straddled for work in works},
        "tokens": {"requested": requested, "run": totals.tokens_run},
        "pictures": {
            "requested": sum(len(shown) for work in works for shown in work.shown),
            "encoded": totals.pictures_encoded,
        },
        "units": totals.units,
        "resumed_units": totals.resumed_units,
        "peak_memory_mb": (machine.peak_memory() + sum(totals.peak_memory.values())) / 2**20,
    }
