"""ExecuTorch's native runtime: loading a .pte file, and its failures in words."""

import contextlib
import functools
import importlib
import importlib.util
import io
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from edgewise_core.errors import ModelError
from edgewise_core.system.files import check_length
from edgewise_core.workers.process import native_output
from edgewise_et_eval.pte import layout
from edgewise_et_eval.pte.early_end import EarlyEnd, programs

_TYPES = {
    0: torch.uint8,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
}
PLAIN_CACHE = "has_plain_kv_cache"
"""The method by which et-export says that a file's cache is no ring buffer."""
_METADATA = ("get_max_context_len", "get_max_seq_len", "get_bos_id", "get_eos_id", "get_eos_ids")


@functools.cache
def native() -> Any:
    """The bindings, with the LLM and quantised kernels registered.

    The Python modules that upstream loads these through import its whole compiler and torch's,
    which takes several times as long as torch itself.
    """
    if sys.platform == "win32":  # it adds the folder of the DLLs that the bindings need
        importlib.import_module("executorch.extension.pybindings.portable_lib")
    names = [f"executorch.extension.pybindings.{name}" for name in ("_C", "_portable_lib")]
    bindings = importlib.import_module(next(filter(importlib.util.find_spec, names)))
    root = Path(str(bindings.__file__)).parents[2]
    for pattern in (
        "extension/llm/custom_ops/*custom_ops_aot_lib.*",
        "kernels/quantized/*quantized_ops_aot_lib.*",
    ):
        for library in root.glob(pattern):
            torch.ops.load_library(library)
    return bindings


@contextlib.contextmanager
def native_log() -> Iterator[list[str]]:
    """Take what native code writes to stderr; the list holds its lines after the block."""
    # The bindings send some of it through sys.stderr.
    with native_output(2) as lines, contextlib.redirect_stderr(io.StringIO()) as text:
        try:
            yield lines
        finally:
            lines += text.getvalue().splitlines()


def check_header(path: Path, kind: str) -> None:
    """Refuse a file of another kind, or one shorter than its header says."""
    with path.open("rb") as file:
        head = file.read(48).ljust(48, b"\0")
    if head[4:6] != {".pte": b"ET", ".ptd": b"FT"}[kind]:
        raise ModelError(
            f"{path} is not an ExecuTorch {kind} file: it lacks the header. Name the file that "
            "the export wrote; if this one came from Git, fetch it with Git LFS."
        )
    magic, length, *sizes = struct.unpack_from("<4sI4Q", head, 8)
    if magic == b"FH01":
        expected = sizes[2] + sizes[3]
    elif magic == b"eh00":
        expected = max(sizes[0], sizes[1] + sizes[2] if length >= 32 else 0)
    else:
        expected = 0
    check_length(path, max(expected, len(head)))


