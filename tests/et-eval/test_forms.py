"""Every form of .pte file gives transformers' logits."""

from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.exir import to_edge
from transformers import AutoModelForCausalLM

from edgewise_core.backend import Opening
from edgewise_core.cursor import Cursor
from edgewise_core.errors import ModelError, UsageError
from edgewise_core.probes import probe_tokens
from edgewise_core.testing import all_logits, check_engine
from edgewise_et_eval.backends import open_file, open_model
from edgewise_et_eval.engine.callee import Callee, CalleeEngine
from edgewise_et_eval.pte.runtime import PteFile
from et_models import CONTEXT, WINDOW, reference, write_pte
from tiny_models import VOCAB_SIZE, reference_logits, tiny_model


@pytest.mark.parametrize(
    ("form", "cached", "all_rows", "max_call", "context"),
    [
        ("last", True, False, 7, CONTEXT),
        ("static", True, False, 1, CONTEXT),
        ("no_cache", False, True, CONTEXT - 1, CONTEXT - 1),
        ("no_cache_static", False, True, CONTEXT, CONTEXT),
        ("positions", True, True, 16, CONTEXT),
        ("fixed_chunks", True, True, 5, CONTEXT),
    ],
)
def test_form_is_read_from_the_file(models, form, cached, all_rows, max_call, context):
    engine = open_file(models.pte(form)).load(1).engine
    facts, want = engine.facts, reference(models.source)
    assert (facts.cached, facts.rewind, facts.all_rows) == (cached, cached, all_rows)
    assert (facts.max_call, facts.context_length) == (max_call, context)
    check_engine(engine, want)
    tokens = probe_tokens(facts, context, seed=5)
    np.testing.assert_allclose(all_logits(engine, tokens), want(tokens), atol=1e-4)


def test_two_threads_are_probed_on_one_and_still_right(models):
    engine = open_file(models.pte("last")).load(2).engine
    assert engine.facts.rewind
    check_engine(engine, reference(models.source))


def test_sliding_window_is_not_rewound(models):
    model = open_file(models.pte("sliding")).load(1)
    assert not model.engine.facts.rewind
    assert "cannot go back" in " ".join(model.notices)
    want = reference_logits(tiny_model("mistral", num_hidden_layers=1, sliding_window=WINDOW))
    check_engine(model.engine, want)
    tokens = probe_tokens(model.engine.facts, CONTEXT, seed=5)
    np.testing.assert_allclose(all_logits(model.engine, tokens), want(tokens), atol=1e-4)


def test_a_file_from_optimum_executorch_with_its_sources_tokenizer():
    folder = Path(__file__).with_name("fixtures") / "optimum-gemma3"
    with pytest.raises(UsageError, match="no tokenizer beside"):
        open_model(str(folder), Opening())
    model = open_model(str(folder), Opening(reference=str(folder / "source"))).load(1)
    # ExecuTorch 1.4 ran the exact GELU in place of Gemma's tanh, which moves logits by 0.001.
    source = AutoModelForCausalLM.from_pretrained(folder / "source", hidden_activation="gelu")
    facts, want = model.engine.facts, reference_logits(source)
    assert (facts.context_length, facts.rewind) == (64, False)  # its window of 16 is a ring
    check_engine(model.engine, want)
    tokens = probe_tokens(facts, 64, seed=5)
    np.testing.assert_allclose(all_logits(model.engine, tokens), want(tokens), atol=1e-4)


@pytest.mark.parametrize("form", ["last", "static", "positions", "fixed_chunks"])
@pytest.mark.parametrize("stated", [CONTEXT + 1, CONTEXT + 2, 131072])
def test_an_overstated_context_is_measured(models, monkeypatch, form, stated):
    monkeypatch.setattr(PteFile, "context_length", stated)
    model = open_file(models.pte(form)).load(1)
    assert (model.engine.facts.context_length, model.engine.facts.rewind) == (CONTEXT, True)
    assert f"holds {CONTEXT} tokens, not {stated}" in " ".join(model.notices)
    tokens = probe_tokens(model.engine.facts, CONTEXT, seed=5)
    want = reference(models.source)(tokens)
    np.testing.assert_allclose(all_logits(model.engine, tokens), want, atol=1e-4)


@pytest.mark.parametrize("form", ["last", "sliding"])
def test_a_chat_goes_on_from_the_held_tokens_without_the_proof(models, form):
    engine = open_file(models.pte(form), scoring=False).load(2).engine
    cursor, tokens = Cursor(engine), probe_tokens(engine.facts, 40, seed=5)
    want = all_logits(engine, tokens)
    for start, end in (0, 11), (11, 12), (12, 40):
        row = cursor.last_row(tokens[start:end], start)
        np.testing.assert_allclose(row, want[end - 1], atol=1e-4)
    assert cursor.tokens_run == 40


