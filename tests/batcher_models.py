"""Tiny models and the reference that the batcher's tests compare with.

EDGEWISE_TEST_DEVICE=cuda puts every model on that device.
"""

import os
import random

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tiny_models import VOCAB_SIZE, tiny_model

DEVICE = os.environ.get("EDGEWISE_TEST_DEVICE", "cpu")
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_OVERRIDES = {
    "bloom": {"tie_word_embeddings": False},
    "gemma": {"head_dim": 16, "tie_word_embeddings": False},
    "gemma2": {"head_dim": 16, "tie_word_embeddings": False, **_WINDOWED},
    "gemma3_text": {"head_dim": 16, "tie_word_embeddings": False, **_WINDOWED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gptj": {"rotary_dim": 8},
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 2.0, "residual_multiplier": 0.7},
    "mistral": {"sliding_window": 4},
    "mixtral": {"sliding_window": 7, "num_local_experts": 4},
    "phi3": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, **_WINDOWED},
    "qwen3": {"head_dim": 32, "use_sliding_window": True, **_WINDOWED},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **_WINDOWED},
    "starcoder2": {"sliding_window": 20},
}
_SEQ2SEQ = {
    "t5": {
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 3,
        "num_decoder_layers": 2,
        "num_heads": 2,
        "relative_attention_max_distance": 40,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "initializer_factor": 1.5,
    },
    "bart": {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "init_std": 0.4,
    },
}


def build(model_type, **overrides):
    if model_type not in _SEQ2SEQ:
        return tiny_model(model_type, **{**_OVERRIDES.get(model_type, {}), **overrides}).to(DEVICE)
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
    settings = {"vocab_size": VOCAB_SIZE, "d_model": 64, **ids, **_SEQ2SEQ[model_type], **overrides}
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    # With its embeddings for a head, a random model repeats one token.
    model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCAB_SIZE, 64) / 4)
    return model.to(DEVICE)


def workload(count=14, seed=0):
    """Prompts that branch off each other at any point, repeat or stand alone, and budgets."""
    rng = random.Random(seed)
    prompts = [[7]]
    while len(prompts) < count - 1:
        stem = rng.choice(prompts)[: rng.choice([0, 3, 16, 21, 99])]
        prompts.append(stem + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 24)))
    prompts.append(prompts[-1])
    return prompts, [rng.choice([1, 3, 6, 9, 20]) for _ in prompts]


def reference(model, prompts, budgets, **options):
    """`generate`, one prompt at a time."""
    outputs = []
    for prompt, budget in zip(prompts, budgets, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=budget,
            do_sample=False,
            **options,
        )
        outputs.append(output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist())
    return outputs
