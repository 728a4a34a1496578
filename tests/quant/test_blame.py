import json

import numpy as np
import pytest
import torch

from edgewise_core.check.inside import ACTIVATIONS, Question
from edgewise_core.check.samples import Encoded
from edgewise_core.errors import ModelError
from edgewise_core.logits import kl_divergence, log_normaliser
from edgewise_core.scoring.sketch import sketch, sketched_kl
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_quant.blame import kl_gradient
from edgewise_quant.matching import held
from edgewise_quant.target import HEAD, TABLE
from edgewise_quant.twin import twin
from families import save_family
from quant_models import MNN, load, quantised, simulated

RANDOM = np.random.default_rng(0)
TEXTS = [
    Encoded(RANDOM.integers(3, 320, length).tolist(), list(range(first, length)))
    for first, length in [(1, 40), (20, 90), (1, 400), (5, 60)]
]


def logits(model):
    with torch.no_grad():
        rows = [model(torch.tensor([ids])).logits[0, torch.tensor(at) - 1] for ids, at in TEXTS]
    return [one.numpy() for one in rows]


def sketches(model):
    return [np.array([sketch(r, log_normaliser(r)[0]) for r in rows]) for rows in logits(model)]


def kl(*models):
    return kl_divergence(*(np.concatenate(logits(model)) for model in models)).mean()


def ask(folder, model, stored, **options):
    question = Question(
        Checkpoint.find(folder), TEXTS, sketches(load(folder)), sketches(model), True, 1
    )
    matrices = [held(values) for name, values in stored.items() if name != TABLE]
    return twin(question, matrices, [held(stored.get(TABLE, stored[HEAD]))], **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_shares_sum_to_the_kl_of_a_transformed_file(tmp_path, family, monkeypatch):
    # Several blocks of tokens, and of the head's rows.
    monkeypatch.setattr("edgewise_quant.twin._LOGIT_BYTES", 2**18)
    monkeypatch.setattr("edgewise_quant.head._BLOCK_VALUES", 1)
    folder = save_family(tmp_path / "source", family, hidden_size=128, initializer_range=0.08)
    with quantised(folder, tmp_path, MNN) as result:
        stored = {name: result.matrix(name).values() for name in result.grids}
        plain, file = simulated(result, None), simulated(result, MNN.activations)
    record = json.loads(json.dumps(result.record))
    found = ask(folder, file, stored, record=record, activations=64)
    assert set(found.shares) == {*stored, TABLE, ACTIVATIONS}
    assert sum(found.shares.values()) == pytest.approx(kl(load(folder), file), rel=0.1)
    assert found.weights == pytest.approx(kl(load(folder), plain), rel=0.05)
    assert found.residue == pytest.approx(kl(file, plain), rel=0.05, abs=2e-7)
    assert found.activations == pytest.approx(found.residue, rel=0.2, abs=2e-7)


@pytest.mark.parametrize("hurt", ["model.layers.1.self_attn.k_proj", HEAD, TABLE])
def test_a_lone_damaged_matrix_gets_all_the_blame(tmp_path, hurt):
    folder = save_family(tmp_path, "qwen2", tie_word_embeddings=False)
    model = load(folder)
    kinds = torch.nn.Linear, torch.nn.Embedding
    stored = {n: m.weight.numpy() for n, m in model.named_modules() if isinstance(m, kinds)}
    stored[hurt] += RANDOM.normal(0, 0.01, stored[hurt].shape)
    found = ask(folder, model, stored, record=None, activations=None)
    assert found.shares.pop(hurt) == pytest.approx(kl(load(folder), model), rel=0.1)
    assert not any(found.shares.values())
    assert found.residue < 1e-6
    with pytest.raises(ModelError, match="record"):
        ask(folder, model, stored, record={"format": 1, "transform": {}}, activations=None)


def test_the_gradient_is_that_of_the_sketched_kl():
    source = RANDOM.normal(0, 2, 500).astype(np.float32)
    row, step = source + RANDOM.normal(0, 0.5, 500).astype(np.float32), RANDOM.normal(0, 0.01, 500)
    known = sketch(source, log_normaliser(source)[0])
    ahead, behind = (
        sketched_kl(known, moved := row + sign * step, log_normaliser(moved)[0]) for sign in (1, -1)
    )
    gradient = kl_gradient(known[None], torch.tensor(row)[None])[0].numpy()
    assert gradient @ step == pytest.approx((ahead - behind) / 2, rel=0.01)
