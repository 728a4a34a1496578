"""Calibration on a GPU, against the CPU's. CI has none; `nox -s cuda` runs these."""

import pytest
import torch

from edgewise_core.errors import EdgewiseError
from edgewise_quant import calibration, gpu, sampler, saving
from edgewise_quant.rounding import Rounder
from families import FAMILIES, save_family
from quant_models import MNN, XNNPACK, content, kl, load, quantised, simulated, uneven

pytestmark = pytest.mark.cuda
IDS = torch.randint(3, 320, (64, 1), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def devices(monkeypatch):
    """Where each part was rounded."""
    seen, plain = [], Rounder.round

    def noted(self, index, part, ours, source):
        seen.extend(one.device.type for one in (ours, *part.parameters()))
        return plain(self, index, part, ours, source)

    monkeypatch.setattr(Rounder, "round", noted)
    return seen


def source_of(tmp_path, family):
    folder = save_family(tmp_path / "source", family, initializer_range=0.1)
    uneven(folder).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("level", "target"), [("quick", MNN), ("full", XNNPACK)], ids=["q", "f"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2"])  # no nn.Linear
def test_it_repeats_and_is_as_good_as_the_cpu(
    tmp_path, monkeypatch, devices, family, level, target
):
    source = load(folder := source_of(tmp_path, family))
    fresh = calibration.continued(source, IDS.tolist(), 24, lambda _: None)

    def export():
        with quantised(folder, tmp_path, target, level) as result:
            assert kl(source, simulated(result, rounded=False), fresh) < 1e-3
            return content(result), result.record, kl(source, simulated(result), fresh)

    first, record, damage = export()
    monkeypatch.setattr(sampler, "_WORKING_BYTES", 2**60)  # so that no layer stays on the GPU
    assert export()[0] == first
    assert set(devices) == {"cuda"}
    devices.clear()
    monkeypatch.setattr(gpu, "needed_bytes", lambda *_: 2**60)
    _, cpus_record, cpus_damage = export()
    assert set(devices) == {"cpu"}
    assert record["calibration"] == cpus_record["calibration"]
    assert record["transform"]["rotated"] == cpus_record["transform"]["rotated"]
    assert damage == pytest.approx(cpus_damage, rel=0.15)


def test_a_run_that_ran_out_of_memory_goes_on_to_the_same_bytes(tmp_path, monkeypatch, devices):
    folder, notices = source_of(tmp_path, "llama"), []
    with quantised(folder, tmp_path, MNN, "full") as result:
        expected = content(result)
    save_layer = saving.save_layer

    def too_much(folder, network, index, layer):
        torch.empty(index * 2**40, device="cuda")
        save_layer(folder, network, index, layer)

    with monkeypatch.context() as patch:
        patch.setattr(saving, "save_layer", too_much)
        with (
            pytest.raises(EdgewiseError, match="GPU ran out of memory"),
            quantised(folder, tmp_path, MNN, "full"),
        ):
            pass
    with quantised(folder, tmp_path, MNN, "full", notify=notices.append) as result:
        assert content(result) == expected
    assert "Resuming" in notices[0]
    assert set(devices) == {"cuda"}
