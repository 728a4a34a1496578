"""Joining small ExecuTorch programs into one, with any of them repeated."""

import copy
import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import get_scalar_type

from edgewise_core.errors import ModelError

_ALIGNMENT = 64
_LISTS = (schema.IntList, schema.TensorList, schema.OptionalTensorList)
_KEY = re.compile(rb"(scale_|)([0-9a-f]{64})(?=\0)")


def digest(data: bytes) -> str:
    """XNNPACK names each constant by this."""
    return hashlib.sha256(data).hexdigest()


@dataclasses.dataclass(frozen=True)
class Part:
    file: Any
    """A deserialised program with the method `forward`."""
    keys: Mapping[str, str]
    """The digest of each of its weights."""

    @property
    def plan(self) -> Any:
        return next(plan for plan in self.file.program.execution_plan if plan.name == "forward")

    def blob(self, delegate: Any) -> bytes:
        return bytes(self.file.program.backend_delegate_data[delegate.processed.index].data)

    def linears(self, delegate: Any) -> list[str]:
        """The modules whose weights a delegate holds. Its results come in the same order."""
        names = {key.encode(): name.rpartition(".")[0] for name, key in self.keys.items()}
        found = (names[key] for _, key in _KEY.findall(self.blob(delegate)) if key in names)
        return [*dict.fromkeys(found)]

    def by_digest(self, weights: Mapping[str, bytes]) -> dict[str, bytes]:
        return {self.keys[name]: data for name, data in weights.items()}


Filled = tuple[Part, Mapping[str, bytes]]
"""A part, and contents for its weights by name."""


