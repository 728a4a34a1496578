"""What check.html shows of a check. Its charts are plain HTML, so they fit a phone's width."""

import math
import shlex
from pathlib import PureWindowsPath
from typing import Any

from edgewise_core.results import checked
from edgewise_core.results.grades import LIMITS, place_on_scale
from edgewise_core.results.schema import Check, Results
from edgewise_core.system.text import from_a_word, to_a_word

_PROMPT_CHARACTERS = 600
_BLAMED = 8


def view(run: Results, model: str, source: str | None) -> dict[str, Any] | None:
    """`model` and `source` are their names."""
    about, ran = run.edgewise, run.edgewise.model
    if not (check := about.check):
        return None
    facts = {
        "Model": model,
        "Source": source,
        "Size": checked.megabytes(ran),
        "Runtime": checked.runtime(ran),
        "Processor": ran.processor,
        "Date": check.date,
    }
    tallest = max((span.kl for span in check.by_position), default=0)
    return {
        "check": check,
        "headline": checked.headline(check),
        "reasons": " ".join(checked.reasons(check)),
        "grades": [(grade, f"{limit:g}" * (limit < math.inf)) for grade, limit in LIMITS.items()],
        "at": 100 * place_on_scale(check.kl),
        "ends": [100 * place_on_scale(end) for end in check.kl_interval or ()],
        "bound": check.max_kl and 100 * place_on_scale(check.max_kl),
        "facts": {label: text for label, text in facts.items() if text},
        "steps": [(step.text, _words(step.command or "")) for step in check.next],
        "evidence": checked.evidence(check),
        "agreement": checked.agreement(check),
        "replies": [(_shortened(pair.prompt), pair) for pair in check.replies],
        "spans": [(span, 100 * span.kl / (tallest or 1)) for span in check.by_position],
        "kinds": _bars(check.by_kind),
        "blamed": _bars({one.name: one.kl for one in check.blame[:_BLAMED]}),
        "heat": _heat(check),
        "notes": [note for note in check.notes if note not in about.checks],
    }


def _words(command: str) -> list[str]:
    """With only the last part of each path that leaves the working folder."""
    try:
        words = shlex.split(command)
    except ValueError:  # a file that was edited
        words = command.split()
    paths = map(PureWindowsPath, words)  # which takes either kind of slash
    return [
        shlex.quote(path.name if path.anchor or word.startswith(("..", "~")) else word)
        for word, path in zip(words, paths, strict=True)
    ]


def _shortened(text: str) -> str:
    """Its start and its end, in whole words."""
    if len(text) <= _PROMPT_CHARACTERS:
        return text
    half = _PROMPT_CHARACTERS // 2
    return f"{to_a_word(text[:half])} […] {from_a_word(text[-half:])}"


def _bars(values: dict[str, float]) -> list[tuple[str, float, float]]:
    most = max(values.values(), default=0)
    return [(name, kl, 100 * max(kl, 0) / most if most > 0 else 0) for name, kl in values.items()]


def _heat(check: Check) -> dict[str, Any] | None:
    """Each cell has its percentage of the KL, and a depth of colour from 0 to 1."""
    shares = {checked.matrix_of(one.name): one.kl / (check.kl or 1) for one in check.blame}
    layered = {key: share for key, share in shares.items() if key[0] is not None}
    if not layered:
        return None
    most = max(*layered.values(), 1e-9)
    roles = sorted({role for _, role in layered}, key=checked.role_order)

    def cell(share: float | None) -> tuple[float, float] | None:
        return None if share is None else (100 * share, math.sqrt(max(share, 0) / most))

    return {
        "roles": roles,
        "rows": [
            (layer, [cell(layered.get((layer, role))) for role in roles])
            for layer in sorted({layer or 0 for layer, _ in layered})
        ],
        "sums": [100 * sum(v for (_, r), v in layered.items() if r == role) for role in roles],
        "others": [(role, 100 * share) for (layer, role), share in shares.items() if layer is None],
    }
