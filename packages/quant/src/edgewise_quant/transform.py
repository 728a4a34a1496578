"""Changes to a model's weights that leave its output alone, and make them easier to round.

Smoothing divides a channel where it is made, and multiplies the columns that read it. Rotation
turns the residual stream, and each attention head's values.
"""

import base64
import contextlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgewise_core.errors import ModelError
from edgewise_quant.rotation import rotate
from edgewise_quant.target import BRIDGE, HEAD

Levels = NDArray[np.int8]
"""A channel is divided by 2 ** (level / 8). Whole numbers keep the record small, and exact."""

RECORD_FORMAT = 1
"""A record stands for these very transforms, so any change to them needs a new format."""

_BLOCKS = {
    "attention": (
        ("input_layernorm", "operator_norm"),
        ("self_attn", "conv"),
        ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa", "in_proj"),
    ),
    "mlp": (
        ("pre_feedforward_layernorm", "ffn_norm", "post_attention_layernorm"),
        ("mlp", "feed_forward"),
        ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"),
    ),
}
_PLAIN_LAYER = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_STREAM = "residual stream"


class Site(NamedTuple):
    """Channels that one module makes, in its last rows, and that others read."""

    maker: Any
    readers: list[Any]
    gate: Any = None
    """Of the MLP's inner channels. It is the maker, if the two are fused."""
    heads: tuple[int, int] | None = None
    """Of attention's values: how many heads they have, and of what size."""


