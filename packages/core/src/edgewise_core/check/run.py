"""One check, from the options to the results."""

import contextlib
import datetime
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from edgewise_core.backend import Backend, Opening
from edgewise_core.check import causes, shipped
from edgewise_core.check.ahead import Ahead, at_once, working_ahead
from edgewise_core.check.builtin import builtin_prompts, builtin_rounds
from edgewise_core.check.explain import Explanation, explain
from edgewise_core.check.inside import Inside, Peak
from edgewise_core.check.lineup import FIRST_LOOK, Lineup, builtin_lineup, user_lineup
from edgewise_core.check.measure import (
    Measurement,
    Source,
    Trial,
    fit_together,
    in_worker,
    refuse_if_empty,
    take_turns,
    window_of,
)
from edgewise_core.check.samples import Sample
from edgewise_core.check.stopping import settled
from edgewise_core.check.user_file import read_samples
from edgewise_core.errors import EdgewiseError, Notify, UsageError, log
from edgewise_core.evaluation.damage import Stretch, distance
from edgewise_core.evaluation.run import inputs_of
from edgewise_core.evaluation.source_pass import recall_source
from edgewise_core.results import checked, schema
from edgewise_core.results import file as results_file
from edgewise_core.results.grades import grade_of
from edgewise_core.runtimes import open_model
from edgewise_core.source.backend import SourceBackend, source_of
from edgewise_core.system.hub import own_environment
from edgewise_core.workers.remote import RemoteModel

