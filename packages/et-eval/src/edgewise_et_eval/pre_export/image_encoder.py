"""The image encoder of LLaVA or SmolVLM, in three parts that XNNPACK runs well."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from edgewise_core.errors import ModelError


class Stem(nn.Module):  # type: ignore[misc]
    """From [1, 3, side, side] pixels to [patches, width]."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        embeddings = tower.embeddings
        self.patches = embeddings.patch_embedding
        self.first = getattr(embeddings, "class_embedding", None)
        self.norm = getattr(tower, "pre_layrnorm", nn.Identity())
        self.register_buffer("positions", _positions(embeddings))

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.patches(pixels).flatten(0, 1).flatten(1).t()
        if self.first is not None:
            hidden = torch.cat([self.first[None], hidden])
        return self.norm(hidden + self.positions)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        self.layer, self.heads = layer, config.num_attention_heads
        self.tanh_gelu = config.hidden_act in ("gelu_pytorch_tanh", "gelu_new")

    def forward(self, hidden: Tensor) -> Tensor:
        attention, mlp = self.layer.self_attn, self.layer.mlp
        count, width = hidden.shape
        normed = self.layer.layer_norm1(hidden)
        queries, keys, values = (
            project(normed).view(count, self.heads, -1)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        # At 1,024 patches XNNPACK's products take under half the time of ExecuTorch's attention.
        queries = queries.permute(1, 0, 2) * (width // self.heads) ** -0.5
        weights = torch.bmm(queries, keys.permute(1, 2, 0)).softmax(-1)
        mixed = torch.bmm(weights, values.permute(1, 0, 2)).permute(1, 0, 2).reshape(count, width)
        hidden = hidden + attention.out_proj(mixed)
        inner = mlp.fc1(self.layer.layer_norm2(hidden))
        return hidden + mlp.fc2(tanh_gelu(inner) if self.tanh_gelu else mlp.activation_fn(inner))


class Top(nn.Module):  # type: ignore[misc]
    """From [patches, width] to the decoder's [1, rows, width]."""

    def __init__(self, norm: Any, skipped: int, project: Any) -> None:
        super().__init__()
        self.norm, self.skipped, self.project = norm, skipped, project

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.norm(hidden)[None]
        return self.project(hidden[:, self.skipped :] if self.skipped else hidden)


class ImageEncoder(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        config, vision = model.config, model.config.vision_config
        if config.model_type == "llava":
            _check_llava(config)
            # Older versions of transformers wrap the tower once more.
            tower = getattr(model.vision_tower, "vision_model", model.vision_tower)
            depth = config.vision_feature_layer % (vision.num_hidden_layers + 1)
            skipped = int(config.vision_feature_select_strategy == "default")
            self.top = Top(nn.Identity(), skipped, model.multi_modal_projector)
        else:
            tower, depth = model.vision_model, vision.num_hidden_layers
            self.top = Top(tower.post_layernorm, 0, model.connector)
        self.stem = Stem(tower.float())
        self.blocks = nn.Sequential(*(Block(one, vision) for one in tower.encoder.layers[:depth]))
        self.shape = (1, 3, vision.image_size, vision.image_size)
        self.float().eval().requires_grad_(False)
        self.rows: int = self.top(self.stem(torch.zeros(self.shape))).shape[1]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.top(self.blocks(self.stem(pixels)))


def to_8_bits(module: nn.Module) -> nn.Module:
    """Quantise the linear layers in place: 8-bit dynamic activations, a weight scale a row."""
    from executorch.examples.models.llama.source_transformation.quantize import quantize

    quantize(module, "8da8w", group_size=0)
    return module


def tanh_gelu(x: Tensor) -> Tensor:
    # ExecuTorch 1.4's XNNPACK backend would put the exact GELU in place of this one.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * torch.sigmoid(x * (x * x * (0.044715 * slope) + slope))


def _positions(embeddings: Any) -> Tensor:
    table = embeddings.position_embedding
    if not (side := getattr(embeddings, "num_patches_per_side", 0)):
        return table.weight.detach()
    # SmolVLM works its positions out from a mask, in floats. For a whole tile they are constant.
    taken: list[Tensor] = []
    hook = table.register_forward_hook(lambda _module, _inputs, rows: taken.append(rows.detach()))
    pixels = torch.zeros(1, 3, embeddings.image_size, embeddings.image_size)
    embeddings(pixels, torch.ones(1, side, side, dtype=torch.bool))
    hook.remove()
    return taken[0][0]


def _check_llava(config: Any) -> None:
    kind = config.vision_config.model_type
    if kind not in ("clip_vision_model", "siglip_vision_model"):
        fault = f"an image encoder of type {kind}"
    elif not isinstance(config.vision_feature_layer, int):
        fault = "image features from several layers"
    else:
        return
    raise ModelError(
        f"The model has {fault}, and only one layer's of CLIP or SigLIP can be converted. Export "
        "it with optimum-executorch, and give et-eval the .pte file."
    )
