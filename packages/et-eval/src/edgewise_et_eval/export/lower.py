"""Lowering a model to XNNPACK in the time of a single layer.

ExecuTorch traces a graph about ten times on its way to a file, so its time grows with the number
of layers. All layers have the same graph: one is lowered, and linked once for each layer's weights.
"""

import contextlib
import copy
import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from executorch.examples.models.llama.source_transformation.quantize import (
    get_quant_embedding_transform,
    quantize,
)
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.llm.export.builder import LLMEdgeManager
from executorch.extension.llm.export.partitioner_lib import get_xnnpack_partitioner
from torch import Tensor

from edgewise_et_eval.export.link import Linker, digest
from edgewise_et_eval.pre_export.huggingface import Converted
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder, to_8_bits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    group_size: int | None
    """Of 8da4w weights; None keeps float32."""
    quantize_embedding: bool
    max_call: int
    all_rows: bool
    metadata: Mapping[str, Any]


class _Part(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class _Table(_Part):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.model.tok_embeddings(tokens)


class _Angles(_Part):
    def forward(self, hidden: Tensor, input_pos: Tensor) -> tuple[Tensor, ...]:
        cos, sin = self.model.rope.get_freqs(input_pos, hidden.shape[1])
        # The last two rotate by nothing, for layers without rotary embeddings.
        return cos, sin, torch.ones_like(cos), torch.zeros_like(sin)


class _Layer(_Part):
    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, input_pos: Tensor) -> Tensor:
        return self.model.layers[0](hidden, cos, sin, {"input_pos": input_pos})[0]


class _Tail(_Part):
    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden if self.model.generate_full_logits else hidden[:, -1]
        return self.model.output(self.model.norm(rows))


def step_count(source: Converted) -> int:
    blocks = len(source.encoder.blocks) if source.encoder else 0
    return int(4 + source.params["n_layers"] + blocks)


def lower(source: Converted, recipe: Recipe, step: Callable[[str], None]) -> Any:
    """The .pte file's bytes, as a Cord. `step` is told of each of `step_count` steps."""
    args = ModelArgs(
        **{**source.params, "n_layers": 1},
        max_seq_len=recipe.max_call,
        max_context_len=source.length,
        use_kv_cache=True,
        use_sdpa_with_kv_cache_op=True,
        enable_dynamic_shape=True,
        generate_full_logits=recipe.all_rows,
    )
    step("preparing")
    model = _one_layer_model(source, args, recipe)
    template = [digest(data) for data in _stored_weights(model.layers[0])]
    programs = _trace_decoder(model, args, recipe)
    if source.encoder:
        block = _stand_in(source.encoder.blocks[0], recipe)
        programs |= _trace_encoder(source.encoder, block, recipe)
    step("lowering to XNNPACK")
    linker = Linker(_lower_parts(programs, recipe))
    step("linking")

    if source.encoder:
        _link_encoder(linker, source.encoder, block, recipe, step)
        linker.begin("table")
        inputs = linker.inputs_of("table")
        linker.end("token_embedding", inputs, linker.call("table", inputs), ("table", "table"))
        linker.begin("angles", "layer", "tail")
        hidden, position = inputs = linker.inputs_of("angles")
    else:
        linker.begin("table", "angles", "layer", "tail")
        tokens, position = inputs = [*linker.inputs_of("table"), linker.inputs_of("angles")[1]]
        (hidden,) = linker.call("table", [tokens], results_at="table")
    tables = linker.call("angles", [hidden, position], results_at="angles")
    for index in range(source.params["n_layers"]):
        step(f"layer {index + 1}")
        stored = _stored_weights(_real_layer(source, args, recipe, index))
        (hidden,) = linker.call(
            "layer",
            [hidden, *(tables[2:] if index in source.unrotated else tables[:2]), position],
            results_at=index % 2,
            weights=dict(zip(template, stored, strict=True)),
        )
    step("writing")
    name = "text_decoder" if source.encoder else "forward"
    linker.end(name, inputs, linker.call("tail", [hidden]), ("angles", "tail"))
    return linker.serialise()


def _link_encoder(
    linker: Linker, encoder: ImageEncoder, block: Any, recipe: Recipe, step: Callable[[str], None]
) -> None:
    template = [digest(data) for data in _stored_weights(block, bits=8)]
    linker.begin("stem", "block", "top")
    inputs = linker.inputs_of("stem")
    hidden = linker.call("stem", inputs, results_at="stem")
    for index, real in enumerate(encoder.blocks):
        step(f"image layer {index + 1}")
        stored = _stored_weights(to_8_bits(real) if recipe.group_size else real, bits=8)
        weights = dict(zip(template, stored, strict=True))
        hidden = linker.call("block", hidden, results_at=index % 2, weights=weights)
    linker.end("vision_encoder", inputs, linker.call("top", hidden), ("stem", "top"))


