"""Running a model before export: after its source transforms, or as a quantised graph."""

import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from executorch.examples.models.llama import export_llama_lib
from executorch.examples.models.llama.attention import SDPA

from edgewise_core.backend import Model
from edgewise_core.errors import EdgewiseError, ModelError, UsageError, reason
from edgewise_core.system.files import staged
from edgewise_et_eval.engine.embedder import Embedder, Encoder, Sight
from edgewise_et_eval.pre_export.expansion import expand_weights
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder, to_8_bits
from edgewise_et_eval.pre_export.program import choose_device, finish, module_callee, program_callee
from edgewise_et_eval.pre_export.source_transforms import omissions, parse_flags, prepare


def load(
    *,
    path: Path,
    tokenizer: Path,
    params: Path | None,
    flags: Sequence[str],
    file_flags: Mapping[str, Path],
    max_length: int | None,
    device: str,
    save_to: str | None,
    image_splitting: bool,
    threads: int,
) -> Model:
    torch.set_num_threads(threads)
    args = parse_flags(flags, file_flags, tokenizer)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            manager, config, names, encoder = prepare(path, params, max_length, args, Path(scratch))
        model = manager.model.eval()
        notices = omissions(model, args, names)
        if save_to:
            state = {name: t for name, t in model.state_dict().items() if "kv_cache" not in name}
            with staged(Path(save_to)) as file:
                torch.save(state, file)
        _, quantizers, _ = export_llama_lib.get_quantizer_and_quant_params(config)
        if args.pt2e_quantize and not quantizers:
            raise UsageError(
                f"--pt2e_quantize {args.pt2e_quantize} quantises nothing without its backend's "
                "flag, such as --qnn, --coreml, --vulkan or --openvino. Add it."
            )
        if quantizers:
            manager.export().pt2e_quantize(quantizers)
    except EdgewiseError:
        raise
    except Exception as error:  # the export library checks its input with assert and Exception
        raise ModelError(
            f"ExecuTorch cannot prepare {path} with these options ({reason(error)}). "
            "Check that the options and params suit the model."
        ) from error

    cpu_kernels = args.use_sdpa_with_kv_cache or args.quantize_kv_cache
    device = choose_device(device, cpu_kernels=cpu_kernels)
    context = args.max_context_length
    if quantizers and device != "cpu":
        callee = program_callee(manager._export(manager.pre_autograd_graph_module), device, context)
    else:
        module = manager.pre_autograd_graph_module if quantizers else model.to(device)
        plain_cache = not (args.use_attention_sink or _rings(model))
        for part in module.modules():
            if plain_cache and type(part) is SDPA:
                part.register_forward_pre_hook(_attend_to_held_tokens)

        embedder = None
        if encoder and not quantizers:  # a traced graph has its token table inside
            encoder = to_8_bits(encoder) if args.quantization_mode else encoder
            expand_weights(encoder.to(device))
            sight = Sight(folder=tokenizer.parent, split=image_splitting)
            embedder = _embedder(sight, model, encoder, device)

        def call(tensors: list[torch.Tensor]) -> Any:
            options = [{"input_pos": position} for position in tensors[1:]]
            if embedder:
                return module(None, *options, h=tensors[0].to(manager.dtype.to_torch_dtype()))
            return module(tensors[0], *options)

        shapes = [[1, _widest_call(model, args, traced=bool(quantizers))], [1]]
        inputs = [(shape, torch.int64) for shape in shapes[: 1 + args.use_kv_cache]]
        quantised = bool(quantizers or args.quantization_mode or args.embedding_quantize)
        callee = module_callee(
            module,
            call,
            inputs,
            context,
            device,
            quantised=quantised,
            plain_cache=plain_cache,
            embedder=embedder,
        )
    settings = {
        "stage": "graph" if quantizers else "eager",
        "flags": [*flags, *file_flags],
        "torchao": version("torchao"),
    }
    return finish(
        callee,
        tokenizer,
        threads=threads,
        device=device,
        settings=settings,
        notices=notices,
    )


def _attend_to_held_tokens(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Upstream works through the whole cache, and then masks all that lies ahead."""
    start, queries, keys, values, batch, count, mask = inputs
    end = int(start[0]) + count
    return start, queries, keys[:, :, :end], values[:, :, :end], batch, count, mask[:, :end]


def _embedder(sight: Sight, model: Any, encoder: ImageEncoder, device: str) -> Embedder:
    return Embedder(
        lambda tokens: model.tok_embeddings(tokens.to(device)),
        model.max_context_len,
        Encoder(
            run=lambda pixels: encoder(pixels.to(device)),
            shape=encoder.shape,
            dtype=torch.float32,
            rows=encoder.rows,
        ),
        sight,
    )


def _rings(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "is_ring_buffer", False)]


def _widest_call(model: Any, args: Any, *, traced: bool) -> int:
    if args.use_kv_cache and not args.enable_dynamic_shape:
        return 1
    # A ring cache holds two windows, as `probes.prove` expects of the widest call.
    rings = [2 * ring.window_size for ring in _rings(model)]
    widest: int = min([args.max_seq_length - (traced and args.enable_dynamic_shape), *rings])
    return widest
