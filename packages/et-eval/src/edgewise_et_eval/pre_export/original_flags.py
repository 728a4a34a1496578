"""eval_llama's flags, so that its command lines work here or are told why not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edgewise_core.system.command import FILE, stacked

DTYPES = ("fp32", "fp16", "bf16")
# What eval_llama's --model takes. It names an architecture, and the weights are --checkpoint.
ARCHITECTURES = (
    *("stories110m", "llama2", "llama3", "llama3_1", "llama3_2", "static_llama", "smollm2"),
    *("qwen2_5_0_5b", "qwen2_5_1_5b", "qwen2_5_coder_32b", "qwen3_0_6b", "qwen3_1_7b", "qwen3_4b"),
    *("qwen3_5_0_8b", "qwen3_5_2b", "qwen3_5_4b", "phi_4_mini", "llama3_2_vision"),
    *("lfm2_350m", "lfm2_700m", "lfm2_1_2b", "lfm2_5_350m", "lfm2_5_1_2b"),
    *("smollm2_360m", "spark_x2_5_1_7b", "spark_x2_5_4b"),
)


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    """The first is the one that ExecuTorch's parser gets."""
    type: Any = None
    """None for a switch."""
    help: str | None = None
    """None hides it."""

    @property
    def name(self) -> str:
        return self.spellings[0].lstrip("-").replace("-", "_")

    def option(self) -> Any:
        kind: dict[str, Any] = {"type": self.type} if self.type else {"is_flag": True}
        kind |= {"help": self.help, "hidden": not self.help}
        return click.option(*self.spellings, self.name, **kind)


def _hidden(kind: Any, *flags: str) -> list[Flag]:
    return [Flag(tuple(flag.split()), kind) for flag in flags]


MODEL_FLAGS = [
    Flag(("--use_kv_cache", "-kv"), help="Use a KV cache, which lets prefixes be shared."),
    Flag(("--use_sdpa_with_kv_cache",), help="Use ExecuTorch's attention operator (CPU only)."),
    Flag(("--quantization_mode", "-qmode"), str, "8da4w, 4w or int8."),
    Flag(("--group_size", "-G"), click.IntRange(0), "Weights to a scale."),
    Flag(("--embedding-quantize", "-E"), str, "BITS,GROUP for the embedding table, such as 8,0."),
    Flag(("--dtype-override",), click.Choice(DTYPES), "The type to compute in."),
    Flag(("--pt2e_quantize",), str, "Evaluate the quantised graph, such as xnnpack_dynamic."),
    Flag(("--disable_dynamic_shape",), help="Use static shapes."),
    *_hidden(None, "--use_shared_embedding", "--quantize_kv_cache", "--expand_rope_table"),
    *_hidden(None, "--use_qat -qat", "--use_qnn_sha", "--use-torchao-kernels"),
    *_hidden(None, "--use-torchao-kernels-tied-embedding", "--use-torchao-kernels-linear"),
    *_hidden(None, "--qnn", "--coreml", "--mps", "--mlx", "--openvino", "--vulkan -V"),
    *_hidden(None, "--vgf --arm-vgf", "--samsung", "--use_moe_quantized_op"),
    *_hidden(None, "--static_quantize_kv_cache"),
    *_hidden(str, "--static_quantize_kv_cache_scale"),
    *_hidden(str, "--vgf-compile-spec", "--vgf-quantize-scope", "--coreml-ios"),
    *_hidden(str, "--max_context_length", "--local_global_attention", "--use_attention_sink"),
    *_hidden(str, "--use_spin_quant -sq", "--use_lora -lora", "--preq_mode", "--preq_group_size"),
    *_hidden(str, "--preq_embedding_quantize", "--calibration_limit", "--calibration_data"),
    *_hidden(str, "--calibration_seq_length", "--calibration_tasks"),
    *_hidden(FILE, "--adapter_checkpoint", "--adapter_config", "--optimized_rotation_path"),
    *_hidden(FILE, "--input_prune_map", "--so_library -s"),
]
EXPORT_FLAGS = [
    *_hidden(None, "--xnnpack -X", "--xnnpack-extended-ops", "--verbose -v", "--export_only"),
    *_hidden(None, "--generate_full_logits", "--generate_etrecord", "--profile_memory"),
    *_hidden(None, "--vulkan-force-fp16", "--coreml-enable-state", "--coreml-preserve-sdpa"),
    *_hidden(None, "--no-xnnpack-extended-ops"),
    *_hidden(None, "--openvino_awq", "--openvino_scale_estimation", "--xnnpack-enable-bf16"),
    *_hidden(str, "--output-dir", "--output_name -n", "--metadata -m", "--profile_path -prof"),
    *_hidden(str, "--num_sharding", "--soc_model", "--openvino_device", "--coreml-quantize"),
    *_hidden(str, "--coreml-compute-units", "--samsung_chipset"),
]
REFUSED_FLAGS = {
    Flag(("--attention_sink_eval_tokens",), str): "the length scored is that of the task's texts",
    Flag(("--output_prune_map",), str): "a pruned token has no likelihood, so scores are infinite",
}
original_options = stacked(flag.option() for flag in [*MODEL_FLAGS, *EXPORT_FLAGS, *REFUSED_FLAGS])


def take(values: dict[str, Any], flags: Iterable[Flag]) -> dict[str, Any]:
    """Remove these flags from a command's `values`, and return those given, by spelling."""
    taken = {flag.spellings[0]: values.pop(flag.name) for flag in flags}
    return {
        flag: value for flag, value in taken.items() if value is not None and value is not False
    }


def exporter_arguments(given: Mapping[str, Any]) -> tuple[tuple[str, ...], dict[str, Path]]:
    """The words for ExecuTorch's parser, and apart from them the flags that name files."""
    files = {flag: value.absolute() for flag, value in given.items() if isinstance(value, Path)}
    words: list[str] = []
    for flag, value in given.items():
        if flag == "--calibration_tasks":
            words += [flag, *value.split()]
        elif flag not in files:
            words.append(flag if value is True else f"{flag}={value}")
    return tuple(words), files


def respell(words: list[str]) -> list[str]:
    """Settle the spellings that mean one thing to eval_llama and another to Edgewise."""
    result: list[str] = []
    for word in words:
        before = result[-1] if result else ""
        if before == "-d" and word in DTYPES:
            result[-1] = "--dtype-override"
        elif before == "-o" and Path(word).is_dir():
            result[-1] = "--output-dir"
        elif result[-2:-1] == ["--calibration_tasks"] and not word.startswith("-"):
            word = f"{result.pop()} {word}"
        result.append(word)
    return result
