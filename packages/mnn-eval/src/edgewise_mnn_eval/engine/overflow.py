"""Whether a model's values fit float16, which `precision: low` means on recent ARM processors.

With `memory: low` MNN clips what does not fit, so the logits stay finite and show nothing.
"""

import re
from collections.abc import Sequence

import numpy as np

from edgewise_core.errors import ModelError
from edgewise_mnn_eval.engine.tree import Graph
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.graph import activations

# The largest values of real models are at a text's first token and at its first punctuation.
SAMPLE = "The tide was out.\n\nUser: Why, in 1912, did it rain?"
_LARGEST = float(np.finfo(np.float16).max)
_MORE_INPUTS = ("is_mrope", "has_deepstack", "ple_embed_file")


def check_range(
    folder: ModelFolder, embeddings: Embeddings, tokens: Sequence[int], threads: int
) -> None:
    for name, peak in peaks(folder, embeddings, [tokens], threads).items():
        if not peak < 0.99 * _LARGEST:  # a sum may have moved a clipped value
            raise ModelError(
                "The model overflows float16, in which MNN computes on this processor: a value "
                f"{place(name)} passes {_LARGEST:,.0f}. "
                'Ship it with "precision": "high" in config.json; --set precision=high tries that.'
            )


def peaks(
    folder: ModelFolder, embeddings: Embeddings, texts: Sequence[Sequence[int]], threads: int
) -> dict[str, float]:
    """The largest magnitude in each input of a norm or a matrix, if the graph can be run."""
    config = folder.config
    plain = config["backend_type"] == "cpu" and config.get("attention_mask") == "float"
    if not plain or any(map(config.get, _MORE_INPUTS)):
        return {}
    names = activations(folder.file("llm_model"))
    # A model with windows takes two masks, which are alike for so few tokens.
    masks = (2,) if config.get("attention_type") == "mix" else ()
    try:
        graph = Graph(folder, embeddings, threads, names)
        found = np.max([graph.peaks(tokens, masks) for tokens in texts], axis=0)
    except (ValueError, RuntimeError, SystemError):
        return {}  # an old graph, with other inputs
    return dict(zip(names, found.tolist(), strict=True))


def place(name: str) -> str:
    layer = re.search(r"(?:layers|blocks)\.(\d+)", name)
    return f"in layer {layer[1]}" if layer else f"at {name}"