_SHOWN = 3
_SHOWN_CHARACTERS = 200
_PEAK_TOKENS = 16
Status = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `edgewise check`."""

    model: str
    reference: str | None = None
    chats: Path | None = None
    max_kl: float | None = None
    explain: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    threads: int | None = None
    fresh: bool = False
    on: str | None = None

    def __post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < 1e15:
            raise UsageError(f"--max-kl cannot be {self.max_kl}: give a number above 0.")

    def repeated(self) -> list[str]:
        """The words that ask the same of another export."""
        arguments = self.chat_template_args and json.dumps(dict(self.chat_template_args))
        given = {
            "--reference": self.reference,
            "--chats": self.chats,
            "--max-kl": self.max_kl and f"{self.max_kl:g}",
            "--chat-template-args": arguments,
            "--on": self.on,
        }
        return [word for flag, value in given.items() if value for word in (flag, str(value))]


def check(request: Request, notify: Notify = log, outputs: Sequence[Path] = ()) -> schema.Results:
    """`outputs` are files that the caller will write. They are refused before any long work."""
    started = time.perf_counter()
    samples = _named_briefly(request.chats) if request.chats else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_environment())
        opening = Opening(
            settings=request.settings,
            scoring=False,  # a few separate texts share too little to repay any proof
            reference=request.reference or None,
            notify=notify,
        )
        backend = open_model(request.model, opening)
        original = source_of(backend, request.reference)
        for number, path in enumerate(outputs):
            inputs = [*inputs_of(backend), *inputs_of(original), *filter(None, [request.chats])]
            results_file.check_writable(path, [*inputs, *outputs[:number]])
        status, notify = stack.enter_context(_status_line(notify))
        pair = stack.enter_context(_pair(request, backend, original, notify))
        about = _check(request, samples, pair, status)
    about.seconds = schema.Seconds(total=time.perf_counter() - started)
    results = schema.Results(edgewise=about)
    about.verdict = checked.sentence(results)
    return results


def _named_briefly(path: Path) -> list[Sample]:
    """Their places come into reports, which name no folder."""
    return [
        replace(sample, place=sample.place.replace(str(path), path.name, 1))
        for sample in read_samples(path)
    ]


class _Pair(NamedTuple):
    model: RemoteModel
    source: Source
    together: bool
    """Whether both fit in memory. Otherwise each makes way for the other."""
    ahead: Ahead | None
    """If they run side by side."""


@contextlib.contextmanager
def _pair(
    request: Request, backend: Backend, original: SourceBackend, notify: Notify
) -> Iterator[_Pair]:
    """The source starts to load, unless the journal may have all that is needed of it."""
    with contextlib.ExitStack() as stack:
        threads, on, ahead = request.threads, request.on, None
        source = in_worker(original, None if on else threads, request.fresh, notify)
        stack.callback(source.close)
        together = bool(on) or fit_together(original, backend)
        if together and not recall_source(source):
            if on or source.threads > 1:
                ahead = stack.enter_context(working_ahead())
            if ahead and not on:
                threads = source.threads // 2
                original.shares = ahead.idle, source.threads - threads
            source.start()
        if ahead:  # which may be in the middle of a task when all is closed
            stack.callback(setattr, source, "before_start", _refuse_to_start)
        model = in_worker(backend, threads, request.fresh, notify, on)
        stack.callback(model.close)
        if not together:
            take_turns(source, model)
        yield _Pair(model, Source(source), together, ahead)


def _refuse_to_start() -> None:
    raise EdgewiseError("The check has ended.")


def _check(
    request: Request, samples: Sequence[Sample], pair: _Pair, status: Status
) -> schema.About:
    model, source, _, ahead = pair
    original, later = source.remote.backend, ahead.later if ahead else at_once
    assert isinstance(original, SourceBackend)
    inside: Inside | None = getattr(model.backend, "inside", lambda: None)()
    status("Loading")

    # All of the model's own work comes first, while transformers is being imported.
    notes: list[str] = []
    peak = _peak(inside, source, notes)
    about = model.description
    if system := about.chat.system if about.chat else None:
        notes.append(f"The source was given the app's system prompt too: {system!r}")
    window = window_of(about.facts.context_length, original.checkpoint.context_length)
    variables = request.chat_template_args
    if samples:
        lineup = user_lineup(source.encode, window, [s.given(variables, system) for s in samples])
    else:
        lineup = builtin_lineup(
            source.encode, window, chats=source.chats, variables=variables, system=system
        )
    refuse_if_empty(lineup, model.backend)
    texts = [entry.sample for entry in lineup.entries if not entry.share[0]]
    findings = shipped.findings(model, source, texts, system)
    trial = Trial(source, model, lineup, later)
    if ahead:
        trial.prepare(FIRST_LOOK)
    status("Writing the model's replies")
    prompts = _shown(lineup) if samples else builtin_prompts(chats=source.chats)
    asked = [prompt.given(variables, system) for prompt in prompts]
    answered = [(s, said) for s in asked if (said := shipped.models_reply(model, s, window))]

    status("Running the source")
    trial.prepare(FIRST_LOOK)
    beside = later(lambda: shipped.beside_the_sources(source, answered, lineup.window))
    faulty = any(finding.fault for finding in findings)
    measured, sure = _until_settled(trial, pair, request.max_kl, faulty, status)
    replies = beside()
    if ahead:
        ahead.drop_the_rest()

    making = inside.making(about.facts.context_length) if inside else None
    explanation = Explanation()
    if tried := request.explain or bool(inside and measured.harmed):
        status("Setting the file's weights in the source")
        late = causes.growth(measured) is not None
        explanation = explain(inside, source, model, measured, blame=request.explain, late=late)
    source.remote.close()
    model.close()
    evidence = causes.Evidence(
        measured=measured,
        findings=findings,
        unseen=_unseen(lineup),
        peak=peak,
        making=making,
        explanation=explanation,
        max_kl=request.max_kl,
    )

    verdict = _verdict(evidence)
    advisor = causes.Advisor(
        evidence=evidence,
        model=request.model,
        source=original.name,
        options=request.repeated(),
        settings=request.settings,
        on=request.on,
        chats=str(request.chats) if request.chats else None,
    )
    good = bool(verdict.passed) and verdict.grade in ("faithful", "close")
    # Blame is of no use where the weights cannot be read, or are not the cause.
    explained = request.explain or (tried and explanation.graph_is_wrong is not False)
    verdict.next = advisor.steps(verdict.causes, good, explained)
    verdict.settled, verdict.replies, verdict.fingerprint = sure, replies, lineup.fingerprint
    verdict.chats = request.chats.name if request.chats else None
    minor = [finding.text for finding in findings if not finding.fault]
    verdict.notes = [*explanation.notes, *minor, *notes, *_left_out(lineup)]
    return schema.About(
        model=schema.Ran(**model.summary()),
        reference_model=schema.Ran(name=original.name, **source.remote.summary()),
        options=schema.Asked(system_instruction=system, chat_template_args=dict(variables)),
        checks=[finding.text for finding in findings],
        faults=[finding.text for finding in findings if finding.fault],
        check=verdict,
    )


def _until_settled(
    trial: Trial, pair: _Pair, max_kl: float | None, faulty: bool, status: Status
) -> tuple[Measurement, bool]:
    """And whether it was settled before the texts ran out."""
    total = len(trial.lineup.rounds)
    kinds = {entry.sample.kind for entry in trial.lineup.entries}
    status("Running the model")
    for rounds in range(min(FIRST_LOOK, total), total + 1):
        measured = trial.measure(rounds)
        status(f"KL {measured.kl:.2g} on {measured.tokens:,} tokens so far")
        lost = faulty or (measured.collapsed and grade_of(max_kl or 0) != "broken")
        whole = kinds == {one.sample.kind for one in measured.samples}
        if lost or (whole and settled(measured.sums, measured.sizes, max_kl)):
            return measured, True
        if not pair.together:
            trial.prepare(total)  # each turn would load both again
        elif pair.ahead:
            trial.prepare(rounds + 1)
            trial.prepare(rounds + 2)
    return measured, False


def _verdict(evidence: causes.Evidence) -> schema.Check:
    measured, bound, found = evidence.measured, evidence.max_kl, evidence.causes()
    kinds = {cause.kind for cause in found}
    faulty = bool(kinds & checked.FAULTS)
    broken = faulty or measured.broken
    # Only a bound that itself lies among the broken lets a broken model through.
    excused = not faulty and bound is not None and grade_of(bound) == "broken"
    within = measured.kl <= (bound or math.inf) and "unseen" not in kinds
    far = distance([[Stretch(np.zeros(0, np.int32), s.ours, s.theirs)] for s in measured.samples])
    of_kind = np.array([one.sample.kind for one in measured.samples])
    return schema.Check(
        grade="broken" if broken else grade_of(measured.kl),
        kl=measured.kl,
        kl_interval=measured.interval,
        tokens=measured.tokens,
        blame=evidence.explanation.blame,
        passed=within and (excused or not broken),
        max_kl=bound,
        texts=len(measured.whole),
        per_text=list(zip(measured.sums.tolist(), measured.sizes.tolist(), strict=True)),
        top1=far["top1"],
        ppl_ratio=far["ppl_ratio"],
        by_kind={
            kind: float(measured.sums[own].sum() / measured.sizes[own].sum())
            for kind in dict.fromkeys(of_kind.tolist())
            for own in [of_kind == kind]
        },
        by_position=causes.by_position(measured),
        parts=evidence.explanation.parts,
        causes=found,
        date=datetime.date.today().isoformat(),
    )


def _shown(lineup: Lineup) -> list[Sample]:
    """The user's shortest conversations, or else the openings of texts."""
    first = [entry.sample for entries in lineup.rounds[:FIRST_LOOK] for entry in entries]
    chats = [sample.prompt() for sample in first if sample.messages]
    chats.sort(key=lambda chat: sum(len(message["content"]) for message in chat.messages))
    openings = (
        Sample(place=one.place, kind=one.kind, text=start.rsplit(None, len(start.split()) // 2)[0])
        for one in first
        if (start := one.text[:_SHOWN_CHARACTERS].strip())
    )
    # A tool's result makes no sense as a prompt without the turns before it.
    chats = [chat for chat in chats if chat.messages[-1]["role"] == "user"] or chats
    distinct = {chat.messages[-1]["content"]: chat for chat in chats}
    return [*distinct.values()][:_SHOWN] or [*openings][:2]


def _unseen(lineup: Lineup) -> list[schema.Cause]:
    seen = {entry.sample.kind for entry in lineup.entries}
    if not (missing := [kind for kind in lineup.kinds if kind not in seen]):
        return []
    text = (
        f"No text of the kind {missing[0]!r} has a token to score within {lineup.window:,} tokens, "
        "and a pass needs every kind seen."
    )
    return [schema.Cause(kind="unseen", text=text)]


def _left_out(lineup: Lineup) -> Iterator[str]:
    if unfit := lineup.unfit:
        yield (
            f"{len(unfit)} of the texts had no token to score within {lineup.window:,} tokens, "
            f"and were left out. The first is {unfit[0].place}."
        )
    whole = [entry for entry in lineup.entries if not entry.share[0]]
    if cut := sum(max(entry.encoded.scored, default=0) >= lineup.window for entry in whole):
        yield f"{cut} of the texts went past {lineup.window:,} tokens, and counted only so far."


def _peak(inside: Inside | None, source: Source, notes: list[str]) -> Peak | None:
    if not (measure := getattr(inside, "peak", None)):
        return None
    # The largest values are at a text's first token, and at its first punctuation.
    texts = [ids[:_PEAK_TOKENS] for ids, _ in source.encode(builtin_rounds(chats=source.chats)[0])]
    try:
        peak: Peak | None = source.remote.once(measure, texts[1:4], 1)
        return peak
    except EdgewiseError as error:
        notes.append(f"Whether its values fit float16 could not be measured: {error}")
        return None


@contextlib.contextmanager
def _status_line(notify: Notify) -> Iterator[tuple[Status, Notify]]:
    """One line on a terminal, which is wiped at the end, and before each notice."""
    hidden = not sys.stderr.isatty()
    with tqdm(bar_format="{desc}", leave=False, disable=hidden) as line:

        def tell(message: str) -> None:
            with line.external_write_mode(file=sys.stderr):
                notify(message)

        yield (lambda text: line.set_description_str(f"{text}...")), tell
