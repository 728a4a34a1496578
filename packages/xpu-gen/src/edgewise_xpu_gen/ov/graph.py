"""The operations as nodes of an OpenVINO graph.

The nodes are laid out as in exported Hugging Face models, because OpenVINO finds its fused
kernels, its sparse experts and the places for paged attention by matching those patterns.
"""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from edgewise_xpu_gen.model.architectures import decoder
from edgewise_xpu_gen.model.config import Mixture
from edgewise_xpu_gen.model.operations import Attention, Experts, Weight, expanded_attention
from edgewise_xpu_gen.model.rope import Rope
from edgewise_xpu_gen.ov import runtime
from edgewise_xpu_gen.ov.runtime import ov
from edgewise_xpu_gen.weights import layout
from edgewise_xpu_gen.weights.folder import ConvertedFolder

Node = Any
op = ov.opset13
# Rows unpacked at a time: few enough to stay in the processor's cache.
_PIECE = 512
_WINDOW_INPUT = 10


def build(model: ConvertedFolder, threads: int, *, for_gpu: bool) -> tuple[Any, list[Rope]]:
    """A graph with paged attention, whose tokens may belong to any number of sequences, and the
    RoPEs whose tables it takes as cos.0, sin.0, cos.1 and so on."""
    from openvino._offline_transformations import paged_attention_transformation

    _ints.cache_clear()
    _float.cache_clear()
    with ThreadPoolExecutor(threads) as pool:
        graph = _Graph(model, pool, for_gpu)
        logits = decoder(graph, model.config)
    logits.output(0).set_names({"logits"})
    result = ov.Model([op.result(logits)], graph.sinks, list(graph.inputs.values()))
    paged_attention_transformation(result)
    paged = [n for n in result.get_ordered_ops() if n.get_type_name() == "PagedAttentionExtension"]
    for node, layer in zip(paged, model.config.layers, strict=True):
        if layer.window:
            node.input(_WINDOW_INPUT).replace_source_output(
                _port(op.constant(np.int32(layer.window)))
            )
    return result, graph.ropes


# Shared within a graph, because compiling takes time for every node.
@functools.cache
def _ints(*values: int) -> Node:
    return op.constant(np.array(values, np.int64))


@functools.cache
def _float(value: float) -> Node:
    return op.constant(np.full((1, 1, 1), value, np.float32))


def _reshape(x: Node, *shape: int) -> Node:
    """A 0 keeps that axis."""
    return op.reshape(x, _ints(*shape), True)


def _slice(x: Node, start: int, stop: int, axis: int) -> Node:
    return op.slice(x, _ints(start), _ints(stop), _ints(1), _ints(axis))


def _port(x: Node) -> Node:
    return x if isinstance(x, ov.Output) else x.output(0)


def _width(x: Node) -> int:
    return int(_port(x).partial_shape[-1].get_length())


def _silu(x: Node) -> Node:
    # opset13's swish has a second input, with which the experts' pattern fails and all of them run.
    return ov.utils.node_factory.NodeFactory("opset4").create("Swish", [_port(x)])


def _top(x: Node, count: int) -> Node:
    return op.topk(x, np.int64(count), -1, "max", "value", "i64").output(1)


