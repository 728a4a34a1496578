"""lm-eval scores from ExecuTorch models. Importing this registers the model "executorch"."""

import importlib
from typing import TYPE_CHECKING, Any

from edgewise_core.evaluation import register

if TYPE_CHECKING:
    from edgewise_et_eval.generation.api import Generator, check
    from edgewise_et_eval.generation.values import Answer, Check, CheckError
    from edgewise_et_eval.lm import ExecuTorchLM

__all__ = ["Answer", "Check", "CheckError", "ExecuTorchLM", "Generator", "check"]

register("executorch", "edgewise_et_eval.lm:ExecuTorchLM")


def __getattr__(name: str) -> Any:
    if name in __all__:
        module = "lm" if name == "ExecuTorchLM" else "generation.api"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
