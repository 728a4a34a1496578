"""What MNN can store, in edgewise-quant's terms."""

import math

import safetensors

from edgewise_core.source.checkpoint import Checkpoint
from edgewise_quant import BRIDGE, TABLE, Grid, Matrix, Target

_BLOCK = 64
# A layer's share of the graph and of the record, and the JSON files.
_LAYER_BYTES, _EXPERT_BYTES, _SMALL_FILES = 26_000, 2_000, 30_000


def block(columns: int) -> int:
    """MNN has no short last block. 0 is the whole row."""
    return next((size for size in (_BLOCK, _BLOCK // 2) if columns % size == 0), 0)


def grid(bits: int, columns: int) -> Grid:
    """Scales in float16 free a tenth of a 4-bit file, to be spent on 8-bit matrices."""
    return Grid(bits, block(columns), "float16", zero=True)


def target(source: Checkpoint, bits: int, tokenizer_bytes: int) -> Target:
    def grids(matrix: Matrix) -> list[Grid]:
        if matrix.name == TABLE:
            return []  # an untied table stays on disk, in bfloat16
        choices = {8} if matrix.name == BRIDGE else {bits, 8}
        return [grid(width, matrix.columns) for width in sorted(choices)]

    return Target(
        grids=grids,
        usual=lambda matrix: Grid(bits, block(matrix.columns), zero=True),
        activations=_BLOCK,  # dynamic_option 2
        tied="bridge",
        other_bytes=tokenizer_bytes + _other_bytes(source, bits),
    )


def _other_bytes(source: Checkpoint, bits: int) -> int:
    shapes: dict[str, list[int]] = {}
    for shard in source.shards:
        with safetensors.safe_open(shard, framework="np") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    total = _SMALL_FILES + _LAYER_BYTES * source.text_config.get("num_hidden_layers", 64)
    tied = source.config.get("tie_word_embeddings") or not any("lm_head" in n for n in shapes)
    for name, shape in shapes.items():
        if "vision" in name or "projector" in name:
            continue
        if ".experts." in name:
            total += grid(bits, shape[-1]).size(math.prod(shape[:-1]), shape[-1])
            total += _EXPERT_BYTES * math.prod(shape[:-2])
        elif "embed_tokens" in name:
            total += 0 if tied else 2 * math.prod(shape)
        elif len(shape) != 2 or name.endswith(".gate.weight"):
            total += (8 if len(shape) == 1 else 4) * math.prod(shape)
    return int(total)
