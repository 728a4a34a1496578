"""lm-eval scores from MNN language models. Importing this registers the lm-eval model "mnn"."""

from typing import TYPE_CHECKING

from edgewise_core.evaluation import register
from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_mnn_eval.cli import evaluate
    from edgewise_mnn_eval.lm import MNNLM

__all__ = ["MNNLM", "evaluate"]
__getattr__ = exports(__name__, {".lm": ["MNNLM"], ".cli": ["evaluate"]})

register("mnn", "edgewise_mnn_eval.lm:MNNLM")