def sites(layer: Any) -> dict[str, Site]:
    """What a layer's names suggest. Only running it proves that they can be transformed."""
    found = {}
    for name, (norms, blocks, readers) in _BLOCKS.items():
        norm, block = _child(layer, *norms), _child(layer, *blocks)
        linears = [m for reader in readers if isinstance(m := _child(block, reader), nn.Linear)]
        if _is_rms_norm(norm) and {m.in_features for m in linears} == {len(norm.weight)}:
            found[name] = Site(norm, linears)
    attention = _child(layer, "self_attn")
    values, out = _child(attention, "v_proj", "qkv_proj"), _child(attention, "o_proj", "out_proj")
    if values and out and (size := getattr(attention, "head_dim", None)):
        rows = values.out_features
        rows = rows if _child(attention, "v_proj") else (rows - out.in_features) // 2
        if rows > 0 and not rows % size and not out.in_features % rows:
            found["values"] = Site(values, [out], heads=(rows // size, size))
    mlp = _child(layer, "mlp", "feed_forward")
    mlp = _child(mlp, "shared_experts", "shared_expert") or mlp
    gate, up = (_child(mlp, *n, "gate_up_proj") for n in [("gate_proj", "w1"), ("up_proj", "w3")])
    if gate and up and (down := _child(mlp, "down_proj", "w2")):
        found["inner"] = Site(up, [down], gate)
    return found


def can_rotate(layers: Any, norm: Any) -> bool:
    """Whether all that reads or writes the residual stream is known."""
    return _is_rms_norm(norm) and all(
        len(sites(layer)) == 4
        and {name.partition(".")[0] for name, _ in layer.named_parameters()} == _PLAIN_LAYER
        and not any(weight.ndim > 2 for weight in layer.parameters())
        for layer in layers
    )


def choose_levels(site: Site, squares: Tensor) -> Levels:
    """`squares` are the mean squares of the readers' input. Rounding loses least when each channel
    is as large as its column."""
    sums = [reader.weight.square().sum(0) for reader in site.readers]
    columns = sum(one / one.mean() for one in sums)
    pair = torch.stack([squares, columns])
    if site.heads:
        pair = pair.view(2, site.heads[0], -1, site.heads[1]).mean(2).flatten(1)
    # A channel that was silent on these tokens may not be on others.
    pair = pair + 0.1 * pair.median(1, keepdim=True).values
    levels = (2 * (pair[0] / pair[1]).log2()).nan_to_num(0, 0, 0)
    chosen: Levels = (levels - levels.median()).round().clamp(-64, 64).char().cpu().numpy()
    return chosen


@dataclass(frozen=True)
class Transform:
    rotated: bool = False
    bridged: bool = False
    levels: list[dict[str, Levels]] = field(default_factory=list)
    """For each layer, by site."""

    def stream(self, hidden: Tensor, *, in_place: bool = False) -> Tensor:
        """The residual stream or the embedding table, as the transformed model has it."""
        return rotate(hidden, _STREAM, in_place=in_place) if self.rotated else hidden

    def apply(self, index: int, part: Any) -> Any:
        """Change a part of a `Network`, and return it."""
        if hasattr(part, HEAD):
            return self._tail(part)
        found = sites(part)
        for name, levels in self.levels[index].items():
            _smooth(found[name], levels, f"values {index}")
        if self.rotated:
            for name in "attention", "mlp":
                self._read_rotated(found[name].maker, found[name].readers)
            for name in "values", "inner":
                (writer,) = found[name].readers
                writer.weight.copy_(self.stream(writer.weight.T).T)
                if writer.bias is not None:
                    writer.bias.copy_(self.stream(writer.bias))
        return part

    def _tail(self, tail: Any) -> Any:
        norm, head = tail
        if self.bridged:
            # With g the norm's gain, E g n = (E R) (R' g R) (R' n).
            bridge = nn.Linear(*[head.in_features] * 2, bias=False, device="meta")
            gain = self.stream(torch.diag(_take_gain(norm)))
            bridge.weight = nn.Parameter(self.stream(gain.T), requires_grad=False)
            head.weight.data = self.stream(head.weight, in_place=True)
            delattr(tail, HEAD)
            tail.add_module(BRIDGE, bridge)
            tail.add_module(HEAD, head)
        elif self.rotated:
            self._read_rotated(norm, [head])
        return tail

    def _read_rotated(self, norm: Any, readers: list[Any]) -> None:
        gain = _take_gain(norm)
        for reader in readers:
            reader.weight.data = self.stream(reader.weight.mul_(gain), in_place=True)

    def to_json(self) -> dict[str, Any]:
        smoothing = [
            {name: base64.b64encode(zlib.compress(v.tobytes())).decode() for name, v in d.items()}
            for d in self.levels
        ]
        return {"rotated": self.rotated, "bridged": self.bridged, "smoothing": smoothing}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Transform":
        levels = [
            {
                name: np.frombuffer(zlib.decompress(base64.b64decode(t)), np.int8)
                for name, t in d.items()
            }
            for d in value["smoothing"]
        ]
        return cls(value["rotated"], value["bridged"], levels)

    @classmethod
    def of_record(cls, record: Mapping[str, Any] | None, layers: int) -> "Transform":
        """An export with no record was not transformed."""
        if record is None:
            return cls(levels=[{}] * layers)
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, zlib.error):
            transform = cls.from_json(record["transform"])
            if record["format"] == RECORD_FORMAT and len(transform.levels) == layers:
                return transform
        raise ModelError(
            "The export's record of its transform is damaged, newer than this Edgewise, or of "
            "another model. Upgrade Edgewise, or export the model again."
        )


def _smooth(site: Site, levels: Levels, seed: str) -> None:
    scales = torch.from_numpy(np.exp2(levels / 8).astype(np.float32)).to(site.maker.weight.device)
    count = len(scales)
    if _is_rms_norm(site.maker):
        offset = _offset(site.maker)
        site.maker.weight.add_(offset).div_(scales).sub_(offset)
    else:
        for made in _rows(site.maker, slice(-count, None)):
            made /= scales[:, None]
    for reader in site.readers:
        if site.heads:
            columns = reader.weight.view(reader.out_features, site.heads[0], -1, site.heads[1])
            columns.copy_(rotate(columns * scales.view(site.heads[0], 1, -1), seed))
        else:
            reader.weight.mul_(scales)
    if site.heads:
        for made in _rows(site.maker, slice(-count, None)):
            heads = made.view(*site.heads, -1).mT
            heads.copy_(rotate(heads, seed))
    if site.gate:
        # Columns of like size then share a scale.
        order = torch.from_numpy(np.argsort(levels, kind="stable")).to(scales.device)
        for made in *_rows(site.gate, slice(count)), *_rows(site.maker, slice(-count, None)):
            made.copy_(made[order])
        site.readers[0].weight.data = site.readers[0].weight.index_select(1, order)


def _rows(linear: Any, rows: slice) -> list[Tensor]:
    """Views of some of its outputs' weights, and of their biases as a column."""
    return [linear.weight[rows], *([] if linear.bias is None else [linear.bias[rows, None]])]


def _offset(norm: Any) -> int:
    """Gemma's norms multiply by 1 + weight."""
    return round(float((norm(torch.ones_like(norm.weight)[None]) - norm.weight).median()))


def _take_gain(norm: Any) -> Tensor:
    offset = _offset(norm)
    gain = norm.weight + offset
    norm.weight.fill_(1 - offset)
    return gain


def _is_rms_norm(module: Any) -> bool:
    return type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight")


def _child(module: Any, *names: str) -> Any:
    children = dict(module.named_children()) if module is not None else {}
    return next((children[name] for name in names if name in children), None)
