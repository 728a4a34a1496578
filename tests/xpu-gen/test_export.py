"""`convert`: calibration's codes reach the file, and the file is run against its source."""

import json
import re

import numpy as np
import pytest
import torch

import families
from edgewise_core.errors import QualityError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record
from edgewise_core.testing import all_logits
from edgewise_xpu_gen import convert
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.weights import export
from quant_models import simulated
from xpu_models import edit_json, run_process

TOKENS = list(range(3, 120))
NO_TORCH = "import sys\nsys.modules.update(torch=None, transformers=None)"


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_the_default_needs_no_torch_and_copies_only_the_models_own_files(tmp_path):
    folder = families.save_family(tmp_path / "source", "llama", initializer_range=0.1)
    own = {path.name for path in folder.iterdir()} - {"model.safetensors"}
    for name in "credentials.json", "results.json", "optimizer.model":
        (folder / name).write_text("{}")
    done = run_process("xpu_convert", folder, "-o", tmp_path / "out", before=NO_TORCH)
    assert 1e-4 < float(re.search(r"KL (\S+) from its source", done.stderr)[1]) < 0.1, done.stderr
    ours = {"weights.bin", "xpu-gen.json", "edgewise.json"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == own | ours
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}
    source = Record.read(tmp_path / "out").source
    assert (source, source.hash) == (str(folder), Checkpoint.find(folder).content_hash)


def test_a_folder_that_computes_something_else_is_not_published(tmp_path, monkeypatch):
    folder = families.save_family(tmp_path / "source", "granite", logits_scaling=0.2)
    write_folder = export.write_folder

    def without_a_feature(source, path, *rest):
        write_folder(source, path, *rest)
        edit_json(path / "xpu-gen.json", config=source.config | {"embedding_multiplier": 1})

    monkeypatch.setattr(export, "write_folder", without_a_feature)
    with pytest.raises(QualityError, match="broken"):
        convert(folder, tmp_path / "out", bits=32, threads=1)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("name", ["llama", "phi4-mini", "gemma3", "moonlight"])
def test_calibrated_codes_are_the_ones_that_run(name, tmp_path, monkeypatch):
    folder = families.save_family(tmp_path / "source", name, initializer_range=0.1)
    seen, write_folder = {}, export.write_folder

    def watched(*arguments):
        seen.update(model=simulated(arguments[-1]), grids=arguments[-1].grids)
        write_folder(*arguments)

    monkeypatch.setattr(export, "write_folder", watched)
    monkeypatch.setattr(export, "_reference", lambda *_: None)
    most = 0.17 if name == "llama" else None
    (tmp_path / "text.txt").write_text("The water in the river is colder than the air.")
    options = {"max_mb": most, "calibration": tmp_path / "text.txt", "threads": 1}
    out = convert(folder, tmp_path / "out", **options)
    manifest = json.loads((out / "xpu-gen.json").read_text())
    assert open_model(out, device="cpu").inside().making(None).max_mb == most
    assert "quantisation" in Record.read(out).fields
    if name == "llama":
        assert "bridge.weight" in manifest["weights"] and size(out) <= most * 1e6
    if name == "gemma3":
        assert manifest["weights"]["model.embed_tokens.weight"][1] == 4
    floats = {"cache_precision": "f32", "activation_group": 0}
    got = all_logits(
        open_model(out, engine="openvino", device="cpu", **floats).load(1).engine, TOKENS
    )
    with torch.inference_mode():
        expected = seen["model"](torch.tensor([TOKENS])).logits[0].numpy()
    # The simulation leaves routed experts unrounded.
    assert np.abs(got - expected).mean() < (0.1 if name == "moonlight" else 1e-4)
    native = all_logits(open_model(out, device="cpu").load(1).engine, TOKENS)
    assert np.median(np.abs(native - got)) < 0.02
