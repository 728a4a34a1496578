"""The Python interface to generation and to the check."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from edgewise_core.errors import ModelError, Notify, UsageError, log
from edgewise_core.generation.answer import Answer, Options
from edgewise_core.generation.prompts import Prompt
from edgewise_core.source.backend import source_of
from edgewise_core.system import machine
from edgewise_core.workers.process import Process, WorkerDiedError, by_name
from edgewise_core.workers.speaker import RemoteGenerator
from edgewise_et_eval.backends import EagerBackend, hub_model, open_file
from edgewise_et_eval.generation.values import KEPT_ROWS, Check, CheckError

if TYPE_CHECKING:
    from PIL.Image import Image

    from edgewise_core.backend import Backend

Images = Sequence["str | Path | bytes | Image"]
N_PREDICT = 256


class Generator:
    """A model in a worker process, which ends with `close` or with the object.

    Give `pte`, an exported file, or `model`, a Hugging Face id or folder to run before
    export. `reference` is the default of `check`, and lends its tokenizer to a file that has none.
    The other arguments are et-generate's options of those names.
    """

    def __init__(
        self,
        pte: str | Path | None = None,
        *,
        model: str | Path | None = None,
        quantize: str | None = None,
        group_size: int | None = None,
        tokenizer: str | Path | None = None,
        ptd: str | Path | None = None,
        max_length: int | None = None,
        image_splitting: bool = True,
        chat_template_args: Mapping[str, Any] | None = None,
        reference: str | Path | None = None,
        threads: int | None = None,
        notify: Notify = log,
    ) -> None:
        if (pte is None) == (model is None):
            raise UsageError("Name one model: an exported file with --pte, or else --model.")
        shared: dict[str, Any] = {"max_length": max_length, "image_splitting": image_splitting}
        self._reference = str(reference or "")
        backend: Backend
        if pte is not None:
            if quantize or group_size:
                raise UsageError("A file is quantised already. Drop --quantize and --group-size.")
            data = Path(ptd) if ptd else None
            shared |= {"ptd": data, "scoring": False, "reference": self._reference}
            backend = open_file(Path(pte), tokenizer=tokenizer, **shared)
        else:
            if ptd:
                raise UsageError("--ptd has no meaning without --pte. Drop it.")
            folder, vocabulary, source = hub_model(str(model), tokenizer)
            flags = _eager_flags(quantize, group_size)
            backend = EagerBackend(
                path=folder, tokenizer=vocabulary, source=source, flags=flags, **shared
            )
        self._threads = threads or machine.cores()
        self._template_args = chat_template_args or {}
        self._model = RemoteGenerator(backend, threads, notify)
        self._sources: list[Process] = []
        self._turn = threading.RLock()
        self.close = weakref.finalize(self, _close, self._model, self._sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompt: str,
        images: Images = (),
        *,
        n_predict: int = N_PREDICT,
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Answer:
        """The greedy answer. Pictures go where the prompt says <image>, or else before it."""
        question = Prompt(prompt, images=images)
        with self._turn:
            return self._model.generate(question, self._options(n_predict, raw), on_text=on_text)

    def check(
        self,
        prompt: str,
        images: Images = (),
        *,
        reference: str | Path | None = None,
        atol: float | None = None,
        max_kl: float | None = None,
        n_predict: int = N_PREDICT,
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Check:
        """Generate, and compare with the source model. Raises `CheckError` past a bound."""
        for name, bound in ("atol", atol), ("max_kl", max_kl):
            if bound is not None and not bound >= 0:
                raise UsageError(f"{name} is {bound}; it must be 0 or more.")
        question = Prompt(prompt, images=images)
        source = source_of(self._model.backend, str(reference or self._reference))
        with self._turn:
            options = self._options(n_predict, raw)
            answer = self._model.generate(question, options, on_text=on_text, trace=KEPT_ROWS)
            trace = self._model.call(f"{__package__}.trace", "trace", question, options, answer)
            if not self._sources and machine.free_memory() < source.memory():
                self._model.unload()
            answer = dataclasses.replace(answer, logits=None)
            result = self._compare(source.path, self._threads, trace, answer, atol, max_kl)
        if result.failures:
            raise CheckError(result)
        return result

    def _options(self, n_predict: int, raw: bool) -> Options:
        if n_predict < 1:
            raise UsageError(f"n_predict is {n_predict}; it must be 1 or more.")
        raw = raw or not self._model.loaded.has_chat_template
        return Options(n_predict=n_predict, raw=raw, chat_template_args=self._template_args)

    def _compare(self, *args: Any) -> Check:
        if not self._sources:
            self._sources.append(Process(self._threads))
        try:
            check: Check = self._sources[0].call(
                by_name, f"{__package__}.reference", "compare", *args
            )
        except (WorkerDiedError, KeyboardInterrupt) as error:
            self._sources.pop().close()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ModelError(f"The process that ran the source model {error}.") from None
        return check


def check(
    pte: str | Path | None = None, *, prompt: str, images: Images = (), **options: Any
) -> Check:
    """Load a model and check one answer. It takes the options of `Generator` and its `check`."""
    names = ("atol", "max_kl", "n_predict", "raw", "on_text")
    asked = {name: options.pop(name) for name in names if name in options}
    with Generator(pte, **options) as generator:
        return generator.check(prompt, images, **asked)


def _eager_flags(quantize: str | None, group_size: int | None) -> tuple[str, ...]:
    if quantize not in (None, "none", "8da4w") or (group_size and quantize != "8da4w"):
        raise UsageError("Give --quantize none, or 8da4w with any --group-size.")
    quantised = ("-qmode=8da4w", f"-G={group_size or 32}") if quantize == "8da4w" else ()
    return ("-kv", "--use_sdpa_with_kv_cache", *quantised)


def _close(model: RemoteGenerator, sources: list[Process]) -> None:
    model.close()
    for worker in sources:
        worker.close()
