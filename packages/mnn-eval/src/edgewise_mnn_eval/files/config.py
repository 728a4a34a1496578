"""Reading a model's JSON files, and checking the values that we rely on."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from edgewise_core.errors import ModelError
from edgewise_core.system.files import read_json_object

FILE_NAMES = {
    "llm_config": "llm_config.json",
    "llm_model": "llm.mnn",
    "llm_weight": "llm.mnn.weight",
    "tokenizer_file": "tokenizer.txt",
    "embedding_file": "embeddings_bf16.bin",
    "context_file": "context.json",
}
"""The keys that name files, with MNN's defaults."""

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Bits = Annotated[int, msgspec.Meta(ge=1, le=16)]


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """Where quantised or shared embeddings lie. The order is that of `tie_embeddings` as a list."""

    weight_offset: _Size
    alpha_offset: _Size = 0
    alpha_size: _Size = 0
    quant_bit: _Bits
    quant_block: _Size = 0
    alpha_dtype: str = "fp32"


class _Jinja(TypedDict, total=False):
    chat_template: str
    bos: str | None
    eos: str | None
    context: dict[str, Any]


_TYPES: dict[str, Any] = {
    **dict.fromkeys(["base_dir", *FILE_NAMES], Annotated[str, msgspec.Meta(pattern="^[^\0]*$")]),
    "hidden_size": _Count,
    "max_position_embeddings": _Count | None,
    "model_type": str,
    "system_prompt": str,
    "plain_text_prefix": list[_Size],
    "jinja": _Jinja,
}
RECORD_TYPES: dict[str, Any] = {
    "context_length": _Count | None,
    "bits": _Bits,
}


def read(path: Path, types: Mapping[str, Any] = _TYPES) -> dict[str, Any]:
    values = read_json_object(path)
    check(values, lambda key: place(key, path), types)
    return values


def check(
    values: Mapping[str, Any], origin: Callable[[str], str], types: Mapping[str, Any] = _TYPES
) -> None:
    for key, value in values.items():
        try:
            # Python reads NaN and halves of characters. MNN would drop the whole file for one.
            json.dumps({key: value}, allow_nan=False, ensure_ascii=False).encode()
            msgspec.convert(value, types.get(key, Any))
            if key == "tie_embeddings":
                layout(value)
        except (ValueError, msgspec.MsgspecError) as error:
            raise ModelError(
                f"{origin(key)}: {key!r} has a wrong value ({error}). Mend it, or export the "
                "model again."
            ) from None


def layout(tie_embeddings: Any) -> Layout | None:
    """None for a plain bfloat16 table."""
    fields = tie_embeddings
    if isinstance(fields, list) and len(fields) >= 5:
        alpha_dtype = "fp16" if any(fields[5:6]) else "fp32"
        fields = dict(zip(Layout.__struct_fields__, [*fields[:5], alpha_dtype], strict=True))
    return msgspec.convert(fields, Layout) if fields and isinstance(fields, dict) else None


def place(key: str, *paths: Path) -> str:
    """The file and line that give `key`. Later files override earlier ones."""
    for path in reversed(paths):
        before, found, _ = path.read_bytes().partition(json.dumps(key).encode())
        if found:
            return f"{path}, line {len((before + found).splitlines())}"
    return " or ".join(map(str, paths))


def mnn_can_read(path: Path) -> bool:
    """MNN 3.6.1 takes a file with a byte order mark, or in UTF-16, for an empty one."""
    try:
        msgspec.json.decode(path.read_bytes())
    except (ValueError, msgspec.MsgspecError):
        return False
    return True


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged
