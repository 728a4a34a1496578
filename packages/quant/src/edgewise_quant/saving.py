"""Writing the transformed model as a Hugging Face folder, a part at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from edgewise_quant.network import Network


def save_layer(folder: Path, network: Network, index: int, layer: Any) -> None:
    prefix = f"{network.keys[network.layers[index]]}."
    _save(folder, network, f"layer-{index}", layer.state_dict(prefix=prefix))


def save_rest(folder: Path, network: Network, table: Tensor, tail: Any, *, tied: bool) -> None:
    """All that is not a layer's, and the files that make the folder a model."""
    keys = network.keys
    layers = f"{keys[network.layers]}."
    tensors = {k: v for k, v in network.model.state_dict().items() if not k.startswith(layers)}
    tensors[f"{keys[network.table]}.weight"] = table
    tensors |= tail[0].state_dict(prefix=f"{keys[network.norm]}.")
    tensors |= tail[-1].state_dict(prefix=f"{keys[network.head]}.")
    if tied:
        del tensors[f"{keys[network.head]}.weight"]
    _save(folder, network, "rest", tensors)

    for file in network.checkpoint.text_files():
        shutil.copyfile(file, folder / file.name)
    config = json.loads(json.dumps(network.checkpoint.config))
    for part in config, config.get("text_config") or {}:
        part.pop("torch_dtype", None)
        part.update(dtype="float32", tie_word_embeddings=tied)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    places: dict[str, str] = {}
    for shard in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(shard, framework="pt") as file:
            places |= dict.fromkeys(file.keys(), shard.name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def _save(folder: Path, network: Network, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Under the source's own names, as save_pretrained does."""
    folder.mkdir(exist_ok=True)
    stored = {
        key: (tensor.float() if tensor.is_floating_point() else tensor).contiguous().cpu()
        for key, tensor in revert_weight_conversion(network.model, dict(tensors)).items()
    }
    safetensors.torch.save_file(stored, folder / f"model-{name}.safetensors", {"format": "pt"})
