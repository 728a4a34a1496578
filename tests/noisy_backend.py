"""The exact fake engine with noise on its logits, to stand for a quantised file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError
from edgewise_core.testing import FakeEngine
from fake_backend import ByteTokenizer


class NoisyEngine(FakeEngine):
    def __init__(self, backend):
        super().__init__(Facts(vocab_size=259, context_length=backend.context))
        self.noise, self.after = backend.noise, ByteTokenizer().encode(backend.after)

    def row(self, prefix):
        noise = np.random.default_rng(len(prefix)).standard_normal(259, np.float32)
        starts_so = list(prefix[: len(self.after)]) == self.after
        return super().row(prefix) + self.noise * starts_so * noise


@dataclass
class NoisyBackend:
    noise: float = 0
    after: str = ""
    """Only texts that start with this get the noise."""
    context: int | None = None
    path = Path("noisy")

    def files(self):
        return []

    def memory(self):
        return 1

    def load(self, threads):
        if self.noise < 0:
            raise ModelError("It does not load.")
        engine, tokenizer = NoisyEngine(self), ByteTokenizer()
        settings = {"noise": self.noise, "after": self.after}
        return Model(
            engine=engine, tokenizer=tokenizer, runtime="fake", version="1", settings=settings
        )
