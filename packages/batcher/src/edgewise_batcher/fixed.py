"""Continuous batching for a model that is compiled to one shape and keeps no cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from edgewise_core.errors import UsageError, require
from edgewise_core.generation.inputs import as_array, id_row, id_set, token_ids, whole_number
from edgewise_core.generation.scheduler import run
from edgewise_core.generation.sequence import Job, Request


def batch_inference(
    dataset: Iterable[Any],
    next_token_fn: Callable[..., Any],
    sequence_length: int,
    eos_token_id: int | Iterable[int] | None,
    pad_token_id: int = 0,
    output_length: int | None = None,
    micro_batch_size: int = 1,
    *,
    decoder_start_token_id: int | None = None,
    truncate: bool = False,
    details: bool = False,
) -> list[Any]:
    """Decode each `(ids, mask)` or `ids` of `dataset` with an encoder-decoder model.

    `next_token_fn(enc_ids, enc_mask, dec_ids, dec_mask, lens)` gets int64 ids and float16 masks
    [micro_batch_size, sequence_length] and int64 `lens` [micro_batch_size], and returns the token
    after position `lens - 1` of each row. Returns int64 tensors of the new tokens, EOS included,
    in input order, or with `details` a `Result` for each.
    """
    rows = _Rows(micro_batch_size, sequence_length, pad_token_id, output_length, eos_token_id)
    start = rows.pad if decoder_start_token_id is None else decoder_start_token_id
    start = whole_number("decoder_start_token_id", start, 0)
    source, source_mask = np.empty_like(rows.ids), np.empty_like(rows.mask)
    width = rows.width

    def requests() -> Iterator[Request]:
        for index, item in enumerate(dataset):
            ids, mask = _split(item, index)
            if mask is None:
                # Bare ids may come padded. A pad id that is also EOS may be the text's own.
                mask = np.ones(len(ids), np.float16)
                if ids[-1] == rows.pad and rows.pad not in rows.stop_ids:
                    mask[np.flatnonzero(ids != rows.pad).max(initial=0) + 1 :] = 0
            if len(ids) > width:
                ids = ids[mask != 0]
                if len(ids) > width:
                    _refuse_unless(truncate, index, len(ids), width)
                    last = ids[-1] if ids[-1] in rows.stop_ids else ids[width - 1]
                    ids = np.append(ids[: width - 1], last)
                mask = 1
            yield Request((ids, mask), rows.budget(1), stop_ids=rows.stop_ids)

    def load(slot: int, prompt: Any) -> None:
        ids, mask = prompt
        size = len(ids)
        if size < width:
            source[slot], source_mask[slot] = rows.pad, 0
        source[slot, :size], source_mask[slot, :size] = ids, mask
        rows.put(slot, start, 1)

    buffers = source, source_mask, rows.ids, rows.mask, rows.lens
    return rows.drive(requests(), next_token_fn, buffers, load, ([rows.pad], 1), details)


def batch_inference_causal(
    dataset: Iterable[Any],
    next_token_fn: Callable[..., Any],
    sequence_length: int,
    eos_token_id: int | Iterable[int] | None,
    pad_token_id: int = 0,
    output_length: int | None = None,
    micro_batch_size: int = 1,
    *,
    truncate: bool = False,
    details: bool = False,
) -> list[Any]:
    """`batch_inference` for a decoder-only model: `next_token_fn(ids, lens)`, right-padded."""
    rows = _Rows(micro_batch_size, sequence_length, pad_token_id, output_length, eos_token_id)
    room = rows.width - 1

    def requests() -> Iterator[Request]:
        for index, item in enumerate(dataset):
            ids, mask = _split(item, index)
            if mask is not None:
                ids = ids[mask != 0]
            if len(ids) > room:
                _refuse_unless(truncate, index, len(ids), room)
                ids = ids[-max(1, rows.width - (output_length or 1)) :]
            yield Request(ids, rows.budget(len(ids)), stop_ids=rows.stop_ids)

    def load(slot: int, ids: Any) -> None:
        rows.put(slot, ids, len(ids))

    return rows.drive(requests(), next_token_fn, (rows.ids, rows.lens), load, [rows.pad], details)


class _Rows:
    """The decoder's buffers. NumPy writes them, at a tenth of the cost of a torch call."""

    def __init__(self, slots: int, width: int, pad: int, most: int | None, eos: Any) -> None:
        self.slots = whole_number("micro_batch_size", slots, 1)
        self.width = whole_number("sequence_length", width, 2)
        self.pad = whole_number("pad_token_id", pad, 0)
        self.most = self.width if most is None else whole_number("output_length", most, 0)
        self.stop_ids = id_set("eos_token_id", eos)
        self.ids = np.empty((self.slots, self.width), np.int64)
        self.mask = np.empty((self.slots, self.width), np.float16)
        self.lens = np.empty(self.slots, np.int64)

    def budget(self, taken: int) -> int:
        return min(self.most, self.width - taken)

    def put(self, slot: int, ids: Any, size: int) -> None:
        self.ids[slot], self.mask[slot] = self.pad, 0
        self.ids[slot, :size], self.mask[slot, :size], self.lens[slot] = ids, 1, size

    def drive(
        self,
        requests: Iterable[Request],
        model: Callable[..., Any],
        buffers: Iterable[Any],
        load: Callable[[int, Any], None],
        idle: Any,
        details: bool,
    ) -> list[Any]:
        """Run the scheduler. `load(slot, prompt)` fills a row; unused rows get `idle`."""
        require("torch", package="batcher", extra="torch")
        import torch

        tensors = [torch.from_numpy(buffer) for buffer in buffers]
        slots, lens = self.slots, self.lens
        ids, mask = self.ids.reshape(-1), self.mask.reshape(-1)
        live = np.arange(slots)
        offsets = live * self.width
        advance = np.ones(slots, np.int64)

        def step(jobs: list[Job], new: list[Job]) -> Any:
            nonlocal live
            for job in new:
                load(job.slot, job.prompt)
            if len(jobs) < len(live):
                live = np.array([job.slot for job in jobs])
                was_live = advance.copy()
                advance[:], advance[live] = 0, 1
                for slot in np.flatnonzero(was_live != advance).tolist():
                    load(slot, idle)
            tokens = token_ids(as_array(model(*tensors)), slots)
            cells = offsets + lens
            if len(live) < slots:
                cells, tokens = cells[live], tokens[live]
            ids[cells], mask[cells] = tokens, 1
            np.add(lens, advance, lens)
            return tokens.tolist()

        results = run(step, requests, slots=slots)
        if details:
            return results
        return [torch.from_numpy(np.array(result.tokens, np.int64)) for result in results]


def _split(item: Any, index: int) -> tuple[Any, Any]:
    """An item's ids, and its mask or None."""
    mask = None
    if (
        isinstance(item, tuple | list)
        and len(item) == 2
        and getattr(item[0], "ndim", isinstance(item[0], tuple | list))
    ):
        item, mask = item
    elif isinstance(item, Mapping) and "input_ids" in item:
        item, mask = item["input_ids"], item.get("attention_mask")
    ids = id_row(item, "Item", index)
    if mask is None:
        return ids, None
    mask = as_array(mask).ravel()
    if len(mask) != len(ids) or not (mask[0] or mask.any()):
        raise UsageError(
            f"Item {index} has {len(ids)} ids and a mask of {len(mask)} with "
            f"{np.count_nonzero(mask)} set. It needs an entry for each id, and at least one 1."
        )
    return ids, mask


def _refuse_unless(truncate: bool, index: int, size: int, room: int) -> None:
    if not truncate:
        raise UsageError(
            f"Item {index} has {size} tokens, and sequence_length leaves room for {room}. "
            "Shorten it, raise sequence_length, or pass truncate=True."
        )
