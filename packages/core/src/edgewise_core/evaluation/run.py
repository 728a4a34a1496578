"""One evaluation, from the options to the results file."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgewise_core.backend import Backend
from edgewise_core.errors import Notify, UsageError, silent
from edgewise_core.evaluation.damage import Paired, assess
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.output import Output
from edgewise_core.evaluation.requests import CHAT_DATE, Rules, chat_of, prepare
from edgewise_core.evaluation.room import make_room
from edgewise_core.evaluation.two_templates import TwoTemplates
from edgewise_core.evaluation.work import Outcome, Windows, Work
from edgewise_core.results import file as results_file
from edgewise_core.results import schema, verdict
from edgewise_core.results.schema import Results
from edgewise_core.source.record import record_path
from edgewise_core.system import machine
from edgewise_core.system.hub import own_environment
from edgewise_core.workers import host
from edgewise_core.workers.remote import RemoteModel

if TYPE_CHECKING:
    from edgewise_core.evaluation.reference import Reference
    from edgewise_core.harness.tasks import Tasks


def run(
    backend: Backend, options: Options, *, piped: Callable[[dict[str, Any]], str] | None = None
) -> dict[str, Any]:
    """Evaluate, write the files, and print tables; or to a pipe, `piped(results)`."""
    if options.reference is None and (options.max_kl, options.max_drop) != (None, None):
        raise UsageError("--max-kl and --max-drop compare with the source model. Add --reference.")
    path, out = options.output or results_file.DEFAULT_PATH, Output()
    results_file.check_writable(path, inputs_of(backend))
    if options.report:
        from edgewise_core.results import page

        page.check_ready(options.report, [*inputs_of(backend), path])

    results = _evaluate(backend, options, out.notice, [path, *filter(None, [options.report])])
    from edgewise_core.results.summary import summary
    from edgewise_core.results.tables import reference_tables

    plain, terminal = schema.as_json(results), sys.stdout.isatty()
    with out.writing(path):
        results_file.write(plain, options.output)
    if options.report:
        with out.writing(options.report):
            page.write({page.model_name(backend.path.absolute()): results}, options.report)
    out.say(summary(results) if terminal or not piped else piped(plain))
    out.name_files()
    if results.edgewise.verdict:
        for part in [*reference_tables(results), results.edgewise.verdict]:
            out.say(f"\n{part}", err=not terminal)
    out.finish(verdict.broken_bounds(results, options.max_kl, options.max_drop))
    return plain


def evaluate(backend: Backend, options: Options) -> dict[str, Any]:
    """What `run` would write."""
    return schema.as_json(_evaluate(backend, options, Output().notice, []))


def inputs_of(backend: Backend) -> list[Path]:
    """What no output may replace."""
    files = [backend.path, *backend.files()]
    return [
        *files,
        *(record_path(path) for path in {*files, *(f.parent for f in files)} if path.name),
    ]


def _evaluate(
    backend: Backend, options: Options, notify: Notify, outputs: Sequence[Path]
) -> Results:
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_environment())
        model = RemoteModel(
            backend,
            workers=options.workers,
            threads=options.threads,
            share=options.share,
            fresh=options.fresh,
            ray=options.ray,
            on=options.on,
            notify=notify,
        )
        stack.callback(model.close)
        model.fit(0)
        # The models load, and the source is hashed, while lm-eval is imported.
        model.start()
        reference = None
        if options.reference is not None:
            from edgewise_core.evaluation.reference import Reference

            reference = Reference(backend, options, notify, model.room if model.local else None)
            stack.callback(reference.model.close)
        from edgewise_core.harness.tasks import Tasks

        tasks = Tasks(options, notify)
        if reference:
            reference.start(model)
        rules = _rules(model.description, options, reference)
        both = None
        if reference and rules.chat and reference.chat and rules.chat != reference.chat:
            both = TwoTemplates(rules.chat, reference.chat)
        built = tasks.build(both.chat if both else rules.chat)
        for path in outputs:
            source_files = inputs_of(reference.backend) if reference else []
            results_file.check_spares(path, [*tasks.files, *source_files])
        works = [prepare(name, instances, model, rules) for name, instances in built.items()]
        make_room(model, works)
        for message in model.description.notices:
            notify(message)
        for message in (line for work in works for line in work.warnings(rules.windows)):
            notify(message)
        if reference:
            if both:
                built = both.for_source(built) or Tasks(options, silent).build(reference.chat)
            reference.run(model, works, list(built.values()), rules)

        outcomes = run_works(model, works, reference=reference.outcomes if reference else None)
        (speed,) = model.call(host.measure_speed, [()])
        model.close()
        for work, outcome in zip(works, outcomes, strict=True):
            for message in work.thinking_warnings(outcome):
                notify(message)

        answers = [work.answers(outcome) for work, outcome in zip(works, outcomes, strict=True)]
        about = _about(model, reference, options, rules, works, outcomes)
        about.speed = schema.Speed(**speed)
        results = _score(tasks, works, answers, about, options.log_samples)
        if reference:
            source = _score(tasks, works, reference.answers, schema.About(model=about.model), False)
            paired = list(map(Paired, works, outcomes, reference.outcomes, reference.answers))
            about.reference = assess(results, source, paired, reference.tokenizer)
            about.verdict = verdict.sentence(results)
    assert about.seconds is not None
    about.seconds.total = time.perf_counter() - started
    return results


def _rules(model: host.Description, options: Options, reference: "Reference | None") -> Rules:
    source_length = reference.backend.checkpoint.context_length if reference else None
    return Rules(
        Windows.choose(options.max_length, model.facts.context_length, source_length),
        options.seed[2],
        chat_of(model, options.chat_template_args) if options.apply_chat_template else None,
        options.think_end_token or None,
    )


def _score(
    tasks: "Tasks",
    works: Sequence[Work],
    answers: Sequence[Sequence[Any]],
    about: schema.About,
    keep_samples: bool,
) -> Results:
    scored = tasks.score({work.task: given for work, given in zip(works, answers, strict=True)})
    samples = scored["samples"] if keep_samples else scored.pop("samples")
    about.fingerprints = {
        work.task: results_file.fingerprint(samples[work.task], work.cuts()) for work in works
    }
    about.per_document = {task: results_file.per_document(samples[task]) for task in samples}
    return results_file.from_lm_eval(scored, about)


def _about(
    model: RemoteModel,
    reference: "Reference | None",
    options: Options,
    rules: Rules,
    works: Sequence[Work],
    outcomes: Sequence[Outcome],
) -> schema.About:
    requested = sum(len(query.tokens) - 1 for work in works for query in work.queries)
    requested += sum(len(one.tokens) for work in works for one in work.completions)
    both = [model, reference.model] if reference else [model]
    workers_peak = (sum if reference and reference.together else max)(m.peak_memory for m in both)
    about = schema.About(
        model=schema.Ran(**model.summary()),
        options=schema.Asked(
            limit=options.limit,
            seed=list(options.seed),
            gen_kwargs=dict(options.gen_kwargs),
            apply_chat_template=options.apply_chat_template,
            system_instruction=options.system_instruction,
            chat_template_args=dict(options.chat_template_args),
            chat_date=CHAT_DATE,
            think_end_token=rules.think_end,
        ),
        window=rules.windows.request,
        perplexity_window=rules.windows.perplexity,
        truncated={work.task: work.truncated for work in works},
        straddled={work.task: work.straddled for work in works},
        unfinished={w.task: done.unfinished for w, done in zip(works, outcomes, strict=True)},
        tokens=schema.Tokens(requested=requested, run=model.totals.tokens_run),
        pictures=schema.Pictures(
            requested=sum(len(shown) for work in works for shown in work.shown),
            encoded=model.totals.pictures_encoded,
        ),
        units=model.totals.units,
        resumed_units=model.totals.resumed_units,
        seconds=schema.Seconds(
            load=sum(one.load_seconds for one in both),
            score=sum(one.totals.seconds for one in both),
            total=0,
        ),
        peak_memory_mb=(machine.peak_memory() + workers_peak) / 2**20,
    )
    if reference and about.seconds:
        source = reference.model
        about.seconds.source = source.load_seconds + source.totals.seconds
        about.reference_model = schema.Ran(name=reference.backend.name, **source.summary())
        about.checks = [finding.text for finding in reference.findings]
        about.faults = [finding.text for finding in reference.findings if finding.fault]
    return about
