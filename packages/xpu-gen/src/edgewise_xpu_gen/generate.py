"""A model in the caller's own process, so that its engine can be measured too."""

import os
import time

from edgewise_core.backend import Model
from edgewise_core.engine import Engine
from edgewise_core.errors import Notify, silent
from edgewise_core.generation import generator
from edgewise_core.system.machine import cores
from edgewise_core.workers.speaker import speaker_of
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.weights.conversion import check_settings


class Generator(generator.Generator):
    def __init__(self, model: Model, notify: Notify, started: float) -> None:
        self.tokenizer, self.device = model.tokenizer, model.device
        self.engine_name: str = model.settings["engine"]
        self._speaker = speaker = speaker_of(model, started)
        super().__init__(lambda method, *arguments: method(speaker, *arguments), notify)
        for message in model.notices:
            notify(message)

    @property
    def engine(self) -> Engine:
        return self._speaker.lend_engine()


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    engine: str = "auto",
    bits: int | None = None,
    threads: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    notify: Notify = silent,
) -> Generator:
    """Load a folder or Hub id. A checkpoint is converted on first use, by default to 4 bits."""
    started = time.time()
    check_settings(bits, threads)
    backend = open_model(
        model,
        device=device,
        engine=engine,
        bits=bits,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
        notify=notify,
    )
    return Generator(backend.load(threads or cores()), notify, started)
