"""The eager model, the quantised graph and .pt2 programs."""

import json
import shutil

import numpy as np
import pytest
import torch
from executorch.examples.models.llama import export_llama_lib

from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.logits import kl_divergence
from edgewise_core.testing import all_logits, check_engine
from edgewise_et_eval.backends import EagerBackend, open_file
from edgewise_et_eval.cli import et_eval
from edgewise_et_eval.pre_export import original_flags, program
from et_models import CONTEXT, reference
from tiny_models import save_tiny_model

TOKENS = list(range(10, 50))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def eager(models, flags="", path=None, **fields):
    tokenizer = models.source / "tokenizer.json"
    return EagerBackend(
        path=path or models.source,
        tokenizer=tokenizer,
        flags=tuple(flags.split()),
        max_length=CONTEXT,
        **fields,
    ).load(1)


@pytest.mark.parametrize(
    "flags", ["", "-kv", "-kv --use_sdpa_with_kv_cache", "-kv --disable_dynamic_shape"]
)
def test_eager_matches_transformers(models, flags):
    engine = eager(models, flags).engine
    assert engine.facts.rewind == bool(flags)
    check_engine(engine, reference(models.source), atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
    ],
)
def test_each_architecture(models, tmp_path, model_type, settings):
    from safetensors.torch import load_file, save_file

    save_tiny_model(tmp_path, model_type, **settings)
    # New norms and biases are all ones and zeros, which would hide a mix-up.
    weights = load_file(tmp_path / "model.safetensors")
    noisy = {name: w + torch.rand_like(w) if w.ndim == 1 else w for name, w in weights.items()}
    save_file(noisy, tmp_path / "model.safetensors")
    check_engine(eager(models, "-kv", tmp_path).engine, reference(tmp_path), atol=1e-3)


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("gemma", {}, "of type gemma"),
        ("granite", {"logits_scaling": 8.0}, "multipliers.*et-export"),
        ("llama", {"mlp_bias": True}, "biases in its MLP"),
        ("llama", {"hidden_act": "gelu"}, "activation gelu"),
        ("mistral", {"sliding_window": 16}, "--max-length 16"),
        ("llama", {"max_position_embeddings": 32}, "own limit is 32"),
    ],
)
def test_what_cannot_be_converted_is_refused(models, tmp_path, model_type, settings, words):
    save_tiny_model(tmp_path, model_type, **settings)
    with pytest.raises(EdgewiseError, match=words):
        eager(models, "", tmp_path)


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("-kv -qmode 8da4w -G 32", 0.2),
        ("-kv -E 8,0", 0.01),
        ("-kv --dtype-override bf16", 0.01),
        ("-kv --pt2e_quantize xnnpack_dynamic", 0.02),
        ("--pt2e_quantize xnnpack_dynamic --disable_dynamic_shape", 0.02),
    ],
)
def test_quantised_models_are_close_but_not_the_same(models, flags, most):
    model = eager(models, flags)
    assert model.settings["stage"] == ("graph" if "pt2e" in flags else "eager")
    assert model.engine.facts.rewind == ("-kv" in flags)
    divergence = kl_divergence(reference(models.source)(TOKENS), all_logits(model.engine, TOKENS))
    assert 1e-6 < divergence.mean() < most


@pytest.mark.parametrize(
    "flags",
    [
        "-kv -qmode 8da4w -G 32",
        "-kv --pt2e_quantize xnnpack_dynamic --quantize_kv_cache",
    ],
)
def test_expanding_the_weights_once_changes_no_bit(models, monkeypatch, flags):
    def run():
        engine = eager(models, flags).engine
        with torch.profiler.profile() as profile:
            logits = np.concatenate([all_logits(engine, TOKENS), all_logits(engine, TOKENS[::-1])])
        return logits, sum("::dequantize_" in event.name for event in profile.events())

    fast, few = run()
    monkeypatch.setattr(program, "expand_weights", lambda _: None)
    slow, many = run()
    assert np.array_equal(fast, slow)
    assert few <= many - 16  # eight linear layers, in two calls


def test_an_eager_sliding_window_is_not_rewound(models):
    assert not eager(models, "-kv --local_global_attention [8]").engine.facts.rewind


def test_layers_left_unquantised_are_counted(models):
    assert "7 of 8 linear layers are not quantised" in eager(models, "-qmode 8da4w").notices[0]


def test_a_checkpoints_path_does_not_change_its_meaning(models, tmp_path):
    path = shutil.copy(models.checkpoint, tmp_path / "for-8da4w-and-int8.pth")
    check_engine(eager(models, "-kv", path, params=models.params).engine, reference(models.source))


def test_checkpoints_that_do_not_fit(models, tmp_path):
    weights = torch.load(models.checkpoint)
    torch.save({**weights, "layers.0.attention.wq.bias": torch.ones(64)}, tmp_path / "bias.pth")
    model = eager(models, "-kv", tmp_path / "bias.pth", params=models.params)
    assert "layers.0.attention.wq.bias" in model.notices[0]
    (tmp_path / "p.json").write_text(
        json.dumps(json.loads(models.params.read_text()) | {"dim": 32})
    )
    with pytest.raises(ModelError, match="size mismatch"):
        eager(models, "", models.checkpoint, params=tmp_path / "p.json")
    (tmp_path / "p.json").write_text('{"use_hf_rope": "false"}')
    with pytest.raises(ModelError, match="Remove the quotes"):
        eager(models, "", models.checkpoint, params=tmp_path / "p.json")
    with pytest.raises(ModelError, match="not a whole checkpoint"):
        eager(models, "", models.params, params=models.params)


def test_saved_model_loads_safely_and_scores_the_same(models, tmp_path):
    saved = tmp_path / "saved.pth"
    first = eager(models, "-kv -qmode 8da4w -G 32", save_to=str(saved))
    assert hasattr(torch.load(saved, weights_only=True)["output.weight"], "qdata")
    second = eager(models, "-kv", saved, params=models.params)
    assert np.array_equal(all_logits(first.engine, TOKENS), all_logits(second.engine, TOKENS))


@pytest.mark.parametrize("flags", ["-kv --use_sdpa_with_kv_cache", "--generate_full_logits"])
def test_exported_program(models, tmp_path, flags):
    program = export_llama_lib._prepare_for_llama_export(models.upstream_config(flags))._export()
    torch.export.save(program, tmp_path / "m.pt2")
    backend = open_file(tmp_path / "m.pt2", tokenizer=models.source)
    engine = backend.load(1).engine
    assert engine.facts.context_length == (CONTEXT if "-kv" in flags else CONTEXT - 1)
    check_engine(engine, reference(models.source))
    backend.path.write_bytes(backend.path.read_bytes()[:999])
    with pytest.raises(ModelError, match="export it again"):
        backend.load(1)


def test_every_flag_of_eval_llama_is_known():
    from executorch.examples.models.llama import eval_llama_lib

    ours = {flag: option for option in et_eval.params for flag in option.opts}
    for action in eval_llama_lib.build_args_parser()._actions[1:]:
        for flag in action.option_strings:
            assert ours[flag].is_flag == (action.nargs == 0), flag
        if action.dest == "model":
            assert set(action.choices) <= set(original_flags.ARCHITECTURES)
