"""Joining the methods of an ExecuTorch program into larger ones, with any of them repeated."""

import copy
import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import (
    PTEFile,
    deserialize_pte_binary,
    serialize_pte_binary,
)
from executorch.exir.tensor import get_scalar_type

from edgewise_core.errors import ModelError

_ALIGNMENT = 64
_LISTS = (schema.IntList, schema.TensorList, schema.OptionalTensorList)


def digest(data: bytes) -> str:
    """XNNPACK names each constant by this."""
    return hashlib.sha256(data).hexdigest()


class Linker:
    """Builds methods from calls of the parts, which are methods of a serialised program.

    A method's calls share one scratch area. What must outlive a call gets its own place after
    it: results, and named mutable buffers such as a KV cache.
    """

    def __init__(self, pte: bytes) -> None:
        self._source = deserialize_pte_binary(pte)
        self._parts = {plan.name: plan for plan in self._source.program.execution_plan}
        self._unused = dict(self._parts)
        self._methods: list[Any] = []
        self._named = NamedDataStore()
        self._constants = [schema.Buffer(b"")]  # index 0 means "not a constant"
        self._blobs: list[Any] = []
        self._constant_index: dict[bytes, int] = {}

    def begin(self, *parts: str) -> None:
        """Start a method that calls these parts."""
        self._size = max(self._unused.pop(name).non_const_buffer_sizes[1] for name in parts)
        self._places: dict[object, int] = {}
        self._values: list[Any] = []
        self._operators: list[Any] = []
        self._delegates: list[Any] = []
        self._instructions: list[Any] = []

    def inputs_of(self, part: str) -> list[int]:
        """New values like the inputs of `part`, to be those of the method."""
        plan = self._parts[part]
        self._values += [plan.values[index] for index in plan.inputs]
        return list(range(len(self._values) - len(plan.inputs), len(self._values)))

    def call(
        self,
        part: str,
        arguments: Sequence[int],
        *,
        results_at: object = None,
        weights: Mapping[str, bytes] | None = None,
    ) -> list[int]:
        """Append a call, and return the indices of its results.

        Calls with equal `results_at` put their results in the same place; with None they stay in
        the scratch area. `weights` maps the digests of the part's constants to other contents.
        """
        plan, weights = self._parts[part], weights or {}
        replaced: set[str] = set()
        moved = dict(zip(plan.inputs, arguments, strict=True))
        own = [index for index in range(len(plan.values)) if index not in moved]
        moved |= {index: len(self._values) + n for n, index in enumerate(own)}
        moved[-1] = -1  # None, in a list of optional tensors

        for index in own:
            value = copy.deepcopy(plan.values[index].val)
            if isinstance(value, _LISTS):
                value.items = [moved[item] for item in value.items]
            elif isinstance(value, schema.Tensor) and value.data_buffer_idx:
                value.data_buffer_idx = self._constant(value, weights, replaced)
            elif index in plan.outputs and results_at is not None:
                self._place(value, (results_at, index))
            elif _is_state(value):
                self._place(value, moved[index])
                value.extra_tensor_info = None
            self._values.append(schema.EValue(value))

        for instruction in plan.chains[0].instructions:
            call = instruction.instr_args
            args = [moved[index] for index in call.args]
            if isinstance(call, schema.DelegateCall):
                self._delegate(plan.delegates[call.delegate_index], weights, replaced)
                call = schema.DelegateCall(len(self._delegates) - 1, args)
            else:
                operator = plan.operators[call.op_index]
                if operator not in self._operators:
                    self._operators.append(operator)
                call = schema.KernelCall(self._operators.index(operator), args)
            self._instructions.append(schema.Instruction(call))

        if replaced != set(weights):
            raise ModelError(
                "This version of ExecuTorch stores weights in a form that et-export does not "
                "know. Install a version that Edgewise supports."
            )
        return [moved[index] for index in plan.outputs]

    def end(self, name: str, inputs: list[int], outputs: list[int], like: tuple[str, str]) -> None:
        """`like` names a part with as many inputs as the method, and one with as many outputs."""
        first, last = (self._parts[name].container_meta_type for name in like)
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

    def serialise(self) -> Any:
        """The file's bytes, as a Cord. Methods that were no parts, such as metadata, stay."""
        program = dataclasses.replace(
            self._source.program,
            execution_plan=[*self._methods, *self._unused.values()],
            constant_buffer=self._constants,
            backend_delegate_data=self._blobs,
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

    def _constant(self, tensor: Any, weights: Mapping[str, bytes], replaced: set[str]) -> int:
        stored = self._source.program.constant_buffer[tensor.data_buffer_idx].storage
        data = stored[: _byte_count(tensor)]  # less its padding
        if weights and (key := digest(data)) in weights:
            data = weights[key]
            replaced.add(key)
        if data not in self._constant_index:
            self._constant_index[data] = len(self._constants)
            self._constants.append(schema.Buffer(data))
        return self._constant_index[data]

    def _delegate(self, delegate: Any, weights: Mapping[str, bytes], replaced: set[str]) -> None:
        named = self._source.named_data

        def swap(match: re.Match[bytes]) -> bytes:
            prefix, key = match[1].decode(), match[2].decode()
            data = named.buffers[named.pte_data[prefix + key].buffer_index]
            if key in weights:
                replaced.add(key)
                data, key = weights[key], digest(weights[key])
            self._named.add_named_data(prefix + key, data, _ALIGNMENT)
            return (prefix + key).encode()

        # A key's length never changes, so the delegate's flatbuffer can be edited in place.
        blob = self._source.program.backend_delegate_data[delegate.processed.index].data
        blob = re.sub(rb"(scale_|)([0-9a-f]{64})(?=\0)", swap, blob)
        place = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(self._blobs))
        self._blobs.append(schema.BackendDelegateInlineData(blob))
        self._delegates.append(dataclasses.replace(delegate, processed=place))


def _byte_count(tensor: Any) -> int:
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def _is_state(value: Any) -> bool:
    info = getattr(value, "extra_tensor_info", None)
    return bool(info and info.fully_qualified_name and value.allocation_info)
