"""Applying a model's limits and generation_config to each request."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from edgewise_core.engine import Logits
from edgewise_core.errors import UsageError
from edgewise_core.generation.inputs import id_row, id_set, whole_number
from edgewise_core.generation.sampling import Sampler, Sampling
from edgewise_core.generation.sequence import Request
from edgewise_core.logits import check_row

# Settings that change logits, and the value at which each does nothing.
RULES: dict[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "sequence_bias": None,
    "suppress_tokens": None,
    "watermarking_config": None,
}
# Settings that ask for another kind of search or stop, likewise.
SEARCHES: dict[str, Any] = {
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": 1.0,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "token_healing": False,
}
# What makes `generate` a plain greedy loop, whatever the model's own settings are.
GREEDY = {
    **SEARCHES,
    "assistant_early_exit": None,
    "do_sample": False,
    "max_length": None,
    "prompt_lookup_num_tokens": None,
    "use_mtp": False,
}


class Settings:
    def __init__(self, model: Any, plain: bool, stop_ids: Any) -> None:
        if not getattr(model, "can_generate", bool)():
            raise UsageError(
                f"{type(model).__name__} cannot generate. Load the model with "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM."
            )
        self.model = model
        own = model.generation_config
        self.stop_ids = id_set("stop_ids", own.eos_token_id if stop_ids is None else stop_ids)
        start = own.decoder_start_token_id
        self.start_id = own.bos_token_id if start is None else start
        if model.config.is_encoder_decoder and self.start_id is None:
            raise UsageError("Set model.generation_config.decoder_start_token_id (0 for T5).")
        config = model.config.get_text_config()
        self._vocab_size = model.get_input_embeddings().weight.shape[0]
        # Rotary positions have no last one, and `generate` runs on past the trained context.
        rotary = getattr(config, "rope_parameters", None) or config.model_type == "t5"
        self.context: int | None = (
            None if rotary else getattr(config, "max_position_embeddings", None)
        )
        self._has_rules = not plain and bool(_changed(own, RULES))
        self._warn = not plain and own.do_sample
        searches = _changed(own, {**SEARCHES, "cache_implementation": None})
        if own.cache_implementation != "quantized":
            searches = [name for name in searches if name != "cache_implementation"]
        if searches and not plain:
            raise UsageError(
                f"The model's generation_config sets {', '.join(searches)}, which batching cannot "
                "follow. Set that to None, or pass plain=True to ignore the generation_config."
            )

    def check(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Requests with lists for prompts, sets for stop ids, and budgets that fit the context."""
        for index, request in enumerate(requests):
            prompt = id_row(request.prompt, "Prompt", index).tolist()
            budget = whole_number(f"max_new_tokens of prompt {index}", request.max_new_tokens, 0)
            for token in min(prompt), max(prompt):
                if not 0 <= token < self._vocab_size:
                    raise UsageError(
                        f"Prompt {index} has token id {token}, outside the model's vocabulary of "
                        f"{self._vocab_size}. Use the model's own tokenizer."
                    )
            if self.context is not None:
                if len(prompt) > self.context:
                    raise UsageError(
                        f"Prompt {index} has {len(prompt)} tokens, and the model has positions "
                        f"for {self.context}. Shorten it."
                    )
                budget = min(budget, self.room(len(prompt)))
            if self._warn and request.sampler is None:
                self._warn = False
                warnings.warn(
                    "The model's generation_config asks for sampling, but decoding is greedy. "
                    "Pass Sampling(temperature=...) to sample, or Sampling() to confirm greedy.",
                    stacklevel=2,
                )
            stop_ids = (
                self.stop_ids if request.stop_ids is None else id_set("stop_ids", request.stop_ids)
            )
            yield replace(request, prompt=prompt, max_new_tokens=budget, stop_ids=stop_ids)

    def room(self, size: int) -> int:
        """How many tokens can follow a prompt of `size`. The last needs no position."""
        assert self.context is not None
        return self.context if self.model.config.is_encoder_decoder else self.context - size + 1

    def with_rules(self, requests: Iterable[Request]) -> Iterator[Request]:
        for index, request in enumerate(requests):
            if self._has_rules and request.max_new_tokens:
                sampler = request.sampler or Sampling()
                if isinstance(sampler, Sampling):
                    sampler = sampler.sampler(index)
                request = replace(request, sampler=self._ruled(request, sampler))
            yield request

    def _ruled(self, request: Request, sampler: Sampler) -> Sampler:
        """`sampler`, behind the logits processors that `generate` builds for this request alone."""
        import torch
        from transformers.modeling_outputs import BaseModelOutput

        def instead_of_decoding(model: Any, input_ids: Any, logits_processor: Any, **_: Any) -> Any:
            return input_ids, logits_processor

        prompt = torch.tensor([request.prompt], device=self.model.device)
        options = dict(GREEDY)
        if self.model.config.is_encoder_decoder:
            options["encoder_outputs"] = BaseModelOutput(prompt[..., None])  # spares the encoder
        history, processors = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_new_tokens,
            eos_token_id=sorted(request.stop_ids or ()) or None,
            pad_token_id=0,
            custom_generate=instead_of_decoding,
            **options,
        )

        def sample(row: Logits) -> int:
            nonlocal history
            check_row(row)
            scores = processors(history, torch.tensor(row[None], device=history.device))
            # A banned token's -inf must not look like a broken model to the sampler.
            token = sampler(np.maximum(scores[0].numpy(force=True), np.finfo(np.float32).min))
            history = torch.cat([history, history.new_tensor([[token]])], 1)
            return token

        return sample


def _changed(config: Any, neutral: dict[str, Any]) -> list[str]:
    return [name for name, off in neutral.items() if getattr(config, name, None) not in (None, off)]
