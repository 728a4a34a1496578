"""The options that choose the questions and their prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    tasks: Sequence[str]
    limit: float | None = None
    num_fewshot: int | None = None
    seed: Sequence[int] = (0, 1234, 1234, 1234)
    """For Python, NumPy, sampling and few-shot examples."""
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    apply_chat_template: bool = False
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    system_instruction: str | None = None
    include_path: Sequence[Path] = ()
    data_dir: Path | None = None
