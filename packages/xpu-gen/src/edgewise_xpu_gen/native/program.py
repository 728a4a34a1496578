"""The operations as a program for `machine`. Shapes are checked before they become addresses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgewise_core.errors import ModelError
from edgewise_xpu_gen.model.operations import (
    Attention,
    Experts,
    Weight,
    can_cache_latents,
    expanded_attention,
)
from edgewise_xpu_gen.model.rope import Rope
from edgewise_xpu_gen.native import experts as routing
from edgewise_xpu_gen.native import instructions as kinds
from edgewise_xpu_gen.native import latent as latents
from edgewise_xpu_gen.native.attention import PART_HEADER, SCORE_BYTES
from edgewise_xpu_gen.native.instructions import OPERANDS, PAGE
from edgewise_xpu_gen.native.kernels import UNPACK_BYTES
from edgewise_xpu_gen.native.simd import LANES, QUANTISED_BYTES
from edgewise_xpu_gen.native.tiles import KEY_SCALE_BYTES, SHORT_COLUMNS
from edgewise_xpu_gen.slots import MAX_TOKENS
from edgewise_xpu_gen.weights.layout import GROUP, TILE, Bytes, Floats, block_shape, pieces, values
from edgewise_xpu_gen.weights.quantise import quantise

# Small enough to share a layer evenly, and large enough to make taking a task cheap.
_TASK_BYTES = 2**15


class Weights(Protocol):
    bits: int

    def vector(self, weight: Weight) -> Floats: ...

    def blocks(self, weight: Weight) -> tuple[Bytes, int]: ...


@dataclass(eq=False)
class _Buffer:
    stride: int
    copies: int
    last_use: int = 0
    memory: Bytes | None = None


@dataclass(frozen=True)
class Rows:
    """Columns of a buffer."""

    buffer: _Buffer
    width: int
    first: int = 0
    wanted: bool = False

    def array(self) -> Floats:
        assert self.buffer.memory is not None
        rows = self.buffer.memory.view(np.float32).reshape(-1, self.buffer.stride // 4)
        return rows[:, self.first : self.first + self.width]


def aligned(size: int) -> Bytes:
    """Zeros that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ModelError(f"The model's shapes do not fit each other in {what}. Convert it again.")


