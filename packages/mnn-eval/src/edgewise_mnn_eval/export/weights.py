"""Putting calibrated codes into llmexport's weight file. Given values, it would round them anew."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from edgewise_mnn_eval.export.grids import block, grid
from edgewise_quant import BRIDGE, HEAD, Quantised, Rounded, round_matrix

_BRIDGE_OP, _HEAD_OP = "/lm/bridge/Linear", "/lm/lm_head/Linear"
Codes = Callable[[str, Any], Rounded]
"""From the name of llmexport's op and its nn.Linear."""


def codes_of(exporter: Any, source: Any, quantised: Quantised) -> Codes:
    """Call this before the export, which takes the layers out of the transformers model."""
    places = {module: (name, slice(None)) for name, module in source.named_modules()}
    places[exporter.model.lm.lm] = HEAD, slice(None)
    for layer in exporter.model.blocks:
        attention, start = layer.self_attn, 0
        if (fused := getattr(attention, "qkv_proj", None)) is not None:
            for part in (attention.q_proj, attention.k_proj, attention.v_proj):
                places[part] = places[fused][0], slice(start, start := start + part.out_features)

    def codes(op: str, linear: Any) -> Rounded:
        name, rows = (BRIDGE, slice(None)) if op == _BRIDGE_OP else places.get(linear, ("", None))
        if name in quantised.grids and rows is not None:
            return quantised.matrix(name).take(rows)
        # Besides experts, this leaves routers, whose small errors pick other experts.
        bits = exporter.args.quant_bit if op.startswith("/expert/") else 8
        return round_matrix(linear.weight.detach().float().numpy(), grid(bits, linear.in_features))

    return codes


def add_bridge(exporter: Any, fake_linear: Any) -> None:
    """Put a matrix before the head, once llmexport has swapped its layers for stand-ins."""
    unload, width = exporter.unload_param, exporter.config.hidden_size

    def unload_and_bridge() -> None:
        unload()
        exporter.unloaded_ops[_BRIDGE_OP] = torch.nn.Linear(width, width, bias=False, device="meta")
        bridge = fake_linear(width, width, False, _BRIDGE_OP)
        exporter.model.lm.lm = torch.nn.Sequential(bridge, exporter.model.lm.lm)

    exporter.unload_param = unload_and_bridge


def converter(stock: Any, codes: Codes | None) -> Any:
    """llmexport's MNNConverter, with a grid for each matrix. Without `codes` it rounds itself."""

    class Converter(stock):  # type: ignore[misc]
        tie_embeddings_info: Any

        def rebuild_linear(self, op: Any, graph: Any) -> Any:
            name = next(attr["s"] for attr in op["main"]["attr"] if attr["key"] == "name")
            linear, args = self.weight_ops[name], self.args
            bits = args.quant_bit
            self.rounded = rounded = codes(name, linear) if codes else None
            args.quant_bit = args.lm_quant_bit = rounded.grid.bits if rounded else bits
            # It would halve a block that does not divide the row, and describe the whole one.
            args.quant_block = args.lm_quant_block = block(linear.in_features)
            ops = super().rebuild_linear(op, graph)
            args.quant_bit = bits
            if rounded:
                (product,) = (one for one in ops if one["type"] == "Convolution")
                product["main"]["quanParameter"]["scaleStorage"] = "FP16"
                if name == _HEAD_OP and (layout := self.tie_embeddings_info):
                    keys = "weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block"
                    fields = dict(zip(keys, layout, strict=True))
                    self.tie_embeddings_info = {**fields, "alpha_dtype": "fp16"}
            return ops

        def quant(self, *args: Any) -> Any:
            return _packed(self.rounded) if self.rounded else super().quant(*args)

    return Converter


def _packed(matrix: Rounded) -> tuple[Any, Any]:
    """Unsigned codes, the high half of a byte first, and each block's zero and scale."""
    assert matrix.zeros is not None
    codes: Any = matrix.codes.view(np.uint8) + np.uint8(2 ** (matrix.grid.bits - 1))
    if matrix.grid.bits == 4:
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
    return codes, np.stack([matrix.zeros, matrix.scales], axis=-1).astype(np.float16)
