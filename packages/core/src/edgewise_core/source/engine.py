"""A transformers model as an Engine."""

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from edgewise_core.engine import Facts, Logits, Segment, tree_layout
from edgewise_core.probes import probe_tokens
from edgewise_core.source.batch import packed, slot_cache
from edgewise_core.source.model import LEGACY
from edgewise_core.source.widen import FEW_ROWS, can_step, stepping
from edgewise_core.vision.gallery import Gallery

_ATTENTION_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}


def _caches_plainly(model: Any) -> bool:
    if LEGACY:  # Gemma 2's windows work only with a cache of its own
        special = getattr(model.config, "cache_implementation", None)
        return bool(model._supports_cache_class) and not (special or model._is_stateful)
    layers = DynamicCache(config=model.config).layers
    return {type(layer).__name__ for layer in layers} <= _ATTENTION_CACHES


class TransformersEngine:
    """Shortcuts are taken only where they give the logits of a plain forward pass."""

    def __init__(self, model: Any, gallery: Gallery | None = None) -> None:
        self._model, self._gallery = model, gallery
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self._cache = DynamicCache()
        self._slots, self._narrow = slot_cache(model), can_step(model)
        config = model.config.get_text_config()
        self.facts = Facts(
            vocab_size=config.vocab_size,
            context_length=getattr(config, "max_position_embeddings", None),
            cached=False,
            pictures=gallery is not None,
        )
        tokens = probe_tokens(self.facts, 8, seed=0)
        plain = self.forward(tokens, 0, len(tokens))
        # Length-dependent RoPE gives a prefix other positions in a longer text.
        rope = str(getattr(config, "rope_scaling" if LEGACY else "rope_parameters", ""))
        if not _caches_plainly(model) or "longrope" in rope or "dynamic" in rope:
            return

        def go_back() -> Logits:
            self.forward([*tokens[:4], 0, 0, 0], 0, 0)
            return self.forward(tokens[4:], 4, 4)

        def branch() -> Logits:
            parents = [-1, 0, 1, 2, 3, 4, 3, 6, 7, 8]
            return self.forward_tree([*tokens[:4], 0, 0, *tokens[4:]], parents, range(6, 10))

        def beside() -> Logits:
            # One pass is enough: the cache is ours, and the tree has shown that positions count.
            rows = self.forward_many([Segment(0, [0, 0, 0], 0, 0), Segment(1, tokens, 0, 4)])
            self.facts = dataclasses.replace(self.facts, token_bytes=self._slots.token_bytes(1))
            return rows

        # Our own mask would hide a sliding window, so a tree stays shorter than that.
        tree = min(512, getattr(config, "sliding_window", None) or 512)
        shortcuts: list[tuple[dict[str, Any], Any]] = [
            ({"cached": True, "rewind": True, "max_call": 1024}, go_back),
            ({"max_tree": tree}, branch),
        ]
        # Llama 4's scaling of queries may count tokens by the cache, and starts far past a probe.
        if not (LEGACY or "llama_4" in rope):
            shortcuts.append(({"batches": True}, beside))
        for abilities, attempt in shortcuts:
            before = self.facts
            self.facts = dataclasses.replace(before, **abilities)
            try:
                np.testing.assert_allclose(attempt(), plain[4:], rtol=0, atol=2e-3)
            except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
                self.facts = before
                break
        self._slots = slot_cache(model)

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        inputs: dict[str, Any] = {"use_cache": self.facts.cached}
        if self.facts.cached:
            if start == 0:
                # Without a config every layer keeps all tokens, and masks apply any window.
                self._cache = DynamicCache()
            elif surplus := self._cache.get_seq_length() - start:
                self._cache.crop(-surplus)
            inputs[self._cache_name] = self._cache
        return self._run(tokens, range(len(tokens) - rows, len(tokens)), inputs)

    def forward_tree(
        self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
    ) -> Logits:
        mask, depths = (torch.from_numpy(a).to(self._model.device) for a in tree_layout(parents))
        inputs = {"attention_mask": mask[None, None], "position_ids": depths[None].long()}
        return self._run(tokens, rows, {**inputs, "use_cache": False})

    def forward_many(self, segments: Sequence[Segment]) -> Logits:
        run = self._slots.begin(segments)
        step = self._narrow and len(run.tokens) <= FEW_ROWS and any(one.start for one in segments)
        with stepping() if step else contextlib.nullcontext(), packed(self._model, run) as inputs:
            return self._run(run.tokens, run.rows, inputs)

    def share_prefix(self, slot: int, source: int, length: int) -> None:
        with torch.inference_mode():
            self._slots.share_prefix(slot, source, length)

    def _run(self, tokens: Sequence[int], rows: Sequence[int], inputs: dict[str, Any]) -> Logits:
        device = self._model.device
        wanted = torch.tensor(list(rows), dtype=torch.long, device=device)
        with torch.inference_mode():
            ids = torch.tensor([list(tokens)], device=device)
            if self._gallery and min(tokens) < 0:
                embeddings = self._model.get_input_embeddings()(ids.clamp(min=0)).cpu()
                self._gallery.fill(np.array(tokens), embeddings.numpy()[0])
                ids, inputs = None, {**inputs, "inputs_embeds": embeddings.to(device)}
            if "logits_to_keep" in self._parameters:
                logits = self._model(ids, logits_to_keep=wanted, **inputs).logits[0]
            else:
                logits = self._model(ids, **inputs).logits[0, wanted]
        result: Logits = logits.float().cpu().numpy()
        return result
