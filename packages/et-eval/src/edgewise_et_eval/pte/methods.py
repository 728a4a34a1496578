"""Finding the language model among a .pte file's methods."""

import contextlib
import functools
import math

import torch

from edgewise_core.errors import ModelError, UsageError
from edgewise_et_eval.engine.callee import Callee, CalleeEngine
from edgewise_et_eval.engine.embedder import Embedder, Encoder, Sight
from edgewise_et_eval.pte.runtime import PLAIN_CACHE, PteFile

# ExecuTorch's present names, then those that it had before 1.0.
_DECODERS = ("text_decoder", "text_model")
_ENCODERS = ("vision_encoder", "image_encoder")
_TABLE = "token_embedding"


def language_models(file: PteFile) -> list[str]:
    """The methods that may be one, the usual first."""
    usual = [*(_DECODERS if _TABLE in file.methods else ()), "forward", "prefill", "decode"]
    others = [name for name in file.methods if name.endswith("forward") and name not in usual]
    return [name for name in usual if name in file.methods] + others


def engine_of(
    file: PteFile, fallback_context: int | None, sight: Sight, method: str | None = None
) -> CalleeEngine:
    if method and method not in file.methods:
        raise UsageError(f"{file.path} has no method {method}, only {', '.join(file.methods)}.")
    names = [method] if method else language_models(file)
    if not names:
        raise ModelError(
            f"{file.path} has none of `forward`, `prefill`, `decode` and `{_TABLE}` with "
            f"`{_DECODERS[0]}`, only {', '.join(file.methods)}. Give the file of a language model, "
            "or name its method with --set method=NAME."
        )
    # The bindings give each method a cache of its own, so one of the two must run every token.
    if names[:2] == ["prefill", "decode"]:
        with contextlib.suppress(ModelError):
            engine = CalleeEngine(_callee(file, names.pop(0), fallback_context, sight))
            if engine.facts.cached:
                return engine
    return CalleeEngine(_callee(file, names[0], fallback_context, sight))


def _callee(file: PteFile, decoder: str, fallback_context: int | None, sight: Sight) -> Callee:
    embedder = None
    if decoder in _DECODERS and _TABLE in file.methods:
        inputs = file.inputs(decoder)
        # The old decoder takes the position first.
        order = sorted(range(len(inputs)), key=lambda n: not inputs[n][1].is_floating_point)
        embedder = _embedder(file, sight)
        (shape, dtype), *positions = (inputs[n] for n in order)
        inputs = [(shape[:-1], file.inputs(_TABLE)[0][1]), *positions]

        def run(tensors: list[torch.Tensor]) -> torch.Tensor:
            tensors = [embedder(tensors[0]).to(dtype), *tensors[1:]]
            return file.run(decoder, *(tensors[order.index(n)] for n in range(len(order))))

    else:
        inputs = file.inputs(decoder)

        def run(tensors: list[torch.Tensor]) -> torch.Tensor:
            return file.run(decoder, *tensors)

    widest = inputs[0][0][-1] if inputs and inputs[0][0] else 0
    context = (len(inputs) == 2 and (file.context_length or fallback_context)) or widest
    callee = Callee(
        run=run,
        reset=file.reload,
        inputs=inputs,
        context_length=context,
        quantised=file.quantised,
        plain_cache=file.metadata.get(PLAIN_CACHE) == [1],
        embedder=embedder,
        name=decoder,
        method=None if language_models(file) == [decoder] else decoder,
    )
    if context < 2:
        raise ModelError(
            f"{file.path} does not record the length of its cache. Give it with --max-length."
        )
    return callee


def _embedder(file: PteFile, sight: Sight) -> Embedder:
    encoder = None
    name = next((name for name in _ENCODERS if name in file.methods), None)
    if name and len(inputs := file.inputs(name)) == 1:
        ((shape, dtype),) = inputs
        encoder = Encoder(
            run=functools.partial(file.run, name),
            shape=shape,
            dtype=dtype,
            rows=math.prod(file.output_shape(name)[:-1]),
            load=functools.cache(functools.partial(file.load_method, name)),
        )
    widest = file.inputs(_TABLE)[0][0][-1]
    return Embedder(functools.partial(file.run, _TABLE), widest, encoder, sight)
