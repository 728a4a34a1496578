import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from edgewise_core.cli.main import edgewise
from edgewise_core.errors import ModelError
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.run import evaluate
from edgewise_core.logits import kl_divergence
from edgewise_core.results import file as results_file
from edgewise_core.results import verdict
from edgewise_core.source.backend import SourceBackend
from edgewise_core.source.engine import TransformersEngine
from edgewise_core.testing import check_engine
from fake_backend import fake_eval, fake_model
from tiny_models import reference_logits, save_tiny_model, tiny_model

FIXTURES = Path(__file__).parent / "fixtures"
HTML = '<script>document.title="run"</script> <img src=x onerror=document.title="run"> $a_$ &amp;'
TASKS = """group: mine
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
doc_to_text: q
task:
  - {{task: choose, output_type: multiple_choice, doc_to_choice: choices, doc_to_target: 0,
     metric_list: [{{metric: acc}}]}}
  - {{task: write, output_type: generate_until, doc_to_target: q,
     generation_kwargs: {{until: [], max_gen_toks: 8}}, metric_list: [{{metric: exact_match}}]}}
"""


@pytest.mark.parametrize(
    ("kind", "settings", "rewinds", "tree"),
    [
        ("llama", {}, True, 512),
        ("gpt2", {}, True, 512),
        ("mistral", {"sliding_window": 20}, True, 20),
        ("bloom", {}, True, 0),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False, 0),
    ],
)
def test_the_transformers_engine_meets_the_contract(kind, settings, rewinds, tree):
    model = tiny_model(kind, **settings)
    engine = TransformersEngine(model)
    assert (engine.facts.rewind, engine.facts.max_tree) == (rewinds, tree)
    check_engine(engine, reference_logits(model), atol=3e-4)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A source, a damaged copy, and tasks whose text holds HTML."""
    folder = tmp_path_factory.mktemp("reference")
    save_tiny_model(folder / "source")
    shutil.copytree(folder / "source", folder / "damaged")
    weights = load_file(folder / "source/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][:32] = 0
    save_file(weights, folder / "damaged/model.safetensors", {"format": "pt"})
    rows = [{"q": f"{n} {HTML}", "choices": [f"{n}a", f"{n}b", "<b>"]} for n in range(12)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "mine.yaml").write_text(TASKS.format(data=folder / "data.jsonl"))
    return folder


def typed(results):
    return results_file.parse(results, "the results")


def compare(world, model, **options):
    tasks = [str(world / "mine.yaml"), "edgewise_quick_text"]
    settings = {"tasks": tasks, "reference": str(world / "source"), "workers": 1, **options}
    return evaluate(SourceBackend(str(world / model)), Options(**settings))


@pytest.fixture(scope="module")
def runs(world):
    runs = {name: compare(world, name, log_samples=True) for name in ("source", "damaged")}
    for name, results in runs.items():
        results_file.write(results, world / f"{name}.json")
    return runs


def test_a_model_matches_itself(runs):
    ours = runs["source"]["edgewise"]
    for entry in ours["reference"].values():
        assert (entry["flipped"], entry["changed"]) == (0, 0)
        assert entry["kl_max"] < 1e-5
        assert entry["top1"] == 1
    assert ours["reference"]["mine::write"]["generation"]["identical"] == 12
    assert ours["checks"] == []
    assert ours["verdict"].startswith("The model matches its source")
    assert verdict.broken_bounds(typed(runs["source"]), 1e-4, 1e-6) == []


def test_the_figures_are_those_of_two_plain_forward_passes(world, runs):
    tokenizer = AutoTokenizer.from_pretrained(world / "source")
    models = [reference_logits(AutoModelForCausalLM.from_pretrained(world / name)) for name in runs]
    kl, same, lost = [], [], []
    for sample in runs["damaged"]["samples"]["mine::choose"]:
        for context, answer in sample["arguments"]:
            ids, start = tokenizer.encode(context + answer), len(tokenizer.encode(context))
            p, q = (model(ids[:-1])[start - 1 :] for model in models)
            kl += list(kl_divergence(p, q))
            same += list(p.argmax(1) == q.argmax(1))
            gap = torch.tensor(p).log_softmax(1) - torch.tensor(q).log_softmax(1)
            lost += gap[range(len(p)), ids[start:]].tolist()
    entry = runs["damaged"]["edgewise"]["reference"]["mine::choose"]
    assert entry["positions"] == sum(entry["kl_histogram"]) == len(kl)
    assert entry["kl"] == pytest.approx(np.mean(kl), rel=0.05)
    # Random weights give flat rows, the worst case for a sketch of one token.
    assert entry["kl_max"] == pytest.approx(max(kl), rel=0.3)
    assert entry["top1"] == pytest.approx(np.mean(same))
    assert entry["ppl_ratio"] == pytest.approx(np.exp(np.mean(lost)), rel=1e-4)
    before, after = (
        run["edgewise"]["per_document"]["mine::choose"]["acc,none"] for run in runs.values()
    )
    accuracy = entry["metrics"]["acc,none"]
    assert accuracy["reference"] == pytest.approx(np.mean(before))
    assert accuracy["to_wrong"] == sum(np.greater(before, after))
    assert entry["flipped"] == sum(np.not_equal(before, after)) > 0


def test_generation_gets_the_kl_of_the_sources_own_text(world, runs):
    tokenizer = AutoTokenizer.from_pretrained(world / "source")
    source, damaged = (AutoModelForCausalLM.from_pretrained(world / name) for name in runs)
    kl = []
    for sample in runs["damaged"]["samples"]["mine::write"]:
        prompt = tokenizer.encode(sample["arguments"][0][0])
        ids = source.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0].tolist()
        p, q = (reference_logits(model)(ids[:-1])[len(prompt) - 1 :] for model in (source, damaged))
        kl += list(kl_divergence(p, q))
    entry = runs["damaged"]["edgewise"]["reference"]["mine::write"]
    assert entry["positions"] == len(kl)
    assert entry["kl"] == pytest.approx(np.mean(kl), rel=0.05)
    assert entry["kl_interval"][0] < np.mean(kl) < entry["kl_interval"][1]


def test_the_sources_pass_is_counted_and_serves_the_next_export(runs):
    first, second = (run["edgewise"] for run in runs.values())
    assert 0 < first["seconds"]["source"] < first["seconds"]["load"] + first["seconds"]["score"]
    assert second["seconds"]["source"] == 0


def test_generated_texts_are_shown_where_they_part(runs):
    example = runs["damaged"]["edgewise"]["reference"]["mine::write"]["generation"]["earliest"][0]
    texts = [
        run["samples"]["mine::write"][example["doc_id"]]["resps"][0][0] for run in runs.values()
    ]
    assert texts == [example["shared"] + example[side] for side in ("reference", "model")]
    assert example["reference"][:1] != example["model"][:1]


def edited(world, name, file, edit):
    shutil.copytree(world / "source", world / name, dirs_exist_ok=True)
    path = world / name / file
    path.write_text(edit(path.read_text()))
    return str(world / name)


def test_what_cannot_be_compared_is_refused_before_the_run(world, monkeypatch):
    def reverse(text):
        tokenizer = json.loads(text)
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary.update({piece: 322 - n for piece, n in vocabulary.items() if n > 2})
        return json.dumps(tokenizer)

    monkeypatch.setattr("edgewise_core.evaluation.reference.run_source", pytest.fail)
    with pytest.raises(ModelError, match="shipped tokenizer is not the source's"):
        compare(world, "source", reference=edited(world, "swapped", "tokenizer.json", reverse))


def test_another_vocabulary_size_is_refused(world, tmp_path):
    done = fake_eval(fake_model(tmp_path), "--reference", world / "source")
    assert (done.returncode, done.results) == (1, None)
    assert "vocabulary has 259 tokens and the reference's has 320" in done.stderr


@pytest.mark.data
def test_a_group_is_compared_over_all_its_questions(world, data_dir):
    results = compare(world, "damaged", tasks=["ceval-valid"], limit=1, data_dir=data_dir)
    reference = dict(results["edgewise"]["reference"])
    group = reference.pop("ceval-valid")
    assert group["metrics"]["acc,none"]["questions"] == len(reference) == 52
    assert group["metrics"]["acc,none"]["interval"]
    assert group["flipped"] == sum(subject["flipped"] for subject in reference.values())
    assert len(verdict.broken_bounds(typed(results), 1e-3, None)) == 52


def run_compare(*arguments):
    return CliRunner().invoke(edgewise, ["compare", *map(str, arguments)])


def test_compare_gives_the_paired_difference(world, runs):
    output = run_compare(world / "source.json", world / "damaged.json").output
    metric = runs["damaged"]["edgewise"]["reference"]["mine::choose"]["metrics"]["acc,none"]
    assert "{:+.4f} to {:+.4f}".format(*metric["interval"]) in output
    assert f"{verdict.distance(typed(runs['damaged'])).kl:.3g}" in output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--limit", 3], "2 questions in one and 3"),
        (["-f", 1], "--num-fewshot is 0 in one and 1"),
        (["--apply-chat-template"], "--apply-chat-template is False in one and True"),
        (["--max-length", 40], "windows of 32768 and 40"),
        (["-d", "edgewise_quick"], "only one of them has the task"),
    ],
)
def test_compare_names_why_runs_cannot_be_paired(tmp_path, options, words):
    fake_eval(fake_model(tmp_path), "--limit", 2, *options)
    done = run_compare(FIXTURES / "results-1-plain.json", tmp_path / "results.json")
    assert done.exit_code == 2
    assert words in done.output


@pytest.mark.system
def test_the_page_keeps_task_text_as_text_in_a_browser(world, runs, tmp_path):
    page, odd = tmp_path / "report.html", tmp_path / "<img src=x> $_$.json"
    shutil.copy(world / "damaged.json", odd)
    assert run_compare(world / "source.json", odd, "--report", page).exit_code == 0
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    browser = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*browser, page.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert "<title>Edgewise: source, &lt;img src=x&gt;" in dom
    assert '&lt;img src=x onerror=document.title="run"&gt; $a_$ &amp;amp;' in dom
    assert "<script" not in dom
    assert dom.count("<img ") == dom.count('<img src="data:image/svg+xml') == 3
    assert "<mark " in dom
