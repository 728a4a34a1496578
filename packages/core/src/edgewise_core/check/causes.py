"""Why a model is not its source, in words, and the commands that cure it."""

import itertools
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.check.builtin import LONG
from edgewise_core.check.explain import Explanation
from edgewise_core.check.inside import ACTIVATIONS, UNROUNDED, Change, Making, Peak
from edgewise_core.check.measure import Measurement
from edgewise_core.evaluation.checks import Finding
from edgewise_core.results.checked import FAULTS
from edgewise_core.results.grades import LIMITS, grade_of
from edgewise_core.results.page import model_name
from edgewise_core.results.schema import Cause, Span, Step

FLOAT16 = float(np.finfo(np.float16).max)
_SPANS = 8
# About how many times lower KL can come with more --effort, at the same bits.
_GAIN_LEFT = {"none": 6, "quick": 1.5, "full": 1}


def by_position(measured: Measurement) -> list[Span]:
    """From the long text alone if there is one, since kinds of text differ more than places do."""
    texts = [one for one in measured.whole if one.sample.kind == LONG] or measured.whole
    places = np.concatenate([one.encoded.scored for one in texts])
    kl = np.concatenate([one.kl for one in texts])
    width = -(-(int(places.max()) + 1) // (8 * _SPANS)) * 8
    return [
        Span(start=start, stop=start + width, kl=float(own.mean()), tokens=len(own))
        for start in range(0, width * _SPANS, width)
        if len(own := kl[(places >= start) & (places < start + width)])
    ]


def growth(measured: Measurement) -> Cause | None:
    """Rounding hurts a text's start most. Wrong positions, windows and caches hurt its end."""
    spans = by_position(measured)
    end = spans[-1].stop
    early, late = (
        [span for span in spans if low * end <= span.start < high * end]
        for low, high in ((0, 0.25), (0.75, 1))
    )
    if end < 200 or min(sum(span.tokens for span in part) for part in (early, late)) < 40:
        return None
    first, last = (
        float(np.average([span.kl for span in part], weights=[span.tokens for span in part]))
        for part in (early, late)
    )
    usual = float(np.median(measured.sums / measured.sizes))
    if last < max(3 * first, 3 * usual, LIMITS["faithful"] / 4):
        return None
    text = (
        f"KL grows with position, from {first:.2g} before token {early[-1].stop} to {last:.2g} "
        f"after token {late[0].start}. That points to positions (RoPE), a sliding window or a "
        "rounded cache. Longer texts will be worse."
    )
    return Cause(kind="position", text=text)


def float16_cause(peak: Peak | None) -> Cause | None:
    if peak is None or peak.value < FLOAT16 / 2:
        return None
    found = f"A value {peak.place} reaches {peak.value:,.0f}, and float16 ends at {FLOAT16:,.0f}."
    if peak.value < FLOAT16:
        text = f"{found} A phone computes in float16, so other texts may overflow there."
        return Cause(kind="headroom", text=text)
    return Cause(kind="overflow", text=f"{found} A phone computes in float16, and will overflow.")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    measured: Measurement
    findings: Sequence[Finding]
    unseen: Sequence[Cause]
    peak: Peak | None
    making: Making | None
    explanation: Explanation
    max_kl: float | None

    def causes(self) -> list[Cause]:
        """The gravest first."""
        faults = [Cause(kind=one.about, text=one.text) for one in self.findings if one.fault]
        found = [*faults, *self.unseen, float16_cause(self.peak), self._graph()]
        found += [growth(self.measured), self._collapse(), *self._rounding()]
        return [cause for cause in found if cause]

    def _graph(self) -> Cause | None:
        parts, kl = self.explanation.parts, self.measured.kl
        if parts and self.explanation.graph_is_wrong:
            text = (
                "The file computes something else than its source: its graph, or a norm or a "
                f"bias, is wrong. The source with the file's own weights is {parts.residue:.2g} "
                f"from the file, where rounding explains {parts.activations:.2g}."
            )
        elif not parts and self._bits == UNROUNDED and grade_of(kl) != "faithful":
            text = (
                "Its weights are not quantised, so it should equal its source. Its graph is "
                "wrong, or it was exported from another model."
            )
        else:
            return None
        return Cause(kind="graph", text=text)

    def _collapse(self) -> Cause | None:
        if not (fallen := self.measured.collapsed):
            return None
        text = (
            f"{len(fallen)} of {len(self.measured.whole)} texts collapse ({fallen[0].place}"
            f"{', for one' * (len(fallen) > 1)}): there the model has next to nothing in common "
            "with its source."
        )
        return Cause(kind="collapse", text=text)

    def _rounding(self) -> Iterator[Cause]:
        parts, kl, making = self.explanation.parts, self.measured.kl, self.making
        if kl < min(LIMITS["faithful"], self.max_kl or np.inf):
            return
        if parts:
            shares = {"weights": parts.weights, "activations": parts.activations}
            whole = sum(shares.values())
            if self.explanation.graph_is_wrong:
                whole = max(whole, parts.measured)
            for kind in sorted(shares, key=lambda kind: -shares[kind]):
                # Experts that were not read may hold most of it.
                if shares[kind] > max(0.2 * whole, 0.05 * parts.measured):
                    share = shares[kind] / max(whole, parts.measured)
                    yield Cause(kind=kind, text=self._in_words(kind, share))
            if self.explanation.graph_is_wrong is None and whole < parts.measured / 2:
                text = (
                    "The cause of most of it is undecided: it may be rounding that could not be "
                    "repeated, or a wrong graph."
                )
                yield Cause(kind="undecided", text=text)
        elif not making or making.bits == UNROUNDED:
            return
        elif self.measured.harmed:
            text = (
                f"Undecided: it may be rounding{self._how}, or a wrong graph. Without the file's "
                "weights the two cannot be told apart."
            )
            yield Cause(kind="undecided", text=text)
        elif making.bits == 8 and making.activations:
            text = "Most likely the rounding of activations: 8-bit weights lose very little."
            yield Cause(kind="activations", text=text)
        elif making.bits:
            yield Cause(kind="weights", text=f"Most likely the rounding of its weights{self._how}.")

    @property
    def _how(self) -> str:
        plain = self.making is not None and self.making.effort == "none"
        return f" to {self._bits} bits{' without calibration' * plain}" if self._bits else ""

    def _in_words(self, kind: str, share: float) -> str:
        part = "nearly all" if share > 0.95 else f"about {round(share, 1):.0%}"
        if kind == "activations":
            return f"Rounding the activations to 8 bits causes {part} of it."
        if self._bits == UNROUNDED:
            text = f"Its weights are not the source's, though unquantised. That is {part} of it."
        else:
            text = f"Rounding the weights causes {part} of it."
        for worst in self.explanation.blame[:1]:
            if worst.name != ACTIVATIONS and worst.kl > self.measured.kl / 2:
                return f"{text} Over half is from {worst.name} alone, which may be damaged."
        return text

    @property
    def _bits(self) -> int | None:
        return self.making.bits if self.making else None


@dataclass(frozen=True, kw_only=True)
class Advisor:
    evidence: Evidence
    model: str
    """As the user typed it."""
    source: str
    options: Sequence[str]
    """Those of this check that hold for another export too."""
    settings: Mapping[str, object]
    chats: str | None
    on: str | None

    def steps(self, causes: Sequence[Cause], good: bool, explained: bool) -> list[Step]:
        """`good` is a pass with a grade of close or better."""
        # A collapse is a symptom, of one of the other causes if there is one.
        in_order = sorted(causes, key=lambda cause: cause.kind == "collapse")
        cure = next(filter(None, map(self._cure, in_order)), [])
        if good:
            ship = Step(text="It can be shipped. Time it:", command=self._other("bench"))
            if causes and causes[0].kind in ("headroom", "position", "graph"):
                return cure or [ship]
            closer = [
                Step(text=f"To come closer, {s.text[0].lower()}{s.text[1:]}", command=s.command)
                for s in cure[:1]
            ]
            if any("--calibration" in (step.command or "") for step in closer):
                closer.append(Step(text="Those chats would flatter it, so check it on others."))
            return [ship, *closer]
        faulty = any(cause.kind in (*FAULTS, "unseen") for cause in causes)
        if self.evidence.making and not explained and not faulty:
            again = self._check(self.model, *_set(self.settings), "--explain")
            return [*cure, Step(text="To see where the loss comes from:", command=again)]
        if cure:
            return cure
        tasks = self._other("eval", "--reference", self.source)
        return [Step(text="See what that costs on tasks:", command=tasks)]

    def _other(self, command: str, *more: str) -> str:
        where = ["--on", self.on] if self.on else []
        return shlex.join(["edgewise", command, self.model, *_set(self.settings), *where, *more])

    def _cure(self, cause: Cause) -> list[Step]:
        making, peak, kind = self.evidence.making, self.evidence.peak, cause.kind
        if peak and kind in ("headroom", "overflow"):
            return self._try(peak.cure)
        if kind == "unseen":
            return [Step(text="Export it with a longer context, or give shorter --chats.")]
        if kind in ("tokenizer", "template", "stop tokens"):
            text = "Export it again, which takes the tokenizer's files from the source:"
            manual = Step(text="Ship the source's own tokenizer, template and stop tokens.")
            return self._export(text, "again") if making else [manual]
        if not making:
            return []
        if kind in ("graph", "position"):
            if making.cache:
                return self._try(making.cache)
            text = f"Export it with {making.exporter}, which proves the graph or refuses the model:"
            return self._export(text, "again")
        if making.activations and (
            kind == "activations" or (kind, making.bits) == ("undecided", 8)
        ):
            return self._try(making.activations)
        return self._finer(making)

    def _finer(self, making: Making) -> list[Step]:
        bits, bound = making.bits or 4, self.evidence.max_kl
        if bits == UNROUNDED:
            return self._export("Export it again from this source:", "again")
        within_reach = not bound or self.evidence.measured.kl / bound < _GAIN_LEFT[making.effort]
        calibration = ["--calibration", self.chats] if self.chats else []
        if making.effort == "none" and within_reach:
            return self._export("Export it with calibrated rounding:", "quick", *calibration)
        if making.effort == "quick" and within_reach:
            more = ["--effort", "full", *calibration]
            return self._export("Export it with more work on the rounding:", "full", *more)
        if bits == 8:
            return self._export("Export it unquantised:", "float", bits=UNROUNDED)
        return self._export("Export it at 8 bits (--max-mb gives sizes between):", "8bit", bits=8)

    def _export(self, text: str, label: str, *more: str, bits: int | None = None) -> list[Step]:
        making = self.evidence.making
        assert making is not None
        stem = f"{model_name(Path(self.model).absolute()).removesuffix('.pte')}-{label}"
        names = (f"{stem}{number if number > 1 else ''}" for number in itertools.count(1))
        output = str(Path(next(n for n in names if not Path(n).exists()), making.file_name))
        options = [*making.options[bits or making.bits or 4]]
        if making.max_mb and bits:
            text = f"{text.removesuffix(':')}, if it may take more than {making.max_mb:g} MB:"
        elif making.max_mb:
            options += ["--max-mb", f"{making.max_mb:g}"]
        command = shlex.join([making.exporter, self.source, "-o", output, *options, *more])
        then = "Then:"
        if "--calibration" in more:
            then = "Then check it. The chats that calibrated it flatter it, so try others too:"
        return [Step(text=text, command=command), Step(text=then, command=self._check(output))]

    def _try(self, change: Change) -> list[Step]:
        command = self._check(self.model, *_set({**self.settings, **change.settings}))
        return [Step(text=f"{change.text} This tries it:", command=command)]

    def _check(self, model: str, *more: str) -> str:
        return shlex.join(["edgewise", "check", model, *self.options, *more])


def _set(settings: Mapping[str, object]) -> list[str]:
    values = (v if isinstance(v, str) else json.dumps(v) for v in settings.values())
    pairs = zip(settings, values, strict=True)
    return [word for key, value in pairs for word in ("--set", f"{key}={value}")]
