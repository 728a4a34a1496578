"""A runtime whose speed and memory are known: it sleeps, and holds a block for each token."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.bench.loop import Lap, UnfitError
from edgewise_core.engine import Facts
from fake_backend import ByteTokenizer

PROMPT_SECONDS, STEP_SECONDS, TOKEN_BYTES = 0.002, 0.02, 2**20


class SleepingEngine:
    def __init__(self, spec):
        self.facts = Facts(vocab_size=259, context_length=spec.get("context"), max_call=16)
        self._cache, self._seen, self._spec = [], set(), spec

    def forward(self, tokens, start, rows):
        self._cache += [
            np.ones(TOKEN_BYTES, np.uint8) for _ in range(start + len(tokens) - len(self._cache))
        ]
        time.sleep(STEP_SECONDS if len(tokens) == 1 else PROMPT_SECONDS * len(tokens))
        if (start, len(tokens)) not in self._seen:  # as a runtime plans each new shape
            self._seen.add((start, len(tokens)))
            time.sleep(0.02)
        logits = np.full((rows, 259), self._spec.get("logit", 0.0), np.float32)
        logits[:, 2] = 1  # it would stop at once
        return logits


@dataclass
class SleepingBackend:
    path: Path
    source = None

    def files(self):
        return [self.path]

    def memory(self):
        return 1

    def load(self, threads):
        time.sleep(0.1)
        engine = SleepingEngine(json.loads(self.path.read_text()))
        return Model(
            engine=engine, tokenizer=ByteTokenizer(), runtime="sleeper", version="1", settings={}
        )


class OwnLoop:
    name = "its own loop"

    def __init__(self, fault, threads):
        self._fault, self._threads = fault, threads

    def lap(self, prompt_tokens, new_tokens):
        if prompt_tokens == 8 and self._fault == "unfit":
            raise UnfitError("eight is too few")
        if prompt_tokens == 8 and self._fault == "crash":
            os.abort()
        return Lap(prompt_tokens / 1000 / self._threads, new_tokens / 50, new_tokens)


class OwnLoopBackend(SleepingBackend):
    def bare(self):
        fault = json.loads(self.path.read_text()).get("fault")
        return lambda threads: OwnLoop(fault, threads)
