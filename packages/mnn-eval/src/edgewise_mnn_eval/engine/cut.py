"""The graph cut at its Attention ops, so that attention can be over many sequences' caches.

MNN's own cache holds one sequence. Everything but attention still runs in MNN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import MNN.expr
import numpy as np
from numpy.typing import NDArray

from edgewise_core.attention import Pass, SlotCache
from edgewise_core.engine import Logits, Segment
from edgewise_mnn_eval.engine import tree as trees
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.graph import stretches

Attend = Callable[[list[Any]], Any]
"""From an Attention op's inputs to its output."""
# Float32 sums in another order differ by 1e-6 of the largest value, and 8-bit keys by 1e-3 or more.
_ROUNDING = 1e-4


class CutGraph:
    """A second copy of the model, for trees and for many sequences at once.

    Raises ValueError for a graph of another form.
    """

    def __init__(self, folder: ModelFolder, embeddings: Embeddings, threads: int) -> None:
        self._output: Any = None  # first, so that it is freed before its module
        self._embeddings = embeddings
        self._parts = stretches(folder.file("llm_model"))
        for inputs, outputs in self._parts[1::2]:
            if inputs[3:] != ["attention_mask"] or len(outputs) != 1:
                raise ValueError
        self._last_use = {name: n for n, part in enumerate(self._parts) for name in part.inputs}
        self._runtime = trees.runtime_manager(folder, threads)
        self._modules = [trees.load_module(folder, self._runtime, *one) for one in self._parts[::2]]
        # A module keeps its buffers, so one serves all layers. `causal` shows whether it can.
        self._attention = trees.load_module(folder, self._runtime, *self._parts[1])
        self._packed = False
        """Whether it gives its output in MNN's layout for matrices."""
        self.slots = SlotCache()

    def causal(self, tokens: Sequence[int]) -> Logits:
        """All rows of a plain sequence."""
        every = range(len(tokens))
        return self._run(tokens, trees.CAUSAL, every, every, self._native)

    def tree(self, tokens: Sequence[int], parents: Sequence[int], rows: Sequence[int]) -> Logits:
        """With MNN's own attention, and so with the bits of the whole graph."""
        every, first = range(len(tokens)), len(tokens) - len(rows)
        with trees.flush_denormals():
            return self._run(*trees.wanted_last(tokens, parents, rows), every, self._native, first)

    def many(self, segments: Sequence[Segment]) -> Logits:
        """It needs `attends_alike` to have run."""
        run = self.slots.begin(segments)

        def attend(inputs: list[Any]) -> Any:
            mixed = _attend(run, inputs)
            if self._packed:
                return MNN.expr.convert(trees.constant(mixed[..., None, None]), MNN.expr.NC4HW4)
            return trees.constant(mixed[None])

        with trees.flush_denormals():
            return self._run(run.tokens, trees.CAUSAL, run.positions, run.rows, attend)

    def attends_alike(self, tokens: Sequence[int]) -> bool:
        """Whether our attention gives what MNN's does, in every layer and on the same input.

        Logits could not tell: int8 activations make much of a difference in the last bit.
        """
        run, verdicts = self.slots.begin([Segment(0, tokens, 0, 0)]), []

        def both(inputs: list[Any]) -> Any:
            output = self._native(inputs)
            self._packed = output.data_format == MNN.expr.NC4HW4
            theirs, ours = _read(output), _attend(run, inputs)
            shape = (*ours.shape, 1, 1) if self._packed else (1, *ours.shape)
            error = np.abs(theirs.reshape(ours.shape) - ours).max()
            verdicts.append(theirs.shape == shape and error <= _ROUNDING * np.abs(theirs).max())
            return output

        self._run(tokens, trees.CAUSAL, run.positions, [], both)
        return all(verdicts)

    def _native(self, inputs: list[Any]) -> Any:
        (output,) = self._attention.forward(inputs)
        return output

    def _run(
        self,
        tokens: Sequence[int],
        mask: NDArray[Any],
        positions: Sequence[int] | NDArray[Any],
        rows: Sequence[int],
        attend: Attend,
        first: int = 0,
    ) -> Logits:
        """Only `rows` go past the last attention, and those from `first` on get logits."""
        self._output = None
        inputs = trees.graph_inputs(self._embeddings(tokens), mask, np.asarray(positions), first)
        live = dict(zip(trees.INPUTS, inputs, strict=True))
        *body, last = self._parts
        for place, part in enumerate(body):
            inputs = [live[name] for name in part.inputs]
            outputs = [attend(inputs)] if place % 2 else self._modules[place // 2].forward(inputs)
            live = {name: one for name, one in live.items() if self._last_use[name] > place}
            live.update(zip(part.outputs, outputs, strict=True))
        if not len(rows):
            return np.zeros((0, 0), np.float32)
        inputs = [
            live[name] if name == "logits_index" else _take(live[name], len(tokens), rows)
            for name in last.inputs
        ]
        # What `read` returns is borrowed from the variable, so that is kept until the next call.
        (self._output,) = self._modules[-1].forward(inputs)
        logits: Logits = self._output.read().reshape(len(rows) - first, -1)
        return logits


def _read(variable: Any) -> NDArray[np.float32]:
    """It is valid as long as the variable is."""
    if variable.data_format != MNN.expr.NC4HW4:
        return np.asarray(variable.read())
    plain = MNN.expr.convert(variable, MNN.expr.NCHW)
    return np.array(plain.read())


def _attend(run: Pass, inputs: list[Any]) -> NDArray[np.float32]:
    count, width = len(run.positions), inputs[0].shape[-1]
    queries, keys, values = (_read(one).reshape(count, -1, width) for one in inputs[:3])
    mixed: NDArray[np.float32] = run.attend(queries, keys, values, width**-0.5).reshape(count, -1)
    return mixed


def _take(variable: Any, count: int, rows: Sequence[int]) -> Any:
    if len(rows) == count:
        return variable
    array = _read(variable)
    taken = trees.constant(array.take(rows, array.shape.index(count)))
    packed = variable.data_format == MNN.expr.NC4HW4
    return MNN.expr.convert(taken, MNN.expr.NC4HW4) if packed else taken
