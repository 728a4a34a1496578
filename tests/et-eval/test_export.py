import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

from edgewise_core.logits import kl_divergence
from edgewise_core.source.record import Record
from edgewise_core.testing import all_logits, check_engine
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.export.cli import et_export
from edgewise_et_eval.pte.runtime import PteFile
from edgewise_quant import Grid, Quantised, round_matrix
from edgewise_quant.stored import store
from et_models import CONTEXT, export, reference
from families import save_family
from tiny_models import reference_logits, save_tiny_model


def run(*words):
    return CliRunner().invoke(et_export, list(map(str, words)), catch_exceptions=False)


def test_float32_matches_transformers(models):
    backend = open_file(models.ours)
    model = backend.load(1)
    assert (model.notices, model.engine.facts.rewind) == ([], True)
    check_engine(model.engine, reference(models.deep_source), atol=3e-4)
    assert backend.source == str(models.deep_source)
    assert backend.tokenizer == models.ours.with_name("tokenizer.json")
    assert str(models.deep_source).encode() not in models.ours.read_bytes()
    assert not PteFile(models.ours).quantised
    metadata = PteFile(models.ours).metadata
    assert (metadata["get_bos_id"], metadata["get_eos_ids"]) == ([1], [2])


def test_the_whole_command_beside_another_models_files(tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen2", num_hidden_layers=3)
    (tmp_path / "config.json").write_text("{}")
    options = ["--max-length", CONTEXT, "--logits", "LAST", "--max-mb", 0.24]
    result = run(source, "-o", tmp_path / "m.pte", *options)
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
    assert "groups of 32" in result.stderr
    assert (tmp_path / "config.json").read_text() == "{}"
    backend = open_file(tmp_path / "m.pte")
    assert backend.tokenizer == tmp_path / "m.tokenizer" / "tokenizer.json"
    assert backend.source == str(source)
    assert backend.source.hash
    assert PteFile(backend.path).quantised
    assert b"embedding_byte" in backend.path.read_bytes()
    assert sum(file.stat().st_size for file in backend.files()) <= 240_000
    assert backend.inside().making(None).max_mb == 0.24

    fields = Record.read(backend.path).fields
    assert f"KL {fields['kl']:.3g}" in result.stderr
    bits = fields["quantisation"]["bits"]
    assert {bits[name] for name in bits if "layers" in name} == {4, 8}
    engine, tokens = backend.load(1).engine, list(range(10, 50))
    assert (engine.facts.all_rows, engine.facts.rewind) == (False, True)
    assert kl_divergence(reference(source)(tokens), all_logits(engine, tokens)).mean() < 0.1


@pytest.mark.parametrize(
    ("name", "width", "quantize", "finer"),
    [
        ("qwen2", 128, "8da4w", r"embed|0.*(down|gate)|1.*v_proj"),
        ("phi4-mini", 100, "8da8w", ""),  # fused matrices, and a width that no group divides
    ],
)
def test_the_file_holds_the_very_codes_that_it_was_given(tmp_path, name, width, quantize, finer):
    """Another model's codes, some at 8 bits, so that a matrix taken from the source would show."""
    settings = {"tie_word_embeddings": False, "initializer_range": 0.05, "intermediate_size": width}
    source = save_family(tmp_path / "source", name, **settings)
    model, grids = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False), {}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            grids[path] = Grid(8, 0) if re.search(finer, path) else Grid(4, 32, "bfloat16")
            module.weight[5] = 0  # XNNPACK refuses a scale of 0
            rounded = round_matrix(module.weight.flip(1).numpy(), grids[path])
            store(source, path, rounded)
            module.weight.copy_(torch.from_numpy(rounded.values()))
    quantised = Quantised(source, grids, {})
    path = export(
        source, tmp_path / "m.pte", max_length=CONTEXT, quantised=quantised, quantize=quantize
    )
    assert PteFile(path).quantised
    tokens = list(range(10, 50))
    got, want = all_logits(open_file(path).load(1).engine, tokens), reference_logits(model)(tokens)
    # What is left is the rounding of activations. One wrong matrix gives over 0.2.
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < 0.03


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({}, ["-G", "128"], "Use one of [32, 64]"),
        ({"hidden_size": 48}, [], "--quantize none"),
        ({"vocab_size": 100}, [], "do not belong together"),
        ({}, ["--quantize", "none", "-G", "32"], "no meaning"),
        ({}, ["--max-mb", "0.05"], "the smallest export"),
    ],
)
def test_refusals_leave_nothing_behind(tmp_path, settings, words, message):
    result = run(save_tiny_model(tmp_path / "in", **settings), "-o", tmp_path / "m.pte", *words)
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_an_existing_file_is_kept(models, tmp_path):
    (tmp_path / "m.pte").write_text("mine")
    assert "--force" in run(models.source, "-o", tmp_path / "m.pte").stderr
    assert (tmp_path / "m.pte").read_text() == "mine"


def test_missing_weights_are_not_made_up(models, tmp_path):
    source = shutil.copytree(models.source, tmp_path / "in")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    assert "lacks 9 weights" in run(source, "-o", tmp_path / "m.pte").stderr


def test_record_of_format_1_names_its_own_file_only(tmp_path):
    shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", tmp_path, dirs_exist_ok=True)
    assert open_file(tmp_path / "model.pte").source == "org/name"
    (tmp_path / "model.pte").write_bytes(b"another")
    assert open_file(tmp_path / "model.pte").source is None


@pytest.mark.data
def test_smollm2_matches_the_reference_scores(data_dir, et_eval, tmp_path):
    options = ["--quantize", "none", "--max-length", 256]
    assert run("HuggingFaceTB/SmolLM2-135M-Instruct", "-o", "m.pte", *options).exit_code == 0
    task = ["--tasks", "arc_challenge", "--limit", 50, "--data-dir", data_dir]
    samples = et_eval("--pte", "m.pte", *task).results["samples"]["arc_challenge"]
    lines = (data_dir.parent / "reference" / "arc_challenge.jsonl").read_text().splitlines()
    for sample, line in zip(samples, lines, strict=True):
        got = [score for score, _ in sample["filtered_resps"]]
        np.testing.assert_allclose(got, json.loads(line)["loglikelihoods"], atol=0.002, rtol=0)
