import pytest
import torch

from edgewise_quant import run


@pytest.fixture(autouse=True)
def _few_tokens(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setitem(run.RECIPES, "quick", run.Recipe(32, 16, (4, 16), False))
    monkeypatch.setitem(run.RECIPES, "full", run.Recipe(64, 24, (8, 16), True))