def _stand_in(block: Any, recipe: Recipe) -> Any:
    """A block of the encoder in which no two weights are alike."""
    block, random = copy.deepcopy(block), torch.Generator().manual_seed(1)
    for weight in block.parameters():
        weight.normal_(generator=random)
    return to_8_bits(block) if recipe.group_size else block


def _quantized(module: Any, recipe: Recipe) -> Any:
    if recipe.group_size:
        quantize(module, "8da4w", group_size=recipe.group_size)
    return module.to(dtype=torch.float32).eval()


def _one_layer_model(source: Converted, args: Any, recipe: Recipe) -> Any:
    with torch.device("meta"):
        model = construct_transformer(args)
    weights = {name: source.weights[name] for name in model.state_dict() if name in source.weights}
    # The linker finds the layer's weights by content, so no two may be alike.
    random = torch.Generator().manual_seed(0)
    for name, tensor in weights.items():
        if name.startswith("layers."):
            weights[name] = torch.randn(tensor.shape, generator=random).to(tensor.dtype)
    model.load_state_dict(weights, assign=True, strict=False)
    source.set_rope(model)
    model = sdpa.replace_sdpa_with_custom_op(_quantized(model, recipe))
    if recipe.quantize_embedding:
        with contextlib.redirect_stdout(io.StringIO()):
            model = get_quant_embedding_transform("8,0")(model)
    return custom_kv_cache.replace_kv_cache_with_custom_kv_cache(model)


def _real_layer(source: Converted, args: Any, recipe: Recipe, index: int) -> Any:
    bare = dataclasses.replace(
        args, max_context_len=1, use_kv_cache=False, use_sdpa_with_kv_cache_op=False
    )
    with torch.device("meta"):
        layer = construct_transformer(bare).layers[0]
    prefix = f"layers.{index}."
    weights = {
        name.removeprefix(prefix): tensor
        for name, tensor in source.weights.items()
        if name.startswith(prefix)
    }
    layer.load_state_dict(weights, assign=True)
    return _quantized(layer, recipe)


def _stored_weights(layer: Any, bits: int = 4) -> Iterator[bytes]:
    """Each of a layer's weights, in the bytes that ExecuTorch would store."""
    for weight in layer.parameters():
        forms = [weight.detach()]
        if hasattr(weight, "qdata") and bits == 8:
            forms = [weight.qdata, weight.scale]
        elif hasattr(weight, "qdata"):
            forms = [NodeVisitor.convert_to_qc4w(weight.qdata), weight.scale.to(torch.bfloat16)]
        for form in forms:
            yield form.contiguous().view(torch.uint8).numpy().tobytes()


def _trace_decoder(model: Any, args: Any, recipe: Recipe) -> dict[str, Any]:
    count = torch.export.Dim("count", max=recipe.max_call)
    hidden, position = torch.zeros(1, 3, args.dim), torch.tensor([0])
    cos, sin = torch.zeros(3, args.head_dim), torch.zeros(3, args.head_dim)
    parts = {
        "table": (_Table, (torch.tensor([[1, 2, 3]]),), ({1: count},)),
        "angles": (_Angles, (hidden, position), ({1: count}, None)),
        "layer": (_Layer, (hidden, cos, sin, position), ({1: count}, {0: count}, {0: count}, None)),
        "tail": (_Tail, (hidden,), ({1: count},)),
    }
    programs = {}
    for name, (part, example, shapes) in parts.items():
        manager = LLMEdgeManager(
            part(model), name, recipe.max_call, True, example, dynamic_shapes=shapes
        )
        manager.export().run_canonical_optimizations()
        programs[name] = manager._export(manager.pre_autograd_graph_module)
    return programs


def _trace_encoder(encoder: ImageEncoder, block: Any, recipe: Recipe) -> dict[str, Any]:
    pixels = torch.zeros(encoder.shape)
    hidden = encoder.stem(pixels).contiguous()
    top = to_8_bits(encoder.top) if recipe.group_size else encoder.top
    parts = {"stem": (encoder.stem, pixels), "block": (block, hidden), "top": (top, hidden)}
    return {name: torch.export.export(part, (example,)) for name, (part, example) in parts.items()}


def _lower_parts(programs: dict[str, Any], recipe: Recipe) -> bytes:
    # The same partitioners, in the same order, as upstream's export with extended ops.
    partitioners = [get_xnnpack_partitioner(True)] if recipe.group_size else []
    edge = to_edge_transform_and_lower(
        programs,
        partitioner=[*partitioners, get_xnnpack_partitioner(False)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        constant_methods=dict(recipe.metadata),
    )
    config = ExecutorchBackendConfig(
        do_quant_fusion_and_const_prop=True,
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        emit_mutable_buffer_names=True,
    )
    return bytes(edge.to_executorch(config).buffer)
