"""A Hugging Face model, in the terms of ExecuTorch's own transformer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.system.files import read_json_object
from edgewise_core.vision import gallery
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
DEFAULT_LENGTH = 2048
_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    **{f"{name}_proj": f"w{name}" for name in "qkvo"},
    **{f"{name}_norm": f"{name}_norm_fn" for name in "qk"},
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


@dataclass(frozen=True)
class Converted:
    params: dict[str, Any]
    """For ModelArgs, as in a params.json."""
    weights: dict[str, torch.Tensor]
    length: int
    rope: tuple[torch.Tensor, torch.Tensor]
    """transformers' own [length, head_dim] cosines and sines, so that any scaling carries over."""
    unrotated: frozenset[int]
    """The layers without rotary embeddings."""
    encoder: ImageEncoder | None

    def set_rope(self, model: Any) -> None:
        tables = (table.to(model.rope.freqs_cos.dtype) for table in self.rope)
        model.rope.freqs_cos, model.rope.freqs_sin = tables


def convert(folder: Path, length: int | None) -> Converted:
    """`length` is the context; by default DEFAULT_LENGTH, or the model's own if that is less."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    whole = _read_config(folder)
    config, sees = whole.get_text_config(), whole.model_type in gallery.MODEL_TYPES
    _check_type(config.model_type)
    longest = config.max_position_embeddings
    length = length or min(longest, DEFAULT_LENGTH)
    if length > longest:
        raise UsageError(f"The length is {length}, but the model's own limit is {longest}.")
    _check_supported(whole, length)
    try:
        model, report = (
            AutoModelForImageTextToText if sees else AutoModelForCausalLM
        ).from_pretrained(folder, dtype="auto", use_safetensors=True, output_loading_info=True)
    except Exception as error:  # safetensors' errors have no other base
        raise ModelError(
            f"Cannot load the safetensors weights in {folder} ({error}). Download them again."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}.")
    decoder = model.get_decoder()
    weights = {
        ".".join(_NAMES.get(part, part) for part in name.split(".")): tensor
        for name, tensor in (
            decoder.state_dict() | {"lm_head.weight": model.lm_head.weight.data}
        ).items()
    }
    cos, sin = decoder.rotary_emb(torch.zeros(1), torch.arange(length)[None])
    params = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": cos.shape[-1],
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "use_hf_rope": True,
        "attention_qkv_bias": "layers.0.attention.wq.bias" in weights,
        "use_qk_norm": "layers.0.attention.q_norm_fn.weight" in weights,
        "qk_norm_before_rope": True,
    }
    # In SmolLM3's `no_rope_layers`, 1 means that the layer does rotate.
    rotates = getattr(config, "no_rope_layers", [])
    unrotated = frozenset(index for index, flag in enumerate(rotates) if not flag)
    encoder = ImageEncoder(model.model) if sees else None
    return Converted(params, weights, length, (cos[0], sin[0]), unrotated, encoder)


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    _check_type(read_json_object(folder / "config.json").get("model_type"), gallery.MODEL_TYPES)
    try:
        return AutoConfig.from_pretrained(folder)
    except Exception as error:  # each field's validator raises its own kind
        raise ModelError(f"{folder / 'config.json'} is not valid: {error}") from error


def _check_type(model_type: object, others: tuple[str, ...] = ()) -> None:
    if model_type not in MODEL_TYPES + others:
        raise ModelError(
            f"The model is of type {model_type}, and these can be converted: "
            f"{', '.join(MODEL_TYPES + others)}. Export it with ExecuTorch's own tools, and give "
            "et-eval the .pte file."
        )


def _check_supported(whole: Any, length: int) -> None:
    """Refuse whatever ExecuTorch's transformer would leave out in silence."""
    config = whole.get_text_config()
    rope_type = config.rope_parameters.get("rope_type", "default")
    window = getattr(config, "sliding_window", None) or length
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and window < length:
        raise UsageError(f"The model's sliding window is {window}: give --max-length {window}.")
    for feature, present in {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope_type} RoPE": rope_type not in ("default", "linear", "llama3", "yarn"),
        "biases in its MLP": getattr(config, "mlp_bias", False),
        "a bias in its attention output": getattr(config, "attention_bias", False),
        "weights that are quantised already": getattr(whole, "quantization_config", None),
    }.items():
        if present:
            raise ModelError(
                f"The model has {feature}, which ExecuTorch's transformer cannot take. Export it "
                "with optimum-executorch, and give et-eval the .pte file."
            )
