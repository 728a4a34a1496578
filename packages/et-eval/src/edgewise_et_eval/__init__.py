"""lm-eval scores from ExecuTorch models. Importing this registers the model "executorch"."""

from typing import TYPE_CHECKING, Any

from edgewise_core.evaluation import register

if TYPE_CHECKING:
    from edgewise_et_eval.lm import ExecuTorchLM

__all__ = ["ExecuTorchLM"]

register("executorch", "edgewise_et_eval.lm:ExecuTorchLM")


def __getattr__(name: str) -> Any:
    if name == "ExecuTorchLM":
        from edgewise_et_eval import lm

        return lm.ExecuTorchLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
