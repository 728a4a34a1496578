"""A check's verdict in words, for the terminal and the page alike."""

import re
from collections.abc import Iterator

from edgewise_core.results.grades import MEANINGS, grade_of
from edgewise_core.results.schema import Check, Ran, Results

FAULTS = frozenset({"tokenizer", "template", "stop tokens", "overflow"})
"""The kinds of cause that make a model broken whatever its KL."""
_LAYER = re.compile(r"\blayers\.(\d+)\.(.+)")
_ROLES = ["qkv", "q", "k", "v", "o", "gate_up", "gate", "up", "down"]


def figure(kl: float) -> str:
    """Two digits are all that so few tokens give."""
    return "0" if abs(kl) < 5e-7 else f"{float(f'{kl:.2g}'):f}".rstrip("0").rstrip(".")


def headline(check: Check) -> str:
    word = {True: "Pass: ", False: "Fail: ", None: ""}[check.passed]
    return f"{word}{check.grade}"


def sentence(results: Results) -> str:
    check = results.edgewise.check
    assert check is not None
    return " ".join([f"{headline(check)}.", *reasons(check)])


def reasons(check: Check) -> Iterator[str]:
    """Sentences that follow the headline."""
    kl, bound = figure(check.kl), check.max_kl
    if bound is not None and (float(kl) <= bound) != (check.kl <= bound):
        kl = f"{check.kl:.5g}"
    ends = " to ".join(map(figure, check.kl_interval or ()))
    text = f"Its KL from the source is {kl}{ends and f' (95% interval: {ends})'}"
    if bound is not None:
        text += f", {'within' if check.kl <= bound else 'above'} the bound of {bound:g}"
    yield f"{text}."
    if check.grade != grade_of(check.kl) and check.causes:
        kinds = [cause.kind for cause in check.causes if cause.kind in FAULTS]
        what = "the texts that collapse"
        if kinds:
            what = "float16's overflow" if kinds[0] == "overflow" else f"its {kinds[0]}"
        yield f"That alone would be {grade_of(check.kl)}; it is broken by {what}."
    else:
        yield MEANINGS[check.grade]
    if check.settled is False:
        question = "the grade" if bound is None else "the side of the bound"
        yield f"That holds for these texts; others like them might change {question}."
    if any(cause.kind == "unseen" for cause in check.causes):
        yield "It fails because a kind of text could not be tried."
    elif check.passed and check.grade == "damaged" and bound is None:
        yield "It passes only because no --max-kl was given."


def evidence(check: Check) -> str:
    """How much it took."""
    count = check.texts or 0
    texts = f"{count} text{'s' * (count != 1)}"
    texts = f"{texts} in {check.chats}" if check.chats else f"{count} built-in texts"
    seen = f"{check.tokens:,} tokens of {texts}"
    question = "the grade" if check.max_kl is None else "the side of the bound"
    return f"{seen} {'settled' if check.settled else 'did not settle'} {question}"


def agreement(check: Check) -> str | None:
    if check.top1 is None or check.ppl_ratio is None:
        return None
    change = check.ppl_ratio - 1
    perplexity = f"{check.ppl_ratio:,.3g} times the source's" if change > 1 else f"{change:+.1%}"
    return f"another top token at {1 - check.top1:.1%} of places; perplexity {perplexity}"


def matrix_of(name: str) -> tuple[int | None, str]:
    """A blamed name's layer, if it is in one, and its short name there."""
    if found := _LAYER.search(name):
        return int(found[1]), re.sub(r"^(self_attn|mlp)\.|_proj$", "", found[2])
    return None, {"model.embed_tokens": "embedding", "lm_head": "head"}.get(name, name)


def by_role(check: Check) -> dict[str, float]:
    """The blame, summed over the layers. Largest first."""
    sums: dict[str, float] = {}
    for one in check.blame:
        role = matrix_of(one.name)[1]
        sums[role] = sums.get(role, 0) + one.kl
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]))


def role_in_words(check: Check, role: str) -> str:
    layered = any(matrix_of(one.name)[0] is not None for one in check.blame if role in one.name)
    return f"{role}, all layers" if layered and role not in ("head", "embedding") else role


def runtime(model: Ran) -> str:
    arithmetic = model.settings.get("arithmetic")
    return f"{model.runtime} {model.version}, {model.device}" + f", {arithmetic}" * bool(arithmetic)


def megabytes(model: Ran) -> str:
    return f"{model.megabytes:,.1f} MB"


def role_order(role: str) -> tuple[int, str]:
    """As a layer uses its matrices."""
    return _ROLES.index(role) if role in _ROLES else len(_ROLES), role
