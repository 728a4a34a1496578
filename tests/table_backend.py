"""A source whose layers do nothing, so that a table of logits is an exact export of it.

Faults are planted in the export by keys of its spec.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.check.inside import Change, Making, Peak, UnreadableError
from edgewise_core.engine import Facts
from edgewise_core.tokenizer_files import load_tokenizer, tokenizer_files


def save_source(folder):
    import torch
    from transformers import AutoModelForCausalLM

    from tiny_models import save_tiny_model

    save_tiny_model(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.config.max_position_embeddings = 4096
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        table = model(torch.arange(model.config.vocab_size)[:, None]).logits[:, 0]
    model.save_pretrained(folder)
    np.save(folder / "table.npy", table.numpy())
    return folder


def export(source, folder, **spec):
    folder.mkdir()
    for file in [*tokenizer_files(source), source / "table.npy"]:
        shutil.copy(file, folder)
    (folder / "spec.json").write_text(json.dumps({"source": str(source), **spec}))
    return folder


def table_of(folder, noise):
    table = np.load(folder / "table.npy")
    return table + noise * np.random.default_rng(0).standard_normal(table.shape, np.float32)


class TableEngine:
    def __init__(self, folder, spec):
        self.spec = spec
        self.usual = table_of(folder, spec.get("noise", 0))
        self.faulty = table_of(folder, spec.get("fault", 0))
        self.facts = Facts(vocab_size=len(self.usual), context_length=spec.get("context"))

    def forward(self, tokens, start, rows):
        if not start:
            self.first = tokens[0]
        places = np.arange(start, start + len(tokens))
        faulty = (places >= self.spec.get("from", 10**6)) | (self.first == self.spec.get("first"))
        logits = np.where(faulty[:, None], self.faulty[list(tokens)], self.usual[list(tokens)])
        return logits[len(tokens) - rows :]


@dataclass
class TableBackend:
    path: Path

    @property
    def spec(self):
        return json.loads((self.path / "spec.json").read_text())

    @property
    def source(self):
        return self.spec["source"]

    def files(self):
        return sorted(self.path.iterdir())

    def memory(self):
        return self.spec.get("memory", 1)

    def load(self, threads):
        engine, tokenizer = TableEngine(self.path, self.spec), load_tokenizer(self.path)
        return Model(engine=engine, tokenizer=tokenizer, runtime="table", version="1", settings={})

    def inside(self):
        return TableInside(self.spec) if "bits" in self.spec else None


@dataclass
class TableInside:
    spec: dict

    def making(self, context):
        options = {bits: ["--bits", str(bits)] for bits in (4, 8, 16)}
        recipe = {key: self.spec[key] for key in ("bits", "effort", "max_mb") if key in self.spec}
        return Making(exporter="tabulate", options=options, **recipe)

    def twin(self, question):
        raise UnreadableError("A table has no matrices.")

    def peak(self, texts, threads):
        cure = Change("Use float32.", {"precision": "high"})
        return Peak(self.spec.get("peak", 100), "in layer 1", cure)
