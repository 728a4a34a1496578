"""4-bit chat generation for Intel GPUs and CPUs."""

from typing import TYPE_CHECKING

from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_core.generation.sampling import Sampling
    from edgewise_xpu_gen.generate import Generation, Generator, Options
    from edgewise_xpu_gen.loading import load
    from edgewise_xpu_gen.prompts import Prompt
    from edgewise_xpu_gen.weights.conversion import convert

__all__ = ["Generation", "Generator", "Options", "Prompt", "Sampling", "convert", "load"]
__getattr__ = exports(
    __name__,
    {
        "weights.conversion": ["convert"],
        "generate": ["Generation", "Generator", "Options", "Sampling"],
        "loading": ["load"],
        "prompts": ["Prompt"],
    },
)

DEVICES = ("auto", "xpu", "cpu")
ENGINES = ("auto", "native", "openvino", "ipex-llm")
