"""SmolLM2-135M-Instruct, against lm-eval's hf backend and its recorded scores."""

import json

import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM

from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.options import Options
from edgewise_core.harness.tasks import Tasks
from edgewise_mnn_eval import MNNLM, evaluate
from edgewise_mnn_eval.backend import MnnBackend
from lm_requests import ask


def recorded(data_dir, name):
    return [json.loads(line) for line in (data_dir.parent / "reference" / name).open()]


def choices(results):
    (samples,) = results["samples"].values()
    return np.array([answer for sample in samples for answer in sample["filtered_resps"]])


@pytest.fixture(scope="module")
def hf(exported):
    return HFLM(MnnBackend(exported("smol-16")).source, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def ours(exported):
    with MNNLM(exported("smol-16"), workers=1) as model:
        yield model


@pytest.mark.data
def test_arc_challenge_matches_the_recorded_scores(exported, mnn_eval, data_dir):
    options = ["-d", "arc_challenge", "--limit", 50, "--data-dir", data_dir]
    found = choices(mnn_eval(exported("smol-16"), *options).results)
    rows = recorded(data_dir, "arc_challenge.jsonl")
    expected = [
        pair for row in rows for pair in zip(row["loglikelihoods"], row["is_greedy"], strict=True)
    ]
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.002)


@pytest.mark.data
def test_edge_cases_match_the_recorded_answers(ours, data_dir, monkeypatch):
    from edgewise_core.evaluation.work import Windows

    ours_instead = []
    for row in recorded(data_dir, "requests.jsonl"):
        monkeypatch.setattr(ours, "_windows", Windows.choose(row["max_length"], 8192))
        try:
            (answer,) = ask(ours, row["kind"], row["args"])
        except EdgewiseError as error:
            answer = "named" if repr(row["args"][0]) in str(error) else error
        if "error" in row:
            ours_instead.append(answer)
        else:
            assert answer == pytest.approx(row["result"], abs=0.002), row
    certain, paris = (0.0, True), (pytest.approx(-14.4532, abs=0.002), False)
    assert ours_instead[:6] == [certain, certain, certain, paris, "named", "named"]
    assert ours_instead[6].startswith(" Paris. Paris")


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("edgewise_quick_text", {"limit": 2}),
        ("edgewise_quick_choice", {"limit": 2, "num_fewshot": 3}),
        ("edgewise_quick_choice", {"limit": 2, "num_fewshot": 1, "apply_chat_template": True}),
    ],
)
def test_tasks_match_the_hf_backend(ours, hf, task, options):
    class Chat:
        def __init__(self, model):
            self.render_task = model.apply_chat_template

    answers = []
    for model in (ours, hf):
        chat = Chat(model) if "apply_chat_template" in options else None
        requests = Tasks(Options(tasks=[task], **options), print).build(chat)[task]
        answers.append(getattr(model, requests[0].request_type)(requests))
    # A text's score is a sum over hundreds of tokens, and its float32 rounding grows with it.
    np.testing.assert_allclose(*answers, rtol=5e-6, atol=0.002)


def test_generation_matches_the_hf_backend(ours, hf):
    chat = hf.apply_chat_template([{"role": "user", "content": "Say hello."}])
    prompts = [(chat, {"max_gen_toks": 24}), ("1, 2, 3,", {"until": [" 8"], "max_gen_toks": 24})]
    assert ask(ours, "generate_until", *prompts) == ask(hf, "generate_until", *prompts)


def test_sharing_and_workers_do_not_move_scores(exported):
    def run(*, exact, share=True, workers=2):
        options = {"share": share, "workers": workers, "threads": 1, "fresh": True}
        options |= {"exact": exact, "log_samples": True}
        return choices(evaluate(exported("smol-4"), "edgewise_quick_choice", **options))[:, 0]

    exact, fast = run(exact=True), run(exact=False)
    np.testing.assert_allclose(run(exact=True, share=False), exact, rtol=0, atol=0.001)
    assert np.array_equal(run(exact=False, workers=1), fast)
    # Both errors are rounding noise from int8 activations. Over 40 questions their ratio varies
    # by about 0.1.
    slow = run(exact=False, share=False)
    assert np.abs(fast - exact).mean() < 1.3 * np.abs(slow - exact).mean()


def test_fewer_bits_do_more_damage(exported):
    options = {"limit": 0.2, "reference": True, "workers": 1}
    runs = [evaluate(exported(f"smol-{bits}"), "edgewise_quick", **options) for bits in (16, 8, 4)]
    assert [run["edgewise"]["checks"] for run in runs] == [[], [], []]
    for task in ("edgewise_quick_choice", "edgewise_quick_text"):
        half, byte, nibble = (run["edgewise"]["reference"][task] for run in runs)
        assert half["kl"] < 1e-4 < byte["kl"] < nibble["kl"]
        assert half["flipped"] == half["changed"] == 0


@pytest.mark.large
def test_the_default_export_does_far_less_damage_than_plain_rounding(export, exported, tmp_path):
    plain = exported("smol-4")
    default = export(MnnBackend(plain).source, tmp_path / "mnn", effort="quick", checked=True)
    runs = [evaluate(f, "edgewise_quick_text", reference=True) for f in (plain, default)]
    before, after = (run["edgewise"]["reference"]["edgewise_quick_text"]["kl"] for run in runs)
    assert after < before / 2.3
