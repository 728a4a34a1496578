"""et-export's column of docs/models.md."""

import numpy as np
import pytest

from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.probes import probe_tokens
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.testing import all_logits, check_engine
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.export import modules, write
from edgewise_et_eval.export.recipe import recipe_for
from edgewise_et_eval.pre_export.structure import describe
from et_models import export, reference
from families import FAMILIES, LENGTH, refused, save_family, works

FEATURES = {
    "qwen3-moe": "experts",
    "moonlight": "experts",
    "gemma2": "soft caps",
    "lfm2": "short convolutions",
    "gpt2": "learned positions",
}


@pytest.mark.parametrize("name", works("et-export"))
def test_a_family_is_proved_and_gives_the_logits_of_transformers(tmp_path, name):
    # As wide as its twin, so that the two share their lowered parts.
    width = 192 if "head_dim" in FAMILIES[name].config else 64
    source = save_family(tmp_path / "source", name, hidden_size=width, initializer_range=0.1)
    write.prove_structure(Checkpoint.find(source))
    length = 256 if name == "phi4-mini" else LENGTH
    path = export(source, tmp_path / "m.pte", quantize="none", max_length=length)
    engine, want = open_file(path).load(1).engine, reference(source)
    assert engine.facts.rewind
    check_engine(engine, want, atol=3e-4)
    tokens = probe_tokens(engine.facts, length, seed=5)
    np.testing.assert_allclose(all_logits(engine, tokens), want(tokens), rtol=0, atol=3e-4)


@pytest.mark.parametrize("name", refused("et-export"))
def test_a_family_is_refused_by_its_feature_before_any_weight_is_read(tmp_path, name):
    (save_family(tmp_path, name) / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=FEATURES[name]):
        write.export(str(tmp_path), tmp_path / "m.pte")


def test_longrope_bounds_the_context(tmp_path):
    checkpoint = Checkpoint.find(save_family(tmp_path, "phi4-mini"))
    assert describe(checkpoint, None).length == 256
    with pytest.raises(UsageError, match="longrope serves is 256"):
        describe(checkpoint, 257)


def test_keys_that_transformers_ignores_are_ignored(tmp_path):
    save_family(tmp_path, "llama", sliding_window=16, num_local_experts=1, n_positions=512)
    assert describe(Checkpoint.find(tmp_path), None).windows == [None, None]


@pytest.mark.parametrize(("vocabulary", "longest"), [(49152, 2047), (262144, 512)])
def test_a_large_vocabulary_shortens_the_default_call(tmp_path, vocabulary, longest):
    shape = describe(Checkpoint.find(save_family(tmp_path, "llama3")), None)
    shape.config.vocab_size = vocabulary
    assert recipe_for(shape, load_tokenizer(tmp_path)).max_call == longest
    assert recipe_for(shape, load_tokenizer(tmp_path), logits="last").max_call == 2047


def test_a_wrong_structure_is_never_published(tmp_path, monkeypatch):
    class TooWide(modules.Window):
        def __init__(self, dim, window, length):
            super().__init__(dim, window + 1, length)

    monkeypatch.setattr(modules, "Window", TooWide)
    source = save_family(
        tmp_path / "source", "mistral-window", sliding_window=4096, max_position_embeddings=8192
    )
    with pytest.raises(EdgewiseError, match="longer than the sliding window"):
        write.export(str(source), tmp_path / "m.pte", max_length=8192)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
