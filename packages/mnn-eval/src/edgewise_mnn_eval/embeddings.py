"""The embedding table. The graph takes vectors, so whoever runs it looks them up."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgewise_mnn_eval.folder import ModelFolder
from edgewise_mnn_eval.graph import check_size


class Embeddings:
    def __init__(self, folder: ModelFolder, vocab_size: int) -> None:
        self._width: int = folder.config["hidden_size"]
        layout = folder.tied or {"weight_offset": 0, "quant_bit": 16}
        self._bits: int = layout["quant_bit"]
        self._bfloat = folder.tied is None
        start, row_bytes = layout["weight_offset"], self._width * self._bits // 8
        end = start + vocab_size * row_bytes
        scales = layout.get("alpha_offset", 0)
        scales_end = scales + layout.get("alpha_size", 0)
        check_size(folder.embeddings, max(end, scales_end))
        data = np.memmap(folder.embeddings, np.uint8, "r").view(np.ndarray)
        self._rows = data[start:end].reshape(vocab_size, row_bytes)
        self._scales = data[scales:scales_end]
        self._scale_type = np.float16 if layout.get("alpha_dtype") == "fp16" else np.float32
        self._block: int = layout.get("quant_block") or self._width

    def __call__(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[len(tokens), width] vectors. Raises ValueError for a layout that is not known."""
        ids = np.asarray(tokens)
        codes: NDArray[np.uint8] = self._rows[ids]
        if self._bfloat:
            return (codes.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self._bits == 16:
            return codes.view(np.float16).astype(np.float32)
        if self._bits == 4:
            codes = np.stack([codes >> 4, codes & 15], axis=-1)
        blocks = self._width // self._block
        values: NDArray[np.float32] = codes.reshape(len(ids), blocks, self._block).astype(
            np.float32
        )
        # Each block has a zero and a scale, or only a scale if it is symmetric.
        table = self._scales.view(self._scale_type).reshape(len(self._rows), blocks, -1)
        factors = table[ids].astype(np.float32)
        scale = factors[..., -1:]
        zero = factors[..., :1] if factors.shape[-1] == 2 else np.float32(0)
        # In MNN's order: int8 activations amplify a difference in the last bit.
        values = values * scale + (zero - 2 ** (self._bits - 1) * scale)
        return np.asarray(values.reshape(len(ids), self._width), np.float32)
