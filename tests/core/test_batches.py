"""Many sequences in one call, against one at a time and against transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.attention import SlotCache
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Facts, Segment
from edgewise_core.generation.sequence import Request
from edgewise_core.generation.steps import complete_many
from edgewise_core.probes import probe_tokens
from edgewise_core.source.backend import SourceBackend
from edgewise_core.source.engine import TransformersEngine
from edgewise_core.source.widen import can_step
from edgewise_core.testing import FakeEngine, check_engine
from families import FAMILIES, WINDOW, save_family
from tiny_models import reference_logits, tiny_model

BATCHES = Facts(vocab_size=50, rewind=True, batches=True, token_bytes=1000, max_call=32)
QUERIES, KEYS, VALUES = (
    np.random.default_rng(heads + width).standard_normal((1000, heads, width), np.float32)
    for heads, width in ((4, 8), (2, 8), (2, 4))
)


def plain_attention(tokens, window, cap):
    """For the last of a sequence's tokens."""
    seen = tokens[-(window or 0) :]
    scores = np.einsum("hd,thd->ht", QUERIES[tokens[-1]], KEYS[seen].repeat(2, 1)) * 0.5
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
    return np.einsum("ht,thd->hd", weights / weights.sum(1)[:, None], VALUES[seen].repeat(2, 1))


@settings(max_examples=60, deadline=None)
@given(st.randoms(use_true_random=False), st.sampled_from([None, 20]), st.sampled_from([None, 2.0]))
def test_attention_is_right_after_any_writes_and_shares(random, window, cap):
    cache, held = SlotCache(), {slot: [] for slot in range(4)}
    draw = np.random.default_rng(0).integers
    for _ in range(8):
        slot, source = random.randrange(4), random.randrange(4)
        length = random.randint(0, len(held[source]))
        cache.share_prefix(slot, source, length)
        held[slot] = held[source][:length]
        segments, want = [], []
        for slot in random.sample(range(4), random.randint(1, 4)):
            start = random.choice([len(held[slot]), random.randint(0, len(held[slot]))])
            tokens = draw(1000, size=random.choice([1, 1, 5, 70])).tolist()
            held[slot] = held[slot][:start] + tokens
            segments.append(Segment(slot, tokens, start, 1))
            ends = range(start + 1, len(held[slot]) + 1)
            want += [plain_attention(held[slot][:end], window, cap) for end in ends]
        run = cache.begin(segments)
        for sign in (1, -1):  # two layers
            parts = QUERIES[run.tokens], KEYS[run.tokens], sign * VALUES[run.tokens]
            got = run.attend(*parts, 0.5, window, cap)
            np.testing.assert_allclose(got, sign * np.array(want), atol=1e-5)


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=3), st.integers(0, 5)), max_size=40))
def test_sequences_with_common_prefixes_get_the_tokens_that_they_get_alone(asked):
    requests = [
        Request([token for part in parts for token in [part] * 11] + [7], budget)
        for parts, budget in asked
    ]
    alone = complete_many(Cursor(FakeEngine(Facts(vocab_size=50))), requests)
    assert complete_many(Cursor(FakeEngine(BATCHES)), requests) == alone


def test_a_common_prefix_is_run_once():
    cursor = Cursor(FakeEngine(BATCHES))
    complete_many(cursor, [Request([*[1] * 100, n, n], 3) for n in range(2, 42)])
    assert cursor.tokens_run == 100 + 40 * (2 + 2)


def test_the_exact_engine_meets_the_contract():
    check_engine(FakeEngine(BATCHES))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("threads", "dtype"), [(2, "float32"), (1, "bfloat16"), (2, "bfloat16")])
def test_the_source_writes_many_sequences_as_transformers_scores_them(
    tmp_path, family, threads, dtype
):
    folder = save_family(tmp_path / "wide", family)
    load = transformers.AutoModelForCausalLM.from_pretrained
    shutil.copytree(folder, tmp_path / "source")
    load(folder, dtype=getattr(torch, dtype)).save_pretrained(tmp_path / "source")
    engine = SourceBackend(str(tmp_path / "source")).load(threads).engine
    assert can_step(engine._model) == (dtype == "bfloat16")
    assert engine.facts.batches == (family not in ("phi4-mini", "lfm2"))
    plain = load(tmp_path / "source", dtype=torch.float32, attn_implementation="eager")
    want = reference_logits(plain)
    check_engine(engine, want, atol=1e-3)
    prefix, rows = probe_tokens(engine.facts, WINDOW - 2, seed=0), [[] for _ in range(3)]

    def sampler(kept):
        return lambda row: kept.append(row.copy()) or int(row.argmax())

    prompts = [prefix + [5] * 9, [9, 8], [*prefix, 6]]
    requests = [Request(p, 4, sampler=sampler(kept)) for p, kept in zip(prompts, rows, strict=True)]
    results = complete_many(Cursor(engine), requests)
    for prompt, kept, result in zip(prompts, rows, results, strict=True):
        np.testing.assert_allclose(kept, want(prompt + result.tokens[:-1])[-4:], atol=1e-3)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bloom", {}),  # its own attention
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),  # sinks
        ("llama4_text", {"attention_chunk_size": 100, "num_local_experts": 2, "head_dim": 16}),
    ],
)
def test_a_source_with_another_attention_runs_one_sequence_at_a_time(kind, config):
    model = tiny_model(kind, **config)
    engine = TransformersEngine(model)
    assert not engine.facts.batches
    check_engine(engine, reference_logits(model), atol=1e-3)
