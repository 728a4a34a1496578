"""Tiny ExecuTorch models of every form, each made once and only when a test asks for it."""

import functools
import json
import shutil

import torch
from executorch.examples.models.llama import export_llama_lib
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.extension.llm.export.config.llm_config import LlmConfig
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CLIPImageProcessorPil

from edgewise_core.source.record import Record, SourceName
from edgewise_core.tokenizer_files import load_tokenizer, tokenizer_files
from edgewise_et_eval.export import write
from edgewise_et_eval.export.recipe import recipe_for
from edgewise_et_eval.pre_export.huggingface import convert
from tiny_models import reference_logits, save_tiny_model
from tiny_vision_models import SIDE, save_llava, save_smolvlm

CONTEXT = 64
VISION_CONTEXT = 128
WINDOW = 8
_KV = "-kv --use_sdpa_with_kv_cache"
UPSTREAM = {
    "last": f"{_KV} --max_seq_length 8",
    "static": "-kv --disable_dynamic_shape",
    "no_cache": "--generate_full_logits",
    "no_cache_static": "--generate_full_logits --disable_dynamic_shape",
    "sliding": f"{_KV} --generate_full_logits --max_seq_length {2 * WINDOW} "
    f"--local_global_attention [{WINDOW}]",
}


def reference(folder):
    return reference_logits(AutoModelForCausalLM.from_pretrained(folder))


def export(folder, path, *, max_length, quantised=None, **choices):
    """et-export less its proof, calibration and final run, which take most of its time."""
    source = convert(folder, max_length)
    path.parent.mkdir(exist_ok=True)
    recipe = recipe_for(source.structure, load_tokenizer(folder), **choices)
    write.write_file(source, recipe, quantised, path)
    write.copy_tokenizer(tokenizer_files(folder), path)
    Record(SourceName(str(folder))).write(path)
    return path


def write_pte(path, module, example, shapes=None, external=False, **metadata):
    program = torch.export.export(module, example, dynamic_shapes=shapes)
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(program, constant_methods=metadata or None, compile_config=config)
    lowered = edge.to_executorch(ExecutorchBackendConfig(external_constants=external))
    path.write_bytes(lowered.buffer)
    lowered.write_tensor_data_to_file(str(path.parent))
    return path


class _PositionPerToken(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, cache_position):
        return self.model(input_ids, {"input_pos": cache_position})


