"""For tests of `edgewise check` on real runtimes."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest

from edgewise_core.check.run import Request, check
from edgewise_core.source.backend import SourceBackend
from edgewise_core.workers.process import Process
from edgewise_core.workers.remote import RemoteModel

HURT = "model.layers.1.mlp.up_proj"
# Small enough weights that rounding them leaves a tiny model close to its source.
GENTLE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.08}


@pytest.fixture(scope="module")
def one_source_worker(_own_cache):
    """Every source loads in the same worker, which imports transformers once."""
    worker, spawn = Process(1), RemoteModel.spawn

    def lend(model, threads, patience=None):
        if isinstance(model.backend, SourceBackend) and patience:
            return SimpleNamespace(call=worker.call, close=lambda: None)
        return spawn(model, threads, patience)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RemoteModel, "spawn", lend)
        yield
    worker.close()


def checked(model, **options):
    return check(Request(model=str(model), threads=1, **options)).edgewise.check


def kinds(result):
    return [cause.kind for cause in result.causes]


def assert_explained(result):
    """Rounding is the whole story, and the shares add up to it."""
    assert not [note for note in result.notes if "went past" not in note], result.notes
    assert set(kinds(result)) <= {"weights", "activations"}
    assert result.parts.residue < result.kl / 4
    assert sum(one.kl for one in result.blame) == pytest.approx(result.kl, rel=0.15)


def advised(result, command):
    """The options of the first step, as the exporter's own command line reads them."""
    name, *words = shlex.split(result.next[0].command)
    assert name == command.name.replace("_", "-")
    return command.make_context(name, words).params


def altered(source, folder, change):
    """A copy of a source, after `change(model)`."""
    import shutil

    import torch
    from transformers import AutoModelForCausalLM

    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    return folder


def hurt(model):
    weight = model.get_submodule(HURT).weight
    noise = np.random.default_rng(0).standard_normal(weight.shape, np.float32)
    weight += 0.5 * weight.std() * weight.new_tensor(noise)
