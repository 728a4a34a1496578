"""The one model that a worker holds, whether it scores (`host`) or answers (`speaker`)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgewise_core.backend import Backend, Model
from edgewise_core.engine import Facts

model: Model


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What every parent is told of it."""

    facts: Facts
    runtime: str
    version: str
    device: str
    settings: Mapping[str, Any]
    notices: Sequence[str]
    has_chat_template: bool
    repetition_penalty: float


def load(backend: Backend, threads: int) -> Model:
    global model
    model = backend.load(threads)
    return model


def describe() -> Loaded:
    return Loaded(
        facts=model.engine.facts,
        runtime=model.runtime,
        version=model.version,
        device=model.device,
        settings=dict(model.settings),
        notices=list(model.notices),
        has_chat_template=model.tokenizer.chat is not None,
        repetition_penalty=model.repetition_penalty,
    )


def can_extend() -> bool:
    return model.extend is not None


def extend() -> Loaded:
    """Call `Model.extend`, unless that has been done."""
    if step := model.extend:
        model.extend = None
        step()
    return describe()
