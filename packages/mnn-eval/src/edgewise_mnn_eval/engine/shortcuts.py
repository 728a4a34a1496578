"""Proving on a loaded model which shortcuts it allows: rollback, trees and batches."""

import dataclasses

import numpy as np

from edgewise_core.probes import probe_tokens, rewind_is_exact, tree_is_exact
from edgewise_mnn_eval.engine import tree as trees
from edgewise_mnn_eval.engine.cut import CutGraph
from edgewise_mnn_eval.engine.llm import MnnEngine
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder

MAX_TREE = 384
_FLOAT_CACHES = (0, 8)  # values of attention_mode
_REFUSALS = (ValueError, RuntimeError, SystemError, KeyError)


def allow_sharing(
    engine: MnnEngine, folder: ModelFolder, embeddings: Embeddings, threads: int, tree: bool
) -> str | None:
    """Add the shortcuts that prove exact to the engine's facts, and say why if one is left out.

    With `tree` it loads a second copy of the weights, which serves trees and batches.
    """
    if not (engine.facts.rewind or rewind_is_exact(engine, "never wraps")):
        alone = "This model keeps state that cannot be rolled back, so requests run one by one."
        return alone if tree else None
    engine.facts = dataclasses.replace(engine.facts, rewind=True)
    if not tree or engine.graph:
        return None
    if reason := trees.obstacle(folder) or _try_tree(engine, folder, embeddings, threads):
        engine.graph = None
        return (
            "Sharing prefixes by KV rollback, and writing answers one by one. "
            f"Tree attention is off: {reason}."
        )
    engine.facts = dataclasses.replace(engine.facts, max_tree=MAX_TREE)
    reason = _try_batches(engine, folder)
    return reason and f"Answers are written one by one: {reason}."


def _try_tree(
    engine: MnnEngine, folder: ModelFolder, embeddings: Embeddings, threads: int
) -> str | None:
    """Give the engine its graph, cut if it can be, and say what is wrong with it if anything is."""
    tokens = probe_tokens(engine.facts, 6, seed=0)
    apart = trees.siblings_commute if engine.arithmetic == "float16" else tree_is_exact
    for kind in CutGraph, trees.Graph:
        engine.graph = None
        try:
            engine.graph = kind(folder, embeddings, threads)
            if np.array_equal(engine.graph.causal(tokens), engine.forward(tokens, 0, len(tokens))):
                return None if apart(engine) else "branches leak into each other"
            reason = "the graph gives other logits when it is run directly"
        except _REFUSALS:
            reason = "the graph cannot be run directly"
    return reason


def _try_batches(engine: MnnEngine, folder: ModelFolder) -> str | None:
    """The tree has shown that the cuts are exact, and that tokens meet in attention alone."""
    if not isinstance(graph := engine.graph, CutGraph):
        return "the graph cannot be cut at its attention"
    if engine.arithmetic != "float32":
        return "only MNN's own attention rounds to float16 as a device does"
    if folder.settings["attention_mode"] not in _FLOAT_CACHES:
        return "only MNN's own attention has the quantised cache of this attention_mode"
    try:
        alike = graph.attends_alike(probe_tokens(engine.facts, 6, seed=1))
    except _REFUSALS:
        alike = False
    if not alike:
        return "the model has its own kind of attention"
    size = graph.slots.token_bytes(0)
    graph.slots.share_prefix(0, 0, 0)
    engine.facts = dataclasses.replace(engine.facts, batches=True, token_bytes=size)
    return None
