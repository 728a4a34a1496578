"""The worker's side of `Model.extend`."""

from collections.abc import Sequence

from edgewise_core.engine import Facts
from edgewise_core.workers import host


def offered() -> bool:
    return host.borrow()[0].extend is not None


def extend() -> tuple[Facts, Sequence[str]]:
    """A second call only repeats the answer."""
    model, _ = host.borrow()
    if step := model.extend:
        model.extend = None
        step()
    return model.engine.facts, list(model.notices)
