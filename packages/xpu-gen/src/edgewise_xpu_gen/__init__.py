"""4-bit chat generation for Intel GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgewise_core.sampling import Sampling
    from edgewise_xpu_gen.conversion import convert
    from edgewise_xpu_gen.generation import Generation, Generator, Options
    from edgewise_xpu_gen.loading import load
    from edgewise_xpu_gen.prompts import Prompt

__all__ = ["Generation", "Generator", "Options", "Prompt", "Sampling", "convert", "load"]

DEVICES = ("auto", "xpu", "cpu")
ENGINES = ("auto", "native", "openvino", "ipex-llm")


def __getattr__(name: str) -> Any:
    """Import on first use, so that --help is instant."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"convert": "conversion", "load": "loading"}.get(name, "generation")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