class Program:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._steps: list[dict[str, Any]] = []
        self._stages: list[dict[str, int]] = []
        self._alive: list[NDArray[Any]] = []
        self._codes: dict[Rows, Rows] = {}
        self.vocab_size = 0
        self.ropes: dict[Rope, int] = {}
        """Each one's offset in a row of the rotation table."""
        self.page_bytes = 0
        self.part_bytes = 0
        """For each row and page."""
        self.scratch_bytes = max(SCORE_BYTES, UNPACK_BYTES)

    def _emit(self, kind: int, like: Rows, **fields: Any) -> None:
        """Add an instruction that runs on the same rows as `like`."""
        index, stages = len(self._steps), self._stages
        rows = {"wanted": int(like.wanted), "copies": like.buffer.copies}
        # SCATTER writes to other rows than its own, so nothing may follow it in its stage.
        by_row = stages and kind < kinds.LINEAR and self._steps[-1]["kind"] < kinds.SCATTER
        if not (by_row and rows.items() <= stages[-1].items()):
            stages.append({"first": index, **rows})
        stages[-1]["last"] = index
        for value in fields.values():
            if isinstance(value, Rows):
                value.buffer.last_use = len(stages) - 1
        self._steps.append({"kind": kind, **fields})

    def _new(self, width: int, like: Rows | None = None, copies: int | None = None) -> Rows:
        copies = copies or (like.buffer.copies if like else 1)
        buffer = _Buffer(4 * LANES * (pieces(width, LANES) + 1), copies)
        return Rows(buffer, width, wanted=bool(like and like.wanted))

    def _vector(self, weight: Weight) -> int:
        """The address of a copy, which has the slack that the map lacks."""
        values = self._weights.vector(weight)
        _require(values.shape == (weight.rows,), weight.name)
        self._alive.append(aligned(4 * (weight.rows + LANES)).view(np.float32))
        self._alive[-1][: weight.rows] = values
        return self._alive[-1].ctypes.data

    def _matrix(self, weight: Weight, given: tuple[Bytes, int] | None = None) -> dict[str, int]:
        blocks, bits = given or self._weights.blocks(weight)
        fits = blocks.shape == block_shape(weight.rows, weight.columns or 0, bits)
        _require(fits and blocks.dtype == np.uint8 and blocks.flags.c_contiguous, weight.name)
        self._alive.append(blocks)
        return {
            "weight": blocks.ctypes.data,
            "bits": bits,
            "width": weight.columns or 0,
            "size": len(blocks),
            "tile_bytes": blocks[0].nbytes,
            "task_tiles": max(1, _TASK_BYTES // blocks[0].nbytes),
        }

    def embed(self, table: Weight) -> Rows:
        fields = self._matrix(table)
        self.vocab_size = table.rows
        out = self._new(fields["width"])
        self._emit(kinds.EMBED, out, out=out, **fields)
        return out

    def norm(self, x: Rows, weight: Weight, eps: float) -> Rows:
        _require(x.width % weight.rows == 0, weight.name)
        out, scales = self._new(x.width, x), self._vector(weight)
        sizes = {"width": x.width, "size": weight.rows}
        self._emit(kinds.NORM, x, x=x, out=out, weight=scales, factor=eps, **sizes)
        return out

    def linear(self, x: Rows, weight: Weight, bias: Weight | None = None) -> Rows:
        out = self._product(x, [weight])
        if bias:
            _require(bias.rows == out.width, bias.name)
            self._emit(kinds.ADD, out, x=out, y=self._vector(bias), out=out, width=out.width)
        return out

    def _product(self, x: Rows, weights: Sequence[Weight], **routed: int) -> Rows:
        matrix = self._matrix(weights[0])
        for index, weight in enumerate(weights):
            address = matrix["weight"] + index * matrix["size"] * matrix["tile_bytes"]
            same = self._matrix(weight) == matrix | {"weight": address}
            _require(same and weight.columns == x.width, weight.name)
        if matrix["bits"] < 32:
            x = self._quantised(x)
        if self._steps[-1]["kind"] == kinds.LINEAR and self._steps[-1]["x"] == x:
            self._stages[-1]["joined"] = 1
        out = self._new(weights[0].rows, x)
        self._emit(kinds.LINEAR, x, x=x, out=out, **matrix, **routed)
        return out

    def _quantised(self, x: Rows) -> Rows:
        if x not in self._codes:
            self._codes[x] = self._new(pieces(x.width, GROUP) * QUANTISED_BYTES // 4, x)
            self._emit(kinds.QUANTISE, x, x=x, out=self._codes[x], width=x.width)
        return self._codes[x]

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        _require(sum(widths) == x.width and min(widths) > 0, "a split")
        return [
            replace(x, width=width, first=x.first + sum(widths[:index]))
            for index, width in enumerate(widths)
        ]

    def _pair(self, kind: int, x: Rows, y: Rows, **fields: int) -> Rows:
        shapes = [(rows.width, rows.wanted, rows.buffer.copies) for rows in (x, y)]
        _require(shapes[0] == shapes[1], "a sum or product")
        out = self._new(x.width, x)
        self._emit(kind, x, x=x, y=y, out=out, width=x.width, **fields)
        return out

    def add(self, x: Rows, y: Rows) -> Rows:
        return self._pair(kinds.ADD, x, y)

    def scale(self, x: Rows, factor: float) -> Rows:
        out = self._new(x.width, x)
        self._emit(kinds.SCALE, x, x=x, out=out, width=x.width, factor=factor)
        return out

    def swiglu(self, x: Rows, gelu: bool = False) -> Rows:
        gate, up = self.split(x, [x.width // 2] * 2)
        return self._pair(kinds.SWIGLU, gate, up, gelu=gelu)

    def attention(
        self, q: Rows, k: Rows, v: Rows, shape: Attention, key_end: Rows | None = None
    ) -> Rows:
        heads, kv_heads, shared = shape.heads, shape.kv_heads, key_end.width if key_end else 0
        widths = (
            heads * shape.key_dim,
            kv_heads * (shape.key_dim - shared),
            kv_heads * shape.value_dim,
        )
        _require((q.width, k.width, v.width) == widths and heads % kv_heads == 0, "attention")
        return self._attend(q, k, v, shape, key_end)

    def latent_attention(
        self, q: Rows, latent: Rows, key_end: Rows, up: Weight, shape: Attention
    ) -> Rows:
        """Each head's part of `up` moves from the keys to its query, and from the values to its
        result. Then all heads attend to the latents themselves."""
        heads, rank, plain = shape.heads, latent.width, shape.key_dim - key_end.width
        # Latents are held in 16 bits, which an unquantised folder must not be.
        if self._weights.bits == 32 or not can_cache_latents(shape, rank, key_end.width):
            return expanded_attention(self, q, latent, key_end, up, shape)
        fits = (up.rows, up.columns) == (heads * (plain + shape.value_dim), rank)
        _require(fits and q.width == heads * shape.key_dim and plain > 0, up.name)
        blocks, bits = self._weights.blocks(up)
        to_keys, to_values = np.split(blocks, [heads * plain // TILE])
        # Its groups now run the other way, so it is rounded again, finely.
        turned = values(to_keys, bits).reshape(heads, plain, rank).swapaxes(1, 2).reshape(-1, plain)
        try:
            queries = self._by_head(q, heads, plain, quantise(turned, max(bits, 8)), max(bits, 8))
        except ValueError as error:
            raise ModelError(f"{up.name} has {error}. Convert the model again.") from error
        shared = replace(shape, kv_heads=1, key_dim=rank + key_end.width, value_dim=rank)
        mixed = self._attend(queries, latent, q, shared, key_end, latent=True)
        return self._by_head(mixed, heads, rank, to_values, bits)

    def _by_head(self, x: Rows, heads: int, columns: int, blocks: Bytes, bits: int) -> Rows:
        """Each head's rows of a matrix, times the first `columns` of that head's part of x."""
        matrix = self._matrix(Weight("a head", {"": TILE * len(blocks)}, columns), (blocks, bits))
        x, out = self._quantised(x) if bits < 32 else x, self._new(TILE * len(blocks), x)
        parts = {"head_tiles": len(blocks) // heads, "head_stride": 4 * x.width // heads}
        self._emit(kinds.LINEAR, x, x=x, out=out, **matrix, **parts)
        return out

    def _attend(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        shape: Attention,
        key_end: Rows | None,
        latent: bool = False,
    ) -> Rows:
        heads, kv_heads, shared = shape.heads, shape.kv_heads, key_end.width if key_end else 0
        rope, pairs = shape.rope, len(shape.rope.frequencies) if shape.rope else 0
        _require(2 * pairs <= shape.key_dim and not q.wanted, "RoPE")
        taken = sum(8 * len(other.frequencies) for other in self.ropes)
        size, value_room = (
            4 if self._weights.bits == 32 else 2,
            pieces(shape.value_dim, TILE) * TILE,
        )
        held = size * shape.key_dim + (KEY_SCALE_BYTES if latent else size * value_room)
        fields = {
            "heads": heads,
            "kv_heads": kv_heads,
            "key_dim": shape.key_dim,
            "value_dim": shape.value_dim,
            "pairs": pairs,
            "rotation_at": self.ropes.setdefault(rope, taken) if rope else 0,
            "window": shape.window or 2**62,
            "key_end": shared,
            "size": size,
            "page_offset": self.page_bytes,
            "head_bytes": PAGE * held,
            "latent": latent,
            "head_stride": 4 * v.width // heads,
            "part_bytes": PART_HEADER + 4 * value_room,
        }
        self.page_bytes += kv_heads * fields["head_bytes"]
        self.part_bytes = max(self.part_bytes, heads * fields["part_bytes"])
        own = 12 * (shape.key_dim + LANES), latent * latents.SCRATCH_BYTES
        self.scratch_bytes = max(self.scratch_bytes, *own)
        queries, out = self._new(shape.key_dim, copies=heads), self._new(heads * shape.value_dim)
        if latent:
            kv_heads = pieces(heads, SHORT_COLUMNS)
            queries = self._new(SHORT_COLUMNS * (shape.key_dim // 2 + 2), copies=kv_heads)
        inputs = {"x": q, "y": k, "z": v, "w": key_end or 0, "factor": shape.scale}
        self._emit(kinds.REMEMBER, q, out=queries, **inputs, **fields)
        self._emit(kinds.ATTEND, q, x=queries, **fields | {"kv_heads": kv_heads})
        self._emit(kinds.MERGE, q, out=out, **fields)
        return out

    def experts(self, x: Rows, experts: Experts) -> Rows:
        mixture, bias = experts.mixture, experts.choice_bias
        count, picks = mixture.experts, mixture.per_token
        sizes = (
            experts.router.rows,
            bias.rows if bias else count,
            len(experts.gate_up),
            len(experts.down),
        )
        _require(set(sizes) == {count} and count % mixture.groups == 0, "the experts")
        self._alive.append(np.zeros(routing.table_size(count, picks * MAX_TOKENS), np.int64))
        table = {"routing": self._alive[-1].ctypes.data, "experts": count, "per_token": picks}
        self.scratch_bytes = max(self.scratch_bytes, 12 * (count + LANES))
        logits, shares = self.linear(x, experts.router), self._new(picks, x)
        self._emit(
            kinds.ROUTE,
            x,
            x=logits,
            out=shares,
            weight=self._vector(bias) if bias else 0,
            softmax=bias is None,
            groups=mixture.groups,
            kept_groups=mixture.kept_groups,
            normalise=mixture.normalise,
            factor=mixture.factor,
            **table,
        )
        copies = self._new(x.width, x, picks)
        self._emit(kinds.SCATTER, x, x=x, out=copies, width=x.width, **table)
        inner = self.swiglu(self._product(copies, experts.gate_up, **table))
        results = self._product(inner, experts.down, **table)
        out = self._new(results.width, x)
        self._emit(kinds.COMBINE, x, x=results, y=shares, out=out, width=out.width, **table)
        return out

    def wanted(self, x: Rows) -> Rows:
        out = replace(self._new(x.width), wanted=True)
        self._emit(kinds.PICK, out, x=x, out=out, width=x.width)
        return out

    def finish(self) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """The instructions and the stages. Layers reuse each other's buffers, which stay cached."""
        program = np.zeros(len(self._steps), kinds.INSTRUCTION)
        stages = np.zeros(len(self._stages), kinds.STAGE)
        free: dict[int, list[Bytes]] = defaultdict(list)
        ending: dict[int, list[Bytes]] = defaultdict(list)
        for number, stage in enumerate(self._stages):
            for name, value in stage.items():
                stages[name][number] = value
            for index in range(stage["first"], stage["last"] + 1):
                for name, value in self._steps[index].items():
                    if name in OPERANDS and isinstance(value, Rows):
                        buffer = value.buffer
                        if buffer.memory is None:
                            size = MAX_TOKENS * buffer.copies * buffer.stride
                            buffer.memory = free[size].pop() if free[size] else aligned(size)
                            ending[buffer.last_use].append(buffer.memory)
                            self._alive.append(buffer.memory)
                        program[f"{name}_stride"][index] = buffer.stride
                        value = buffer.memory.ctypes.data + 4 * value.first
                    program[name][index] = value
            for memory in ending.pop(number, []):
                free[len(memory)].append(memory)
        # After the last linear layer comes the first instruction, which is a matrix too.
        plain = np.flatnonzero((program["kind"] == kinds.LINEAR) & (program["experts"] == 0))
        stages["next_linear"] = np.append(plain, 0)[np.searchsorted(plain, stages["last"], "right")]
        return program, stages
