"""Any backend as an lm-eval model."""

import logging
import weakref
from collections.abc import Sequence
from typing import Any, Self

from lm_eval.api.model import LM

from edgewise_core.backend import Backend
from edgewise_core.chat import Message
from edgewise_core.errors import UsageError
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.requests import chat_of, prepare
from edgewise_core.evaluation.work import Windows
from edgewise_core.workers.remote import Runner

_log = logging.getLogger("edgewise")


class EdgewiseLM(LM):  # type: ignore[misc]
    """The options are the commands' own. The workers end with `close`, or with the object.

    lm-eval hands `batch_size`, `max_batch_size` and `device` to every model that it builds. They
    mean nothing here: the model's own settings choose the device.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        max_length: int | None = None,
        workers: int | None = None,
        threads: int | None = None,
        share: bool = True,
        seed: int = 1234,
        fresh: bool = False,
        ray: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        for name, value in (("max_length", max_length), ("workers", workers), ("threads", threads)):
            if value is not None and value < 1:
                raise UsageError(f"{name} is {value}; it must be 1 or more.")
        self._runner = Runner(
            backend,
            workers=workers,
            threads=threads,
            share=share,
            fresh=fresh,
            ray=ray,
            notify=_log.warning,
        )
        self.close = weakref.finalize(self, self._runner.close)
        self._seed = seed
        self._model = self._runner.description
        self._windows = Windows.choose(max_length, self._model.facts.context_length)
        if self._model.facts.pictures:  # lm-eval asks whether the attribute exists
            self.MULTIMODAL = True
        self.truncated = 0
        """How many requests have been cut to fit the window."""
        for notice in self._model.notices:
            _log.warning(notice)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[Any]:
        return self._answer(requests, disable_tqdm)

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[Any]:
        return self._answer(requests, disable_tqdm)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[Any]:
        return self._answer(requests, disable_tqdm)

    def apply_chat_template(
        self, chat_history: Sequence[Message], add_generation_prompt: bool = True
    ) -> str:
        return chat_of(self._model).render_task(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return chat_of(self._model).source if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self._runner.content_hash[:16]

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to the `config` of its results."""
        return {"edgewise": {"model": self._runner.summary(), "truncated": self.truncated}}

    def _answer(self, instances: Sequence[Any], quiet: bool) -> list[Any]:
        by_task: dict[str, list[int]] = {}
        for index, instance in enumerate(instances):
            by_task.setdefault(instance.task_name or "requests", []).append(index)
        runner = self._runner
        answers: dict[int, Any] = {}
        works = [
            prepare(task, [instances[i] for i in indices], runner, self._windows, self._seed)
            for task, indices in by_task.items()
        ]
        for work in works:
            self.truncated += work.truncated
            for warning in work.warnings(self._windows):
                _log.warning(warning)
        outcomes = run_works(runner, works, progress=not quiet)
        for work in works:
            answers.update(zip(by_task[work.task], work.answers(outcomes[work.task]), strict=True))
        return [answers[index] for index in range(len(instances))]
