"""The ipex-llm engine, for real, on the CPU. `nox -s ipex` makes its environment."""

import json
import re
import shutil

import pytest
import torch
from ipex_llm.transformers import AutoModelForCausalLM

from edgewise_core import evaluate
from edgewise_core.errors import EdgewiseError
from edgewise_core.logits import kl_divergence
from edgewise_core.testing import all_logits, check_engine
from edgewise_xpu_gen import Options, load
from tiny_models import reference_logits, save_tiny_model
from xpu_models import edit_json, run_process

OPTIONS = Options(n_predict=8, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # ipex-llm quantises only widths that 64 divides.
    return save_tiny_model(tmp_path_factory.mktemp("llama"), hidden_size=128, initializer_range=0.1)


@pytest.fixture(scope="module")
def generator(folder):
    return load(folder, engine="ipex-llm", device="cpu")


def test_the_contract(generator):
    assert generator.engine.facts.rewind
    check_engine(generator.engine, atol=0.15)


def test_it_is_evaluated(folder):
    settings = {"engine": "ipex-llm", "device": "cpu", "bits": 8}
    results = evaluate(
        folder, "edgewise_quick", settings=settings, limit=4, workers=1, reference=True
    )
    assert results["edgewise"]["model"]["settings"] == {
        "engine": "ipex-llm",
        "bits": 8,
        "cache_precision": "f32",
    }
    assert all(0 < task["kl"] < 0.005 for task in results["edgewise"]["reference"].values())


def test_a_config_from_transformers_5_keeps_its_rope(folder, tmp_path):
    tokens, logits = list(range(3, 60)), []
    rope = {"rope_type": "default", "rope_theta": 20.0}
    for name, change in ("old", {"rope_theta": 20.0}), ("new", {"rope_parameters": rope}):
        edit_json(shutil.copytree(folder, tmp_path / name) / "config.json", **change)
        engine = load(tmp_path / name, engine="ipex-llm", device="cpu").engine
        logits.append(all_logits(engine, tokens))
    assert (logits[0] == logits[1]).all()


def test_it_gives_the_tokens_of_the_original_calls(folder, generator):
    model = AutoModelForCausalLM.from_pretrained(
        folder, load_in_4bit=True, optimize_model=True, use_cache=True
    )
    assert type(generator.engine.model.model.layers[0].mlp.down_proj).__name__ == "LowBitLinear"
    results = [generator.generate("What is AI?", OPTIONS)]
    results += generator.generate_many(["One two", "The water"], OPTIONS)
    for result in results:
        ids = torch.tensor([result.prompt_tokens])
        output = model.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=8, eos_token_id=-1)
        assert result.tokens == output[0, ids.shape[1] :].tolist()


def test_8_bits_are_nearer_to_the_source(folder, generator):
    import transformers

    tokens = list(range(3, 40))
    expected = reference_logits(transformers.LlamaForCausalLM.from_pretrained(folder))(tokens)
    engines = load(folder, engine="ipex-llm", device="cpu", bits=8).engine, generator.engine
    eight, four = (kl_divergence(expected, all_logits(e, tokens)).mean() for e in engines)
    assert eight < 0.005 < four < 0.3


def test_save_low_bit_folders(folder, tmp_path):
    original = shutil.copytree(folder, tmp_path / "original")
    first = load(original, engine="ipex-llm", device="cpu")
    expected = first.generate("Hi", OPTIONS).tokens
    first.engine.model.save_low_bit(tmp_path / "low")

    def tokens(**options):
        return load(tmp_path / "low", device="cpu", **options).generate("Hi", OPTIONS).tokens

    assert tokens(engine="ipex-llm") == expected
    shutil.rmtree(original)
    assert tokens(engine="ipex-llm", tokenizer=folder) == expected
    with pytest.raises(EdgewiseError, match="--tokenizer"):
        tokens(engine="ipex-llm")
    with pytest.raises(EdgewiseError, match="needs --engine ipex-llm"):
        tokens()


def test_an_absent_gpu(folder, monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    with pytest.raises(EdgewiseError, match="no Intel GPU"):
        load(folder, engine="ipex-llm", device="xpu")


def test_the_command_prints_nothing_of_ipex_llms(folder):
    done = run_process("xpu_gen", "--converted-model-path", folder, "--engine", "ipex-llm")
    assert done.returncode == 0, done.stderr
    assert re.match(r"Inference time: [\d.]+ s\n-{20} Prompt -{20}\nWhat is AI\?\n", done.stdout)


def test_the_default_engine_works_in_this_environment(folder):
    done = run_process("xpu_gen", "-m", folder, "--json", "--n-predict", 3, "--ignore-eos")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["tokens"]) == 3
