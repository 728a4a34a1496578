"""4-bit chat generation for Intel GPUs and CPUs."""

from typing import TYPE_CHECKING

from edgewise_core.lazy import exports

if TYPE_CHECKING:
    from edgewise_core import Answer as Generation
    from edgewise_core import Options, Prompt, Sampling
    from edgewise_xpu_gen.generate import Generator, load
    from edgewise_xpu_gen.weights.export import convert

__all__ = ["Generation", "Generator", "Options", "Prompt", "Sampling", "convert", "load"]
__getattr__ = exports(
    __name__,
    {
        ".weights.export": ["convert"],
        ".generate": ["Generator", "load"],
        "edgewise_core": ["Answer as Generation", "Options", "Prompt", "Sampling"],
    },
)

DEVICES = ("auto", "xpu", "cpu")
ENGINES = ("auto", "native", "openvino", "ipex-llm")