class Summing(torch.nn.Module):
    """The smallest model with a cache: each row is the sum of the rows of the tokens so far."""

    def __init__(self, seed, last=False):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.last = torch.nn.Embedding(VOCAB_SIZE, VOCAB_SIZE), last
        self.register_buffer("cache", torch.zeros(32, VOCAB_SIZE))

    def forward(self, tokens, positions):
        self.cache[positions] = self.table(tokens[0]).detach()
        rows = ((torch.arange(32) <= positions[:, None]).float() @ self.cache)[None]
        return rows[:, -1] if self.last else rows


def test_files_with_other_methods(models, tmp_path):
    def load(methods, **settings):
        programs = {
            name: torch.export.export(module, (torch.ones(1, count).long(), torch.arange(count)))
            for name, (module, count) in methods.items()
        }
        edge = to_edge(programs, constant_methods={"get_max_seq_len": 32})
        (tmp_path / "m.pte").write_bytes(edge.to_executorch().buffer)
        opening = Opening(settings={"tokenizer": models.source, **settings})
        model = open_model(str(tmp_path), opening).load(1)
        table = methods[model.settings["method"]][0].table.weight.detach()
        check_engine(model.engine, lambda ids: table[ids].cumsum(0).numpy())
        return model

    one = Summing(0), 1
    assert load({"prefill": (Summing(0), 4), "decode": one}).settings["method"] == "prefill"
    # Four tokens and one row cannot score a shorter text.
    assert load({"prefill": (Summing(0, True), 4), "decode": one}).settings["method"] == "decode"
    adapted = {"forward": one, "lora_forward": (Summing(1), 1)}
    assert "forward, lora_forward. Every token runs through forward" in load(adapted).notices[0]
    assert load(adapted, method="lora_forward").settings["method"] == "lora_forward"


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"engine": 1}, "no setting engine"), ({"runner": "maybe"}, "runner"), ({"method": "x"}, "x")],
)
def test_wrong_settings_are_refused(models, settings, words):
    with pytest.raises(UsageError, match=words):
        open_model(str(models.pte("last")), Opening(settings=settings)).load(1)
    assert open_model(str(models.source), Opening(settings=settings)) is None


class Recurrent(torch.nn.Module):
    """Its state outlives a return to position 0, as LFM2's does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(VOCAB_SIZE, VOCAB_SIZE)
        self.register_buffer("state", torch.zeros(1, VOCAB_SIZE))

    def forward(self, tokens, position):
        self.state.add_(self.table(tokens[0]).detach())
        return self.state + 0 * position


def test_recurrent_state_is_reset_and_separate_weights_are_found(models, tmp_path):
    module, example = Recurrent(), (torch.tensor([[1]]), torch.tensor([0]))
    path = write_pte(tmp_path / "m.pte", module, example, external=True, get_max_seq_len=32)
    (weights,) = tmp_path.glob("*.ptd")
    with pytest.raises(ModelError, match="--ptd"):
        open_file(path, tokenizer=models.source).load(1)

    model = open_file(path, tokenizer=models.source, ptd=weights).load(1)
    assert "reset before each text" in " ".join(model.notices)
    check_engine(model.engine, lambda ids: module.table.weight.detach()[ids].cumsum(0).numpy())

    weights.write_bytes(weights.read_bytes()[:-100])
    weights.rename(tmp_path / "m.ptd")
    with pytest.raises(ModelError, match=r"m\.ptd is cut short"):
        open_file(path, tokenizer=models.source).load(1)


def table_callee(inputs, last):
    def run(tensors):
        if tensors[0].shape[1] != inputs[0][0][1] and inputs[0][0][1] == 8:
            raise ModelError("static")
        logits = torch.nn.functional.one_hot(tensors[0].long().cumsum(1) % 5, 5).half()
        return logits[:, -1] if last else logits

    return Callee(run=run, reset=lambda: None, inputs=inputs, context_length=32)


def test_last_logits_without_a_cache_in_other_types():
    engine = CalleeEngine(table_callee([([1, 32], torch.int32)], last=True))
    rows = np.concatenate(list(Cursor(engine).feed([1, 2, 3], 0, 3)))
    assert rows.dtype == np.float32
    assert rows.argmax(axis=1).tolist() == [1, 3, 1]


def test_forms_that_cannot_be_scored_are_named():
    with pytest.raises(ModelError, match="dynamic shapes or with full logits"):
        CalleeEngine(table_callee([([1, 8], torch.int64)], last=True))
    with pytest.raises(ModelError, match="takes integer tokens"):
        table_callee([([1, 3, 8, 8], torch.float32)], last=True)
