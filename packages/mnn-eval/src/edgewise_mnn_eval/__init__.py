"""lm-eval scores from MNN language models. Importing this registers the lm-eval model "mnn"."""

from typing import TYPE_CHECKING, Any

from edgewise_core.evaluation import register

if TYPE_CHECKING:
    from edgewise_mnn_eval.lm import MNNLM

__all__ = ["MNNLM"]

register("mnn", "edgewise_mnn_eval.lm:MNNLM")


def __getattr__(name: str) -> Any:
    if name != "MNNLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgewise_mnn_eval.lm import MNNLM

    return MNNLM