class Linker:
    """Builds methods from calls of parts.

    A method's calls share one scratch area. What must outlive a call gets its own place after
    it: results, and named mutable buffers such as a KV cache.
    """

    def __init__(self) -> None:
        self._methods: list[Any] = []
        self._named = NamedDataStore()
        self._constants = [schema.Buffer(b"")]  # index 0 means "not a constant"
        self._blobs: list[Any] = []
        self._constant_index: dict[bytes, int] = {}

    def begin(self, *parts: Part) -> None:
        """Start a method that calls these parts."""
        self._size = max(part.plan.non_const_buffer_sizes[1] for part in parts)
        self._places: dict[object, int] = {}
        self._values: list[Any] = []
        self._operators: list[Any] = []
        self._delegates: list[Any] = []
        self._instructions: list[Any] = []

    def inputs_of(self, part: Part) -> list[int]:
        """New values like the inputs of `part`, to be those of the method."""
        plan = part.plan
        self._values += [plan.values[index] for index in plan.inputs]
        return list(range(len(self._values) - len(plan.inputs), len(self._values)))

    def call(
        self,
        part: Part,
        arguments: Sequence[int],
        weights: Mapping[str, bytes] | None = None,
        *,
        at: object = None,
        instead: Mapping[tuple[str, ...], Filled] | None = None,
    ) -> list[int]:
        """Append a call, and return the indices of its results.

        `weights` replaces all of the part's, but for the linear layers that `instead` names.
        Quantised ones with the same input are a delegate, so a `Linears` part's can take its place.
        Calls with equal `at` put their results in the same place; with None they stay in the
        scratch area.
        """
        plan, contents = part.plan, part.by_digest(weights or {})
        others = {frozenset(names): (names, *other) for names, other in (instead or {}).items()}
        left = set(part.keys.values() if weights else ())
        moved = dict(zip(plan.inputs, arguments, strict=True))
        own = [index for index in range(len(plan.values)) if index not in moved]
        moved |= {index: len(self._values) + n for n, index in enumerate(own)}
        moved[-1] = -1  # None, in a list of optional tensors

        for index in own:
            value = copy.deepcopy(plan.values[index].val)
            if isinstance(value, _LISTS):
                value.items = [moved[item] for item in value.items]
            elif isinstance(value, schema.Tensor) and value.data_buffer_idx:
                value.data_buffer_idx = self._constant(part, value, contents, left)
            elif index in plan.outputs and at is not None:
                self._place(value, (at, index))
            elif _is_state(value):
                self._place(value, moved[index])
                value.extra_tensor_info = None
            self._values.append(schema.EValue(value))

        for instruction in plan.chains[0].instructions:
            call = instruction.instr_args
            args = [moved[index] for index in call.args]
            if isinstance(call, schema.DelegateCall):
                delegate = plan.delegates[call.delegate_index]
                held = part.linears(delegate)
                if frozenset(held) in others and len(args) == 1 + len(held):
                    names, other, its_weights = others[frozenset(held)]
                    left -= {k for name, k in part.keys.items() if name.startswith(names)}
                    left |= set(other.keys.values())
                    (delegate,) = other.plan.delegates
                    args[1:] = [
                        args[1 + held.index(names[int(n)])] for n in other.linears(delegate)
                    ]
                    self._delegate(other, delegate, other.by_digest(its_weights), left)
                else:
                    self._delegate(part, delegate, contents, left)
                call = schema.DelegateCall(len(self._delegates) - 1, args)
            else:
                operator = plan.operators[call.op_index]
                if operator not in self._operators:
                    self._operators.append(operator)
                call = schema.KernelCall(self._operators.index(operator), args)
            self._instructions.append(schema.Instruction(call))

        if left:
            raise ModelError(
                "This version of ExecuTorch stores weights in a form that et-export does not "
                "know. Install a version that Edgewise supports."
            )
        return [moved[index] for index in plan.outputs]

    def end(
        self, name: str, inputs: list[int], outputs: list[int], like: tuple[Part, Part]
    ) -> None:
        """`like` names a part with as many inputs as the method, and one with as many outputs."""
        first, last = (part.plan.container_meta_type for part in like)
        method = schema.ExecutionPlan(
            name=name,
            container_meta_type=schema.ContainerMetadata(
                first.encoded_inp_str, last.encoded_out_str
            ),
            values=self._values,
            inputs=inputs,
            outputs=outputs,
            chains=[schema.Chain(inputs, outputs, self._instructions, None)],
            operators=self._operators,
            delegates=self._delegates,
            non_const_buffer_sizes=[0, self._size],
        )
        self._methods.append(method)

    def serialise(self, notes: Part) -> Any:
        """The file's bytes, as a Cord, with the constant methods of `notes`."""
        plans = notes.file.program.execution_plan
        program = dataclasses.replace(
            notes.file.program,
            execution_plan=[*self._methods, *(plan for plan in plans if plan is not notes.plan)],
            constant_buffer=self._constants,
            backend_delegate_data=self._blobs,
            segments=[],
        )
        file = PTEFile(program, named_data=self._named.get_named_data_store_output())
        return serialize_pte_binary(file, extract_delegate_segments=True)

    def _place(self, tensor: Any, key: object) -> None:
        if key not in self._places:
            self._places[key] = -(-self._size // _ALIGNMENT) * _ALIGNMENT
            self._size = self._places[key] + _byte_count(tensor)
        high, low = divmod(self._places[key], 2**32)
        tensor.allocation_info = dataclasses.replace(
            tensor.allocation_info, memory_offset_low=low, memory_offset_high=high
        )

    def _constant(
        self, part: Part, tensor: Any, weights: Mapping[str, bytes], left: set[str]
    ) -> int:
        stored = part.file.program.constant_buffer[tensor.data_buffer_idx].storage
        data = stored[: _byte_count(tensor)]  # less its padding
        if weights and (key := digest(data)) in weights:
            data = weights[key]
            left.discard(key)
        if data not in self._constant_index:
            self._constant_index[data] = len(self._constants)
            self._constants.append(schema.Buffer(data))
        return self._constant_index[data]

    def _delegate(
        self, part: Part, delegate: Any, weights: Mapping[str, bytes], left: set[str]
    ) -> None:
        named = part.file.named_data

        def swap(match: re.Match[bytes]) -> bytes:
            prefix, key = match[1].decode(), match[2].decode()
            data = named.buffers[named.pte_data[prefix + key].buffer_index]
            if key in weights:
                left.discard(key)
                data, key = weights[key], digest(weights[key])
            self._named.add_named_data(prefix + key, data, _ALIGNMENT)
            return (prefix + key).encode()

        # A key's length never changes, so the delegate's flatbuffer can be edited in place.
        blob = _KEY.sub(swap, part.blob(delegate))
        place = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(self._blobs))
        self._blobs.append(schema.BackendDelegateInlineData(blob))
        self._delegates.append(dataclasses.replace(delegate, processed=place))


def _byte_count(tensor: Any) -> int:
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def _is_state(value: Any) -> bool:
    info = getattr(value, "extra_tensor_info", None)
    return bool(info and info.fully_qualified_name and value.allocation_info)
