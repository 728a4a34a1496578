"""Fitting a run's work into the machine's memory, before any of it starts."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

from edgewise_core.engine import Facts
from edgewise_core.evaluation.batches import plan_batches
from edgewise_core.evaluation.work import Work
from edgewise_core.scoring.plan import UNIT_TOKENS, plan
from edgewise_core.workers.remote import RemoteModel

# A second copy loads in the time that trees save on about 900 tokens, whatever the model's size.
# With several workers the saving is spread among them, and the wait is not.
_TREE_TOKENS = 2000


def make_room(model: RemoteModel, works: Sequence[Work]) -> None:
    """Take what speeds this work up and fits, and as many workers as fit. Or refuse the work."""
    longest = longest_request(works)
    writing = sum(len(work.completions) for work in works)
    together = writing if model.share else 0
    facts = model.description.facts
    extend = model.can_extend() and (_any_batch(model, works) or _many_trees(works, facts))
    model.fit(longest, together, extend)


def longest_request(works: Sequence[Work]) -> int:
    """The most tokens that one sequence holds."""
    scored = (len(query.tokens) - 1 for work in works for query in work.queries)
    written = (len(one.tokens) + one.budget for work in works for one in work.completions)
    return max(*scored, *written, 0, 0)


def _any_batch(model: RemoteModel, works: Sequence[Work]) -> bool:
    facts = dataclasses.replace(
        model.description.facts, batches=True, token_bytes=model.size.per_token or 1
    )
    planned = (plan_batches(work.completions, facts, share=model.share) for work in works)
    return any(one.slots > 1 for batches in planned for one in batches)


def _many_trees(works: Sequence[Work], facts: Facts) -> bool:
    facts = dataclasses.replace(facts, max_tree=2 * UNIT_TOKENS)
    sizes = (len(u.tokens) for work in works for u, _ in plan(work.queries, facts) if u.as_tree)
    return any(total >= _TREE_TOKENS for total in accumulate(sizes))
