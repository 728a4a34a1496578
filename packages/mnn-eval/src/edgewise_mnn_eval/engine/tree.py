"""Tree attention, by running the graph directly with our own mask and positions."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import MNN.expr
import MNN.nn
import numpy as np
from numpy.typing import NDArray

from edgewise_core.engine import Logits, TreeEngine, tree_layout
from edgewise_core.probes import probe_tokens
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.settings import LEVELS

_DYNAMIC_OPTION_HINT, _ATTENTION_MODE_HINT = 5, 7
INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_index")
CAUSAL = np.zeros((), np.float32)
"""The mask that MNN itself passes for a plain sequence."""


def obstacle(folder: ModelFolder) -> str | None:
    """Why a tree must not even be tried: a mask of the wrong shape kills the process."""
    config = folder.config
    if config["backend_type"] != "cpu":
        return "it is used on the CPU only"
    if config.get("attention_type", "full") != "full" or config.get("attention_mask") != "float":
        return "the model has its own kind of attention mask"
    extras = ("is_mrope", "is_visual", "is_audio", "has_deepstack", "ple_embed_file")
    return next((f"the model sets {key}" for key in extras if config.get(key)), None)


def siblings_commute(engine: TreeEngine) -> bool:
    """For float16, whether a branch's logits stay the same when two hidden tokens change places.

    There MNN divides a call's queries by the largest of them. So other hidden tokens would round
    the branch differently, as later tokens do in a plain call, though nothing leaks.
    """
    root, trunk, one, other, *branch = probe_tokens(engine.facts, 6, seed=0)
    runs = [
        engine.forward_tree([root, trunk, *hidden, *branch], [-1, 0, 1, 1, 1, 4], [4, 5]).copy()
        for hidden in ((one, other), (other, one))
    ]
    return np.array_equal(runs[0], runs[1])


def runtime_manager(folder: ModelFolder, threads: int) -> Any:
    settings = folder.settings
    options = {key: LEVELS[settings[key]] for key in ("precision", "memory", "power")}
    runtime = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": threads, **options},))
    runtime.set_hint(_DYNAMIC_OPTION_HINT, settings["dynamic_option"])
    runtime.set_hint(_ATTENTION_MODE_HINT, settings["attention_mode"])
    runtime.set_external(str(folder.file("llm_weight")))
    return runtime


def load_module(
    folder: ModelFolder, runtime: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> Any:
    """The part of the graph that lies between these tensors."""
    return MNN.nn.load_module_from_file(
        str(folder.file("llm_model")),
        list(inputs),
        list(outputs),
        runtime_manager=runtime,
        shape_mutable=True,
        rearrange=True,
    )


def graph_inputs(
    vectors: NDArray[Any], mask: NDArray[Any], positions: NDArray[Any], first_row: int
) -> list[Any]:
    """In the order of `INPUTS`."""
    return [
        constant(vectors[:, None]),
        constant(mask),
        constant(positions[None], np.int32),
        constant(np.array([first_row]), np.int32),
    ]


def wanted_last(
    tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]
) -> tuple[list[int], NDArray[Any], NDArray[Any]]:
    """A tree's tokens, mask and positions. The graph gives logits from one index on."""
    mask, depths = tree_layout(parents)
    order = [*sorted(set(range(len(tokens))).difference(rows)), *rows]
    return [tokens[i] for i in order], mask[np.ix_(order, order)][None, None], depths[order]


class Graph:
    """A second copy of the model, with no KV cache."""

    def __init__(
        self,
        folder: ModelFolder,
        embeddings: Embeddings,
        threads: int,
        outputs: Sequence[str] = ("logits",),
    ) -> None:
        self._output: Any = None  # first, so that it is freed before its module
        self._embeddings = embeddings
        self._runtime = runtime_manager(folder, threads)
        self._module = load_module(folder, self._runtime, INPUTS, outputs)

    def causal(self, tokens: Sequence[int]) -> Logits:
        """All rows of a plain sequence."""
        return self._run(tokens, CAUSAL, np.arange(len(tokens)), 0)

    def peaks(self, tokens: Sequence[int], masks: tuple[int, ...]) -> list[float]:
        """The largest magnitude in each output, for a plain sequence."""
        mask, depths = tree_layout(range(-1, len(tokens) - 1))
        self._run(tokens, np.broadcast_to(mask, (*masks, 1, 1, *mask.shape)), depths, 0)
        plain = [MNN.expr.convert(output, MNN.expr.NCHW) for output in self._output]
        return [float(np.abs(output.read()).max()) for output in plain]

    def tree(self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]) -> Logits:
        with flush_denormals():
            return self._run(*wanted_last(tokens, parents, rows), len(tokens) - len(rows))

    def _run(
        self, tokens: Sequence[int], mask: NDArray[Any], positions: NDArray[Any], first_row: int
    ) -> Logits:
        inputs = graph_inputs(self._embeddings(tokens), mask, positions, first_row)
        self._output = None
        # What `read` returns is borrowed from the variable, so that is kept until the next call.
        self._output = first, *_ = self._module.forward(inputs)
        logits: Logits = first.read()[0]
        return logits


def constant(array: NDArray[Any], dtype: type = np.float32) -> Any:
    kind = MNN.expr.float if dtype is np.float32 else MNN.expr.int
    return MNN.expr.const(
        np.ascontiguousarray(array, dtype), list(array.shape), MNN.expr.NCHW, kind
    )


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """MNN gives a hidden token a weight near 1e-38 instead of 0, and x86 is slow on the
    denormal products: a third of a 256-token tree's time."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        yield
        return
    libm = ctypes.CDLL(None)
    saved = (ctypes.c_uint32 * 8)()  # fenv_t, which ends with the MXCSR register
    libm.fegetenv(saved)
    flushing = type(saved)(*saved[:7], saved[7] | 0x8040)
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(saved)
