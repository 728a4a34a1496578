"""MNN's run options. MNN checks none of them: a typo silently means another value."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from edgewise_core.errors import UsageError

BACKENDS = {"cpu": 0, "metal": 1, "cuda": 2, "opencl": 3, "npu": 5, "opengl": 6, "vulkan": 7}
LEVELS = {"normal": 0, "high": 1, "low": 2}

# The options that choose the arithmetic, with MNN 3.6.1's defaults.
_DEFAULTS: dict[str, Any] = {
    "backend_type": "cpu",
    "precision": "low",
    "memory": "low",
    "power": "normal",
    "dynamic_option": 0,
    "attention_mode": 8,
}
_OTHER_KEYS = (
    "system_prompt",
    "quant_qkv",
    "attn_scale",
    "cpu_sme_core_num",
    "cpu_sme2_neon_division_ratio",
)

# These shape MNN's own generation loop or its disk caches. Left on, they would drop rows of
# logits, or serve weights that another model left behind.
FIXED: dict[str, Any] = {
    "chunk": 0,
    "speculative_type": "",
    "hidden_states": False,
    "use_mmap": False,
    "use_cached_mmap": False,
    "kvcache_mmap": False,
    "all_logits": False,
}


def resolve(
    config: Mapping[str, Any], overrides: Mapping[str, Any], origin: Callable[[str], str]
) -> dict[str, Any]:
    """The settings that can change a score: the arithmetic, and all that the user set.

    `origin` says where the config gives a key.
    """
    known = {*_DEFAULTS, *_OTHER_KEYS, *config}
    for key in overrides:
        if key == "thread_num":
            raise UsageError("Use --threads to set thread_num.")
        if key in {*FIXED, "chunk_limits", "reuse_kv"}:
            raise UsageError(f"The evaluation sets {key} itself. Leave it out of --set.")
        if key not in known:
            nearest = difflib.get_close_matches(key.lower(), known, 1) or sorted(_DEFAULTS)
            raise UsageError(f"MNN has no setting {key!r}. Did you mean {', '.join(nearest)}?")
    merged = {**config, **overrides}
    if "quant_qkv" in overrides and "attention_mode" in merged:
        raise UsageError("MNN ignores quant_qkv beside attention_mode. Set attention_mode.")
    merged.setdefault("attention_mode", merged.get("quant_qkv", _DEFAULTS["attention_mode"]))
    settings = {**{key: merged.get(key, value) for key, value in _DEFAULTS.items()}, **overrides}
    for key, default in _DEFAULTS.items():
        value = settings[key]
        allowed = range(16) if isinstance(default, int) else LEVELS
        choices = list(BACKENDS if key == "backend_type" else allowed)
        if type(value) is not type(default) or value not in choices:
            raise UsageError(
                f"{'--set' if key in overrides else origin(key)}: MNN would not understand "
                f"{value!r} for {key}. Use one of: {', '.join(map(str, choices))}."
            )
    if config.get("reuse_kv") and settings["attention_mode"] == 10:
        settings["attention_mode"] = 9  # as MNN does
    return settings
