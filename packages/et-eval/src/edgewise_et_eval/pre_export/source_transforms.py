"""Building a model with ExecuTorch's export library, from a checkpoint or a Hugging Face folder."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.examples.models.llama import export_llama_lib
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.extension.llm.export.config.llm_config import LlmConfig

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.system.files import read_json_object
from edgewise_et_eval.pre_export.huggingface import Converted, convert
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder
from edgewise_et_eval.pre_export.structure import DEFAULT_LENGTH


def parse_flags(flags: Sequence[str], file_flags: Mapping[str, Path], tokenizer: Path) -> Any:
    def refuse(message: str) -> None:
        raise UsageError(f"ExecuTorch's exporter refuses an option: {message}")

    parser = export_llama_lib.build_args_parser()
    parser.error = refuse
    parser.set_defaults(max_context_length=0, generate_full_logits=True)
    files = [word for flag, path in file_flags.items() for word in (flag, str(path))]
    args = parser.parse_args([*flags, *files])
    if args.calibration_seq_length:
        args.tokenizer_path = str(tokenizer)
    return args


def prepare(
    path: Path, params_file: Path | None, max_length: int | None, args: Any, scratch: Path
) -> tuple[Any, Any, list[str], ImageEncoder | None]:
    """The export manager, its config, the names of the weights, and any image encoder."""
    checkpoint, params = scratch / "checkpoint.pth", scratch / "params.json"
    length = max(max_length or 0, args.max_context_length) or None
    source: Converted | None = None
    if params_file:
        values = _read_params(params_file)
        weights = _read_checkpoint(path)
        # Upstream takes "int8" or "8da4w" anywhere in the path to mean quantised weights.
        misread = "int8" in str(path) or "8da4w" in str(path)
        if misread and not any(name.endswith(".scales") for name in weights):
            shutil.copyfile(path, checkpoint)  # Windows often forbids links
        else:
            checkpoint = path
    else:
        source = convert(path, length)
        if feature := source.structure.beyond_upstream():
            raise ModelError(
                f"The model has {feature}, which ExecuTorch's eager transformer lacks. Export it "
                "with et-export, and give the .pte file."
            )
        values, weights, length = source.params, source.weights, source.structure.length
        torch.save(weights, checkpoint)
    params.write_text(json.dumps(values), encoding="utf-8")
    args.checkpoint, args.params = str(checkpoint), str(params)
    args.max_context_length = length or DEFAULT_LENGTH
    args.max_seq_length = max_length or args.max_context_length
    config = LlmConfig.from_args(args)
    manager = export_llama_lib._prepare_for_llama_export(config)
    if source:
        rope = manager.model.rope
        for layer, kind in zip(manager.model.layers, source.structure.ropes, strict=True):
            if kind is None:
                layer.attention.rope = _NoRotation()
            else:
                rope.freqs_cos, rope.freqs_sin = (t.to(rope.freqs_cos) for t in source.angles[kind])
    return manager, config, list(weights), source.encoder if source else None


class _NoRotation(torch.nn.Module):  # type: ignore[misc]
    def forward(self, queries: Any, keys: Any, *_: Any) -> tuple[Any, Any]:
        return queries, keys


def _read_params(path: Path) -> dict[str, Any]:
    values = read_json_object(path)
    for name, value in values.items():
        # Upstream would take "false" for true.
        if isinstance(value, str) and isinstance(getattr(ModelArgs, name, None), int | float):
            raise ModelError(f'In {path}, {name} is the text "{value}". Remove the quotes.')
    return values


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        weights = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return dict(weights.get("model", weights))
    except Exception as error:  # zip, pickle and torch's own errors
        raise ModelError(
            f"{path} is not a whole checkpoint of tensors, as torch.save(model.state_dict()) "
            "writes. For safetensors, give the model's folder with --model."
        ) from error


def omissions(model: Any, args: Any, names: list[str]) -> list[str]:
    """What upstream leaves out without a word."""
    notices = []
    used = {name.rpartition(".")[0] for name in model.state_dict()}
    kept = set(model.state_dict())
    unused = [
        name
        for name in names
        if name.startswith("layers.")
        and (name.rpartition(".")[0] not in used if name.endswith(".weight") else name not in kept)
        and name.endswith((".weight", ".bias"))
    ]
    if unused:
        notices.append(
            f"{len(unused)} of the checkpoint's weights, such as {unused[0]}, have no place in "
            "the model that the params describe, and are left out. Check --params."
        )
    if args.quantization_mode == "8da4w":
        linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        if floats := sum(not hasattr(linear.weight, "qdata") for linear in linears):
            notices.append(
                f"{floats} of {len(linears)} linear layers are not quantised, here or in an "
                f"export, as groups of {args.group_size or 128} do not divide their width. "
                "Give -G a size that does, such as 32."
            )
    return notices
