"""`edgewise check` on MNN folders with planted faults."""

import shlex

import pytest
import torch

from checking import GENTLE, HURT, advised, altered, assert_explained, checked, hurt, kinds
from checking import one_source_worker as one_source_worker
from edgewise_core.system.command import pairs
from edgewise_mnn_eval.export.cli import mnn_export
from families import save_family

pytestmark = pytest.mark.usefixtures("one_source_worker")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    wide = GENTLE | {"intermediate_size": 1024, "max_position_embeddings": 1024}
    return save_family(tmp_path_factory.mktemp("source"), "llama", **wide)


def tried(result):
    """The settings of the first step."""
    words = shlex.split(result.next[0].command)
    return pairs(",".join(words[n + 1] for n, word in enumerate(words) if word == "--set"))


def test_shares_add_up_and_following_the_advice_lowers_kl(source, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = checked(export(source, tmp_path / "int4"), explain=True)
    assert_explained(plain)
    gated = checked("int4", max_kl=plain.kl / 2)
    options = advised(gated, mnn_export)
    assert (options["output"], options["effort"]) == ("int4-quick", "quick")
    better = checked(export(options["model"], options["output"], effort="quick"), explain=True)
    assert better.kl < plain.kl
    assert_explained(better)
    assert "bridge" in {one.name for one in better.blame}


def test_a_damaged_matrix_comes_first(source, export, tmp_path):
    folder = export(altered(source, tmp_path / "hurt", hurt), tmp_path / "int8", bits=8)
    result = checked(folder, reference=str(source), explain=True, max_kl=0.001)
    assert result.blame[0].name == HURT
    assert result.blame[0].kl > 0.8 * result.kl
    assert HURT in result.causes[0].text
    assert_explained(result)


def test_a_wrong_graph_is_told_from_rounding(source, export, tmp_path):
    other = altered(
        source, tmp_path / "other", lambda model: model.config.rope_parameters.update(rope_theta=20)
    )
    result = checked(export(other, tmp_path / "int4"), reference=str(source))
    assert (result.grade, kinds(result)[0]) == ("damaged", "graph")
    assert "mnn-export, which proves the graph" in result.next[0].text


def test_a_damaged_file_with_a_sound_graph_is_cleared_on_a_few_texts(source, export, tmp_path):
    def wear(model):
        for weight in (w for w in model.model.layers.parameters() if w.ndim == 2):
            weight += 0.3 * weight.std() * torch.randn_like(weight)

    torch.manual_seed(0)
    folder = export(altered(source, tmp_path / "worn", wear), tmp_path / "int4")
    result = checked(folder, reference=str(source))
    assert (result.grade, kinds(result)) == ("damaged", ["weights"])
    assert result.parts.tokens < 300
    assert result.next[-1].command.endswith("--explain")


def test_weights_that_another_tool_transformed_are_not_blamed(source, export, tmp_path):
    def smooth(model):
        for layer in model.model.layers:
            layer.mlp.up_proj.weight[::2] /= 1.5
            layer.mlp.down_proj.weight[:, ::2] *= 1.5

    folder = export(altered(source, tmp_path / "awq", smooth), tmp_path / "int8", bits=8)
    result = checked(folder, reference=str(source), explain=True)
    assert (result.grade, result.blame, result.causes) == ("faithful", (), [])
    assert "transformed" in result.notes[0]


def test_activations_and_float16s_range(source, export, tmp_path):
    def spike(model):
        for layer in model.model.layers:
            layer.mlp.up_proj.weight[0] *= 1000
            layer.mlp.down_proj.weight[:, 0] /= 1000

    spiked = altered(source, tmp_path / "spiked", spike)
    folder = export(spiked, tmp_path / "int8", bits=8)
    result = checked(folder, explain=True, max_kl=0.001, settings={"dynamic_option": 0})
    assert kinds(result)[0] == "activations"
    assert result.blame[0].name == "activations"
    assert checked(folder, settings=tried(result)).kl < result.kl / 2

    def swell(model):
        model.model.layers[1].mlp.up_proj.weight[0] *= 1e5
        model.model.layers[1].mlp.down_proj.weight[:, 0] = 0

    folder = export(altered(source, tmp_path / "swollen", swell), tmp_path / "large", bits=8)
    result = checked(folder)
    assert (result.grade, kinds(result)[0]) == ("broken", "overflow")
    assert "in layer 1" in result.causes[0].text
    assert "overflow" not in kinds(checked(folder, settings=tried(result)))
