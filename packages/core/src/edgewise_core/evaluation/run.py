"""One evaluation, from the options to the results file."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

import click

from edgewise_core import machine
from edgewise_core.backend import Backend
from edgewise_core.command import notice
from edgewise_core.evaluation import results as results_file
from edgewise_core.evaluation import session
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.results import Results
from edgewise_core.evaluation.runner import Runner


def run(backend: Backend, options: Options, *, piped: Callable[[Results], str]) -> Results:
    """Evaluate, write the files, and print a table, or `piped(results)` if stdout is no terminal."""
    results_file.check_writable(options.output or results_file.DEFAULT_PATH, backend.files())
    results = evaluate(backend, options)
    path = results_file.write(results, options.output)

    from edgewise_core.evaluation.table import summary

    click.echo(summary(results) if sys.stdout.isatty() else piped(results))
    notice(f"Wrote {path}")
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
        from edgewise_core.evaluation.tasks import Tasks
        from edgewise_core.evaluation.work import Windows, chat_of, prepare

        tasks = Tasks(options, notice)
        model = runner.description
        windows = Windows.choose(options.max_length, model.facts.context_length)
        built = tasks.build(chat_of(model) if options.apply_chat_template else None)
        works = [prepare(name, built[name], runner, windows, options.seed[2]) for name in built]
        for message in [*model.notices, *(line for w in works for line in w.warnings(windows))]:
            notice(message)

        scoring = time.perf_counter()
        outcomes = runner.run(works)
        scoring = time.perf_counter() - scoring
        (speed,) = runner.call(session.measure_speed, [()])

    results = tasks.score({work.task: work.answers(outcomes[work.task]) for work in works})
    samples = results["samples"] if options.log_samples else results.pop("samples")
    requested = sum(len(request.tokens) - 1 for work in works for request in work.requests)
    requested += sum(len(prompt.tokens) for work in works for prompt in work.prompts)
    peak = machine.peak_memory() + sum(runner.totals.peak_memory.values())
    prompting = ("limit", "seed", "gen_kwargs", "apply_chat_template", "system_instruction")
    results["edgewise"] = {
        "format": results_file.FORMAT,
        "model": runner.summary(),
        "options": {name: getattr(options, name) for name in prompting},
        "window": windows.request,
        "perplexity_window": windows.perplexity,
        "truncated": {work.task: work.truncated for work in works},
        "straddled": {work.task: work.straddled for work in works},
        "tokens": {"requested": requested, "run": runner.totals.tokens_run},
        "units": runner.totals.units,
        "resumed_units": runner.totals.resumed_units,
        "seconds": {
            "load": runner.load_seconds,
            "score": scoring,
            "total": time.perf_counter() - started,
        },
        "speed": speed,
        "peak_memory_mb": peak / 2**20,
        "fingerprints": {task: results_file.fingerprint(samples[task]) for task in samples},
        "per_document": {task: results_file.per_document(samples[task]) for task in samples},
    }
    finished: Results = results_file.plain(results)
    return finished
