"""Every engine against transformers, on every architecture."""

import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.logits import kl_divergence
from edgewise_core.testing import all_logits, check_engine
from edgewise_xpu_gen import Options, Prompt, Sampling, load
from edgewise_xpu_gen.backend import open_model
from edgewise_xpu_gen.weights import layout
from edgewise_xpu_gen.weights.folder import ConvertedFolder, place
from edgewise_xpu_gen.weights.quantise import quantise
from tiny_models import reference_logits
from xpu_models import VARIANTS, edit_json, greedy_tokens

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = random.Random(0).choices(range(320), k=700)


@pytest.mark.parametrize("name", VARIANTS)
def test_unquantised_matches_transformers(name, checkpoint, loaded):
    model, generator = checkpoint(name)[1], loaded(name, 32)
    check_engine(generator.engine, reference_logits(model), atol=1e-4)
    result = generator.generate("What is AI?", Options(n_predict=12, ignore_eos=True))
    assert result.tokens == greedy_tokens(model, result.prompt_tokens, 12)


@pytest.mark.parametrize(
    ("name", "length"), [("llama", 700), ("moonlight", 300), ("deepseek-latent", 500)]
)
def test_long_sequences_cross_the_blocks_of_the_cache(name, length, checkpoint, loaded):
    expected = reference_logits(checkpoint(name)[1])(TOKENS[:length])
    got = all_logits(loaded(name, 32).engine, TOKENS[:length])
    np.testing.assert_allclose(got, expected, atol=3e-4)


@pytest.mark.parametrize(
    "name", ["llama", "odd-sizes", "moonlight", "deepseek-latent", "deepseek-grouped"]
)
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_matches_its_weights_in_float32(name, bits, converted, loaded, tmp_path):
    exact = load(expand(converted(name, bits), tmp_path / "wide"), engine="openvino", device="cpu")
    expected = all_logits(exact.engine, TOKENS[:64])
    got = all_logits(loaded(name, bits).engine, TOKENS[:64])
    # Activations are rounded too. The median, because a near tie in a router may go either way.
    assert np.median(kl_divergence(expected, got)) < 0.006


def expand(folder, target):
    """A 32-bit folder of the very values that a quantised one holds."""
    model = ConvertedFolder(folder)
    index, size = place(model.inventory, 32)
    shutil.copytree(folder, target)
    edit_json(target / "xpu-gen.json", bits=32, weights=index)
    with (target / "weights.bin").open("wb") as file:
        for name, weight in model.inventory.weights.items():
            file.seek(index[name][0])
            if weight.columns is None:
                file.write(model.vector(weight))
            else:
                file.write(quantise(layout.values(*model.blocks(weight)), 32))
        file.truncate(size)
    return target


