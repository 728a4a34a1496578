"""Running a program: every thread makes one call for a whole forward pass.

A stage is cut into tasks. Each thread takes those of its own share, then helps with the others',
and waits until all are done. So no thread is needed: one that starts late finds the work finished.
"""

import numpy as np
from numpy.typing import NDArray

from edgewise_xpu_gen.native import attention, experts, kernels, latent, simd
from edgewise_xpu_gen.native import instructions as kinds
from edgewise_xpu_gen.native.instructions import Record
from edgewise_xpu_gen.native.jit import entry, kernel
from edgewise_xpu_gen.native.simd import ints

# What a waiting thread reads ahead of its next weights, and how long it spins before it gives way.
_IDLE_BYTES = 2**17
_SPINS = 2000


@kernel
def _row(op: Record, run: Record, row: int, scratch: int) -> None:
    x, y, out = op.x + row * op.x_stride, op.y + row * op.y_stride, op.out + row * op.out_stride
    if op.kind == kinds.QUANTISE:
        kernels.quantise(op, x, out)
    elif op.kind == kinds.ADD:
        kernels.add(op, x, y, out)
    elif op.kind == kinds.NORM:
        kernels.norm(op, x, out)
    elif op.kind == kinds.SWIGLU:
        kernels.swiglu(op, x, y, out)
    elif op.kind == kinds.REMEMBER and op.latent:
        latent.remember(op, run, row, scratch)
    elif op.kind == kinds.REMEMBER:
        attention.remember(op, run, row, scratch)
    elif op.kind == kinds.MERGE:
        attention.merge(op, run, row, out, scratch)
    elif op.kind == kinds.SCATTER:
        experts.scatter(op, row, x)
    elif op.kind == kinds.COMBINE:
        experts.combine(op, row, y, out)
    elif op.kind == kinds.SCALE:
        kernels.scale(op, x, out)
    elif op.kind == kinds.EMBED:
        kernels.embed(op, ints(run.tokens)[row], out)
    elif op.kind == kinds.PICK:
        kernels.copy(op.width, op.x + ints(run.wanted)[row] * op.x_stride, out)


@kernel
def _chunks(op: Record) -> int:
    count: int = (op.size + op.task_tiles - 1) // op.task_tiles
    return count


@entry
def execute(
    program: NDArray[np.void],
    stages: NDArray[np.void],
    passes: NDArray[np.void],
    counters: NDArray[np.int64],
    thread: int,
    scratch: int,
) -> None:
    """`counters` is [threads + 1, stages] zeros: the tasks taken of each share, and those done.

    A late thread may still be here when the next pass runs, so the number of tasks depends on
    nothing that a pass writes.
    """
    run, threads = passes[0], len(counters) - 1
    finished = due = 0
    for index in range(len(stages)):
        stage = stages[index]
        op = program[stage.first]
        rows = tasks = stage.copies * (run.wanted_rows if stage.wanted else run.rows)
        if op.kind == kinds.LINEAR:
            tasks = _chunks(op) * min(rows, max(op.experts, 1))
        elif op.kind == kinds.ATTEND:
            tasks = run.block_count * op.kv_heads
        elif op.kind == kinds.ROUTE:
            tasks = 1

        due += tasks
        for turn in range(threads):
            owner = (thread + turn) % threads
            taken = counters[owner].ctypes.data + 8 * index
            first, end = tasks * owner // threads, tasks * (owner + 1) // threads
            while first + simd.atomic_load(taken) < end:
                task = first + simd.atomic_add(taken, 1)
                if task >= end:
                    break
                finished += 1
                if op.kind == kinds.LINEAR:
                    weight, first_row, count = op.weight, 0, rows
                    if op.experts:
                        used, task = task // _chunks(op), task % _chunks(op)
                        if used >= ints(op.routing)[0]:
                            continue
                        place = ints(op.routing + 8 + 24 * used)
                        weight += place[0] * op.size * op.tile_bytes
                        first_row, count = place[1], place[2]
                    kernels.linear(op, weight, task, first_row, count, scratch)
                elif op.kind == kinds.ATTEND and op.latent:
                    latent.attend(op, run, task, scratch)
                elif op.kind == kinds.ATTEND:
                    attention.attend(op, run, task, scratch)
                elif op.kind == kinds.ROUTE:
                    experts.route(op, rows, scratch)
                else:
                    for step in range(stage.first, stage.last + 1):
                        _row(program[step], run, task, scratch)

        if stage.joined:
            continue
        done = counters[threads].ctypes.data + 8 * index
        if finished:
            simd.atomic_add(done, finished)
        coming = program[stage.next_linear]
        ahead = coming.weight
        ahead += _chunks(coming) * thread // threads * coming.task_tiles * coming.tile_bytes
        spins = 0
        while simd.atomic_load(done) < due:
            if spins < _IDLE_BYTES // 512:
                for line in range(0, 512, 64):
                    simd.prefetch(ahead + 512 * spins + line)
            elif spins < _SPINS:
                simd.pause()
            else:
                simd.give_way()
            spins += 1
        finished = due = 0
