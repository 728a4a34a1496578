"""Loading a model to generate from."""

import os

from edgewise_core.errors import Notify
from edgewise_core.system.machine import cores
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.generate import Generator
from edgewise_xpu_gen.weights.conversion import check_settings, silent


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
    loaded = backend.load(threads or cores())
    return Generator(
        loaded.engine,
        loaded.tokenizer,
        engine_name=backend.engine,
        device=backend.device,
        family="",
        notify=notify,
    )
