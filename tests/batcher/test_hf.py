import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from batcher_models import DEVICE, build, reference, workload
from edgewise_batcher import Request, Sampling, hf
from edgewise_batcher.hf import _causal, _padded, _replay, _slots, _t5, _twin
from edgewise_batcher.hf._pages import PAGE, PageTable, Span
from edgewise_batcher.hf._support import PACKED_TYPES
from edgewise_core.errors import ModelError, UsageError
from tiny_models import tiny_tokenizer

PROMPTS, BUDGETS = workload()
shared = functools.cache(build)
EVERY_PATH = pytest.mark.parametrize("model_type", ["llama", "t5", "bloom"])


@pytest.fixture(params=["own", "accelerator"] if DEVICE == "cpu" else ["own"])
def either_path(request, monkeypatch):
    if request.param == "accelerator":
        as_on_a_gpu(monkeypatch)


def as_on_a_gpu(patch):
    """A GPU's path, where a recording is the first step's function, run again. Lists them."""
    recorded = []
    real = _replay.record if DEVICE == "cuda" else functools.partial

    def record(run, inputs):
        recorded.append(run)
        return real(run, inputs)

    patch.setattr(_replay, "record", record)
    if DEVICE != "cuda":
        patch.setattr(_twin, "is_accelerator", lambda device: True)
        patch.setattr(_replay, "can_record", lambda model: True)
    return recorded


def tokens(*args, **options):
    return [result.tokens for result in hf.generate(*args, **options)]


def logits_seen(model, prompts, budgets, slots):
    """The rows that each request's sampler is given."""
    rows = [[] for _ in prompts]

    def record(seen, row):
        seen.append(row.copy())
        return int(row.argmax())

    requests = [
        Request(prompt, budget, sampler=functools.partial(record, seen))
        for prompt, budget, seen in zip(prompts, budgets, rows, strict=True)
    ]
    return zip(hf.stream(model, requests, slots=slots, ordered=True), rows, strict=True)


