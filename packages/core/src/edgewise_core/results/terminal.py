"""A check, as 80 columns of text."""

import re
import shlex
import unicodedata
from collections.abc import Iterator
from itertools import zip_longest

import click

from edgewise_core.results import checked
from edgewise_core.results.checked import figure
from edgewise_core.results.grades import LIMITS, place_on_scale
from edgewise_core.results.page import model_name, source_name
from edgewise_core.results.schema import Check, Replies, Results, Said

WIDTH = 79
_COLOURS = {"faithful": "green", "close": "green", "damaged": "yellow", "broken": "red"}
_CELL = 17
_BLAMED, _PROMPT_LINES = 6, 4
# A model's text, or a file's name, must not steer the terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def columns(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.category(letter) == "Mn" for letter in text)


def wrap(text: str, width: int) -> list[str]:
    """As textwrap, which takes Chinese characters for narrow. Only a word that is longer than a
    line is broken."""
    lines = []
    for paragraph in _CONTROL.sub("", text).expandtabs(4).split("\n"):
        line = ""
        for word in re.findall(r"\s*\S+", paragraph):
            for piece in [word] if columns(word.lstrip()) <= width else word:
                if columns(line + piece) > width:
                    lines += [line.rstrip()] * bool(line.strip())
                    line, piece = "", piece.lstrip()
                line += piece
        lines.append(line)
    return lines


def hanging(label: str, text: str, indent: int = 0) -> Iterator[str]:
    indent = indent or len(label)
    for number, line in enumerate(wrap(text, WIDTH - indent)):
        yield f"{'' if number else label:{indent}}{line}".rstrip()


def render(results: Results) -> str:
    """The verdict and the next step come last, where the eye is."""
    check = results.edgewise.check
    assert check is not None
    parts = [
        _facts(results, check),
        *map(_replies, check.replies),
        _blame(check),
        _verdict(check),
        _scale(check),
        _list("Why", [cause.text for cause in check.causes]),
        _list("Notes", [*check.notes, *results.edgewise.model.notices]),
        _next(check),
    ]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _facts(results: Results, check: Check) -> Iterator[str]:
    model = results.edgewise.model
    kinds = ", ".join(f"{kind} {figure(kl)}" for kind, kl in check.by_kind.items())
    rows = {
        "Model": f"{model_name(model.path)}, {checked.megabytes(model)}",
        "Ran on": ", ".join(filter(None, [checked.runtime(model), model.processor])),
        "Source": source_name(results),
        "Texts": checked.evidence(check),
        "KL": kinds if len(check.by_kind) > 1 else None,
        "Effect": checked.agreement(check),
    }
    for label, text in rows.items():
        yield from hanging(label, text, 8) if text else ()


def _replies(pair: Replies) -> Iterator[str]:
    prompt = wrap(pair.prompt.strip(), WIDTH - 2)
    if len(prompt) > _PROMPT_LINES:
        prompt = [*prompt[: _PROMPT_LINES - 2], "[...]", prompt[-1]]
    yield from (click.style(f"> {line}", bold=True) for line in prompt)
    half = (WIDTH - 5) // 2

    def side(who: str, said: Said) -> list[str]:
        return wrap(f"{who}: {said.text or '(nothing)'}{' [...]' * said.cut}", half)

    sides = side("Source", pair.reference), side("Model", pair.model)
    for left, right in zip_longest(*sides, fillvalue=""):
        yield f"  {left}{' ' * (half - columns(left))} | {right}".rstrip()


def _blame(check: Check) -> Iterator[str]:
    if not check.blame:
        return
    yield click.style("Shares of the KL", bold=True)
    roles = [*checked.by_role(check).items()][:_BLAMED]
    for one, role in zip_longest(check.blame[:_BLAMED], roles):
        left = f"{_share(one.kl, check)} {one.name}"
        right = f"{_share(role[1], check)} {checked.role_in_words(check, role[0])}" if role else ""
        yield from hanging("  ", f"{left:49}{right}")


def _share(kl: float, check: Check) -> str:
    return f"{kl / check.kl if check.kl else 0:4.0%}"


def _verdict(check: Check) -> Iterator[str]:
    colour = _COLOURS[check.grade] if check.passed else "red"
    yield click.style(checked.headline(check).upper(), fg=colour, bold=True)
    yield from hanging("  ", " ".join(checked.reasons(check)))


def _scale(check: Check) -> Iterator[str]:
    length = _CELL * len(LIMITS)
    ruler = ["|" if n and not n % _CELL else "-" for n in range(length)]
    at = min(int(place_on_scale(check.kl) * length), length - 1)
    ruler[at + (ruler[at] == "|")] = click.style("O", bold=True)
    limits = [f"{limit:g}" for limit in LIMITS.values()][:-1]
    yield f"  {''.join(f'{grade:^{_CELL}}' for grade in LIMITS)}".rstrip()
    yield f"  {''.join(ruler)}"
    yield f"  {'KL':{_CELL // 2 + 1}}{''.join(f'{limit:^{_CELL}}' for limit in limits)}".rstrip()


def _list(title: str, texts: list[str]) -> Iterator[str]:
    if texts:
        yield click.style(title, bold=True)
    for text in texts:
        yield from hanging("  - " if len(texts) > 1 else "  ", text)


def _next(check: Check) -> Iterator[str]:
    yield click.style("Next", bold=True)
    for step in check.next:
        yield from hanging("  ", step.text)
        if step.command:
            yield from _command(step.command)


def _command(command: str) -> Iterator[str]:
    """Broken so that a shell still takes it, and with each option beside its value."""
    groups: list[str] = []
    for word in shlex.split(_CONTROL.sub("", command)):
        if groups and re.fullmatch(r"-\S+", groups[-1]) and not word.startswith("-"):
            groups[-1] += f" {shlex.quote(word)}"
        else:
            groups.append(shlex.quote(word))
    line = f"    {groups[0]}"
    for group in groups[1:]:
        if columns(f"{line} {group} \\") > WIDTH:
            yield f"{line} \\"
            line = " " * 5
        line += f" {group}"
    yield line
