"""The threads and the cache that a program runs with."""

import threading
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from edgewise_core.engine import Logits, Segment
from edgewise_core.errors import Notify, UsageError
from edgewise_core.system.jit import is_cached
from edgewise_xpu_gen.native.instructions import INSTRUCTION, PAGE, PASS, QUERY_BLOCK, STAGE
from edgewise_xpu_gen.native.machine import execute
from edgewise_xpu_gen.native.program import Program, Rows, Weights, aligned
from edgewise_xpu_gen.native.simd import LANES
from edgewise_xpu_gen.pages import Pages
from edgewise_xpu_gen.slots import MAX_TOKENS
from edgewise_xpu_gen.weights.layout import Bytes, pieces


def compile_kernels(notify: Notify) -> None:
    """Run an empty program, which compiles the kernels or reads them from the cache."""
    if not is_cached(execute):
        notify("Compiling the CPU kernels, once.")
    empty = (np.zeros(size, kind) for size, kind in ((0, INSTRUCTION), (0, STAGE), (1, PASS)))
    program, stages, passes = empty
    execute(program, stages, passes, np.zeros((2, 0), np.int64), 0, 0)


class NativeRunner:
    def __init__(self, weights: Weights, network: Callable[[Program], Rows], threads: int) -> None:
        self._program = Program(weights)
        output = network(self._program)
        self._instructions, self._stages = self._program.finish()
        self._output = output.array()
        self._threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1))
        self._lock = threading.Lock()
        self._memory: dict[int, Bytes] = {}
        """Each page, by its address."""
        self.pages = Pages(PAGE, self._grow, self._copy)
        self.token_bytes = self._program.page_bytes // PAGE
        self._room = self._parts_bytes = self._scratch_bytes = 0
        self._work = aligned(0)

    def run(self, segments: Sequence[Segment], far: Container[int] = ()) -> Logits:
        with self._lock:
            run, arrays = self._describe(segments, far)
            counters = np.zeros((self._threads + 1, len(self._stages)), np.int64)
            scratch = self._room + self._parts_bytes

            def work(thread: int, alive: object = (arrays, self._work)) -> None:
                own = scratch + thread * self._scratch_bytes
                execute(self._instructions, self._stages, run, counters, thread, own)

            helpers = []
            try:
                for thread in range(1, self._threads):
                    helpers.append(self._pool.submit(work, thread))
                work(0)
            except BaseException:
                wait(helpers)  # an interrupt must not leave them running into the next pass
                raise
            return self._output[: run["wanted_rows"][0]]

    def _describe(
        self, segments: Sequence[Segment], far: Container[int]
    ) -> tuple[NDArray[np.void], object]:
        """The record of a pass, and the arrays that it points into."""
        tokens: list[int] = []
        positions: list[int] = []
        are_far: list[bool] = []
        lists: list[int] = []
        wanted: list[int] = []
        blocks: list[int] = []
        pages: list[int] = []
        for slot, new, start, rows in segments:
            end = start + len(new)
            if start < 0 or not 0 <= rows <= len(new):
                raise UsageError(f"Cannot give {rows} rows of {len(new)} from position {start}.")
            cuts = [start, *range((start // QUERY_BLOCK + 1) * QUERY_BLOCK, end, QUERY_BLOCK), end]
            # Page by page, so that a page stays in the processor's cache for all its queries.
            for page in range(pieces(end, PAGE)):
                for first, stop in pairwise(cuts):
                    if stop > first >= page * PAGE:
                        blocks += len(tokens) + first - start, stop - first, page
            tokens += new
            positions += range(start, end)
            are_far += [slot in far] * len(new)
            wanted += range(len(tokens) - rows, len(tokens))
            lists += [len(pages)] * len(new)
            pages += self.pages.reserve(slot, start, end)
        vocab_size = self._program.vocab_size
        if not (0 < len(tokens) <= MAX_TOKENS and 0 <= min(tokens) <= max(tokens) < vocab_size):
            raise UsageError(f"A pass takes 1 to {MAX_TOKENS} token ids below {vocab_size}.")

        columns = tokens, positions, lists, wanted, blocks, pages
        numbers = np.array([number for column in columns for number in column], np.int64)
        at = list(accumulate((8 * len(column) for column in columns), initial=numbers.ctypes.data))
        numbers[2 * len(tokens) : 3 * len(tokens)] = [at[5] + 8 * first for first in lists]
        tables = [part for rope in self._program.ropes for part in rope.table(positions, are_far)]
        turns = np.concatenate([*tables, np.zeros((len(tokens), LANES), np.float32)], axis=1)
        most_pages = max(positions) // PAGE + 1
        self._make_room(len(tokens), most_pages)
        counts = len(tokens), len(wanted), len(blocks) // 3
        record = (*counts, *at[:5], turns.ctypes.data, turns.strides[0], self._room)
        return np.array([record], PASS), (numbers, turns)

    def _grow(self) -> list[int]:
        page = aligned(self._program.page_bytes)
        self._memory[page.ctypes.data] = page
        return [page.ctypes.data]

    def _copy(self, source: int, target: int) -> None:
        self._memory[target][:] = self._memory[source]

    def _make_room(self, rows: int, pages: int) -> None:
        """For attention's parts, and then each thread's scratch."""
        parts = rows * pages * self._program.part_bytes
        scratch = 64 * pieces(max(self._program.scratch_bytes, 4 * (pages + LANES)), 64)
        if parts > self._parts_bytes or scratch > self._scratch_bytes:
            self._work = aligned(2 * parts + self._threads * scratch)
            self._room, self._parts_bytes, self._scratch_bytes = (
                self._work.ctypes.data,
                2 * parts,
                scratch,
            )
