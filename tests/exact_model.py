"""A tiny exact model with real tokenizer files, which stands for a source and for its exports."""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.engine import Facts
from edgewise_core.source.record import SourceName
from edgewise_core.testing import FakeEngine
from edgewise_core.tokenizer_files import load_tokenizer, tokenizer_files


class ExactEngine(FakeEngine):
    """`noise` damages it. With a `script`, it says that after the text `cue`."""

    def __init__(self, weights, tokenizer):
        facts = {"vocab_size": 320, "rewind": True, "max_tree": 256, **weights.get("facts", {})}
        super().__init__(Facts(**facts))
        self.weights, self.tokenizer = weights, tokenizer

    def row(self, prefix):
        random = np.random.default_rng(zlib.crc32(np.array(prefix, np.int32).tobytes()))
        row = 3 * random.standard_normal(320, np.float32)
        row += self.weights.get("noise", 0) * random.standard_normal(320, np.float32)
        if script := self.weights.get("script"):
            said = self.tokenizer.decode(prefix, special=True).rpartition(self.weights["cue"])[2]
            row[self.tokenizer.encode(script.removeprefix(said) or "<|im_end|>")[0]] = 50
        padding = self.facts.vocab_size - 320
        return np.pad(row, (0, padding), constant_values=self.weights.get("padding", -30))


@dataclass
class ExactBackend:
    path: Path
    source = None

    @property
    def weights(self):
        return json.loads((self.path / "weights.json").read_text())

    @property
    def name(self):
        return SourceName(str(self.path))

    @property
    def vocab_size(self):
        return self.weights.get("facts", {}).get("vocab_size", 320)

    @property
    def checkpoint(self):
        return SimpleNamespace(context_length=self.weights.get("facts", {}).get("context_length"))

    def files(self):
        return [self.path / "weights.json", *tokenizer_files(self.path)]

    def memory(self):
        return 1

    def load(self, threads):
        tokenizer, weights = load_tokenizer(self.path), self.weights
        if app := weights.get("app"):
            tokenizer = dataclasses.replace(
                tokenizer, chat=dataclasses.replace(tokenizer.chat, **app)
            )
        self.ballast = b"x" * (weights.get("ballast_mb", 0) * 2**20)
        engine = ExactEngine(weights, tokenizer)
        return Model(engine=engine, tokenizer=tokenizer, runtime="exact", version="1", settings={})


if __name__ == "__main__":
    import click

    import exact_model
    from edgewise_core.evaluation import reference
    from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options
    from edgewise_core.evaluation.run import run

    @click.command(cls=EvaluationCommand)
    @click.argument("model", type=click.Path(resolve_path=True, path_type=Path))
    @evaluation_options(default_tasks="edgewise_quick_choice")
    def main(model, **shared):
        reference.source_of = lambda _, name: exact_model.ExactBackend(Path(name).resolve())
        run(exact_model.ExactBackend(model), Options.take(shared))

    main()
