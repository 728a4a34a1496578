"""Generating from a loaded model: one prompt with its timings, or many in a batch."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from edgewise_batcher import Job, Request, stream
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Engine, Logits, check_tokens
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.generation.sampling import Sampling, Streams
from edgewise_core.generation.sequence import FinishReason, generate
from edgewise_core.tokenizer import Tokenizer
from edgewise_xpu_gen.prompts import Prompt, encode
from edgewise_xpu_gen.slots import SlotEngine


@dataclass(frozen=True, kw_only=True)
class Options:
    n_predict: int = 32
    system: str | None = None
    raw: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        Prompt("", system=self.system, n_predict=self.n_predict)
        if isinstance(self.stop, str) or not all(self.stop):
            raise UsageError("stop must be a list of strings, none of them empty.")
        if self.raw and self.system is not None:
            raise UsageError("--raw uses no chat template, so it cannot take --system.")


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A prompt that ran in a batch has no times of its own."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: list[int]
    first_token_seconds: float | None = None
    seconds: float | None = None

    @property
    def prefill_tokens_per_s(self) -> float | None:
        first = self.first_token_seconds
        return len(self.prompt_tokens) / first if first else None

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The first token belongs to the prefill."""
        if len(self.tokens) < 2 or self.seconds is None or self.first_token_seconds is None:
            return None
        return (len(self.tokens) - 1) / (self.seconds - self.first_token_seconds)


class Generator:
    """A loaded, warm model. It runs one call at a time."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        *,
        engine_name: str,
        device: str,
        family: str,
        notify: Callable[[str], None],
    ) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.engine_name = engine_name
        self.device = device
        self._family = family
        self._notify = notify
        self._calls = 0
        # Runtimes prepare their kernels at the first prefill and at the first single step.
        cursor = Cursor(engine)
        cursor.last_row([0, 0], 0)
        cursor.last_row([0], 2)

    def generate(
        self,
        prompt: str | Prompt,
        options: Options | None = None,
        *,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """`on_text` gets the text piece by piece, as it comes."""
        request = self._request(prompt, options or Options(), Streams())
        state = Job(request, 0, 0, self.tokenizer)
        self._calls += 1
        first = None
        # Engines return logits on the host, so the device is idle at each reading of the clock.
        started = time.perf_counter()
        for _ in generate(Cursor(self.engine), request.prompt, state):
            first = first or time.perf_counter() - started
            if on_text and (piece := state.new_text()):
                on_text(piece)
        seconds = time.perf_counter() - started
        result = state.result()
        return Generation(
            text=result.text,
            tokens=result.tokens,
            finish_reason=result.finish_reason,
            prompt_tokens=request.prompt,
            first_token_seconds=first,
            seconds=seconds,
        )

    def generate_many(
        self,
        prompts: Iterable[str | Prompt] | Mapping[str, str | Prompt],
        options: Options | None = None,
        *,
        batch_size: int = 16,
    ) -> Iterator[Generation]:
        """Results in input order. Every prompt is checked before the first one runs.

        The keys of a mapping name its prompts in messages.
        """
        if isinstance(prompts, str):
            raise UsageError("prompts is one string. Give a list, or call generate.")
        requests: list[Request] = []
        streams = Streams()
        if not isinstance(prompts, Mapping):
            prompts = {f"Prompt {number}": prompt for number, prompt in enumerate(prompts, 1)}
        for name, prompt in prompts.items():
            try:
                requests.append(self._request(prompt, options or Options(), streams))
            except EdgewiseError as error:
                raise type(error)(f"{name}: {error}") from error
        cursor = Cursor(self.engine)
        call = self._calls = self._calls + 1

        def step(jobs: list[Job], new: list[Job]) -> Logits:
            if call != self._calls:
                raise UsageError(
                    "Another call has used the model. Read all results before the next."
                )
            if isinstance(self.engine, SlotEngine):
                return self.engine.step(jobs, new)
            (job,) = jobs
            return cursor.last_row(job.tokens[-1:] or job.prompt, 0 if new else len(cursor.held))[
                None
            ]

        slots = batch_size if isinstance(self.engine, SlotEngine) else 1
        return (
            Generation(
                text=result.text,
                tokens=result.tokens,
                finish_reason=result.finish_reason,
                prompt_tokens=requests[result.index].prompt,
            )
            for result in stream(
                step, requests, slots=slots, tokenizer=self.tokenizer, ordered=True
            )
        )

    def _request(self, prompt: str | Prompt, options: Options, streams: Streams) -> Request:
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        ids = encode(prompt, self.tokenizer, self._family, system=options.system, raw=options.raw)
        if not ids:
            raise UsageError("The prompt has no tokens. Give some text to continue.")
        budget = options.n_predict if prompt.n_predict is None else prompt.n_predict
        if context := self.engine.facts.context_length:
            room = context - len(ids)
            if room < 1:
                raise UsageError(
                    f"The prompt has {len(ids)} tokens, which leaves no room in the model's "
                    f"context of {context}. Shorten it."
                )
            if budget > room:
                self._notify(f"The context of {context} has room for only {room} new tokens.")
                budget = room
        check_tokens(self.engine.facts, ids)
        return Request(
            ids,
            budget,
            stop_ids=() if options.ignore_eos else self.tokenizer.stop_ids,
            stop_strings=options.stop,
            sampler=options.sampling.sampler(streams.next(ids)),
        )
