"""The records that Python writes and the kernels read. Addresses and strides count bytes."""

from typing import Any

import numpy as np

Record = Any

# Done row by row: consecutive ones share a stage, whose tasks are the rows.
EMBED, NORM, ADD, SCALE, SWIGLU, QUANTISE, PICK, REMEMBER, MERGE, COMBINE, SCATTER = range(11)
# Each is a stage of its own.
LINEAR, ATTEND, ROUTE = range(11, 14)

# The cache of a sequence is a list of pages of this many positions. Attention takes one page at a
# time, so that threads can share a long sequence without changing the order of any sum.
PAGE = 256
# Attention takes the queries of this many positions together.
QUERY_BLOCK = 16

OPERANDS = ("x", "y", "z", "w", "out")
_SIZES = (
    "kind",
    "width",  # of the input
    "size",  # NORM: of a run. LINEAR: the number of tiles. Attention: bytes of a cached value
    "weight",
    "bits",
    "tile_bytes",
    "task_tiles",
    "head_tiles",  # LINEAR: if not 0, each run of so many tiles has an input of its own
    "head_stride",  # from one head's input to the next; in REMEMBER, from its query's end
    "gelu",
    # Attention
    "heads",
    "kv_heads",
    "key_dim",
    "value_dim",
    "pairs",  # that RoPE turns
    "rotation_at",  # where its cosines start in a row of the pass's table
    "window",
    "key_end",  # values that all keys share, in w
    "latent",  # whether all heads attend to one latent, as in `latent`
    "page_offset",
    "head_bytes",
    "part_bytes",
    # Experts
    "routing",
    "experts",
    "per_token",
    "groups",
    "kept_groups",
    "normalise",
    "softmax",
)
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in (*_SIZES, *OPERANDS, *(f"{name}_stride" for name in OPERANDS))]
    + [("factor", np.float32)],
    align=True,
)

STAGE = np.dtype(
    [
        ("first", np.int64),
        ("last", np.int64),
        ("wanted", np.int64),  # whether it runs on the wanted rows only
        ("copies", np.int64),  # rows for each token
        ("joined", np.int64),  # whether the next stage may start before this one ends
        ("next_linear", np.int64),  # the instruction whose weights a waiting thread asks for
    ]
)

# One forward pass. All but the counts and the stride are addresses of arrays.
PASS = np.dtype(
    [
        (name, np.int64)
        for name in (
            "rows",
            "wanted_rows",
            "block_count",
            "tokens",
            "positions",
            "pages",  # for each row, the address of its sequence's list of pages
            "wanted",
            "blocks",  # attention's (first row, rows, page)
            "rotation",  # for each row and RoPE, cosines and then sines
            "rotation_stride",
            "parts",  # attention's result for each row, page and head
        )
    ]
)
