"""The embedding table. The graph takes vectors, so whoever runs it looks them up."""

import platform
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgewise_core.errors import ModelError
from edgewise_core.system.files import check_length
from edgewise_mnn_eval.files.config import Layout, place
from edgewise_mnn_eval.files.folder import ModelFolder

# For ARM, compilers make one instruction of a product and a sum, which rounds only once.
_FUSED = platform.machine().lower() in ("aarch64", "arm64")


def check_layout(folder: ModelFolder) -> None:
    """Before MNN loads: it reads past its own buffer if there are too few scales for the rows."""
    if (layout := folder.tied) and layout.quant_bit < 16:
        # The vocabulary is not known yet, but the rows end where the scales begin.
        bits = 8 * (layout.alpha_offset - layout.weight_offset)
        Embeddings(folder, max(1, bits // (folder.config["hidden_size"] * layout.quant_bit)))


class Embeddings:
    def __init__(self, folder: ModelFolder, vocab_size: int) -> None:
        layout = folder.tied or Layout(weight_offset=0, quant_bit=16)
        self._width: int = folder.config["hidden_size"]
        self._bits = layout.quant_bit
        self._bfloat = folder.tied is None
        self._block = layout.quant_block or self._width
        self._scale_type = np.dtype(np.float16 if layout.alpha_dtype == "fp16" else np.float32)
        least = vocab_size * (self._width // self._block) * self._scale_type.itemsize
        if self._bits < 16 and not 0 < least <= layout.alpha_size:
            raise ModelError(
                f"{place('tie_embeddings', *folder.config_files)}: tie_embeddings does not fit "
                f"{vocab_size:,} rows of {self._width}. Copy or export the model again."
            )
        row_bytes = self._width * self._bits // 8
        rows = slice(layout.weight_offset, layout.weight_offset + vocab_size * row_bytes)
        scales = slice(layout.alpha_offset, layout.alpha_offset + layout.alpha_size)
        check_length(folder.embeddings, max(rows.stop, scales.stop))
        data = np.memmap(folder.embeddings, np.uint8, "r").view(np.ndarray)
        self._rows = data[rows].reshape(vocab_size, row_bytes)
        self._scales = data[scales]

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
        product = values * scale.astype(np.float64 if _FUSED else np.float32)
        result = product + (zero - 2 ** (self._bits - 1) * scale)
        return np.asarray(result.reshape(len(ids), self._width), np.float32)
