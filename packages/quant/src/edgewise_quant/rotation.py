"""Orthogonal matrices that spread a few large channels over all of them."""

import functools
import hashlib

import numpy as np
import torch
from torch import Tensor


def rotate(x: Tensor, seed: str, *, in_place: bool = False) -> Tensor:
    """x @ R, where R is random signs and then a Kronecker product of two small matrices.

    With `in_place`, x may be overwritten.
    """
    size = x.shape[-1]
    inner = min(size & -size, 64)
    bits = np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), np.uint8) & 1
    signs = torch.from_numpy(1 - 2 * bits.astype(np.float32)).to(x.device)
    left, right = (_spreader(n).to(x.device) for n in (size // inner, inner))
    rotated = x if in_place and x.is_contiguous() else torch.empty(x.shape, device=x.device)
    step = max(1, 2**18 // size)  # rows that stay in the processor's cache
    rows = x.reshape(-1, size)
    for part, out in zip(rows.split(step), rotated.view(-1, size).split(step), strict=True):
        blocks = (part * signs).reshape(len(part), -1, inner)
        torch.bmm(left.expand(len(part), -1, -1), blocks @ right, out=out.view(blocks.shape))
    return rotated


@functools.cache
def _spreader(size: int) -> Tensor:
    """Hadamard's matrix for a power of two, and otherwise Hartley's, which is nearly as even."""
    if size & (size - 1):
        angles = np.outer(np.arange(size), np.arange(size)) * (2 * np.pi / size)
        matrix = np.cos(angles) + np.sin(angles)
    else:
        matrix = np.ones((1, 1))
        while len(matrix) < size:
            matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return torch.from_numpy((matrix / np.sqrt(size)).astype(np.float32))
