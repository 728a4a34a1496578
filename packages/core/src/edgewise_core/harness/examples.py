"""Few-shot examples that never hold the question being asked."""

import contextlib
import functools
import random
from typing import Any

from lm_eval.api.samplers import FirstNSampler

from edgewise_core.errors import UsageError
from edgewise_core.harness.user_task import UserTask


def keep_question_out(task: Any, seed: int) -> None:
    """lm-eval does so only if fewshot_split is named and is the test split. Only the prompts that
    would leak change; the others stay lm-eval's, draw for draw."""
    if not task.config.num_fewshot or not hasattr(task, "sampler"):
        return
    sampler, build = task.sampler, task.fewshot_context
    draw, spare = sampler.sample, random.Random(seed)
    question = task.question if isinstance(task, UserTask) else lambda doc, **_: doc

    @functools.cache
    def pool() -> list[tuple[Any, Any]]:
        return [(doc, question(doc, example=True)) for doc in sampler.fewshot_docs()]

    def sample(asked: Any, n: int, **options: Any) -> list[Any]:
        key, drawn = question(asked), list[Any]()
        with contextlib.suppress(ValueError, AssertionError):  # too few, which is told below
            drawn = list(draw(n=n, **options))
        kept = [doc for doc in drawn if doc != asked and question(doc, example=True) != key]
        if drawn and len(kept) == len(drawn):
            return drawn
        others = [doc for doc, its in pool() if doc != asked and its != key]
        if len(others) < n:
            raise UsageError(
                f"{task.config.task} has {len(others)} examples besides the question being asked, "
                f"and {n} are wanted. Lower --num-fewshot, or give the task a fewshot_split."
            )
        if isinstance(sampler, FirstNSampler):
            return others[:n]
        unused = [doc for doc in others if not any(doc is one for one in kept)]
        return kept + spare.sample(unused, n - len(kept))

    def context(doc: Any, *arguments: Any, **options: Any) -> Any:
        sampler.sample = functools.partial(sample, doc)
        return build(doc, *arguments, **options)

    task.fewshot_context = context