class _Method(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def _encode_bytes(model, image):
    """As in ExecuTorch's LLaVA example: a black border and the normalisation are inside."""
    top, left = ((SIDE - side) // 2 for side in image.shape[1:])
    pixels = torch.nn.functional.pad(image, (left, left, top, top)) / 255
    mean, deviation = (
        torch.tensor(values)[:, None, None]
        for values in (CLIPImageProcessorPil.image_mean, CLIPImageProcessorPil.image_std)
    )
    return model.get_image_features(((pixels - mean) / deviation)[None]).pooler_output[0][None]


def write_example_llava(path, source, *, old_names, shift=0):
    """With that example's inputs and metadata. `shift` is added to every position."""
    converted = convert(source, VISION_CONTEXT)
    lengths = {"max_seq_len": VISION_CONTEXT, "max_context_len": VISION_CONTEXT + shift}
    decoder = construct_transformer(
        ModelArgs(**converted.params, **lengths, use_kv_cache=True, enable_dynamic_shape=True)
    ).eval()
    decoder.load_state_dict(converted.weights, strict=False)
    half, count = torch.export.Dim("half", max=SIDE // 2), torch.export.Dim("count", max=64)
    encoder = (
        _Method(AutoModelForImageTextToText.from_pretrained(source).model, _encode_bytes),
        (torch.zeros(3, SIDE - 8, SIDE, dtype=torch.uint8),),
        ({1: 2 * half},),
    )
    # The example's table takes far fewer tokens a call than its decoder.
    few = torch.export.Dim("few", max=5)
    table = (_Method(decoder.tok_embeddings, lambda m, ids: m(ids)), (torch.ones(1, 3).long(),))
    order = -1 if old_names else 1

    def decode(model, *inputs):
        embeddings, position = inputs[::order]
        return model(None, {"input_pos": position + shift}, embeddings)

    example, shapes = (torch.zeros(1, 3, 64), torch.tensor([0])), ({1: count}, None)
    methods = {
        "image_encoder" if old_names else "vision_encoder": encoder,
        "token_embedding": (*table, ({1: few},)),
        "text_model" if old_names else "text_decoder": (
            _Method(decoder, decode),
            example[::order],
            shapes[::order],
        ),
    }
    with torch.no_grad():
        programs = {
            name: torch.export.export(module, inputs, dynamic_shapes=(shapes,))
            for name, (module, inputs, shapes) in methods.items()
        }
    edge = to_edge(
        programs,
        constant_methods={"get_max_seq_len": VISION_CONTEXT},
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    path.write_bytes(edge.to_executorch().buffer)
    return path


class Models:
    def __init__(self, root):
        self.root = root
        self.source = save_tiny_model(root / "source", num_hidden_layers=1)
        converted = convert(self.source, CONTEXT)
        self.checkpoint, self.params = root / "model.pth", root / "params.json"
        torch.save(converted.weights, self.checkpoint)
        self.params.write_text(json.dumps(converted.params))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(self.source / name, root)

    def upstream_config(self, flags):
        words = [
            *("-c", str(self.checkpoint), "-p", str(self.params)),
            *f"--max_seq_length {CONTEXT} --max_context_length {CONTEXT} {flags}".split(),
        ]
        return LlmConfig.from_args(export_llama_lib.build_args_parser().parse_args(words))

    @functools.cache  # noqa: B019
    def pte(self, form):
        """One of UPSTREAM, by upstream's own exporter; or "positions" or "fixed_chunks"."""
        path = self.root / f"{form}.pte"
        if form in UPSTREAM:
            config = self.upstream_config(UPSTREAM[form])
            config.export.output_name = str(path)
            export_llama_lib.export_llama(config)
            return path
        # optimum-executorch's inputs and metadata.
        config = self.upstream_config("-kv --disable_dynamic_shape --generate_full_logits")
        model = _PositionPerToken(export_llama_lib._prepare_for_llama_export(config).model.eval())
        count = torch.export.Dim("count", max=16)
        shapes = ({1: count}, {0: count}) if form == "positions" else None
        example = (torch.ones(1, 5, dtype=torch.long), torch.arange(5))
        with torch.no_grad():
            return write_pte(path, model, example, shapes, get_max_seq_len=CONTEXT, get_eos_id=2)

    @functools.cached_property
    def deep_source(self):
        """Three layers, so that the linker alternates; the second has no rotary embeddings."""
        return save_tiny_model(
            self.root / "deep",
            "smollm3",
            num_hidden_layers=3,
            no_rope_layers=[1, 0, 1],
            rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        )

    @functools.cached_property
    def ours(self):
        path = self.root / "ours" / "model.pte"
        export(self.deep_source, path, quantize="none", max_length=CONTEXT, max_call=16)
        return path

    @functools.cached_property
    def llava_source(self):
        return save_llava(self.root / "llava source")

    @functools.cached_property
    def smolvlm_source(self):
        return save_smolvlm(self.root / "smolvlm source")

    @functools.cached_property
    def llava(self):
        path = self.root / "llava" / "model.pte"
        export(self.llava_source, path, quantize="none", max_length=VISION_CONTEXT)
        return path

    @functools.cached_property
    def smolvlm(self):
        """Quantised, by the whole of et-export."""
        path = self.root / "smolvlm" / "model.pte"
        options = {"max_length": VISION_CONTEXT, "max_call": 12, "quantize_embedding": False}
        write.export(str(self.smolvlm_source), path, **options)
        return path
