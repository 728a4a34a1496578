"""What the Edgewise tools share. The package itself loads nothing until a name is used."""

from typing import TYPE_CHECKING

from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_core.evaluation.api import evaluate
    from edgewise_core.generation.answer import Answer, Options
    from edgewise_core.generation.prompts import Prompt
    from edgewise_core.generation.sampling import Sampling
    from edgewise_core.workers.speaker import load

__all__ = ["Answer", "Options", "Prompt", "Sampling", "evaluate", "load"]
__getattr__ = exports(
    __name__,
    {
        ".evaluation.api": ["evaluate"],
        ".generation.answer": ["Answer", "Options"],
        ".generation.prompts": ["Prompt"],
        ".generation.sampling": ["Sampling"],
        ".workers.speaker": ["load"],
    },
)
