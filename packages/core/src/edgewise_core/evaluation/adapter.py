"""Any backend as an lm-eval model."""

import logging
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from lm_eval.api.model import LM

from edgewise_core.backend import Backend
from edgewise_core.chat import Message
from edgewise_core.errors import UsageError
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.requests import CHAT_DATE, Rules, chat_of, prepare
from edgewise_core.evaluation.room import make_room
from edgewise_core.evaluation.work import Windows
from edgewise_core.workers.remote import RemoteModel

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
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        for name, value in (("max_length", max_length), ("workers", workers), ("threads", threads)):
            if value is not None and value < 1:
                raise UsageError(f"{name} is {value}; it must be 1 or more.")
        self._remote = RemoteModel(
            backend,
            workers=workers,
            threads=threads,
            share=share,
            fresh=fresh,
            ray=ray,
            notify=_log.warning,
        )
        self.close = weakref.finalize(self, self._remote.close)
        self._seed = seed
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._think_end = None if think_end_token is None else str(think_end_token)
        # lm-eval does not say which prompts came from the template, and BOS depends on that.
        self._rendered: set[int] = set()
        self._model = self._remote.description
        self._windows = Windows.choose(max_length, self._model.facts.context_length)
        if self._model.facts.pictures:  # lm-eval asks whether the attribute exists
            self.MULTIMODAL = True
        self.truncated = 0
        """How many requests have been cut to fit the window."""
        self.unfinished = 0
        """How many answers have been cut off while the model was still thinking."""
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
        chat = chat_of(self._model, self._variables)
        text = chat.render_task(chat_history, add_generation_prompt)
        self._rendered.add(hash(text))
        return text

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return chat_of(self._model, self._variables).source if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        # lm-eval keys its cache of rendered prompts by this.
        return f"{self._remote.content_hash[:16]}{zlib.crc32(repr(self._variables).encode()):08x}"

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to the `config` of its results."""
        counts = {"truncated": self.truncated, "unfinished": self.unfinished}
        return {"edgewise": {"model": self._remote.summary(), **counts, "chat_date": CHAT_DATE}}

    def _answer(self, instances: Sequence[Any], quiet: bool) -> list[Any]:
        by_task: dict[str, list[int]] = {}
        for index, instance in enumerate(instances):
            by_task.setdefault(instance.task_name or "requests", []).append(index)
        works = []
        for task, indices in by_task.items():
            own = [instances[index] for index in indices]
            rendered = any(hash(instance.args[0]) in self._rendered for instance in own)
            chat = chat_of(self._model, self._variables) if rendered else None
            rules = Rules(self._windows, self._seed, chat, self._think_end)
            works.append(work := prepare(task, own, self._remote, rules))
            self.truncated += work.truncated
            for warning in work.warnings(self._windows):
                _log.warning(warning)
        make_room(self._remote, works)
        answers: dict[int, Any] = {}
        outcomes = run_works(self._remote, works, progress=not quiet)
        for work, outcome in zip(works, outcomes, strict=True):
            self.unfinished += outcome.unfinished
            for warning in work.thinking_warnings(outcome):
                _log.warning(warning)
            answers.update(zip(by_task[work.task], work.answers(outcome), strict=True))
        return [answers[index] for index in range(len(instances))]
