import json

import numpy as np
import pytest
import torch

from edgewise_core.check.samples import Encoded
from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_quant import TABLE
from edgewise_quant.blame import ACTIVATIONS, blame
from families import save_family
from quant_models import MNN, load, quantised, simulated

RANDOM = np.random.default_rng(0)
TEXTS = [
    Encoded(RANDOM.integers(3, 320, length).tolist(), list(range(first, length)))
    for first, length in [(1, 40), (20, 90), (1, 400), (5, 60)]
]


def measured(source, model):
    terms = []
    for ids, scored in TEXTS:
        p, q = (m(torch.tensor([ids])).logits[0].log_softmax(-1) for m in (source, model))
        terms.append((p.exp() * (p - q)).sum(-1)[torch.tensor(scored) - 1])
    return float(torch.cat(terms).mean())


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_shares_sum_to_the_kl_of_a_transformed_file(tmp_path, family):
    folder = save_family(tmp_path / "source", family, hidden_size=128, initializer_range=0.08)
    with quantised(folder, tmp_path, MNN) as result:
        stored = {name: result.matrix(name).values() for name in result.grids}
        kl = measured(load(folder), simulated(result, MNN.activations))
    record = json.loads(json.dumps(result.record))
    shares = blame(Checkpoint.find(folder), stored.get, TEXTS, record=record, activations=64)
    assert set(shares) == {*stored, TABLE, ACTIVATIONS}
    assert sum(shares.values()) == pytest.approx(kl, rel=0.1)


def test_a_damaged_matrix_comes_first(tmp_path):
    folder = save_family(tmp_path, "qwen2")
    source, hurt = Checkpoint.find(folder), "model.layers.1.self_attn.k_proj"
    stored = {
        name: module.weight.numpy() + RANDOM.normal(0, 0.03 if name == hurt else 0.003, shape)
        for name, module in load(folder).named_modules()
        if isinstance(module, torch.nn.Linear) and (shape := module.weight.shape)
    }
    assert next(iter(blame(source, stored.get, TEXTS))) == hurt
    with pytest.raises(ModelError, match="exported from"):
        blame(source, lambda _: np.zeros((2, 2), np.float32), TEXTS)
    with pytest.raises(ModelError, match="record"):
        blame(source, stored.get, TEXTS, record={"format": 1, "transform": {}})
