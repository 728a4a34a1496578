"""Each family gets the transforms that fit it, and they change nothing before rounding."""

import pytest
import torch

from edgewise_quant import round_matrix
from edgewise_quant.calibration import continued
from families import FAMILIES, LENGTH, save_family
from quant_models import XNNPACK, kl, load, quantised, simulated, uneven

IDS = torch.randint(3, 320, (1, LENGTH), generator=torch.Generator().manual_seed(0))
ALL = {"attention", "mlp", "values", "inner"}
# Of the families that cannot be rotated, the sites that are smoothed in each layer.
UNROTATED = {
    "qwen3-moe": [{"attention", "values"}] * 2,
    "gemma2": [ALL] * 2,
    "gemma3": [ALL] * 2,
    "lfm2": [ALL - {"values"}, ALL],
    "gpt2": [set()] * 2,
    "moonlight": [ALL - {"values"}, {"attention", "inner"}],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transforms_are_exact_and_rounding_beats_the_plain_search(tmp_path, family):
    folder = save_family(tmp_path / "source", family, initializer_range=0.1)
    source = uneven(folder)
    with quantised(folder, tmp_path, XNNPACK, "full") as result:
        transform = result.record["transform"]
        assert transform["rotated"] == (family not in UNROTATED)
        sites = [set(layer) for layer in transform["smoothing"]]
        assert sites == UNROTATED.get(family, [{"values", "inner"}] * 2)
        expected = source(IDS).logits
        torch.testing.assert_close(load(result.folder)(IDS).logits, expected, rtol=0, atol=5e-4)
        if family == "gpt2":  # whose layers hold no nn.Linear
            return
        fresh = continued(source, IDS[0, :16, None].tolist(), 24, lambda _: None)
        calibrated = kl(source, simulated(result), fresh)
    plain = load(folder)
    for name, grid in result.grids.items():
        module = plain.get_submodule(name)
        values = torch.from_numpy(round_matrix(module.weight.numpy(), grid).values())
        module.weight = torch.nn.Parameter(values, requires_grad=False)
    assert calibrated < 0.6 * kl(source, plain, fresh)
