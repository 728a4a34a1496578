"""A model that costs nothing, or a set time for each token, so that only our own work is timed.

Run as a script, it is an evaluation command: null_backend.py SECONDS_PER_TOKEN [OPTIONS].
"""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.engine import Facts

LOGITS = np.random.default_rng(0).standard_normal((4096, 64), np.float32)


class WordLengths:
    vocab_size, bos_id, eos_id, stop_ids, chat = 64, 0, 0, frozenset([0]), None

    def encode(self, text, *, special=True):
        return list(map(len, text.split()))

    def decode(self, ids, *, special=False):
        return "<s>"


@dataclass
class NullBackend:
    cost: float
    path = Path(__file__).resolve()
    source = None
    facts = Facts(vocab_size=64, rewind=True, max_call=4096)

    def files(self):
        return [self.path]

    def memory(self):
        return 1

    def load(self, threads):
        return Model(engine=self, tokenizer=WordLengths(), runtime="null", version="", settings={})

    def forward(self, tokens, start, rows):
        end = time.thread_time() + self.cost * len(tokens)
        while time.thread_time() < end:
            pass
        return LOGITS[:rows]


if __name__ == "__main__":
    import click

    import null_backend
    from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options
    from edgewise_core.evaluation.run import run

    @click.command(cls=EvaluationCommand)
    @click.argument("cost", type=float)
    @evaluation_options(default_tasks="arc_challenge")
    def main(cost, **shared):
        run(null_backend.NullBackend(cost), Options(**shared), piped=lambda _: "")

    main()
