"""Our lm-eval model against lm-eval's own hf backend, on the same tiny weights."""

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.source.backend import SourceBackend
from fake_backend import FakeBackend, fake_model
from lm_requests import ask
from tiny_models import save_tiny_model

WINDOW = 48
LONG = "The water in the river is colder than the air. " * 9


@pytest.fixture(scope="module", params=[False, True], ids=["no BOS", "BOS"])
def both(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("source"), add_bos=request.param)
    with EdgewiseLM(SourceBackend(str(folder)), max_length=WINDOW, workers=1) as ours:
        yield ours, HFLM(str(folder), device="cpu", dtype="float32", max_length=WINDOW)


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    backend = FakeBackend(fake_model(tmp_path_factory.mktemp("fake")))
    with EdgewiseLM(backend, max_length=WINDOW, workers=1) as model:
        yield model


def test_loglikelihoods(both):
    pairs = [
        ("The capital of France is", " Paris"),
        ("The capital of France is ", "Paris"),
        ("The capital of France is\n", "Paris"),
        ("The capital of France is", " Paris"),
        ("", " Paris"),
        ("", "<|im_start|>user"),
        ("<|im_start|>user\nHello", " there"),
        ("Look at th", "e water in the river"),
        ("答案：", " 🙂 é"),
        (LONG, " and the sun"),
    ]
    ours, theirs = (np.array(ask(model, "loglikelihood", *pairs)) for model in both)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_rolling_loglikelihoods(both):
    texts = [(LONG,), ("Short.",), ("",)]
    ours, theirs = (ask(model, "loglikelihood_rolling", *texts) for model in both)
    assert ours == pytest.approx(theirs, abs=2e-3)


def test_generation_and_the_greedy_flag(both):
    ours, theirs = both
    free = ask(theirs, "generate_until", ("The water", {"until": [], "max_gen_toks": 20}))[0]
    stop = next(letter for letter in free[4:] if letter != "\ufffd")
    prompts = [
        ("The water", {"until": [], "max_gen_toks": 20}),
        ("The water", {"until": stop, "max_new_tokens": 20}),
        (LONG, {"until": ["zzz"], "max_gen_toks": 9, "do_sample": False, "temperature": 0.5}),
    ]
    texts = ask(ours, "generate_until", *prompts)
    assert texts == ask(theirs, "generate_until", *prompts)
    assert len(texts[1]) < len(texts[0])
    pairs = [("The water", chr(code)) for code in range(33, 127) if not chr(code).isalpha()]
    flags = [[flag for _, flag in ask(model, "loglikelihood", *pairs)] for model in both]
    assert flags[0] == flags[1]


@pytest.mark.parametrize("open_ended", [True, False])
def test_chat_templates(both, open_ended):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Answer: "}]
    ours, theirs = (model.apply_chat_template(messages, open_ended) for model in both)
    assert ours == theirs


def test_an_answer_that_vanishes_into_the_prompt_is_named(both):
    with pytest.raises(EdgewiseError, match=r"'Look at th'.*'e' merges"):
        ask(both[0], "loglikelihood", ("Look at th", "e"))


@pytest.mark.parametrize("as_id", [False, True])
def test_the_think_end_token(both, as_id, monkeypatch):
    ours, theirs = both
    asked = ("The water", {"until": [], "max_gen_toks": 20})
    (free,) = ask(theirs, "generate_until", asked)
    prompt = theirs.tok_batch_encode(["The water"])[0]
    ids = theirs.model.generate(prompt, max_new_tokens=12, do_sample=False)[0, -8:].tolist()
    end = ids[0] if as_id else next(letter for letter in free[4:] if letter != "\ufffd")
    monkeypatch.setattr(theirs, "think_end_token", end)
    monkeypatch.setattr(ours, "_think_end", str(end))
    assert ask(ours, "generate_until", asked) == ask(theirs, "generate_until", asked) != [free]


def test_requests_on_which_the_hf_backend_raises(fake):
    assert ask(fake, "loglikelihood", ("a", ""), ("", "")) == [(0.0, True)] * 2
    blank, empty = ask(fake, "loglikelihood", (" ", "Paris"), ("", " Paris"))
    assert blank == empty
    with pytest.raises(EdgewiseError, match=r"'a'.*answer alone has 49 tokens"):
        ask(fake, "loglikelihood", ("a", "x" * 49))
    shrunk, stated = ask(fake, "generate_until", ("abc", {}), ("abc", {"max_gen_toks": WINDOW - 3}))
    assert shrunk == stated != ""


def test_samples_differ_by_repeat_and_not_by_company(fake):
    rules = {"do_sample": True, "temperature": 1.5, "top_k": 50, "max_gen_toks": 12}
    first, second = ask(fake, "generate_until", ("abc", rules), ("abc", rules))
    assert first != second
    assert ask(fake, "generate_until", ("other", rules), ("abc", rules))[1] == first


@pytest.mark.parametrize(
    "rules", [{"num_beams": 4}, {"top_q": 1}, {"temperature": "hot"}, {"max_gen_toks": -1}]
)
def test_generation_settings_are_never_ignored(fake, rules):
    with pytest.raises(UsageError):
        ask(fake, "generate_until", ("abc", rules))


def test_simple_evaluate_records_the_model(fake):
    from edgewise_core.harness.catalogue import Catalogue

    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    manager._index = Catalogue([], print)
    before = fake.truncated
    results = lm_eval.simple_evaluate(fake, tasks=["edgewise_quick_choice"], task_manager=manager)
    assert results["n-samples"]["edgewise_quick_choice"]["effective"] == 40
    assert results["config"]["edgewise"]["model"]["runtime"] == "fake"
    assert results["config"]["edgewise"]["truncated"] > before + 100
