"""The loop that is timed: the runtime's own, or core's over any engine."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from edgewise_core.errors import EdgewiseError

if TYPE_CHECKING:
    from edgewise_core.backend import Backend
    from edgewise_core.engine import Logits


class Lap(NamedTuple):
    first_token_seconds: float
    decode_seconds: float
    decoded: int
    """The tokens that took `decode_seconds`."""


class Loop(Protocol):
    """A loaded model, with nothing in memory that an app would not have."""

    @property
    def name(self) -> str: ...

    def lap(self, prompt_tokens: int, new_tokens: int) -> Lap:
        """From an empty cache, run any prompt of this length. Then decode `new_tokens` after the
        first token, whether or not the model would stop."""
        ...


Bare = Callable[[int], Loop]
"""Loads the model for a number of threads. A `Backend` may have a method `bare()` that imports its
runtime and returns one, or None. The model has by then passed the checks of `load`."""


class UnfitError(EdgewiseError):
    """The runtime's own loop cannot time this model. The message is a clause that says why."""


class EngineLoop:
    name = "Edgewise's loop"

    def __init__(self, backend: "Backend", threads: int) -> None:
        self._model = backend.load(threads)

    def lap(self, prompt_tokens: int, new_tokens: int) -> Lap:
        from edgewise_core.cursor import Cursor
        from edgewise_core.generation.sequence import Request
        from edgewise_core.generation.steps import complete
        from edgewise_core.logits import check_row
        from edgewise_core.probes import probe_tokens

        engine, marks = self._model.engine, []

        def greedy(row: "Logits") -> int:
            token = check_row(row)
            marks.append(time.perf_counter())
            return token

        prompt = probe_tokens(engine.facts, prompt_tokens, seed=0)
        request = Request(prompt, 1 + new_tokens, stop_ids=(), sampler=greedy)
        started = time.perf_counter()
        complete(Cursor(engine), request, self._model.tokenizer)
        return Lap(marks[0] - started, marks[-1] - marks[0], len(marks) - 1)