class _Graph:
    """Values are [batch, tokens, width]."""

    def __init__(self, model: ConvertedFolder, pool: ThreadPoolExecutor, for_gpu: bool) -> None:
        self._for_gpu = for_gpu
        self._pool = pool
        self._model = model
        self._matrices: dict[str, Node] = {}
        self.sinks: list[Node] = []
        self.inputs: dict[str, Node] = {}
        self.ropes: list[Rope] = []
        self._input("input_ids", [-1, -1], np.int64)
        self._input("attention_mask", [-1, -1], np.int64)
        self._input("beam_idx", [-1], np.int32)
        self._input("wanted", [-1], np.int64)
        self._batch = op.gather(op.shape_of(self.inputs["input_ids"]), _ints(0), 0)

    def _input(self, name: str, shape: list[int], kind: type) -> Node:
        if name not in self.inputs:
            self.inputs[name] = op.parameter(shape, kind, name=name)
            self.inputs[name].output(0).set_names({name})
        return self.inputs[name]

    def _vector(self, weight: Weight) -> Node:
        return op.constant(self._model.vector(weight).reshape(1, 1, -1).copy())

    def _matrix(self, weight: Weight) -> Node:
        if weight.name not in self._matrices:
            self._matrices[weight.name] = self._stack([weight], slice(0, weight.rows), ())
        return self._matrices[weight.name]

    def _stack(self, weights: Sequence[Weight], rows: slice, lead: tuple[int, ...]) -> Node:
        """[*lead, rows, padded columns]. The plugins keep the codes, and expand them as they go."""
        blocks, (bits, *_) = zip(*map(self._model.blocks, weights), strict=True)
        if bits == 32:
            plain = np.stack([layout.values(block, bits)[rows] for block in blocks])
            return op.constant(plain.reshape(*lead, *plain.shape[1:]))
        shape = [*lead, rows.stop - rows.start, blocks[0].shape[1]]
        kind = ov.Type.u4 if bits == 4 else ov.Type.u8
        tensor = ov.Tensor(kind, ov.Shape([*shape, layout.GROUP]))
        codes = tensor.data.view(np.uint8).reshape(len(blocks), *shape[-2:], -1)
        scales = np.empty((*codes.shape[:-1], 1), np.float16)

        def fill(piece: tuple[int, int]) -> None:
            index, start = piece
            offset, first = start % layout.TILE, start // layout.TILE
            count, at = min(_PIECE, rows.stop - start), start - rows.start
            tiles = blocks[index][first : layout.pieces(start + count, layout.TILE)]
            some_codes, some_scales = layout.unpack(tiles, bits)
            codes[index, at : at + count] = some_codes[offset : offset + count]
            scales[index, at : at + count] = some_scales[offset : offset + count]

        starts = range(rows.start, rows.stop, _PIECE)
        list(self._pool.map(fill, itertools.product(range(len(blocks)), starts)))
        # An Arc has no working kernel for experts that share one zero point.
        zeros = [*shape, 1] if lead and self._for_gpu else []
        zero = ov.op.Constant(kind, ov.Shape(zeros), [2 ** (bits - 1)])
        x = op.convert(ov.op.Constant(tensor, shared_memory=True), np.float16)
        x = op.subtract(x, op.convert(zero, np.float16))
        x = op.multiply(x, op.constant(scales.reshape(*shape, 1)))
        x = op.reshape(x, _ints(*shape[:-1], shape[-1] * layout.GROUP), False)
        return op.convert(x, np.float32)

    def _product(self, x: Node, matrix: Node) -> Node:
        if missing := _width(matrix) - _width(x):
            before = [0] * len(_port(x).partial_shape)
            x = op.pad(x, _ints(*before), _ints(*before[1:], missing), "constant")
        return op.matmul(x, matrix, False, True)

    def embed(self, table: Weight) -> Node:
        x = op.gather(self._matrix(table), op.convert(self.inputs["input_ids"], np.int32), 0)
        assert table.columns is not None
        return x if _width(x) == table.columns else _slice(x, 0, table.columns, 2)

    def norm(self, x: Node, weight: Weight, eps: float) -> Node:
        width = _width(x)
        if width != weight.rows:
            runs = self.norm(_reshape(x, 0, 0, width // weight.rows, weight.rows), weight, eps)
            return _reshape(runs, 0, 0, width)
        mean = op.reduce_mean(op.power(x, _float(2)), _ints(-1), True)
        inverse = op.divide(_float(1), op.sqrt(op.add(mean, _float(eps))))
        return op.multiply(self._vector(weight), op.multiply(x, inverse))

    def linear(self, x: Node, weight: Weight, bias: Weight | None = None) -> Node:
        y = self._product(x, self._matrix(weight))
        return op.add(y, self._vector(bias)) if bias else y

    def split(self, x: Node, widths: Sequence[int]) -> Sequence[Node]:
        return list(op.variadic_split(x, np.int64(-1), _ints(*widths)).outputs())

    def add(self, x: Node, y: Node) -> Node:
        return op.add(x, y)

    def scale(self, x: Node, factor: float) -> Node:
        return op.multiply(x, _float(factor))

    def swiglu(self, x: Node, gelu: bool = False) -> Node:
        gate, up = self.split(x, [_width(x) // 2] * 2)
        return op.multiply(op.gelu(gate, "tanh") if gelu else _silu(gate), up)

    def attention(
        self, q: Node, k: Node, v: Node, shape: Attention, key_end: Node | None = None
    ) -> Node:
        def heads(x: Node, count: int) -> Node:
            return op.transpose(_reshape(x, 0, 0, count, _width(x) // count), _ints(0, 2, 1, 3))

        q = self._rotate(heads(q, shape.heads), shape.rope)
        k = heads(k, shape.kv_heads)
        if key_end is not None:
            k = op.concat([k, op.tile(heads(key_end, 1), _ints(1, shape.kv_heads, 1, 1))], -1)
        k = self._remember(self._rotate(k, shape.rope), shape)
        v = self._remember(heads(v, shape.kv_heads), shape)
        # Paged attention replaces this node, and masks by position.
        scale = op.constant(np.float32(shape.scale))
        mixed = op.scaled_dot_product_attention(q, k, v, _float(0), scale)
        return _reshape(op.transpose(mixed, _ints(0, 2, 1, 3)), 0, 0, shape.heads * shape.value_dim)

    def latent_attention(
        self, q: Node, latent: Node, key_end: Node, up: Weight, shape: Attention
    ) -> Node:
        return expanded_attention(self, q, latent, key_end, up, shape)

    def _rotate(self, x: Node, rope: Rope | None) -> Node:
        if rope is None:
            return x
        width, turned = _width(x), 2 * len(rope.frequencies)
        if width > turned:
            end = self._rotate(_slice(x, width - turned, width, 3), rope)
            return op.concat([_slice(x, 0, width - turned, 3), end], -1)
        first, second = _slice(x, 0, width // 2, 3), _slice(x, width // 2, 2**63 - 1, 3)
        swapped = op.concat([op.multiply(second, np.float32(-1)), first], -1)
        if rope not in self.ropes:
            self.ropes.append(rope)
        # From the host, because a GPU's float16 cannot hold the angles of far positions.
        cos, sin = (
            self._input(f"{name}.{self.ropes.index(rope)}", [-1, 1, -1, turned], np.float32)
            for name in ("cos", "sin")
        )
        return op.add(op.multiply(x, cos), op.multiply(swapped, sin))

    def _remember(self, new: Node, shape: Attention) -> Node:
        """All keys or values so far, with one copy for each query head."""
        count, dim = shape.kv_heads, _width(new)
        info = ov.op.util.VariableInfo()
        index, is_value = divmod(len(self.sinks), 2)
        info.variable_id = f"past_key_values.{index}.{'value' if is_value else 'key'}"
        info.data_shape, info.data_type = ov.PartialShape([-1, count, -1, dim]), ov.Type.f32
        variable = ov.op.util.Variable(info)
        empty = op.broadcast(np.float32(0), op.concat([self._batch, _ints(count, 0, dim)], 0))
        past = op.gather(op.read_value(empty, variable), self.inputs["beam_idx"], 0)
        whole = op.concat([past, new], 2)
        self.sinks.append(op.assign(whole, variable))
        if count == shape.heads:
            return whole
        repeats = _ints(1, 1, shape.heads // count, 1, 1)
        copies = op.broadcast(
            op.unsqueeze(whole, _ints(2)), repeats, broadcast_spec="BIDIRECTIONAL"
        )
        return _reshape(copies, 0, shape.heads, -1, dim)

    def experts(self, x: Node, experts: Experts) -> Node:
        """Written as if every expert ran on every token; the plugin runs the chosen ones only."""
        mixture, width = experts.mixture, _width(x)
        count, inner = mixture.experts, mixture.width
        flat = _reshape(x, -1, width)
        logits = self._product(flat, self._matrix(experts.router))
        if experts.choice_bias is None:
            choices = op.softmax(logits, 1)
        else:
            bias = self._model.vector(experts.choice_bias)[None].copy()
            choices = op.add(op.sigmoid(logits), bias)
        chosen = _top(_keep_groups(choices, mixture), mixture.per_token)
        if self._for_gpu:
            # Float16 would often pick another expert, above all once the bias is added.
            runtime.keep_float32(chosen.node, flat)
        if experts.choice_bias is None:
            shares = op.gather_elements(choices, chosen, 1)
        else:
            # Not gathered from the sigmoid above: an Arc would fuse that router, in float16.
            shares = op.sigmoid(op.gather_elements(logits, chosen, 1))
        if mixture.normalise:
            total = op.add(op.reduce_sum(shares, _ints(-1), True), np.float32(1e-20))
            shares = op.divide(shares, total)
        shares = op.multiply(shares, np.float32(mixture.factor))
        zeros = op.broadcast(np.float32(0), op.shape_of(logits))
        shares = op.scatter_elements_update(zeros, chosen, shares, np.int64(1))

        copies = _reshape(op.tile(flat, _ints(count, 1)), count, -1, width)
        gate = self._product(copies, self._stack(experts.gate_up, slice(0, inner), (count,)))
        up = self._product(copies, self._stack(experts.gate_up, slice(inner, 2 * inner), (count,)))
        down = self._stack(experts.down, slice(0, width), (count,))
        y = self._product(op.multiply(_silu(gate), up), down)
        lead = [_ints(count), op.gather(op.shape_of(x), _ints(0), 0), _ints(-1)]
        y = op.reshape(y, op.concat([*lead, _ints(width)], 0), False)
        shares = op.reshape(op.transpose(shares, _ints(1, 0)), op.concat(lead, 0), False)
        return op.reduce_sum(op.multiply(y, op.unsqueeze(shares, _ints(-1))), _ints(0), False)

    def wanted(self, x: Node) -> Node:
        return op.gather(_reshape(x, 1, -1, _width(x)), self.inputs["wanted"], 1)


def _keep_groups(scores: Node, mixture: Mixture) -> Node:
    """Rule out the experts outside the groups whose two best scores have the largest sums."""
    if mixture.kept_groups == mixture.groups:
        return scores
    grouped = _reshape(scores, 0, mixture.groups, mixture.experts // mixture.groups)
    sums = op.reduce_sum(op.gather_elements(grouped, _top(grouped, 2), 2), _ints(-1), False)
    kept = _top(sums, mixture.kept_groups)
    ruled_out = op.broadcast(np.float32(-1e4), op.shape_of(sums))
    zeros = op.broadcast(np.float32(0), op.shape_of(kept))
    penalty = op.scatter_elements_update(ruled_out, kept, zeros, np.int64(1))
    return _reshape(op.add(grouped, op.unsqueeze(penalty, _ints(-1))), 0, mixture.experts)
