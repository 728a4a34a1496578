"""Reading a Hugging Face checkpoint's tensors, a few rows at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
import safetensors

from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.model.operations import Weight
from edgewise_xpu_gen.weights.layout import Floats

_FLOATS = ("BF16", "F16", "F32", "F64")
# Gemma 3's larger models also see. Their text model is converted alone.
_TEXT_PART = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_VISION_PART = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class _Tensor(NamedTuple):
    shard: Path
    key: str
    shape: list[int]
    dtype: str


class Tensors:
    """Opening them checks every key of the config, and every tensor's name, shape and type."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = checkpoint.folder
        self.raw_config = dict(checkpoint.config)
        layers = len(parse_config(self.raw_config, strict=True).layers)
        self._tensors: dict[str, _Tensor] = {}
        for shard in checkpoint.shards:
            with _open(shard) as file:
                for key in file.keys():  # noqa: SIM118
                    if checkpoint.model_type != "gemma3" or not _VISION_PART.match(key):
                        tensor = file.get_slice(key)
                        found = _Tensor(shard, key, tensor.get_shape(), tensor.get_dtype())
                        self._tensors[_TEXT_PART.sub("", key)] = found
        if "lm_head.weight" in self._tensors:
            # As in transformers, a head that was saved is used, whatever the config says.
            self.raw_config["tie_word_embeddings"] = False
        self.inventory = Inventory(parse_config(self.raw_config))
        self._check(layers)

    def _check(self, layers: int) -> None:
        unused = dict.fromkeys(self._tensors)
        cure = "Check that config.json and the weights are whole and of the same model."
        for weight in self.inventory.weights.values():
            for name, rows in weight.parts.items():
                if name not in self._tensors:
                    raise ModelError(f"{self.path} has no tensor {name}. {cure}")
                _, _, shape, dtype = self._tensors[name]
                expected = [rows] if weight.columns is None else [rows, weight.columns]
                if shape != expected:
                    raise ModelError(f"Tensor {name} has shape {shape}, not {expected}. {cure}")
                if dtype not in _FLOATS:
                    raise ModelError(f"Tensor {name} is {dtype}. Give a 16- or 32-bit checkpoint.")
                del unused[name]
        # DeepSeek-V3 keeps its draft layers after the last real one.
        drafts = self.raw_config.get("num_nextn_predict_layers")
        for name in unused:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if not name.endswith(".inv_freq") and not (
                drafts and layer and int(layer[1]) >= layers
            ):
                raise ModelError(f"config.json has no place for the tensor {name}. {cure}")

    def rows(self, weight: Weight, start: int, stop: int) -> Floats:
        """Rows `start` to `stop` of a weight."""
        wanted = np.arange(start, stop) if weight.order is None else weight.order[start:stop]
        low, high = int(wanted.min()), int(wanted.max()) + 1
        parts, first = [], 0
        for name, count in weight.parts.items():
            if low < first + count and first < high:
                # Opened each time, so that the pages read do not stay in this process.
                shard, key, _, _ = self._tensors[name]
                with _open(shard) as file:
                    part = file.get_slice(key)[max(low - first, 0) : min(high - first, count)]
                parts.append(part.astype(np.float32))
            first += count
        stack: Floats = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if weight.plus:
            stack += weight.plus
        return stack if weight.order is None else stack[wanted - low]


@contextlib.contextmanager
def _open(shard: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(shard, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(f"Cannot read {shard} ({error}). Download or copy it again.") from error