def whole_pass(model, prompt, answer):
    """The logits before each token of `answer`, with no cache."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *answer[:-1]]]}
    else:
        inputs = {"input_ids": [prompt + answer[:-1]]}
    with torch.inference_mode():
        output = model(**{name: torch.tensor(ids, device=DEVICE) for name, ids in inputs.items()})
    return output.logits[0, -len(answer) :].float().numpy(force=True)


def assert_logits_equal_whole_passes(model, prompts, budgets, slots, atol=1e-3):
    for result, rows in list(logits_seen(model, prompts, budgets, slots)):
        want = whole_pass(model, prompts[result.index], result.tokens)
        np.testing.assert_allclose(rows, want, atol=atol)


@pytest.mark.parametrize("model_type", sorted(PACKED_TYPES))
def test_each_packed_architecture_equals_generate(model_type, either_path):
    model = shared(model_type)
    assert hf.fallback_reason(model) is None
    want = reference(model, PROMPTS, BUDGETS)
    assert len({token for output in want for token in output}) > 20
    for slots in 1, 3, 64:
        assert tokens(model, PROMPTS, BUDGETS, slots=slots) == want
    assert_logits_equal_whole_passes(model, PROMPTS, BUDGETS, 11)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("t5", {"feed_forward_proj": "relu", "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 333}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_variants_equal_generate(model_type, overrides):
    model = build(model_type, **overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias") or "norm" in name:
                parameter += torch.randn_like(parameter) / 4
    assert hf.fallback_reason(model) is None
    assert tokens(model, PROMPTS, BUDGETS) == reference(model, PROMPTS, BUDGETS)
    assert_logits_equal_whole_passes(model, PROMPTS, BUDGETS, 11)


@settings(max_examples=24)
@given(
    st.sampled_from(["llama", "qwen2", "t5"]),
    st.integers(0, 999),
    st.integers(1, 12),
    st.integers(3, 60),
    st.booleans(),
)
def test_any_slot_count_and_pass_size_gives_the_same_logits(model_type, seed, slots, size, gpu):
    with pytest.MonkeyPatch.context() as patch:
        if gpu:
            as_on_a_gpu(patch)
            patch.setattr(_padded, "_FREE_SCORES", seed % 50)
        for module in _causal, _t5:
            patch.setattr(module, "pass_tokens", lambda device: size)
        assert_logits_equal_whole_passes(shared(model_type), *workload(seed=seed), slots)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_long_sequences(model_type, either_path):
    prompts = [list(range(3, 303)) * 4, [5, 6]]
    assert_logits_equal_whole_passes(shared(model_type), prompts, [3, 150], 2, atol=3e-3)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.bfloat16, 0.6), (torch.float16, 0.1)])
def test_half_precision_stays_close(dtype, atol, either_path):
    assert_logits_equal_whole_passes(build("llama").to(dtype), PROMPTS, BUDGETS, 11, atol)


@pytest.mark.parametrize("model_type", sorted(PACKED_TYPES))
def test_bfloat16_is_as_near_to_float32_as_transformers_is(model_type, either_path):
    narrow = build(model_type).bfloat16()
    wide = copy.deepcopy(narrow).float()
    ours, theirs = [], []
    for result, rows in list(logits_seen(narrow, PROMPTS, BUDGETS, 11)):
        sequence = PROMPTS[result.index], result.tokens
        exact = whole_pass(wide, *sequence)
        ours.extend(abs(rows - exact).mean(1))
        theirs.extend(abs(whole_pass(narrow, *sequence) - exact).mean(1))
    assert np.mean(ours) < 1.5 * np.mean(theirs)


@pytest.mark.parametrize("model_type", ["llama", "gptj", "t5"])
def test_every_number_of_rows_gets_the_same_logits(model_type):
    # The CPU's matrix products change at 4, 12, 41 and 257 rows.
    budgets = [1 + (row < 200) + (row < 41) + (row < 40) + (row < 5) for row in range(260)]
    model, prompts = shared(model_type), [[row + 3] for row in range(260)]
    for result, rows in list(logits_seen(model, prompts, budgets, 260))[::13]:
        want = whole_pass(model, prompts[result.index], result.tokens)
        np.testing.assert_allclose(rows, want, atol=1e-3)
    assert tokens(model, prompts[:99], 2)[::9] == reference(model, prompts[:99:9], [2] * 11)


def test_a_recorded_step_lasts_until_its_shape_changes(monkeypatch):
    recorded = as_on_a_gpu(monkeypatch)
    model = build("qwen2", eos_token_id=None)
    # Sequences end one by one, the longest passes 256 tokens, and the cache grows.
    prompts = [[row + 3] * (230 if row == 7 else 5) for row in range(24)]
    assert_logits_equal_whole_passes(model, prompts, [*range(5, 28), 120], 24, atol=3e-3)
    assert 2 <= len(recorded) <= 6


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_run_frees_its_cache_without_the_garbage_collector(model_type, monkeypatch):
    tables, begin = [], PageTable.__init__
    monkeypatch.setattr(PageTable, "__init__", lambda t: tables.append(weakref.ref(t)) or begin(t))
    gc.disable()
    try:
        hf.generate(shared(model_type), PROMPTS, 6)
        assert tables
        assert not any(table() for table in tables)
    finally:
        gc.enable()


def test_one_long_sequence_does_not_pad_the_short_ones():
    table, spans = PageTable(), []
    for slot, size in enumerate([30_000, *[50] * 63]):
        table.extend(chain := table.open(slot), size)
        spans.append(Span(chain, size - 1, [5]))
    assert sum(shape.rows * shape.keys for shape in _padded.plan(spans).shapes) < 2**17 + 64 * 64


def test_a_model_whose_attention_cannot_be_replaced_falls_back(monkeypatch):
    model = shared("gptj")
    monkeypatch.setattr(type(model), "is_backend_compatible", lambda self: False)
    assert "cannot replace" in hf.fallback_reason(model)
    assert tokens(model, PROMPTS, BUDGETS) == reference(model, PROMPTS, BUDGETS)


@pytest.mark.parametrize(
    ("model_type", "token_bytes"), [("llama", 512), ("qwen3", 1024), ("t5", 512)]
)
def test_default_slots_hold_the_longest_requests(monkeypatch, model_type, token_bytes):
    model = build(model_type).cpu()
    monkeypatch.setattr(_slots, "_BYTES", 1000 * token_bytes)
    short, long = Request([5], 1), Request([5] * 4, 6)
    assert _slots.default_slots(model, [short] * 500 + [long] * 90) == 90 + 50
    assert _slots.default_slots(model, [short] * 500) == 256
    assert _slots.default_slots(model, [Request([5], 999)] * 500) == 64


def test_more_prompts_than_64_run_at_once_unless_they_are_read_lazily(monkeypatch):
    sizes, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda *a: sizes.append(a[1].numel()) or forward(*a)
    )
    prompts = [[token] for token in range(3, 103)]
    model = build("llama").cpu()  # a GPU pads a step to the size that it has recorded
    assert tokens(model, prompts, 1) == tokens(model, iter(prompts), 1)
    assert sizes == [100, 64, 36]


def test_large_attention_scores_do_not_overflow_float16(either_path):
    model = build("llama")
    for project in model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj:
        project.weight.data *= 300
    assert tokens(model.half(), PROMPTS[:3], 4) == reference(model, PROMPTS[:3], [4] * 3)


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("bloom", {}),
        ("gemma2", {}),
        ("bart", {}),
        ("mamba", {}),
        ("mpt", {}),
        ("rwkv", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2}),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 16}),
    ],
)
def test_other_models_fall_back_and_equal_generate(model_type, overrides):
    model = build(model_type, **overrides)
    assert hf.fallback_reason(model)
    want = reference(copy.deepcopy(model), PROMPTS, BUDGETS)  # dynamic RoPE keeps state
    assert tokens(model, PROMPTS, BUDGETS, slots=4) == want


def test_a_hook_that_expects_a_row_for_each_sequence_is_honoured():
    def steer(module, inputs, output):
        output[:, -1] += 1

    model = build("llama")
    model.model.layers[0].mlp.register_forward_hook(steer)
    assert "hook" in hf.fallback_reason(model)
    assert tokens(model, PROMPTS, BUDGETS) == reference(model, PROMPTS, BUDGETS)


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (AutoModelForSeq2SeqLM, "google/flan-t5-small"),
    ],
)
def test_real_models_equal_generate(loader, name):
    model = loader.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [
        template.format(thing)
        for template in ("Translate to German: I like the {}.", "Is the {} hot? Say yes or no.")
        for thing in ("sun", "sea", "old stone bridge", "winter", "tea that you made", "moon")
    ]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        prompts = tokenizer(texts)["input_ids"]
    budgets = [4 + 5 * index % 13 for index in range(len(texts))]
    assert hf.fallback_reason(model) is None
    assert tokens(model, prompts, budgets, slots=10) == reference(model, prompts, budgets)


@EVERY_PATH
def test_stop_ids_and_finish_reasons(model_type):
    model = shared(model_type)
    stops = [output[2] for output in reference(model, PROMPTS[:3], [3] * 3, eos_token_id=None)]
    results = hf.generate(model, PROMPTS, [0, *BUDGETS[1:]], slots=4, stop_ids=stops)
    want = [[], *reference(model, PROMPTS[1:], BUDGETS[1:], eos_token_id=stops)]
    assert [result.tokens for result in results] == want
    reasons = ["eos" if output and output[-1] in stops else "length" for output in want]
    assert [result.finish_reason for result in results] == reasons
    assert set(reasons) == {"eos", "length"}
    assert hf.generate(model, []) == []


@EVERY_PATH
def test_stop_strings_take_a_transformers_tokenizer(model_type):
    model, tokenizer = shared(model_type), tiny_tokenizer()
    (whole,) = hf.generate(model, [[9, 8]], 30, tokenizer=tokenizer, stop_ids=[])
    assert whole.text == tokenizer.decode(whole.tokens)
    stop = next(letter for letter in whole.text[3:] if letter.isalpha())
    (cut,) = hf.generate(model, [[9, 8]], 30, tokenizer=tokenizer, stop_ids=[], stop_strings=[stop])
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


@EVERY_PATH
def test_seeded_sampling_does_not_depend_on_the_slot_count(model_type):
    def sample(slots, seed=1):
        sampling = Sampling(temperature=1.5, top_p=0.9, seed=seed)
        return tokens(shared(model_type), PROMPTS, 8, slots=slots, sampling=sampling)

    first = sample(1)
    assert first == sample(4) == sample(64) != sample(64, seed=2)
    assert first[-1] != first[-2]  # the same prompt twice


@EVERY_PATH
@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 5, "encoder_repetition_penalty": 2.0},
        {"eos_token_id": list(range(160)), "min_new_tokens": 4},
        {"suppress_tokens": list(range(99, 300)), "sequence_bias": [[[7], 4.0]]},
    ],
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_rules_in_the_generation_config_are_followed(model_type, rules):
    model = build(model_type)
    model.generation_config.update(**rules)
    want = reference(model, PROMPTS, BUDGETS)
    assert tokens(model, PROMPTS, BUDGETS, slots=5) == want
    ends = {"eos_token_id": model.generation_config.eos_token_id}
    plain = tokens(model, PROMPTS, BUDGETS, plain=True)
    assert want != plain == reference(shared(model_type), PROMPTS, BUDGETS, **ends)


@EVERY_PATH
def test_other_searches_are_refused_and_sampling_is_pointed_out(model_type):
    model = build(model_type)
    want = reference(model, PROMPTS[:2], [4, 4])
    model.generation_config.do_sample = True
    with pytest.warns(UserWarning, match="asks for sampling"):
        assert tokens(model, PROMPTS[:2], 4) == want
    model.generation_config.num_beams = 3
    with pytest.raises(UsageError, match="num_beams"):
        hf.generate(model, PROMPTS)
    assert tokens(model, PROMPTS[:2], 4, plain=True) == want


@EVERY_PATH
def test_the_model_is_as_it_was_found_even_between_results(model_type):
    def state():
        modules = [(dict(vars(m)), dict(m._modules)) for m in model.modules()]
        configs = model.config._attn_implementation, model.generation_config.to_dict()
        return modules, configs, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    model = build(model_type).train()
    before = state()
    results = hf.stream(model, map(Request, PROMPTS, BUDGETS), slots=2, ordered=True)
    got = [next(results).tokens]
    assert state() == before
    got += [result.tokens for result in results]
    assert state() == before
    assert got == reference(model.eval(), PROMPTS, BUDGETS)


@pytest.mark.parametrize("slots", [1, 8])
def test_a_shared_prefix_is_computed_once(monkeypatch, slots):
    run, forward = [], torch.nn.Embedding.forward

    def counting(self, ids):
        run.append(ids.numel())
        return forward(self, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counting)
    hf.generate(shared("llama"), [[*range(37), 50 + tail, 3] for tail in range(20)], 1, slots)
    assert sum(run) == 37 + 20 * 2


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 1), min_size=1, max_size=40))))
def test_pages_keep_their_tokens_and_are_reused(admissions):
    table, stored = PageTable(), {}
    for slot, prompt in admissions:
        chain = table.open(slot, prompt)
        start = len(chain.cells)
        table.extend(chain, len(prompt) - start)
        stored.update({chain.cells[at]: prompt[: at + 1] for at in range(start, len(prompt))})
        for other in table.chains.values():
            assert all(
                stored[cell] == other.prompt[: at + 1] for at, cell in enumerate(other.cells)
            )
            assert [other.cells[at] for at in other.starts] == [page * PAGE for page in other.pages]
    for slot in range(4):
        table.open(slot)
    size = table.size
    table.extend(table.open(0), size * PAGE)
    assert table.size == size


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_learned_positions_end_a_sequence(model_type):
    model = build(model_type, max_position_embeddings=12)
    prompts = [[5] * 12, [6] * 7]
    assert tokens(model, prompts, 50, stop_ids=[]) == reference(
        model, prompts, [1, 6], eos_token_id=None
    )
    with pytest.raises(UsageError, match=r"Prompt 0 has 13 tokens.* 12"):
        hf.generate(model, [[5] * 13])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        (["Hello"], {}, "Prompt 0 is str"),
        ([1, 2], {}, "Prompt 0 is int"),
        ([[1.5]], {}, "whole-number"),
        ([[1], [320]], {}, "Prompt 1 has token id 320"),
        ([[-1]], {}, "token id -1"),
        ([[1]], {"max_new_tokens": [1, 2]}, "2 numbers for 1 prompts"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([[1]], {"max_new_tokens": [2.5]}, "prompt 0 is 2.5"),
        ([[1]], {"slots": 0}, "slots is 0"),
    ],
)
def test_mistakes_are_named(prompts, options, message):
    with pytest.raises(UsageError, match=message):
        hf.generate(shared("llama"), prompts, **options)


@EVERY_PATH
def test_results_before_a_bad_lazy_prompt_are_kept(model_type):
    model = shared(model_type)
    with pytest.raises(UsageError, match="Prompt 3") as caught:
        hf.generate(model, iter([*PROMPTS[:3], []]), 4)
    assert [r.tokens for r in caught.value.finished] == reference(model, PROMPTS[:3], [4] * 3)


@EVERY_PATH
@pytest.mark.parametrize("slots", [1, 64])
def test_nan_logits_are_an_error(model_type, slots):
    model = build(model_type)
    model.lm_head.weight.data[200] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        hf.generate(model, PROMPTS, 4, slots)
