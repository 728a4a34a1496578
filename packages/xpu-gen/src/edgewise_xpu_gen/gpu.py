"""Whether an Intel GPU can hold a model, and whether it gives the CPU's answers for it."""

import contextlib
import hashlib
import re
from dataclasses import dataclass

import numpy as np

from edgewise_core.backend import Backend
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Logits
from edgewise_core.errors import EdgewiseError, ModelError, Notify
from edgewise_core.logits import check_row, kl_divergence
from edgewise_core.source.cache_size import cache_values
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import cache_folder, staged
from edgewise_core.system.machine import cores
from edgewise_core.system.memory import in_words
from edgewise_core.workers.process import Process, WorkerDiedError
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.weights.conversion import stamp
from edgewise_xpu_gen.weights.folder import stored_bytes, usual_bits

# The cache grows as it is needed. A model that leaves less room than this is of little use.
CACHED_TOKENS = 4096
# Other kernels for the same weights stay below a tenth of this, and garbage is far above it.
MAX_KL = 0.3
_TEXT = (
    "The river rises in the hills north of the town. In spring, when the snow melts, it is twice "
    "as wide as in autumn, and the old bridge has to be closed for a week or two."
)
_EXPERT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


class UnfitError(ModelError):
    """The message is a clause: why this GPU should not run this model."""


@dataclass(frozen=True)
class Gpu:
    name: str
    """With the version of the library that drives it."""
    memory: int
    matrix_units: bool
    """Without them, OpenVINO expands all experts to float16, and runs them all for each token."""


def check_experts(gpu: Gpu, model: Checkpoint) -> None:
    if not gpu.matrix_units and any(map(model.text_config.get, _EXPERT_KEYS)):
        raise UnfitError("it has no matrix units, so it would expand and run every expert")


def converted_need(gpu: Gpu, inventory: Inventory, bits: int, size: int, context: int) -> int:
    """The bytes that the GPU holds for a converted folder of `size` bytes."""
    for weight in (inventory.weights[name] for name in inventory.routed):
        values, own = weight.rows * (weight.columns or 0), usual_bits(weight, bits)
        # With matrix units, each group of 32 gets a zero point.
        size += values * own // 256 if gpu.matrix_units else 2 * values - stored_bytes(weight, own)
    return size + 2 * inventory.cached_values * min(context, CACHED_TOKENS)


def exported_need(gpu: Gpu, model: Checkpoint, size: int) -> int:
    """An estimate, from the usual keys of a config."""

    def first(*keys: str) -> int:
        return next((n for key in keys if type(n := model.text_config.get(key)) is int), 0)

    if not gpu.matrix_units:
        layers = first("num_hidden_layers") - first("first_k_dense_replace")
        expert = 3 * first("hidden_size") * first("moe_intermediate_size", "intermediate_size")
        # Each value takes two bytes, in place of at least half a byte in the file.
        size += 3 * layers * first(*_EXPERT_KEYS) * expert // 2
    tokens = min(model.context_length or CACHED_TOKENS, CACHED_TOKENS)
    return size + 2 * cache_values(model.text_config) * tokens


def check_room(gpu: Gpu, needed: int) -> None:
    if needed > gpu.memory:
        raise UnfitError(
            f"the model and its cache need {in_words(needed)} of memory there, and it "
            f"has {in_words(gpu.memory)}"
        )


def check_answers(on_gpu: Backend, on_cpu: Backend, key: str, notify: Notify, retry: bool) -> None:
    """Compare a few rows, once for each model and `key`; with `retry`, again after a failure."""
    name = hashlib.sha256((stamp(on_gpu.files()) + key).encode()).hexdigest()[:32]
    note, outcome = cache_folder("openvino") / "trials" / name, None
    with contextlib.suppress(OSError, ValueError):
        outcome = note.read_text(encoding="utf-8")
    if outcome != "passed" and (retry or not outcome):
        notify("Comparing the GPU's answers with the CPU's, once for this model.")
        outcome = _trial(on_gpu, on_cpu)
        with contextlib.suppress(OSError), staged(note) as path:
            path.write_text(outcome, encoding="utf-8")
    if outcome != "passed":
        raise UnfitError(outcome)


def _trial(on_gpu: Backend, on_cpu: Backend) -> str:
    try:
        got = _in_worker(on_gpu)
    except WorkerDiedError as death:
        return f"the process that tried it {death}"
    except EdgewiseError as error:
        # Only the cause, which ends in any parentheses. The advice would blame the model's files.
        cause = re.split(r"\. (?!.*\))", str(error))[0]
        return f"it failed: {cause.rstrip('.')}"
    try:
        for row in got:
            check_row(row)
    except ModelError:
        return "it gave NaN, infinite or absurdly large logits"
    try:
        expected = _in_worker(on_cpu)
    except WorkerDiedError as death:
        raise EdgewiseError(f"The process that ran the model on the CPU {death}.") from None
    # The steps apart, since they run on other kernels than the prompt.
    kl = kl_divergence(expected, got)
    if not (worst := max(kl[:-4].mean(), kl[-4:].mean())) < MAX_KL:
        return f"its answers differ from the CPU's (KL {worst:.2g})"
    return "passed"


def _in_worker(backend: Backend) -> Logits:
    """A GPU's driver may crash its process. The two copies are never in memory together."""
    with contextlib.closing(Process(cores())) as worker:
        return worker.call(_rows, backend, cores())


def _rows(backend: Backend, threads: int) -> Logits:
    model = backend.load(threads)
    tokens = model.tokenizer.encode(_TEXT)[: min(40, model.engine.facts.context_length or 40)]
    cursor, prompt = Cursor(model.engine), len(tokens) - 4
    rows = [block.copy() for block in cursor.feed(tokens[:prompt], 0, prompt // 2)]
    rows += [cursor.last_row([tokens[at]], at)[None].copy() for at in range(prompt, len(tokens))]
    return np.concatenate(rows)
