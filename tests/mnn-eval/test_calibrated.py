"""Calibrated exports. How well the codes are chosen is tested with edgewise-quant."""

import contextlib
import json

import numpy as np
import pytest

import families
from edgewise_core.errors import UsageError
from edgewise_core.probes import probe_tokens
from edgewise_core.testing import all_logits
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.export.grids import grid
from edgewise_quant import BRIDGE, round_matrix, run
from quant_models import load, simulated
from tiny_models import reference_logits, save_tiny_model

# Wide enough that float16 scales make room for the bridge, and for some 8-bit matrices.
ROOMY = {"intermediate_size": 768, "initializer_range": 0.05}


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def record(folder):
    return json.loads((folder / "edgewise.json").read_text())["quantisation"]


def round_the_rest(model, result):
    """What the exporter does to an untied table, routers and experts."""
    for name, weight in model.named_parameters():
        rows = weight.view(-1, weight.shape[-1]).numpy()
        if ".experts." in name or name.endswith(".gate.weight"):
            rows[:] = round_matrix(rows, grid(4 if ".experts." in name else 8, 64)).values()
        elif "embed_tokens" in name and not model.config.tie_word_embeddings:
            weight.copy_(weight.bfloat16())
    return model


@pytest.fixture
def meant(monkeypatch):
    """Gets the model that each calibration means the file to be."""
    models, quantising = [], run.quantising

    @contextlib.contextmanager
    def watched(*args):
        with quantising(*args) as result:
            models.append(round_the_rest(simulated(result), result))
            yield result

    monkeypatch.setattr(run, "quantising", watched)
    return models


@pytest.mark.parametrize("name", families.works("mnn-export"))
def test_the_default_export_holds_the_calibrated_model(name, export, meant, tmp_path):
    source = families.save_family(tmp_path / "source", name, **ROOMY)
    folder = export(source, tmp_path / "mnn", effort="quick")
    model = MnnBackend(folder, exact=True).load(1)
    tokens = probe_tokens(model.engine.facts, 128, seed=0)
    want = reference_logits(meant[0])(tokens)
    np.testing.assert_allclose(all_logits(model.engine, tokens), want, atol=0.01 * want.std())
    assert model.settings["dynamic_option"] == 2
    if name == "llama":
        assert BRIDGE in record(folder)["bits"]
        shipped = MnnBackend(folder).load(1).engine
        assert shipped.facts.max_tree
        assert np.abs(all_logits(shipped, tokens) - want).mean() < 0.03 * want.std()


def test_the_same_inputs_give_the_same_bytes_and_no_larger_weights(export, tmp_path):
    source = save_tiny_model(tmp_path / "source", tie_word_embeddings=True, **ROOMY)
    one, other = (export(source, tmp_path / name, effort="quick") for name in "ab")
    for path in one.iterdir():
        assert path.read_bytes() == (other / path.name).read_bytes(), path.name
    plain = export(source, tmp_path / "plain")
    ours, usual = ((folder / "llm.mnn.weight").stat().st_size for folder in (one, plain))
    # An 8-bit matrix also has a longer header.
    assert ours <= usual + 280 * list(record(one)["bits"].values()).count(8)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3-moe"])
def test_the_smallest_size_that_is_named_can_be_met(name, export, tmp_path):
    source, said = families.save_family(tmp_path / "source", name, **ROOMY), []
    with pytest.raises(UsageError, match="the smallest export") as refusal:
        export(source, tmp_path / "mnn", effort="quick", max_mb=0.01)
    limit = float(str(refusal.value).split()[-3])
    folder = export(source, tmp_path / "mnn", effort="quick", max_mb=limit, notify=said.append)
    assert 0.75 * limit < size(folder) / 1e6 <= limit
    assert not any("done again" in line for line in said)
    assert MnnBackend(folder).inside().making(None).max_mb == limit


@pytest.mark.parametrize("effort", ["none", "quick"])
def test_rows_that_are_no_multiple_of_the_block(effort, export, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 176, "initializer_range": 0.05}
    source = save_tiny_model(tmp_path / "source", tie_word_embeddings=True, **sizes)
    engine = MnnBackend(export(source, tmp_path / "mnn", bits=8, effort=effort)).load(1).engine
    tokens = probe_tokens(engine.facts, 32, seed=0)
    want = reference_logits(load(source))(tokens)
    assert np.abs(all_logits(engine, tokens) - want).mean() < 0.05 * want.std()
