"""lm-eval scores from ExecuTorch models. Importing this registers the model "executorch"."""

from typing import TYPE_CHECKING

from edgewise_core.evaluation import register
from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_core import Answer
    from edgewise_et_eval.cli import evaluate
    from edgewise_et_eval.generation.api import Generator, check
    from edgewise_et_eval.generation.values import Check, CheckError
    from edgewise_et_eval.lm import ExecuTorchLM

__all__ = ["Answer", "Check", "CheckError", "ExecuTorchLM", "Generator", "check", "evaluate"]
__getattr__ = exports(
    __name__,
    {
        ".cli": ["evaluate"],
        ".generation.api": ["Generator", "check"],
        ".generation.values": ["Check", "CheckError"],
        "edgewise_core": ["Answer"],
        ".lm": ["ExecuTorchLM"],
    },
)

register("executorch", "edgewise_et_eval.lm:ExecuTorchLM")
