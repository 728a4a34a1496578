"""`edgewise check` on .pte files, whose matrices have no names."""

from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from checking import GENTLE, HURT, advised, altered, assert_explained, checked, hurt
from checking import one_source_worker as one_source_worker
from edgewise_core.check.inside import UnreadableError
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.export.cli import et_export
from edgewise_et_eval.inside import PteInside
from edgewise_et_eval.pte.matrices import Program
from et_models import export
from tiny_models import save_tiny_model

pytestmark = pytest.mark.usefixtures("one_source_worker")


def test_a_damaged_matrix_comes_first_and_the_advice_is_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save_tiny_model(tmp_path / "source", **GENTLE)
    damaged = altered(source, tmp_path / "hurt", hurt)
    path = export(damaged, tmp_path / "out" / "model.pte", max_length=256, quantize="8da4w")
    result = checked(path, reference=str(source), explain=True, max_kl=0.02)
    assert result.blame[0].name == HURT
    assert len(result.blame) == 2 * 7 + 3
    assert_explained(result)
    assert advised(result, et_export)["output"].name == "model.pte"


def test_following_the_advice_lowers_kl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save_tiny_model(tmp_path / "source", **GENTLE)
    path = export(source, tmp_path / "out" / "model.pte", max_length=256, quantize="8da4w")
    bound = checked(path).kl / 7
    options = advised(checked(path, max_kl=bound), et_export)
    better = export(
        Path(options["model"]), options["output"], max_length=256, quantize=options["quantize"]
    )
    assert checked(better, max_kl=bound).passed


def test_float32_matrices_are_read_exactly(models):
    model = AutoModelForCausalLM.from_pretrained(models.deep_source)
    wanted = [w.detach().numpy() for n, w in model.named_parameters() if n.endswith("_proj.weight")]
    program = Program(models.ours, None, None)
    found = [matrix.stored.read(slice(None)) for matrix in program.matrices()]
    assert len(found) == len(wanted) + 1
    assert all(any(np.array_equal(one, other) for other in found) for one in wanted)
    tables = [table.read(slice(None)) for table in program.tables()]
    assert any(np.array_equal(t, model.model.embed_tokens.weight.detach()) for t in tables)
    assert open_file(models.ours).inside().making(64).bits == 16


def test_a_file_that_cannot_be_read_says_so(models, tmp_path):
    (tmp_path / "cut.pte").write_bytes(Path(models.ours).read_bytes()[:200])
    inside = PteInside(tmp_path / "cut.pte", None, None)
    assert inside.making(None).bits is None
    with pytest.raises(UnreadableError, match="cannot be read"):
        inside.twin(None)
