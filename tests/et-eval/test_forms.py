"""Every form of .pte file gives transformers' logits."""

import numpy as np
import pytest
import torch

from edgewise_core.cursor import Cursor
from edgewise_core.errors import ModelError
from edgewise_core.probes import probe_tokens
from edgewise_core.testing import all_logits, check_engine
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.engine.callee import Callee, CalleeEngine
from edgewise_et_eval.engine.probes import prove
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


def ring_engine(context, size, window):
    """Each row is a sum over what the ring still holds of the token's window."""
    slots = {}

    def run(inputs):
        rows = []
        for position, token in enumerate(inputs[0][0].tolist(), int(inputs[1])):
            slots[position % size] = (position, token)
            total = sum(t + 1 for p, t in slots.values() if position - window < p <= position)
            rows.append([float(total), -1.0, 0.0])
        return torch.tensor([rows])

    inputs = [([1, 4], torch.int64), ([1], torch.int64)]
    return CalleeEngine(Callee(run=run, reset=slots.clear, inputs=inputs, context_length=context))


@pytest.mark.parametrize("context", [64, 256, 1024])
@pytest.mark.parametrize("window", [2, 4, 8, 9, 15, 16, 17, 31])
def test_probe_finds_a_ring_of_any_size(context, window):
    # Upstream's rings hold two windows, transformers' one, and others a window and a call.
    others = range(window, context - 10, 7) if window > 8 else []
    for size in {window, 2 * window, *others} & set(range(context - 10)):
        engine = ring_engine(context, size, window)
        prove(engine)
        assert not engine.facts.rewind, size


def test_probe_allows_a_window_in_a_cache_that_never_wraps():
    engine = ring_engine(256, 256, 16)
    assert prove(engine) == []
    assert engine.facts.rewind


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