class PteFile:
    """A loaded .pte file. Each process may hold one, since the thread pool is global."""

    _module: Any

    def __init__(self, path: Path, data: Path | None = None, threads: int = 1) -> None:
        self.path, self._data, self._threads = path, data, 0
        check_header(path, ".pte")
        if data:
            check_header(data, ".ptd")
        bindings = native()
        with self._in_words():
            # The module loader verifies nothing, and segfaults on damage.
            level = bindings.Verification.InternalConsistency
            bindings._load_program(str(path), program_verification=level)
        self.set_threads(threads)
        with self._in_words():
            self.methods = sorted(self._module.method_names())
            self.metadata = {
                name: _integers(self._module.run_method(name, []))
                for name in (*_METADATA, PLAIN_CACHE)
                if name in self.methods
            }

    @property
    def context_length(self) -> int | None:
        # optimum-executorch has the second only, and means the size of the cache by it.
        stated = self.metadata.get("get_max_context_len") or self.metadata.get("get_max_seq_len")
        return stated[0] if stated else None

    @functools.cached_property
    def quantised(self) -> bool:
        """Whether the program names XNNPACK's scales, or an operator on quantised weights."""
        with self.path.open("rb") as file:
            magic, _, size = struct.unpack("<8x4sIQ", file.read(24))
            program = file.read(size if magic == b"eh00" else -1)
        return (
            bool(re.search(rb"scale_[0-9a-f]{64}", program)) or b"quantized_decomposed" in program
        )

    def set_threads(self, count: int) -> None:
        if count == self._threads:
            return
        self._threads = count
        self._module = None  # its delegates point to the pool
        with native_log():
            native()._unsafe_reset_threadpool(count)
        torch.set_num_threads(1)  # the kernels' BLAS calls are already inside the pool
        self.reload()

    def reload(self) -> None:
        # Unlike those of a runtime.Program, this module's methods do not share their memory.
        self._module = None
        self._others = programs(self.path)
        with self._in_words():
            data = str(self._data) if self._data else None
            self._module = native()._load_for_executorch(str(self.path), data_path=data)

    def early_end(self, method: str) -> EarlyEnd | None:
        """Valid until the next `reload`. Ask once, before anything else maps the file."""
        self.load_method(method)  # or the first short call would prepare too few steps
        own = programs(self.path) - self._others
        if len(own) != 1 or (ending := layout.ending(self.path, method)) is None:
            return None
        return EarlyEnd.within(own.pop(), self.path, ending)

    def inputs(self, method: str) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The largest shape and the type of each input."""
        with self._in_words():
            meta = self._module.method_meta(method)
            tensors = map(meta.input_tensor_meta, range(meta.num_inputs()))
            return [(tuple(t.sizes()), _TYPES.get(t.dtype(), torch.bool)) for t in tensors]

    def output_shape(self, method: str) -> tuple[int, ...]:
        with self._in_words():
            return tuple(self._module.method_meta(method).output_tensor_meta(0).sizes())

    def load_method(self, method: str) -> None:
        # The bindings load a method at its first call, even at one that they then refuse.
        with native_log(), contextlib.suppress(RuntimeError):
            self._module.run_method(method, [torch.zeros(0)] * 9)

    def run(self, method: str, *inputs: torch.Tensor) -> torch.Tensor:
        """The first output, which is valid until the method's next call."""
        try:
            return self._module.run_method(method, inputs, clone_outputs=False)[0]
        except RuntimeError:
            # Taking the log costs too much to do on every call, so fail again for the reason.
            with self._in_words():
                self._module.run_method(method, inputs, clone_outputs=False)
                raise

    @contextlib.contextmanager
    def _in_words(self) -> Iterator[None]:
        try:
            with native_log() as lines:
                yield
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            raise ModelError(self._explain(lines, error)) from error

    def _explain(self, lines: list[str], error: Exception) -> str:
        log = "\n".join(lines)
        if missing := re.findall(r"Missing operator: \[\d+\] (\S+)", log):
            return (
                f"{self.path} needs operators that this build of ExecuTorch lacks: "
                f"{', '.join(dict.fromkeys(missing))}. Export without them, or install a build "
                "that has them."
            )
        if backend := re.search(r"Backend (\S+) is not (registered|available)", log):
            return (
                f"{self.path} was lowered to {backend[1]}, which this build of ExecuTorch cannot "
                "run. Evaluate an XNNPACK export, or the model before export with --model."
            )
        if re.search(r"(?i)named.?data|external.?(data|constant)|constant data", log):
            return f"{self.path} keeps its weights in another file. " + (
                f"{self._data} does not hold them: give the .ptd of the same export."
                if self._data
                else "Name that file with --ptd."
            )
        reasons = [re.sub(r"^\[.*?\] *", "", line) for line in lines if line.strip()]
        reason = reasons[0] if reasons else re.sub(r",? *(with )?error:? 0x.*", "", str(error))
        return (
            f"ExecuTorch cannot run {self.path} ({reason.strip('. ')}). The file is damaged, or "
            "is from a newer ExecuTorch: copy or export it again."
        )


def _integers(outputs: list[Any]) -> list[int]:
    return [int(n) for output in outputs for n in torch.as_tensor(output).flatten().tolist()]
