"""One engine for every form of model: .pte file, exported program or eager module."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from edgewise_core.engine import Facts, Logits
from edgewise_core.errors import ModelError
from edgewise_et_eval.engine.embedder import Embedder

# From this many tokens whose logits nobody wants, a call without the output layer pays.
_SPARE_ROWS = 12


@dataclass(frozen=True, kw_only=True)
class Callee:
    """A model's forward call, and what its declared inputs say."""

    run: Callable[[list[torch.Tensor]], torch.Tensor]
    """From [tokens] or [tokens, positions] to logits."""
    reset: Callable[[], None]
    """Puts the model's state back as it was loaded."""
    inputs: Sequence[tuple[Sequence[int], torch.dtype]]
    """The largest shape and the type of each input. Shapes do not say which sizes can vary."""
    context_length: int
    quantised: bool = False
    plain_cache: bool = False
    """True when the cache is known to have a slot for every position, so that it never wraps."""
    embedder: Embedder | None = None
    """For a model whose decoder takes embeddings. `run` includes it."""
    name: str = ""
    """Of the .pte file's method that runs."""
    method: str | None = None
    """The same, for a file with several language models."""

    def __post_init__(self) -> None:
        shapes = [list(shape) for shape, _ in self.inputs]
        if not (
            len(shapes) in (1, 2)
            and all(dtype in (torch.int32, torch.int64) for _, dtype in self.inputs)
            and shapes[0][:-1] == [1]
            and shapes[-1] in ([1], [1, 1], shapes[0], shapes[0][1:])
        ):
            found = ", ".join(f"{list(shape)} {dtype}" for shape, dtype in self.inputs)
            raise ModelError(
                f"The model takes {found or 'no tensors'}. A language model takes integer tokens "
                "[1, n] and, with a KV cache, one start position or n positions. Export it so."
            )


class CalleeEngine:
    """Finds by trial what the model accepts and returns. `probes.prove` settles the rest."""

    def __init__(self, callee: Callee) -> None:
        self.callee = callee
        self.reset_at_start = False
        self.without_logits: Callable[[], AbstractContextManager[None]] | None = None
        """Inside it, a call only fills the cache. For a model that takes any number of tokens."""
        self._held: list[int] = []
        widest = min(callee.inputs[0][0][1], callee.context_length)
        self.min_call = next((n for n in (1, 2) if n < widest and self._accepts(n)), widest)
        count = min(widest, max(2, self.min_call))
        shape = list(self._run([0] * count, 0).shape)
        if shape[:-1] not in ([1], [1, 1], [1, count]):
            raise ModelError(
                f"The model returns {shape} for {count} tokens, which is not a row of logits for "
                "each token or for the last. Export a causal language model."
            )
        cached = len(callee.inputs) == 2
        self.facts = Facts(
            vocab_size=shape[-1],
            context_length=callee.context_length if cached else widest,
            max_call=widest,
            all_rows=count > 1 and shape[:-1] == [1, count],
            cached=cached,
            pictures=bool(callee.embedder and callee.embedder.encoder),
        )
        if self.min_call > 1 and not self.facts.all_rows:
            raise ModelError(
                f"The model takes no fewer than {self.min_call} tokens a call and returns logits "
                "for the last only, so a shorter text cannot be scored. Export it with dynamic "
                "shapes or with full logits."
            )
        self._last_start = callee.context_length - self.min_call
        if cached and not self._accepts(self.min_call, self._last_start):
            self._find_end(count)

    def _find_end(self, count: int) -> None:
        """The cache is shorter than was stated, or its last position needs a longer call."""

        def refuses(start: int) -> bool:
            return not self._accepts(self.min_call, start)

        if refuses(last := self._last_start - 1):
            last = bisect.bisect_left(range(last), True, key=refuses) - 1
        self._last_start = last
        # torch.export assumes two tokens a call, and its graphs check positions by that.
        context = last + (count if self._accepts(count, last) else self.min_call)
        self.amend(context_length=context, max_call=min(self.facts.max_call or 1, context))

    def form(self) -> dict[str, Any]:
        """For the results file."""
        embedder = self.callee.embedder if self.facts.pictures else None
        return {
            "kv_cache": self.facts.cached,
            "logits": "all" if self.facts.all_rows else "last",
            "tokens_per_call": [self.min_call, self.facts.max_call],
            **({"skips_logits": True} if self.without_logits else {}),
            **({"method": self.callee.method} if self.callee.method else {}),
            **({"image_splitting": embedder.sight.split} if embedder else {}),
        }

    def for_pictures(self) -> dict[str, Any]:
        """The fields of a `Model` that let it be shown pictures."""
        embedder = self.callee.embedder
        if embedder is None or embedder.encoder is None:
            return {}
        return {"gallery": embedder.gallery, "spell_picture": embedder.spell}

    def amend(self, **facts: Any) -> None:
        self.facts = dataclasses.replace(self.facts, **facts)

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        if start == 0 and self.reset_at_start:
            self.callee.reset()
        spare = len(tokens) - rows
        # A cut changes attention's last bits, and with them an answer, so a prompt's end stays
        # whole. And a call at the cache's last position would run the token before it again.
        pays = not rows or (rows > 1 and spare >= _SPARE_ROWS and start + spare <= self._last_start)
        if not (self.without_logits and pays):
            return self._forward(tokens, start, rows)
        with self.without_logits():
            self._call(tokens[:spare], start)
        if not rows:
            return np.zeros((0, self.facts.vocab_size), np.float32)
        return self._forward(tokens[spare:], start + spare, rows)

    def _forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        output, count = self._call(tokens, start)
        logits = output.reshape(-1, self.facts.vocab_size)
        end = count if self.facts.all_rows else 1
        result: Logits = logits[end - rows : end].cpu().float().numpy()
        return result

    def _call(self, tokens: Sequence[int], start: int) -> tuple[torch.Tensor, int]:
        """The output, and where the rows of `tokens` end in it."""
        # Where a call would have to pass the end of the cache, run some held tokens again.
        self._held += [0] * (start - len(self._held))  # the probe leaves gaps
        self._held[start:] = tokens
        first = min(start, self._last_start)
        call = self._held[first:] if first < start else list(tokens)
        count = len(call)
        call += [0] * (self.min_call - count)  # on the right, where earlier tokens cannot see it
        return self._run(call, first), count

    def _run(self, tokens: list[int], start: int) -> torch.Tensor:
        (_, token_type), *rest = self.callee.inputs
        inputs = [torch.from_numpy(np.array([tokens])).to(token_type)]
        for shape, dtype in rest:
            positions = torch.arange(start, start + min(shape[-1], len(tokens)), dtype=dtype)
            inputs.append(positions if len(shape) == 1 else positions[None])
        return self.callee.run(inputs)

    def _accepts(self, count: int, start: int = 0) -> bool:
        try:
            self._run([0] * count, start)
        except ModelError:
            return False
        return True
