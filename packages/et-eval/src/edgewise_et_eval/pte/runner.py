"""Generation through ExecuTorch's C++ TextLLMRunner, the loop that an app ships."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgewise_core.cursor import Cursor
from edgewise_core.engine import Engine
from edgewise_core.errors import ModelError, Notify, UsageError
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.sequence import Decoding, Request
from edgewise_core.generation.steps import complete
from edgewise_core.tokenizer_files import FileTokenizer
from edgewise_et_eval.engine.device_tokenizer import encode, load_native
from edgewise_et_eval.pte.runtime import native_log


class RunnerLoop:
    """A `Model.generate`. What the runner's bindings cannot carry goes through the engine, which
    holds the same file and picks the same greedy tokens."""

    def __init__(
        self,
        files: tuple[Path, Path, Path | None],
        tokenizer: FileTokenizer,
        engine: Engine,
        longest: int | None,
        notify: Notify,
    ) -> None:
        """`files` are the .pte, the device's tokenizer and any .ptd."""
        self._files, self._tokenizer, self._engine = files, tokenizer, engine
        self._native = load_native(files[1])
        self._longest, self._notify = longest, notify
        marks = tokenizer.vocabulary.special_ids | tokenizer.stop_ids
        self._marks = {tokenizer.decode([id_], special=True): id_ for id_ in marks}

    def __call__(
        self, prompt: Sequence[int], state: Decoding, sampling: Sampling
    ) -> tuple[str, int]:
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            raise UsageError(
                "ExecuTorch's runner samples by temperature alone. Drop top_k, top_p and min_p, "
                "or --runner."
            )
        self._tokens_run = 0
        text = self._from_runner(list(prompt), state, sampling.temperature)
        if text is None:
            self._notify(
                "The runner's Python bindings cannot carry some of these generations, so those "
                "ran on the same file through the module API."
            )
            rules = {name: getattr(state, name) for name in ("stop_ids", "stop_strings", "sampler")}
            request, cursor = Request(prompt, state.budget, **rules), Cursor(self._engine)
            for token in complete(cursor, request, self._tokenizer).tokens:
                state.push(token)
            return state.text, self._tokens_run + cursor.tokens_run
        return text, self._tokens_run

    @functools.cached_property
    def _runner(self) -> Any:
        from executorch.extension.llm.runner import TextLLMRunner

        return TextLLMRunner(*(file and str(file) for file in self._files))

    def _from_runner(self, prompt: list[int], state: Decoding, temperature: float) -> str | None:
        from executorch.extension.llm.runner import GenerationConfig

        # The runner takes text, so it must be text that it will turn into these very ids.
        bos_count = int(prompt[:1] == list(self._tokenizer.vocabulary.before))
        source = self._tokenizer.decode(prompt[bos_count:], special=True)
        if encode(self._native, source, bos_count) != prompt:
            return None
        if self._longest is not None and len(prompt) > self._longest:
            return None
        text, done = "", not state.budget
        self._tokens_run = len(prompt) - 1  # and one more is run for each piece

        def take(piece: str) -> None:
            nonlocal text, done
            self._tokens_run += 1
            mark = self._marks.get(piece)
            if not done and mark is None:
                text += piece
                cuts = [text.index(stop) for stop in state.stop_strings if stop in text]
                text, done = text[: min(cuts, default=None)], bool(cuts)
            if done := done or mark in state.stop_ids:
                self._runner.stop()

        config = GenerationConfig(
            max_new_tokens=state.budget, temperature=temperature, echo=False, num_bos=bos_count
        )
        try:
            with native_log() as lines:
                self._runner.reset()
                self._runner.generate(source, config, take)
        except UnicodeDecodeError:
            # The bindings cannot pass on a token that is part of a character.
            return text if done else None
        except RuntimeError as error:
            reason = next((line for line in lines if line.startswith("[")), "no reason was given")
            raise ModelError(
                f"ExecuTorch's runner cannot run this file ({reason}). Drop --runner to generate "
                "through the module API."
            ) from error
        return text
