"""The Python interface to generation and to the check."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from edgewise_core.chat import IMAGE_MARK
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.source.backend import source_of
from edgewise_core.system import machine
from edgewise_core.system.hub import no_telemetry
from edgewise_core.vision.pictures import Picture
from edgewise_core.workers.process import Process, WorkerDiedError, by_name
from edgewise_et_eval.backends import EagerBackend, PteBackend, hub_model, open_file
from edgewise_et_eval.generation.values import Answer, Check, CheckError, Question

if TYPE_CHECKING:
    from PIL.Image import Image

    from edgewise_core.backend import Backend

Images = Sequence["str | Path | bytes | Image"]
N_PREDICT = 256
_log = logging.getLogger("edgewise")


class Generator:
    """A model in a worker process, which ends with `close` or with the object.

    Give `pte`, an exported file, or `model`, a Hugging Face id or folder to run as et-export would
    prepare it. The other arguments are et-generate's options of those names.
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
        threads: int | None = None,
        notify: Callable[[str], None] = _log.warning,
    ) -> None:
        no_telemetry()
        if (pte is None) == (model is None):
            raise UsageError("Name one model: an exported file with --pte, or else --model.")
        shared: dict[str, Any] = {"max_length": max_length, "image_splitting": image_splitting}
        self._backend: Backend
        if pte is not None:
            if quantize or group_size:
                raise UsageError("A file is quantised already. Drop --quantize and --group-size.")
            data = Path(ptd) if ptd else None
            self._backend = open_file(
                Path(pte), tokenizer=tokenizer, ptd=data, scoring=False, **shared
            )
        else:
            if ptd:
                raise UsageError("--ptd has no meaning without --pte. Drop it.")
            folder, vocabulary, source = hub_model(str(model), tokenizer)
            flags = _eager_flags(quantize, group_size)
            self._backend = EagerBackend(
                path=folder, tokenizer=vocabulary, source=source, flags=flags, **shared
            )
        self._threads, self._notify = threads or machine.cores(), notify
        self._workers: dict[str, Process] = {}
        self.close = weakref.finalize(self, _close, self._workers)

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
        return self._answer(_question(prompt, images, n_predict, raw), on_text, traced=False)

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
        question = _question(prompt, images, n_predict, raw)
        source = source_of(self._backend, str(reference or ""))
        answer = self._answer(question, on_text, traced=True)
        trace = self._call("session", "trace")
        if "reference" not in self._workers and machine.free_memory() < source.memory():
            self._workers.pop("session").close()
        result: Check = self._call(
            "reference", "compare", source.path, self._threads, trace, answer, atol, max_kl
        )
        if result.failures:
            raise CheckError(result)
        if (result.atol, result.max_kl) == (None, None):
            self._notify("The model is quantised, so no bound applied. Give --max-kl to set one.")
        return result

    def _answer(
        self, question: Question, on_text: Callable[[str], object] | None, *, traced: bool
    ) -> Answer:
        if "session" not in self._workers:
            for message in self._call("session", "load", self._backend, self._threads, time.time()):
                self._notify(message)
        self._call("session", "begin", question, traced)
        answer: Answer | None = None
        while answer is None:
            text, answer = self._call("session", "advance")
            if on_text and text:
                on_text(text)
        return answer

    def _call(self, module: str, function: str, *args: Any) -> Any:
        """Run a function of a module in that module's own worker."""
        if not self.close.alive:
            raise UsageError("This Generator is closed. Make another.")
        if module not in self._workers:
            # ExecuTorch has a pool of its own, and BLAS must not start teams inside it.
            own_pool = module == "session" and isinstance(self._backend, PteBackend)
            self._workers[module] = Process(1 if own_pool else self._threads)
        try:
            return self._workers[module].call(by_name, f"{__package__}.{module}", function, *args)
        except BaseException as error:
            died = isinstance(error, WorkerDiedError)
            # After Ctrl-C its reply would be taken for that of the next call.
            if died or function == "load" or not isinstance(error, Exception):
                self._workers.pop(module).close()
            if not died:
                raise
            raise ModelError(
                f"The process that ran the model {error}. A file is damaged, so copy or export it "
                "again; or memory is short."
            ) from None


def check(
    pte: str | Path | None = None, *, prompt: str, images: Images = (), **options: Any
) -> Check:
    """Load a model and check one answer. It takes the options of `Generator` and its `check`."""
    names = ("reference", "atol", "max_kl", "n_predict", "raw", "on_text")
    asked = {name: options.pop(name) for name in names if name in options}
    with Generator(pte, **options) as generator:
        return generator.check(prompt, images, **asked)


def _question(prompt: str, images: Images, n_predict: int, raw: bool) -> Question:
    if n_predict < 1:
        raise UsageError(f"n_predict is {n_predict}; it must be 1 or more.")
    if isinstance(images, str | bytes) or not isinstance(images, Sequence):
        images = [images]
    marks = prompt.count(IMAGE_MARK)
    if images and marks not in (0, len(images)):
        raise UsageError(
            f"The prompt has {marks} {IMAGE_MARK} marks for {len(images)} pictures. Write one for "
            "each, or none to put the pictures first."
        )
    text = prompt if marks else IMAGE_MARK * len(images) + prompt
    pictures = [Picture.of(image) for image in images]
    return Question(text=text, pictures=pictures, n_predict=n_predict, raw=raw)


def _eager_flags(quantize: str | None, group_size: int | None) -> tuple[str, ...]:
    if quantize not in (None, "none", "8da4w") or (group_size and quantize != "8da4w"):
        raise UsageError("Give --quantize none, or 8da4w with any --group-size.")
    quantised = ("-qmode=8da4w", f"-G={group_size or 32}") if quantize == "8da4w" else ()
    return ("-kv", "--use_sdpa_with_kv_cache", *quantised)


def _close(workers: dict[str, Process]) -> None:
    for worker in workers.values():
        worker.close()
