"""Running lm-eval quickly and quietly, and leaving no trace of it in the caller's process."""

import contextlib
import functools
import io
import logging
import math
import os
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import lm_eval.evaluator_utils
import lm_eval.utils
import numpy as np

from edgewise_core.errors import EdgewiseError, reason
from edgewise_core.harness import empty
from edgewise_core.harness.needs import lack
from edgewise_core.system.hub import own_environment
from edgewise_core.system.patching import patched

# All that is changed here is global.
_LOCK = threading.RLock()


class Confinement:
    """Holds the random state that the tasks see, from one step to the next."""

    def __init__(self, python_seed: int, numpy_seed: int) -> None:
        numpy_state = np.random.RandomState(numpy_seed).get_state()
        self._states: Any = random.Random(python_seed).getstate(), numpy_state

    @contextlib.contextmanager
    def step(self, job: str, tasks: str) -> Iterator[None]:
        """`job` is a verb, for the message that a task's own fault becomes."""
        with _LOCK, own_environment(), _log_levels(), contextlib.ExitStack() as stack:
            os.environ["DISABLE_MULTIPROC"] = "1"
            # lm-eval would otherwise download and run the code of a metric that it does not know.
            offline = os.environ.setdefault("HF_EVALUATE_OFFLINE", "1") == "1"
            if config := sys.modules.get("evaluate.config"):
                stack.enter_context(patched(config, HF_EVALUATE_OFFLINE=offline))
            logging.getLogger("lm_eval").setLevel(logging.ERROR)
            logging.getLogger("datasets").setLevel(logging.CRITICAL)
            # lm-eval compiles a task's templates again for every use, which is most of its time.
            jinja = lm_eval.utils.env
            jinja.from_string = functools.cache(jinja.from_string)
            stack.callback(delattr, jinja, "from_string")
            stack.enter_context(patched(jinja, tests=jinja.tests | empty.TESTS))
            aggregate = _surviving_overflow(lm_eval.evaluator_utils._compute_task_aggregations)
            stack.enter_context(
                patched(lm_eval.evaluator_utils, _compute_task_aggregations=aggregate)
            )
            self._swap_random_states()
            stack.callback(self._swap_random_states)
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            try:
                yield
            except EdgewiseError:
                raise
            except Exception as error:  # tasks run their own templates and Python functions
                cause = reason(error) if str(error) else "a key such as doc_to_text has no value"
                raise lack(tasks, error) or EdgewiseError(
                    f"lm-eval could not {job} {tasks}: {type(error).__name__}: {cause}. "
                    "Check the task's file against the fields and splits of its data."
                ) from error

    def _swap_random_states(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _log_levels() -> Iterator[None]:
    known = [*map(logging.getLogger, ("", "lm_eval")), *logging.root.manager.loggerDict.values()]
    levels = {logger: logger.level for logger in known if isinstance(logger, logging.Logger)}
    try:
        yield
    finally:
        for logger, level in levels.items():
            if logger.level != level:
                logger.setLevel(level)


def _surviving_overflow(aggregate: Any) -> Any:
    """A text without spaces is one word, whose perplexity no float holds."""

    def one(task: Any, key: tuple[str, str], items: list[Any], draws: int) -> Any:
        for fewer in draws, 0:  # the standard error alone may overflow
            with contextlib.suppress(OverflowError):
                return aggregate(task, {key: items}, fewer)[0]
        return {"{},{}".format(*key): math.inf, "{}_stderr,{}".format(*key): "N/A"}

    def each(task: Any, raw_metrics: Any, bootstrap_iters: int) -> tuple[dict[str, Any], int]:
        scores: dict[str, Any] = {}
        for key, items in raw_metrics.items():
            scores |= one(task, key, items, bootstrap_iters)
        return scores, max(map(len, raw_metrics.values()), default=0)

    return each