@pytest.mark.parametrize("name", ["llama", "moonlight", "deepseek-latent"])
def test_quantised_native_rows_are_the_same_in_any_call(name, converted):
    check_engine(load(converted(name, 4), engine="native").engine, atol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_openvino_meets_the_contract_of_its_weights(bits, converted, tmp_path):
    """With activations and cache left as floats, only the order of sums differs."""
    exact = load(expand(converted("llama", bits), tmp_path / "wide"), engine="native").engine
    floats = {"cache_precision": "f32", "activation_group": 0}
    backend = open_model(converted("llama", bits), engine="openvino", device="cpu", **floats)
    check_engine(backend.load(1).engine, lambda tokens: all_logits(exact, tokens), atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_openvino_runs_only_the_routed_experts(bits, converted):
    generator = load(converted("moonlight", bits), engine="openvino", device="cpu")
    nodes = generator.engine.runner.compiled.get_runtime_model().get_ordered_ops()
    kinds = Counter(node.get_rt_info()["layerType"].astype(str) for node in nodes)
    assert kinds["GatherMatmul"] == 3 * 2


@pytest.mark.parametrize("name", ["llama", "moonlight"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.8, top_k=20, seed=3)])
def test_a_batch_gives_each_prompt_its_own_tokens(name, sampling, loaded):
    generator = loaded(name, 32)
    sizes = [(1, 9), (150, 3), (7, 0), (40, 40), (2, 1), (200, 12), (33, 20)]
    prompts = [Prompt("z?" * size, n_predict=count) for size, count in sizes]
    options = Options(sampling=sampling, ignore_eos=True)
    alone = [generator.generate(prompt, options) for prompt in prompts]
    together = list(generator.generate_many(prompts, options, batch_size=3))
    assert [len(result.tokens) for result in together] == [count for _, count in sizes]
    assert [(r.tokens, r.text) for r in together] == [(r.tokens, r.text) for r in alone]


def test_the_native_engine_caches_only_the_latents(converted):
    facts = load(converted("deepseek-latent", 4), engine="native").engine.facts
    assert (facts.token_bytes, facts.page_tokens) == (3 * ((64 + 32) * 2 + 12), 256)


@pytest.mark.parametrize(("name", "bits"), [("deepseek-latent", 4), ("deepseek-latent", 32)])
def test_the_planner_is_told_what_a_token_takes(name, bits, converted, engine_name):
    backend = open_model(converted(name, bits), engine=engine_name, device="cpu")
    held = backend.load(1).engine.facts.token_bytes
    assert backend.footprint().per_token == pytest.approx(held, rel=0.1)


def test_openvino_leaves_workers_free_to_take_different_cores(converted):
    runner = (
        open_model(converted("llama", 4), engine="openvino", device="cpu").load(1).engine.runner
    )
    assert runner.compiled.get_property("ENABLE_CPU_PINNING") is False


def test_repeats_of_a_prompt_are_sampled_apart(loaded):
    options = Options(sampling=Sampling(temperature=1), ignore_eos=True)
    first, second = loaded("llama", 32).generate_many(["a", "a"], options)
    assert first.tokens != second.tokens


def test_a_batch_goes_on_after_another_call_took_its_cache(loaded):
    generator, options = loaded("llama", 32), Options(ignore_eos=True)
    results = generator.generate_many([Prompt("a", n_predict=1), "b"], options)
    next(results)
    generator.generate("c")
    assert next(results).tokens == generator.generate("b", options).tokens


def test_two_threads_share_a_model(loaded):
    generator, options = loaded("llama", 32), Options(n_predict=20, ignore_eos=True)

    def answer(n):
        prompts = [f"Number {n}.", "Name a river."]
        many = [one.tokens for one in generator.generate_many(prompts, options)]
        return generator.generate(prompts[0], options).tokens, many

    alone = list(map(answer, range(8)))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, range(8))) == alone


@pytest.mark.parametrize(
    ("tokens", "start", "rows"),
    [
        ([], 0, 0),
        ([320], 0, 1),
        ([-1], 0, 1),
        ([1], 4, 1),
        ([1], -1, 1),
        ([1], 0, 2),
        ([1] * 257, 0, 1),
    ],
)
def test_calls_outside_the_facts_are_refused(tokens, start, rows, loaded):
    engine = loaded("llama", 32).engine
    engine.forward([1, 2, 3], 0, 0)
    with pytest.raises((UsageError, ModelError)):
        engine.forward(tokens, start, rows)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_folders_still_open(name, engine_name):
    folder = FIXTURES / name
    got = all_logits(load(folder, engine=engine_name, device="cpu").engine, TOKENS[:8])
    assert np.median(kl_divergence(np.load(FIXTURES / f"{name}-logits.npy"), got)) < 0.002


def test_an_optimum_export_runs_as_it_is():
    generator = load(FIXTURES / "optimum-gpt2", device="cpu")
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "optimum-gpt2-source")
    assert generator.engine_name == "openvino"
    assert generator.engine.facts.context_length == 512
    check_engine(generator.engine, reference_logits(model), atol=0.01)
    options = Options(n_predict=6, ignore_eos=True)
    for result in generator.generate_many(["What is AI?", "The water"], options):
        assert result.tokens == greedy_tokens(model, result.prompt_tokens, 6)


@pytest.fixture(scope="module")
def real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return name, AutoModelForCausalLM.from_pretrained(name, dtype="float32")


@pytest.mark.parametrize(("bits", "bound"), [(4, 0.35), (8, 0.01)])
def test_a_real_model_keeps_its_quality(bits, bound, real_model, engine_name):
    name, model = real_model
    generator = load(name, bits=bits, engine=engine_name, device="cpu")
    result = generator.generate("What is the capital of France?")
    assert "Paris" in result.text
    tokens = result.prompt_tokens + result.tokens
    got = all_logits(generator.engine, tokens)
    assert kl_divergence(reference_logits(model)(tokens), got).mean() < bound
