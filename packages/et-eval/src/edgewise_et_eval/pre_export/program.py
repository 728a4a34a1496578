"""Running a torch module, graph or exported program, where a .pte file is not yet made."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from edgewise_core.backend import Model
from edgewise_core.errors import ModelError, UsageError, reason
from edgewise_et_eval.engine.callee import Callee, CalleeEngine
from edgewise_et_eval.engine.device_tokenizer import read_tokenizer
from edgewise_et_eval.engine.embedder import Embedder
from edgewise_et_eval.engine.probes import prove
from edgewise_et_eval.engine.vocabulary import fit
from edgewise_et_eval.pre_export.expansion import expand_weights
from edgewise_et_eval.pre_export.structure import DEFAULT_LENGTH


def choose_device(asked: str, *, cpu_kernels: bool) -> str:
    """`cpu_kernels`: the model calls ExecuTorch's own operators, which exist for the CPU only."""
    if asked == "cuda" and cpu_kernels:
        raise UsageError("ExecuTorch's custom operators run on the CPU only. Drop --device cuda.")
    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("This torch sees no CUDA device. Drop --device cuda.")
    return "cuda" if asked != "cpu" and not cpu_kernels and torch.cuda.is_available() else "cpu"


def module_callee(
    module: Any,
    call: Callable[[list[torch.Tensor]], Any],
    inputs: Sequence[tuple[Sequence[int], torch.dtype]],
    context_length: int,
    device: str,
    *,
    quantised: bool,
    plain_cache: bool = False,
    embedder: Embedder | None = None,
) -> Callee:
    expand_weights(module)
    states = [
        (buffer, buffer.clone())
        for name, buffer in module.named_buffers()
        if any(word in name for word in ("cache", "state", "cumulative"))
    ]

    def reset() -> None:
        for buffer, initial in states:
            buffer.copy_(initial)

    def run(tensors: list[torch.Tensor]) -> torch.Tensor:
        try:
            with torch.no_grad():
                tensors = [embedder(tensors[0]), *tensors[1:]] if embedder else tensors
                return pytree.tree_leaves(call([tensor.to(device) for tensor in tensors]))[0]
        except (RuntimeError, AssertionError, IndexError) as error:
            raise ModelError(
                f"The model failed on {tensors[0].shape[1]} tokens: {reason(error)}"
            ) from error

    return Callee(
        run=run,
        reset=reset,
        inputs=inputs,
        context_length=context_length,
        quantised=quantised,
        plain_cache=plain_cache,
        embedder=embedder,
    )


def program_callee(program: Any, device: str, context_length: int) -> Callee:
    if device != "cpu":
        # Unlike Module.to, this also moves the tensors that the graph makes.
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)

    def largest(size: Any) -> int:
        if isinstance(size, int):
            return size
        bound = program.range_constraints.get(size.node.expr)
        return int(min(bound.upper, context_length)) if bound else context_length

    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(examples) != len(names):
        raise ModelError("The program takes inputs that are not tensors. Export it without them.")
    module = program.module()

    def call(tensors: list[torch.Tensor]) -> Any:
        args, kwargs = pytree.tree_unflatten(tensors, program.call_spec.in_spec)
        return module(*args, **kwargs)

    inputs = [([largest(size) for size in value.shape], value.dtype) for value in examples]
    quantised = bool(_operators(program) & {"quantized_decomposed", "torchao"})
    return module_callee(module, call, inputs, context_length, device, quantised=quantised)


def _operators(program: Any) -> set[str]:
    """The libraries that its operators come from."""
    return {getattr(node.target, "namespace", "") for node in program.graph.nodes}


def finish(
    callee: Callee,
    tokenizer_file: Path,
    *,
    threads: int,
    device: str,
    settings: Mapping[str, Any],
    notices: Sequence[str] = (),
) -> Model:
    torch.set_num_threads(1)
    engine = CalleeEngine(callee)
    tokenizer, fitted = fit(read_tokenizer(tokenizer_file), engine.facts.vocab_size, {})
    proven = prove(engine)
    torch.set_num_threads(threads)
    return Model(
        engine=engine,
        tokenizer=tokenizer,
        runtime="torch",
        version=torch.__version__,
        device=device,
        settings={**engine.form(), **settings, "executorch": version("executorch")},
        notices=[*notices, *fitted, *proven],
        **engine.for_pictures(),
    )


def load(path: Path, tokenizer: Path, max_length: int | None, device: str, threads: int) -> Model:
    # These register the operators and tensor types that ExecuTorch's programs use.
    import executorch.examples.models.llama.source_transformation.quantize
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401

    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    try:
        program = torch.export.load(path)
    except Exception as error:  # zip, JSON, pickle and torch's own errors
        raise ModelError(
            f"Cannot load {path} as an exported program ({reason(error)}). It is damaged, needs "
            "an operator that is not installed, or is from another torch: export it again."
        ) from error
    tensors = {**program.state_dict, **program.constants}
    # The causal mask is as long as the context. Ring caches are shorter, so they come second.
    masks = [tensor.shape[-1] for name, tensor in tensors.items() if name.endswith(".mask")]
    caches = [
        max(tensor.shape[1:3])
        for name, tensor in tensors.items()
        if name.endswith("k_cache") or "key_cache" in name
    ]
    context = max(masks or caches or [max_length or DEFAULT_LENGTH])
    device = choose_device(device, cpu_kernels="llama" in _operators(program))
    callee = program_callee(program, device, context)
    return finish(callee, tokenizer, threads=threads, device=device, settings={})
