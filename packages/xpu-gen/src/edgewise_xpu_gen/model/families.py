"""The families that are implemented, and the config keys that change nothing in any of them."""

import re
from typing import Any, NamedTuple


class Family(NamedTuple):
    model_class: str
    defaults: dict[str, Any]
    """transformers' values for keys that a file leaves out, where the families differ."""


_CONTEXT = "max_position_embeddings"
_QWEN = {_CONTEXT: 32768, "sliding_window": 4096}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {_CONTEXT: 2048}),
    "mistral": Family("MistralForCausalLM", {_CONTEXT: 131072, "sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN | {"num_experts_per_tok": 8}),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            _CONTEXT: 131072,
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {_CONTEXT: 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM", {_CONTEXT: 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
    ),
    "granite": Family("GraniteForCausalLM", {_CONTEXT: 2048}),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        {
            _CONTEXT: 4096,
            "q_lora_rank": 1536,
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "rope_interleave": True,
        },
    ),
}

INERT_KEYS = re.compile(
    r"""
    # Where the file came from, and how libraries load and call the model
    _name_or_path | _commit_hash | _attn_implementation\w* | _flash_attn_2_enabled | auto_map
    | (torch_)?dtype | transformers_version | transformers\.js_config | unsloth_\w+ | model_name
    | is_llama_config | use_cache | cache_implementation | return_dict | output_\w+ | torchscript
    | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | id2label | label2id | pruned_heads
    | tie_encoder_decoder | is_decoder | tokenizer_class | keys_to_ignore_at_inference
    # Tokens and generation
    | \w+_token_(id|index) | (min|max)_length | do_sample | early_stopping | num_beam(s|_groups)
    | temperature | top_[kp] | typical_p | (diversity|repetition|length)_penalty
    | (encoder_)?no_repeat_ngram_size | num_return_sequences | remove_invalid_values
    # Training
    | initializer_range | \w*dropout | \w+_pdrop | gradient_checkpointing | pretraining_tp
    | aux_loss_alpha | router_aux_loss_coef | seq_aux | ep_size | num_nextn_predict_layers
    | num_mtp_layers
    # The check of the tensors proves these
    | (attention|mlp|lm_head)_bias | qk_head_dim
    # Overruled by the keys that are read
    | max_window_layers | _sliding_window_pattern
    """,
    re.VERBOSE,
)
INERT_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
}
