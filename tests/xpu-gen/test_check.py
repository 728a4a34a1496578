"""`edgewise check` on xpu-convert's folders."""

import shlex
from pathlib import Path

import pytest

from checking import GENTLE, HURT, advised, altered, assert_explained, checked, hurt, kinds
from checking import one_source_worker as one_source_worker
from edgewise_xpu_gen.weights.cli import xpu_convert
from families import save_family
from xpu_models import write

pytestmark = pytest.mark.usefixtures("one_source_worker")


def test_a_damaged_matrix_comes_first(tmp_path):
    source = save_family(tmp_path / "source", "llama", **GENTLE)
    folder = write(altered(source, tmp_path / "hurt", hurt), tmp_path / "int4")
    result = checked(folder, reference=str(source), explain=True)
    assert result.blame[0].name == HURT
    assert_explained(result)


def test_following_the_advice_lowers_kl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write(save_family(tmp_path / "source", "llama", **GENTLE), tmp_path / "int4")
    kl = checked(folder).kl
    assert advised(checked(folder, max_kl=kl / 1.4), xpu_convert)["effort"] == "full"
    gated = checked(folder, max_kl=kl / 10)
    options = advised(gated, xpu_convert)
    write(options["model"], Path(options["output"]), bits=int(options["bits"]))
    assert checked(shlex.split(gated.next[1].command)[2], max_kl=kl / 10).passed


@pytest.mark.parametrize("family", ["phi4-mini", "gemma3"])
def test_shares_add_up_where_rows_are_fused_or_reordered(family, tmp_path):
    source = save_family(tmp_path / "source", family, initializer_range=0.08)
    assert_explained(checked(write(source, tmp_path / "int4"), explain=True))


def test_experts_are_said_to_be_missing(tmp_path):
    source = save_family(tmp_path / "source", "qwen3-moe")
    result = checked(write(source, tmp_path / "int4"), explain=True)
    assert "experts" in result.notes[0]
    assert "graph" not in kinds(result)


def test_another_tools_folder_is_graded_and_not_blamed():
    folder = Path(__file__).parent / "fixtures" / "optimum-gpt2"
    result = checked(folder, reference=f"{folder}-source", explain=True)
    assert not result.blame
    assert "Only the weights of xpu-convert's folders" in result.notes[0]
