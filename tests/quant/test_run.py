import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from edgewise_core.check.builtin import builtin_samples
from edgewise_core.check.samples import Sample
from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import cache_folder
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_quant import BRIDGE, HEAD, TABLE, Target, calibration, run, saving, transform
from edgewise_quant.network import Network
from edgewise_quant.sampler import sampler
from families import save_family
from quant_models import EIGHT, FOUR, MNN, XNNPACK, content, kl, load, quantised, simulated
from tiny_models import save_tiny_model
from tiny_vision_models import save_llava, save_smolvlm

IDS = torch.randint(3, 320, (4, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """In bfloat16, as models are published, and wide enough for a bridge to fit."""
    folder = save_family(tmp_path_factory.mktemp("tied"), "llama", intermediate_size=256)
    model = load(folder)
    model.model.norm.weight.uniform_(0.5, 2, generator=torch.Generator().manual_seed(0))
    model.bfloat16().save_pretrained(folder)
    return folder


def size(result):
    return sum(grid.size(*result.matrix(n).codes.shape) for n, grid in result.grids.items())


def test_a_bridge_keeps_a_rotated_table_tied(tied, tmp_path):
    with quantised(tied, tmp_path, MNN) as result:
        assert result.grids[BRIDGE] == EIGHT
        assert TABLE not in result.grids
        model = load(result.folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert kl(load(tied), simulated(result, rounded=False), IDS) < 1e-3
        shapes = [result.matrix(name).codes.shape for name in result.grids if name != BRIDGE]
        assert size(result) <= sum(MNN.usual(None).size(*shape) for shape in shapes)


@pytest.mark.parametrize("change", [{"tied": "keep"}, {"usual": None}])
def test_without_a_bridge_or_room_for_one_a_tied_table_is_not_rotated(tied, tmp_path, change):
    with quantised(tied, tmp_path, dataclasses.replace(MNN, **change)) as result:
        assert not result.record["transform"]["rotated"]
        assert BRIDGE not in result.grids
        assert kl(load(tied), load(result.folder), IDS) < 1e-6


def test_a_transform_that_fails_its_proof_is_left_out(tmp_path, monkeypatch):
    """OLMo 2 has the name of a norm of Llama's in another place."""
    folder = save_tiny_model(tmp_path / "olmo", "olmo2")
    with quantised(folder, tmp_path, XNNPACK) as result:
        assert [set(d) for d in result.record["transform"]["smoothing"]] == [
            {"values", "inner"}
        ] * 2
        assert kl(load(folder), load(result.folder), IDS) < 1e-6
    monkeypatch.setattr(transform, "rotate", lambda x, _, **__: 2 * x)
    folder = save_family(tmp_path / "llama", "llama")
    with quantised(folder, tmp_path, XNNPACK) as result:
        assert not result.record["transform"]["rotated"]
        assert kl(load(folder), load(result.folder), IDS) < 1e-6


def test_room_goes_to_the_matrices_that_gain_most(tmp_path):
    folder = save_family(tmp_path / "source", "mistral")
    model = load(folder)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 0.01
    model.model.layers[0].mlp.down_proj.weight *= 0.01
    model.save_pretrained(folder)

    def together(matrix):
        return matrix.name.replace("up_proj", "gate_proj")

    target = Target(grids=lambda m: [FOUR, EIGHT] if m.layer is not None else [], together=together)
    least = 2 * FOUR.size(64, 64 * 3 + 128 * 3)
    with quantised(folder, tmp_path, target, max_mb=(least + 3 * 4096) / 1e6) as result:
        assert size(result) == least + 3 * 4096
        fine = {name for name, bits in result.record["bits"].items() if bits == 8}
        assert fine == {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    with quantised(folder, tmp_path, target, max_mb=100) as result:
        assert set(result.grids.values()) == {EIGHT}


def test_refitting_lowers_the_damage(tied, tmp_path, monkeypatch):
    source, found = load(tied), []
    fresh = calibration.continued(source, IDS.view(-1, 1).tolist(), 24, lambda _: None)
    for refit in False, True:
        monkeypatch.setitem(run.RECIPES, "full", run.Recipe(128, 24, (8, 16), refit))
        with quantised(tied, tmp_path, XNNPACK, "full") as result:
            found.append(kl(source, simulated(result, 0), fresh))
    assert found[1] < found[0]


def test_an_interrupted_run_goes_on_to_the_same_bytes(tied, tmp_path, monkeypatch):
    with quantised(tied, tmp_path, MNN, "full") as result:
        expected = content(result)
    save_layer, saved = saving.save_layer, []

    def interrupt(folder, network, index, layer):
        saved.append(index)
        if saved == [0, 1]:
            raise KeyboardInterrupt
        save_layer(folder, network, index, layer)

    monkeypatch.setattr(saving, "save_layer", interrupt)
    with pytest.raises(KeyboardInterrupt), quantised(tied, tmp_path, MNN, "full"):
        pass
    notices = []
    with quantised(tied, tmp_path, XNNPACK, "full", notify=notices.append):
        assert not any("Resuming" in notice for notice in notices)
    monkeypatch.delattr(calibration, "continued")
    with quantised(tied, tmp_path, MNN, "full", notify=notices.append) as result:
        assert content(result) == expected
    assert saved == [0, 1, 0, 1, 1]
    assert not any(path.is_dir() for path in cache_folder("quant").iterdir())


def test_samples_are_drawn_from_the_model(tied):
    model = load(tied)
    network = Network(Checkpoint.find(tied), 1)
    whole = sampler(network.model, network.layers, "cpu")
    tokens = calibration.continued(whole, [[5], [6, 7, 8], list(range(12))], 12, lambda _: None)
    assert tokens[2].tolist() == list(range(12))
    assert tokens[1, :3].tolist() == [6, 7, 8]
    uniform = torch.rand(3, 12, generator=torch.Generator().manual_seed(0))
    bounds = model(tokens).logits.softmax(-1).cumsum(-1)
    assert tokens[0, 1:].tolist() == (bounds[0, :-1] < uniform[0, 1:, None]).sum(-1).tolist()


def test_the_users_samples_fill_three_rows_in_four(tmp_path):
    tokenizer = load_tokenizer(save_family(tmp_path, "mistral"))
    text = " ".join(f"zz{n}" for n in range(999))
    rows = calibration.starts(tokenizer, [Sample(place="", kind="text", text=text)], 32, 20)
    ours = [row for row in rows if "zz" in tokenizer.decode(row)]
    assert len({tuple(row) for row in ours}) == 24
    assert all(row[0] == tokenizer.bos_id and len(row) <= 20 for row in ours)
    chat = Sample(place="", kind="chat", messages=[{"role": "user", "content": "Be polite."}])
    rows = calibration.starts(tokenizer, [chat], 32, 512)
    assert sum("polite" in tokenizer.decode(row) for row in rows) == 1


@pytest.mark.parametrize("save", [save_llava, save_smolvlm])
def test_a_model_with_pictures_keeps_its_residual_stream(tmp_path, save):
    folder = save(tmp_path / "source")
    with quantised(folder, tmp_path, XNNPACK) as result:
        assert not result.record["transform"]["rotated"]
        assert {TABLE, HEAD, "model.layers.0.mlp.down_proj"} <= set(result.grids)
        before, after = map(AutoModelForImageTextToText.from_pretrained, (folder, result.folder))
        assert kl(before, after, IDS % 250 + 10) < 1e-6
        for old, new in zip(
            *((w for n, w in m.named_parameters() if "vision" in n) for m in (before, after)),
            strict=True,
        ):
            assert torch.equal(old, new)


def test_experts_keep_the_sources_names(tmp_path):
    folder = save_family(tmp_path / "source", "moonlight")
    with quantised(folder, tmp_path, XNNPACK) as result:
        index = json.loads((result.folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(load_file(folder / "model.safetensors"))


def test_damaged_weights_get_a_message(tmp_path):
    folder = save_family(tmp_path / "source", "llama")
    model = load(folder)
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(ModelError, match="NaN"), quantised(folder, tmp_path, XNNPACK):
        pass
    assert list(tmp_path.iterdir()) == [folder]


def test_no_calibration_question_is_among_the_checks_samples():
    checked = [s.text or s.messages[0]["content"] for s in builtin_samples()]
    seeds = [seed for seed in calibration._REQUESTS.split("|") if len(seed) > 12]
    assert len(checked) > 15
    assert not [seed for seed in seeds if any(seed in text for text in checked)]
