"""A Hugging Face model's weights, by the names of ExecuTorch's own transformer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from edgewise_core.errors import ModelError, reason
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder
from edgewise_et_eval.pre_export.structure import Block, Structure, describe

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
_POST_NORM_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffn_norm",
}


@dataclass(frozen=True)
class Converted:
    structure: Structure
    weights: dict[str, torch.Tensor]
    origins: dict[str, tuple[str, slice]]
    """For each weight, its module in transformers' text model, and which of that one's rows."""
    angles: dict[str | None, tuple[torch.Tensor, torch.Tensor]]
    """For each of `structure.ropes`, transformers' own [length, rotary_dim] cosines and sines, so
    that any scaling carries over."""
    encoder: ImageEncoder | None

    @property
    def params(self) -> dict[str, Any]:
        """For ModelArgs, as in a params.json."""
        block = self.structure.block
        same = ("dim", "hidden_dim", "n_heads", "n_kv_heads", "head_dim", "norm_eps")
        return {name: getattr(block, name) for name in same} | {
            "n_layers": len(self.structure.ropes),
            "vocab_size": self.structure.config.vocab_size,
            "use_hf_rope": True,
            "attention_qkv_bias": block.qkv_bias,
            "use_qk_norm": block.qk_norm,
            "qk_norm_before_rope": True,
        }


def convert(folder: Path, length: int | None) -> Converted:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    checkpoint = Checkpoint.find(folder)
    structure = describe(checkpoint, length)
    checkpoint.files()  # refuses adapters and pickles
    try:
        model, report = (
            AutoModelForImageTextToText if structure.sees else AutoModelForCausalLM
        ).from_pretrained(folder, dtype="auto", use_safetensors=True, output_loading_info=True)
    except Exception as error:  # safetensors' errors have no other base
        raise ModelError(
            f"Cannot load the safetensors weights in {folder} ({reason(error)}). Download them "
            "again."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}.")
    decoder, block = model.get_decoder(), structure.block
    names = _NAMES | (_POST_NORM_NAMES if block.post_norms else {})
    weights, origins = {}, {}
    tensors = decoder.state_dict(prefix="model.") | {"lm_head.weight": model.lm_head.weight.data}
    for name, tensor in tensors.items():
        if structure.config.model_type == "gemma3_text" and "norm" in name:
            tensor = tensor.float() + 1
        for part, rows in _unfused(name.removeprefix("model."), block):
            ours = ".".join(names.get(word, word) for word in part.split("."))
            weights[ours], origins[ours] = tensor[rows], (name.rpartition(".")[0], rows)

    shape = structure.length, block.rotary_dim
    angles: dict[str | None, Any] = {None: (torch.ones(shape), torch.zeros(shape))}
    for kind in set(structure.ropes) - {None}:
        inputs = torch.zeros(1), torch.arange(structure.length)[None], *filter(None, [kind])
        cos, sin = decoder.rotary_emb(*inputs)
        angles[kind] = cos[0], sin[0]
    encoder = ImageEncoder(model.model) if structure.sees else None
    return Converted(structure, weights, origins, angles, encoder)


def _unfused(name: str, block: Block) -> Iterator[tuple[str, slice]]:
    queries, keys = block.n_heads * block.head_dim, block.n_kv_heads * block.head_dim
    fused = {
        "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": block.hidden_dim, "up_proj": block.hidden_dim},
    }
    module = name.split(".")[-2]
    if parts := fused.get(module):
        for part, ends in zip(parts, pairwise([0, *accumulate(parts.values())]), strict=True):
            yield name.replace(module, part), slice(*ends)
    else:
        yield name, slice(None)
