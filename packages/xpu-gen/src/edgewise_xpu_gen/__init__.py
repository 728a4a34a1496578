"""4-bit chat generation for Intel GPUs and CPUs."""

from typing import TYPE_CHECKING

from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_core.sampling import Sampling
    from edgewise_xpu_gen.conversion import convert
    from edgewise_xpu_gen.generation import Generation, Generator, Options
    from edgewise_xpu_gen.loading import load
    from edgewise_xpu_gen.prompts import Prompt

__all__ = ["Generation", "Generator", "Options", "Prompt", "Sampling", "convert", "load"]
__getattr__ = exports(
    __name__,
    {
        "conversion": ["convert"],
        "generation": ["Generation", "Generator", "Options", "Sampling"],
        "loading": ["load"],
        "prompts": ["Prompt"],
    },
)

DEVICES = ("auto", "xpu", "cpu")
ENGINES = ("auto", "native", "openvino", "ipex-llm")
