"""The choices of an export, checked against the model before any weight is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.tokenizer import Tokenizer
from edgewise_et_eval.pre_export.structure import Structure
from edgewise_et_eval.pte.runtime import PLAIN_CACHE
from edgewise_quant import TABLE, Grid, Matrix, Target

# XNNPACK has no groups at 8 bits.
EIGHT_BITS = Grid(8, 0)
# Each mixture of grids among matrices with one input has to be lowered, so these share theirs.
_PAIRED = {"k_proj": "q_proj", "gate_proj": "up_proj"}
# The runtime sets the logits of the longest call aside at load.
_LOGITS_BYTES = 512 * 2**20
_PROGRAM_BYTES, _LAYER_BYTES = 12_000, 28_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    linear: Grid | None
    """None keeps float32."""
    table: Grid | None
    max_call: int
    all_rows: bool
    metadata: Mapping[str, Any]


def recipe_for(
    shape: Structure,
    tokenizer: Tokenizer,
    *,
    quantize: str = "8da4w",
    group_size: int | None = None,
    quantize_embedding: bool | None = None,
    max_call: int | None = None,
    logits: str = "all",
) -> Recipe:
    linear = {"none": None, "8da8w": EIGHT_BITS}.get(quantize)
    if quantize == "8da4w":
        linear = Grid(4, _group_size(shape, group_size), "bfloat16")
    if quantize_embedding is None:
        quantize_embedding = linear is not None
    if max_call is None and logits == "all" and not shape.sees:  # MultimodalRunner cuts no prompt
        max_call = _LOGITS_BYTES // (4 * shape.config.vocab_size)
    # torch.export cannot make a call as long as the cache.
    max_call = min(max_call or shape.length, shape.length - 1)
    metadata = {
        # The C++ runner cuts a prompt into calls of this length, so it must be the true bound.
        "get_max_seq_len": max_call,
        "get_max_context_len": shape.length,
        "get_n_layers": len(shape.ropes),
        "get_vocab_size": shape.config.vocab_size,
        "get_bos_id": tokenizer.bos_id,
        "get_eos_ids": sorted(tokenizer.stop_ids) or None,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
        PLAIN_CACHE: True,
    }
    return Recipe(
        linear=linear,
        table=EIGHT_BITS if quantize_embedding else None,
        max_call=max_call,
        all_rows=logits == "all",
        metadata={name: value for name, value in metadata.items() if value is not None},
    )


def target_for(shape: Structure, recipe: Recipe, encoder_bytes: int) -> Target | None:
    if (linear := recipe.linear) is None:
        return None
    block, layers = shape.block, len(shape.ropes)
    table = shape.config.vocab_size * block.dim
    heads = 2 * (block.n_heads + block.n_kv_heads) * block.head_dim
    weights = table + layers * block.dim * (heads + 3 * block.hidden_dim)

    def grids(matrix: Matrix) -> list[Grid]:
        if matrix.name == TABLE:
            return [recipe.table] if recipe.table else []
        return [*dict.fromkeys([linear, EIGHT_BITS])]

    # Some of the room that the table gave up goes to the matrices that gain most from 8 bits: as
    # much as float32 scales would take. More would slow decoding, which reads every weight.
    spare = recipe.table and 2 * weights // linear.width(block.dim) < 3 * table
    roomy = dataclasses.replace(linear, scale="float32") if spare else linear
    floats = 2 * len(set(shape.ropes)) * shape.length * block.rotary_dim
    floats += layers * (4 * block.dim + heads) + (0 if recipe.table else table)
    return Target(
        grids=grids,
        usual=lambda matrix: EIGHT_BITS if matrix.name == TABLE else roomy,
        activations=0,
        tied="untie",
        together=lambda matrix: (matrix.layer, _PAIRED.get(matrix.role, matrix.role)),
        other_bytes=4 * floats + _PROGRAM_BYTES + layers * _LAYER_BYTES + encoder_bytes,
    )


def _group_size(shape: Structure, asked: int | None) -> int:
    block = shape.block
    widths = sorted({block.dim, block.hidden_dim, block.n_heads * block.head_dim})
    # XNNPACK takes multiples of 32. The smallest loses the least.
    fitting = [size for size in range(32, widths[0] + 1, 32) if not any(w % size for w in widths)]
    if not fitting:
        raise ModelError(
            f"The model's layers are {widths} wide, and 4-bit weights need multiples of 32. "
            "Use --quantize 8da8w or --quantize none."
        )
    if asked is not None and asked not in fitting:
        raise UsageError(
            f"Groups of {asked} do not fit layers that are {widths} wide. "
            f"Use one of {fitting} for --group-size."
        )
    return asked or fitting[0]
