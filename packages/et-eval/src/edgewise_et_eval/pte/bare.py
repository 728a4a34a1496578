"""ExecuTorch's C++ runner, as an app calls it, for `edgewise bench`."""

import contextlib
import importlib.machinery
import importlib.util
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.bench.loop import Lap, UnfitError
from edgewise_core.errors import reason
from edgewise_et_eval.pte.runtime import native, native_log

# The runner takes text and cannot be told to ignore its stop tokens. Each of these is one token
# to most tokenizers, or else to a small one, and a model goes on repeating them.
_CYCLES = ([" the", " of", " and", " to", " in", " a"], list("zqxj"))


def bindings() -> Any:
    """The extension alone. Its package imports transformers, which no app holds in memory."""
    folder = Path(native().__file__).parents[1] / "llm" / "runner"
    spec = importlib.machinery.PathFinder.find_spec("_llm_runner", [str(folder)])
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class RunnerLaps:
    name = "ExecuTorch's C++ runner"

    def __init__(self, module: Any, files: Sequence[Path | None], threads: int) -> None:
        """`files` are the .pte, the tokenizer and any .ptd."""
        if module is None:
            raise UnfitError("this build of ExecuTorch has no runner")
        native()._unsafe_reset_threadpool(threads)
        self._config = module.GenerationConfig
        with _or_unfit():
            self._runner = module.TextLLMRunner(*(file and str(file) for file in files))
        self._cycle: Sequence[str] = ()
        self._added = 0
        """Tokens that the tokenizer puts before any text."""

    def lap(self, prompt_tokens: int, new_tokens: int) -> Lap:
        if not self._cycle:  # the first lap only ends the load, so it may have any length
            for self._cycle in _CYCLES:
                lap, count = self._run(words := 2 * len(self._cycle), new_tokens)
                self._added = count - words
                if self._added in (0, 1):
                    break
            return lap
        lap, count = self._run(prompt_tokens - self._added, new_tokens)
        if count != prompt_tokens:
            raise UnfitError(f"no text of {prompt_tokens} tokens was found for ExecuTorch's runner")
        if lap.decoded != new_tokens:
            raise UnfitError("the model stops early, and ExecuTorch's runner cannot go on")
        return lap

    def _run(self, words: int, new_tokens: int) -> tuple[Lap, int]:
        text = "".join(itertools.islice(itertools.cycle(self._cycle), max(1, words)))
        config = self._config(max_new_tokens=1 + new_tokens, temperature=0, echo=False)
        marks: list[float] = []
        counts: list[int] = []
        with _or_unfit():
            self._runner.reset()
            started = time.perf_counter()
            self._runner.generate(
                text,
                config,
                lambda _: marks.append(time.perf_counter()),
                lambda stats: counts.append(stats.num_prompt_tokens),
            )
        return Lap(marks[0] - started, marks[-1] - marks[0], len(marks) - 1), counts[0]


@contextlib.contextmanager
def _or_unfit() -> Iterator[None]:
    try:
        with native_log() as lines:
            yield
    except UnicodeDecodeError:
        raise UnfitError("the runner's Python bindings cannot pass part of a character") from None
    except RuntimeError as error:
        said = [re.sub(r"^\[.*?\] *", "", line) for line in lines if line.startswith("[")]
        why = said[0].strip(". ") if said else reason(error)
        raise UnfitError(f"ExecuTorch's runner fails on this file ({why})") from None
