"""Many sequences at once on the cut graph, against MNN's own one-row path."""

import contextlib

import numpy as np
import pytest

from edgewise_core import Options, load
from edgewise_core.cursor import Cursor
from edgewise_core.engine import Segment
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.requests import Rules, prepare
from edgewise_core.evaluation.work import Instance, Windows
from edgewise_core.generation.sequence import Request
from edgewise_core.generation.steps import complete, complete_many
from edgewise_core.probes import probe_tokens
from edgewise_core.testing import check_engine
from edgewise_core.workers.remote import RemoteModel
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.engine import cut, shortcuts, tree
from edgewise_mnn_eval.files.embeddings import Embeddings


@pytest.mark.parametrize("name", ["llama", "int4"])
def test_each_sequence_gets_the_tokens_that_it_gets_alone(exported, name):
    model = MnnBackend(exported(name), exact=True).load(1)
    facts, cursor = model.engine.facts, Cursor(model.engine)
    assert facts.token_bytes == 2 * 2 * 2 * 16 * 4
    examples = probe_tokens(facts, 280, seed=0)
    prompts = [examples * (n % 2) + probe_tokens(facts, n, seed=n) for n in range(1, 40)]
    requests = [Request(prompt, 3 + len(prompt) % 9) for prompt in prompts]
    together = [result.tokens for result in complete_many(cursor, requests)]
    assert cursor.tokens_run < sum(map(len, prompts)) / 4
    assert together == [complete(cursor, one, model.tokenizer).tokens for one in requests]


def test_with_int8_activations_a_sequence_keeps_its_bits_beside_others(exported):
    engine = MnnBackend(exported("int4")).load(1).engine

    def run(seed):
        others = [Segment(n, probe_tokens(engine.facts, n, seed), 0, 1) for n in (1, 7)]
        first = engine.forward_many([*others, Segment(0, [5, 6, 7], 0, 1)])[-1].copy()
        others = [Segment(n, [seed], n, 1) for n in (1, 7)]
        return first, engine.forward_many([*others, Segment(0, [8], 3, 1)])[-1].copy()

    np.testing.assert_array_equal(run(3), run(4))


@pytest.mark.parametrize("name", ["llama", "int4"])
def test_a_tree_has_the_bits_of_the_whole_graph(exported, name):
    backend = MnnBackend(exported(name))
    engine = backend.load(1).engine
    assert isinstance(engine.graph, cut.CutGraph)
    whole = tree.Graph(backend.folder, Embeddings(backend.folder, engine.facts.vocab_size), 1)
    asked = probe_tokens(engine.facts, 90, seed=0), [n // 2 - 1 for n in range(90)], [3, 40, 41, 88]
    np.testing.assert_array_equal(engine.forward_tree(*asked), whole.tree(*asked))


@pytest.mark.parametrize("mode", [9, 10])
def test_a_quantised_cache_is_left_to_mnn(exported, mode, monkeypatch):
    monkeypatch.setattr(shortcuts, "rewind_is_exact", lambda *_: True)  # it may refuse first
    model = MnnBackend(exported("int4"), settings={"attention_mode": mode}).load(1)
    assert not model.engine.facts.batches
    assert "one by one" in model.notices[0]


def test_the_probe_sees_an_attention_that_is_slightly_another(exported, monkeypatch):
    attend = cut.Pass.attend
    monkeypatch.setattr(cut.Pass, "attend", lambda *args: attend(*args[:4], args[4] * 1.01))
    model = MnnBackend(exported("int4")).load(1)
    assert (model.engine.facts.batches, model.engine.facts.max_tree) == (False, 384)
    assert "its own kind of attention" in model.notices[0]


def test_a_graph_that_cannot_be_cut_still_runs_trees(exported, monkeypatch):
    def refuse(graph):
        raise ValueError

    monkeypatch.setattr(cut, "stretches", refuse)
    model = MnnBackend(exported("int4"), exact=True).load(1)
    assert (model.engine.facts.batches, model.engine.facts.max_tree) == (False, 384)
    assert "cannot be cut" in model.notices[0]
    check_engine(model.engine, atol=1e-3)


def test_many_prompts_load_the_second_copy_and_get_their_own_answers(exported):
    prompts, options, said = ["One", "The water", "One two"], Options(n_predict=8), []
    with load(exported("int4"), settings={"memory": "normal"}, threads=1) as model:
        alone = [model.generate(prompt, options).tokens for prompt in prompts]
        assert [one.tokens for one in model.generate_many(prompts, options)] == alone
        assert model.generate(prompts[0], options).tokens == alone[0]
    with load(exported("gemma3"), notify=said.append) as model:
        assert not said
        assert len(list(model.generate_many(prompts, options))) == 3
    assert "one by one" in said[0]


def test_a_task_keeps_its_bits_on_any_number_of_workers(exported):
    rules = [{"max_gen_toks": 4 + n % 7, "until": []} for n in range(40)]
    texts = [f"{'The water in the river. ' * (n % 5 * 3)}{n}" for n in range(40)]
    asked = [Instance("generate_until", pair, 0) for pair in zip(texts, rules, strict=True)]

    def run(workers):
        options = {"workers": workers, "threads": 1, "fresh": True, "notify": print}
        with contextlib.closing(RemoteModel(MnnBackend(exported("int4")), **options)) as model:
            work = prepare("task", asked, model, Rules(Windows(400, 400)))
            # As the source, so that the log-probability of each token is kept.
            (outcome,) = run_works(model, [work], as_reference=True)
            assert model.summary()["batch"] == 20
            return [one.rows.tobytes() for one in outcome.written]

    assert run(1) == run(2)
