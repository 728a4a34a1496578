"""What MNN's own exporter notes in export_args.json."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from edgewise_core.errors import ModelError
from edgewise_core.source.record import SourceName

EXPORT_ARGS = "export_args.json"
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")


def recorded_source(args: Mapping[str, Any], base: Path) -> str | None:
    """The source, if it can be found from here. A relative path is never taken for a Hub id."""
    path, output = args.get("path"), args.get("dst_path")
    if not isinstance(path, str) or (args.get("lora_path") and not args.get("lora_split")):
        return None
    if cached := _HUB_CACHE.search(path):
        return SourceName(f"{cached[1]}/{cached[2]}", cached[3])
    if not Path(path).is_absolute():
        # A folder that is still where it was written shows where the exporter ran.
        steps = PurePath(output).parts if isinstance(output, str) else ()
        if not steps or base.parts[-len(steps) :] != steps:
            return None
        path = str(Path(*base.parts[: -len(steps)], path))
    return path if Path(path, "config.json").is_file() else None


def check_runnable(
    args: Mapping[str, Any], model_type: str, where: Path, version: str, machine: str
) -> None:
    """Refuse graphs that this MNN runs wrongly without a word: a good file would look broken."""
    old = [*map(int, re.findall(r"\d+", version))] <= [3, 6, 1]
    again = "Export it again with"
    if 3 in (args.get("quant_bit"), args.get("lm_quant_bit")) and not re.match("a", machine, re.I):
        fault = f"3-bit weights on {machine}", f"Run it on ARM, or {again.lower()} --quant_bit 4"
    elif old and args.get("fuse_linear_attn_gate") and model_type.startswith("qwen3_5"):
        fault = "a fused linear-attention gate", f"{again} --disable_fuse_linear_attn_gate"
    elif old and args.get("transformer_c4") and model_type.startswith("gemma3"):
        fault = "Gemma 3 with C4 fusion", f"{again} --disable_transformer_c4"
    elif old and "fuse_linear_attn_gate" in args and model_type.startswith("gemma4"):
        fault = "Gemma 4 from a later exporter", f"{again} the exporter of MNN {version}"
    else:
        return
    raise ModelError(
        f"{where} shows {fault[0]}, which MNN {version} runs wrongly, so any score would be "
        f"false. {fault[1]}."
    )
