"""lm-eval scores from MNN language models. Importing this registers the lm-eval model "mnn"."""

import importlib
from typing import TYPE_CHECKING, Any

from edgewise_core.evaluation import register

if TYPE_CHECKING:
    from edgewise_mnn_eval.api import evaluate
    from edgewise_mnn_eval.lm import MNNLM

__all__ = ["MNNLM", "evaluate"]
_MODULES = {"MNNLM": "lm", "evaluate": "api"}

register("mnn", "edgewise_mnn_eval.lm:MNNLM")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
