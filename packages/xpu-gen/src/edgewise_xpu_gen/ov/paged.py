"""A converted folder on OpenVINO, with a paged cache that any number of sequences share."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from edgewise_core.engine import Logits, Segment
from edgewise_xpu_gen.ov import graph, runtime
from edgewise_xpu_gen.ov.runtime import ov
from edgewise_xpu_gen.slots import MAX_TOKENS
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from edgewise_xpu_gen.weights.layout import pieces

_PADDING_SLOT = -1
_WARM_ROWS = 64


class PagedRunner:
    def __init__(self, model: ConvertedFolder, setup: runtime.Setup) -> None:
        device = setup.device
        self.padded = False
        with runtime.explained("load the model"):
            network, self._ropes = graph.build(model, setup.threads, for_gpu=device != "CPU")
            self.compiled = runtime.compile_model(network, setup)
            self._request = self.compiled.create_infer_request()
        self._context = None if device == "CPU" else runtime.core().get_default_context(device)
        # Tokens in a block of the cache. Each plugin fixes its own.
        self._block = 32 if device == "CPU" else 16
        self._caches: dict[str, Any] = {}
        self._blocks: dict[int, list[int]] = {}
        self._free: list[int] = []
        if device != "CPU":
            self.pad_and_warm()

    def pad_and_warm(self) -> None:
        """An Arc compiles kernels for seconds at each new number of tokens. So from now on every
        pass has a power of two, and each of those runs here, where nothing is being timed."""
        self.padded = True
        for size in (2**power for power in range(MAX_TOKENS.bit_length())):
            self.run([Segment(_PADDING_SLOT, [0] * size, 0, min(size, _WARM_ROWS))])
        step = Segment(_PADDING_SLOT, [0], 1, 1)
        self.run([step])
        self.run([step, Segment(_PADDING_SLOT - 1, [0] * 3, 0, 1)])

    def run(self, segments: Sequence[Segment], far: Container[int] = ()) -> Logits:
        ids: list[int] = []
        positions: list[int] = []
        are_far: list[bool] = []
        wanted: list[int] = []
        blocks: list[int] = []
        begins, block_begins = [0], [0]
        if self.padded:
            segments = [*segments, *_padding(segments)]
        with runtime.explained("run the model"):
            for slot, tokens, start, rows in segments:
                ids += tokens
                positions += range(start, start + len(tokens))
                are_far += [slot in far] * len(tokens)
                wanted += range(len(ids) - rows, len(ids))
                blocks += self._reserve(slot, start + len(tokens))
                begins.append(len(ids))
                block_begins.append(len(blocks))
            spare = _short_of_power(len(wanted)) if self.padded else not wanted
            inputs: dict[str, Any] = {
                "input_ids": np.array(ids, np.int64),
                "position_ids": np.array(positions, np.int64),
                "wanted": np.array(wanted + [0] * spare, np.int64),
                "past_lens": np.array([segment.start for segment in segments], np.int32),
                "subsequence_begins": np.array(begins, np.int32),
                "block_indices": np.array(blocks, np.int32),
                "block_indices_begins": np.array(block_begins, np.int32),
                "max_context_len": np.array(max(positions) + 1, np.int32),
            }
            for index, rope in enumerate(self._ropes):
                for name, table in zip(("cos", "sin"), rope.table(positions, are_far), strict=True):
                    inputs[f"{name}.{index}"] = np.concatenate([table, table], 1)[:, None, None]
            # This returns when the device has finished and the logits are on the host.
            output = self._request.infer(inputs, share_inputs=True, share_outputs=True)
        logits: Logits = output[0][0, : len(wanted)]
        return logits

    def _reserve(self, slot: int, length: int) -> list[int]:
        blocks, count = self._blocks.setdefault(slot, []), pieces(length, self._block)
        self._free += blocks[count:]
        del blocks[count:]
        while len(blocks) < count:
            if not self._free:
                self._grow()
            blocks.append(self._free.pop())
        return blocks

    def _grow(self) -> None:
        old_count = sum(map(len, self._blocks.values()))
        count = old_count + max(old_count // 2, 16)
        for port in self.compiled.inputs:
            name = port.any_name
            if name.startswith(("key_cache.", "value_cache.")):
                shape = ov.Shape([count, *(n.get_length() for n in list(port.partial_shape)[1:])])
                old = self._caches.get(name)
                if self._context is None:
                    new = ov.Tensor(port.element_type, shape)
                    new.data[old_count:] = 0
                    if old is not None:
                        new.data[:old_count] = old.data
                else:
                    new = self._context.create_tensor(port.element_type, shape, {})
                    if old is not None:
                        corners = (
                            ov.Coordinate([0] * len(shape)),
                            ov.Coordinate(list(old.get_shape())),
                        )
                        ov.RemoteTensor(new, *corners).copy_from(old)
                self._request.set_tensor(name, new)
                self._caches[name] = new
        self._free += reversed(range(old_count, count))


def _short_of_power(count: int) -> int:
    return (1 << max(0, count - 1).bit_length()) - count


def _padding(segments: Sequence[Segment]) -> list[Segment]:
    count = sum(len(segment.tokens) for segment in segments)
    missing = _short_of_power(count)
    if count == len(segments):  # steps stay among steps, which have kernels of their own
        return [Segment(_PADDING_SLOT, [0], 1, 0)] * missing
    return [Segment(_PADDING_SLOT, [0] * missing, 0, 0)] if missing else []
