"""Lowering one module to XNNPACK, and the bytes in which ExecuTorch stores its weights."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.llm.export.partitioner_lib import get_xnnpack_partitioner
from torch import Tensor

from edgewise_et_eval.export.link import Part, digest


def stored(
    name: str, values: Tensor, scales: Tensor | None = None, bits: int = 8
) -> dict[str, bytes]:
    """With `scales`, the values are codes."""
    if scales is not None and bits == 4:
        nibbles = (values + 8).view(torch.uint8)
        values, scales = nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales.to(torch.bfloat16)
    forms = {name: values} | ({} if scales is None else {f"{name}_scales": scales})
    return {
        key: form.detach().contiguous().view(torch.uint8).numpy().tobytes()
        for key, form in forms.items()
    }


def stored_weights(module: Any) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for name, weight in module.named_parameters():
        if hasattr(weight, "qdata"):
            bits = 4 if weight.target_dtype == torch.int4 else 8
            found |= stored(name, weight.qdata, weight.scale, bits)
        else:
            found |= stored(name, weight)
    return found


@functools.lru_cache(maxsize=64)
def decoder_part(kind: type, *arguments: Hashable, max_call: int) -> Part:
    """One of `modules`. It holds no real weight, so a second attempt at a model finds it ready."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = kind(*arguments)
    count = torch.export.Dim("count", max=max_call)
    # Tokens and hidden states have a batch first, and the start position has one element.
    shapes = [{int(len(value) == 1): count} if value.ndim > 1 else None for value in module.example]
    return lower_part(module, module.example, shapes)


def lower_part(
    module: Any,
    example: tuple[Tensor, ...],
    shapes: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> Part:
    keys = {name: digest(data) for name, data in stored_weights(module).items()}
    with torch.no_grad():
        program = torch.export.export(module, example, dynamic_shapes=shapes)
    # The same partitioners, in the same order, as upstream's export with extended ops.
    quantised = any(hasattr(weight, "qdata") for weight in module.parameters())
    edge = to_edge_transform_and_lower(
        program,
        partitioner=[*map(get_xnnpack_partitioner, [True, False] if quantised else [False])],
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        constant_methods=metadata,
    )
    config = ExecutorchBackendConfig(
        do_quant_fusion_and_const_prop=True,
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        emit_mutable_buffer_names=True,
    )
    return Part(deserialize_pte_binary(bytes(edge.to_executorch(config).buffer)), keys)
