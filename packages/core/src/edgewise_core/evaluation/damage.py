"""How far a model is from its source, task by task: the `reference` key of the results."""

import math
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.results.file import KL_EDGES, Results, scores
from edgewise_core.results.statistics import differences, members
from edgewise_core.tokenizer import Tokenizer

_EXAMPLES, _TOKENS_SHOWN, _CONTEXT_SHOWN = 5, 48, 64


def assess(
    results: Results,
    source: Results,
    works: Sequence[Work],
    outcomes: Mapping[str, Outcome],
    source_outcomes: Mapping[str, Outcome],
    tokenizer: Tokenizer,
) -> dict[str, Any]:
    by_name = {work.task: work for work in works}
    changed = {t: _changed(by_name[t], outcomes[t], source_outcomes[t]) for t in by_name}
    assessed = {}
    for name in results["results"]:
        if name not in by_name and not scores(results, name):
            continue
        parts = [(by_name[t], outcomes[t], source_outcomes[t]) for t in members(results, name)]
        metrics = differences(results, source, name)
        flips = next((one for one in metrics.values() if "to_wrong" in one), {})
        entry: dict[str, Any] = {
            "metrics": metrics,
            "flipped": flips.get("to_wrong", 0) + flips.get("to_right", 0),
            "changed": sum(changed[work.task] for work, _, _ in parts),
            **_positions(
                [(ours.rows, theirs.rows) for work, ours, theirs in parts if work.requests]
            ),
        }
        if name in by_name and by_name[name].requests:
            entry["worst"] = _worst(by_name[name], outcomes[name].rows["kl"], tokenizer)
        if name in by_name and by_name[name].prompts:
            entry["generation"] = _partings(*parts[0])
        assessed[name] = entry
    return assessed


def _positions(rows: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    if not rows:
        return {"positions": 0, **dict.fromkeys(["kl", "kl_p99", "kl_max", "top1", "ppl_ratio"])}
    kl = np.concatenate([ours["kl"] for ours, _ in rows]).astype(float)
    same = sum(int((ours["best"] == theirs["best"]).sum()) for ours, theirs in rows)
    lost = sum(float((theirs["logprob"] - ours["logprob"]).sum()) for ours, theirs in rows)
    return {
        "positions": len(kl),
        "kl": kl.mean(),
        "kl_p99": np.percentile(kl, 99),
        "kl_max": kl.max(),
        "top1": same / len(kl),
        "ppl_ratio": math.exp(min(lost / len(kl), 700)),
        "kl_histogram": np.histogram(kl.clip(KL_EDGES[0], KL_EDGES[-1]), KL_EDGES)[0],
    }


def _changed(work: Work, ours: Outcome, theirs: Outcome) -> int:
    """Questions with another likeliest choice or another text, whether right or wrong."""

    def picks(outcome: Outcome) -> list[Any]:
        answers: dict[int, list[Any]] = {}
        for instance, answer in zip(work.instances, work.answers(outcome), strict=True):
            if instance.request_type != "loglikelihood_rolling":
                answers.setdefault(instance.doc_id, []).append(answer)
        return [
            int(np.argmax([answer[0] for answer in given]))
            if all(isinstance(answer, tuple) for answer in given)
            else [answer for answer in given if isinstance(answer, str)]
            for given in answers.values()
        ]

    return sum(a != b for a, b in zip(picks(ours), picks(theirs), strict=True))


def _worst(work: Work, kl: np.ndarray, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The questions with the highest mean KL, each shown around its worst token."""
    offsets = np.array(work.offsets())
    sums, peaks = np.add.reduceat(kl, offsets[:-1]), np.maximum.reduceat(kl, offsets[:-1])
    requests_of: dict[int, list[int]] = {}
    for index, owner in enumerate(work.request_owners):
        requests_of.setdefault(work.instances[owner].doc_id, []).append(index)
    sizes = np.diff(offsets)
    means = {doc: sums[own].sum() / sizes[own].sum() for doc, own in requests_of.items()}
    examples = []
    for doc_id in sorted(means, key=means.__getitem__, reverse=True)[:_EXAMPLES]:
        index = max(requests_of[doc_id], key=peaks.__getitem__)
        request, values = work.requests[index], kl[offsets[index] : offsets[index + 1]]
        skipped = max(0, int(values.argmax()) - _TOKENS_SHOWN // 2)
        start = len(request.tokens) - request.scored + skipped
        context = request.tokens[max(0, start - _CONTEXT_SHOWN) : start].tolist()
        context = [token for token in context if token >= 0]  # the others are pictures
        pieces, worst = [], 0.0
        pending: list[int] = []
        shown = request.tokens[start : start + _TOKENS_SHOWN].tolist()
        for token, value in zip(shown, values[skipped:], strict=False):
            pending, worst = [*pending, token], max(worst, float(value))
            # After another token, so that a leading space is kept.
            before = tokenizer.decode(context[-1:], special=True)
            text = tokenizer.decode([*context[-1:], *pending], special=True)
            if not text.endswith("\ufffd") or len(pending) > 3:
                pieces.append([text[len(commonprefix([before, text])) :], worst])
                pending, worst = [], 0.0
        text = tokenizer.decode(context, special=True)
        examples.append({"doc_id": doc_id, "kl": means[doc_id], "context": text, "tokens": pieces})
    return examples


def _partings(work: Work, ours: Outcome, theirs: Outcome) -> dict[str, Any]:
    parted = sorted(
        (len(commonprefix([text, other])), work.instances[owner].doc_id, text, other)
        for owner, text, other in zip(work.prompt_owners, ours.texts, theirs.texts, strict=True)
        if text != other
    )
    return {
        "texts": len(ours.texts),
        "identical": len(ours.texts) - len(parted),
        "median_parting": float(np.median([at for at, *_ in parted])) if parted else None,
        "earliest": [
            {
                "doc_id": doc_id,
                "character": at,
                "shared": text[max(0, at - 120) : at],
                "model": text[at : at + 120],
                "reference": other[at : at + 120],
            }
            for at, doc_id, text, other in parted[:_EXAMPLES]
        ],
    }
