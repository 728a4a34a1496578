"""A converted folder on OpenVINO, with a paged cache that any number of sequences share."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from edgewise_core.engine import Logits, Segment
from edgewise_xpu_gen.ov import graph, runtime
from edgewise_xpu_gen.ov.runtime import ov
from edgewise_xpu_gen.pages import Pages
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
        self._ports = {
            port.any_name: (
                port.element_type,
                [n.get_length() for n in list(port.partial_shape)[1:]],
            )
            for port in self.compiled.inputs
            if port.any_name.startswith(("key_cache.", "value_cache."))
        }
        self._caches: dict[str, Any] = {}
        self._count = 0
        # Tokens in a block of the cache. Each plugin fixes its own.
        block = 32 if device == "CPU" else 16
        self.pages = Pages(block, self._grow, self._copy)
        sizes = (kind.size * math.prod(shape) for kind, shape in self._ports.values())
        self.token_bytes = pieces(sum(sizes), block)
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
                blocks += self.pages.reserve(slot, start, start + len(tokens))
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

    def _grow(self) -> Iterable[int]:
        held = self._count
        count = held + max(held // 2, 16)
        for name, (kind, block) in self._ports.items():
            shape = ov.Shape([count, *block])
            if self._context is None:
                new = ov.Tensor(kind, shape)
                new.data[held:] = 0
            else:
                new = self._context.create_tensor(kind, shape, {})
            if held:
                self._blocks(new, 0, held).copy_from(self._blocks(self._caches[name], 0, held))
            self._request.set_tensor(name, new)
            self._caches[name] = new
        self._count = count
        return reversed(range(held, count))

    def _copy(self, source: int, target: int) -> None:
        for cache in self._caches.values():
            self._blocks(cache, target, 1).copy_from(self._blocks(cache, source, 1))

    def _blocks(self, cache: Any, first: int, count: int) -> Any:
        """A view of some blocks of a cache."""
        _, *block = cache.get_shape()
        corners = [first, *[0] * len(block)], [first + count, *block]
        view = ov.Tensor if self._context is None else ov.RemoteTensor
        return view(cache, *map(ov.Coordinate, corners))


def _short_of_power(count: int) -> int:
    return (1 << max(0, count - 1).bit_length()) - count


def _padding(segments: Sequence[Segment]) -> list[Segment]:
    count = sum(len(segment.tokens) for segment in segments)
    missing = _short_of_power(count)
    if count == len(segments):  # steps stay among steps, which have kernels of their own
        return [Segment(_PADDING_SLOT, [0], 1, 0)] * missing
    return [Segment(_PADDING_SLOT, [0] * missing, 0, 0)] if missing else []
