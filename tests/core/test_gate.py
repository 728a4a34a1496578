"""The gate passes a true copy, and nothing that is damaged or that it cannot judge."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import exact_model
from edgewise_core.errors import ModelError, QualityError, UsageError
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.run import evaluate, run
from edgewise_core.tokenizer_files import load_tokenizer
from exact_model import ExactBackend
from lm_requests import ask
from tiny_models import CHAT_TEMPLATE, tiny_tokenizer

KINDS = {
    "multiple_choice": {"doc_to_choice": ["cold", "warm", "the sun"], "doc_to_target": "label"},
    "loglikelihood": {"doc_to_target": "a", "metric_list": [{"metric": "perplexity"}]},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
    "generate_until": {"doc_to_target": "a", "generation_kwargs": {"max_gen_toks": 6}},
}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    for name in "plain", "bos":
        tiny_tokenizer(add_bos=name == "bos").save_pretrained(folder / name)
        (folder / name / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
        (folder / name / "weights.json").write_text("{}")
    return folder


@pytest.fixture(autouse=True)
def _world(tokenizers, tmp_path, monkeypatch):
    """`source` and `model` are the same, in the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in "source", "model":
        shutil.copytree(tokenizers / "plain", name)
    monkeypatch.setattr(
        "edgewise_core.evaluation.reference.source_of", lambda *_: ExactBackend(tmp_path / "source")
    )


def task(kind, count=6, name="mine", **keys):
    rows = [
        {"q": f"The water in river {n} is colder than the", "a": f"air {n}", "label": n % 3}
        for n in range(count)
    ]
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
    whole = {"task": name, **data, "test_split": "test", "output_type": kind, "doc_to_text": "q"}
    Path(f"{name}.yaml").write_text(json.dumps(whole | KINDS[kind] | keys))
    return f"{name}.yaml"


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def weights(folder="model", **values):
    edit(f"{folder}/weights.json", lambda content: content.update(values))


def template(old, new, folder="model"):
    Path(folder, "chat_template.jinja").write_text(CHAT_TEMPLATE.replace(old, new))


def stops(*ids):
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": ids}))


def lose_merges(kept):
    edit(
        "model/tokenizer.json", lambda file: file["model"]["merges"].__delitem__(slice(kept, None))
    )


def options(tasks, **more):
    return Options(**{"tasks": [tasks], "reference": "source", "workers": 1, "threads": 1, **more})


def compare(tasks, folder="model", **more):
    return evaluate(ExactBackend(Path(folder).resolve()), options(tasks, **more))


def gate(tasks, **more):
    """Why the model fails, if it does."""
    try:
        run(ExactBackend(Path("model").resolve()), options(tasks, **more))
    except QualityError as error:
        return str(error)
    return None


DAMAGE = {
    "weights": lambda dice: weights(noise=dice.uniform(0.5, 5)),
    "template": lambda dice: dice.choice(
        [
            lambda: template("message['content']", "''"),
            lambda: template("assistant\\n", "assistant"),
            lambda: weights(app={"system": "Be rude."}),
            Path("model/chat_template.jinja").unlink,
        ]
    )(),
    "tokenizer": lambda dice: lose_merges(dice.randrange(20)),
    "stop ids": lambda dice: stops(*dice.choice([[2], [2, 0, dice.randrange(40, 90)]])),
    None: lambda _: None,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_only_an_undamaged_model_passes(kind, damage):
    dice = random.Random(f"{kind} {damage} {os.environ.get('GATE_SEED')}")
    DAMAGE[damage](dice)
    weights(
        facts=dice.choice(
            [{}, {"rewind": False, "max_tree": 0}, {"all_rows": False, "max_tree": 0}]
        )
    )
    chat = dice.random() < 0.5 and Path("model/chat_template.jinja").exists()
    failure = gate(
        task(kind, dice.randint(1, 8)), max_kl=0.01, max_drop=0.02, apply_chat_template=chat
    )
    assert bool(failure) == bool(damage), failure


@pytest.mark.parametrize(
    ("kind", "damage", "words"),
    [
        (
            "loglikelihood",
            lambda: template("message['content']", "''"),
            "template differs in 6 of 6",
        ),
        ("generate_until", lambda: weights(app={"system": "Be rude."}), "Be rude."),
        ("loglikelihood_rolling", lambda: lose_merges(0), "splits 6 of 6 requests"),
        ("loglikelihood", lambda: lose_merges(0), "splits 6 of 6 requests"),
    ],
)
def test_the_source_is_scored_as_if_it_ran_alone(kind, damage, words):
    name = task(kind)
    alone = compare(name, "source", reference=None, apply_chat_template=True)["results"]["mine"]
    damage()
    ours = compare(name, apply_chat_template=True)["edgewise"]
    entry = ours["reference"]["mine"]
    assert {key: one["reference"] for key, one in entry["metrics"].items()}.items() <= alone.items()
    assert entry["changed"] or all(one["difference"] for one in entry["metrics"].values())
    assert (entry["kl"] > 1) == ("splits" not in words)
    assert ours["verdict"].startswith("The model's files do not match")
    assert words in ours["verdict"]


@pytest.mark.parametrize(
    ("kind", "count", "filler"), [("loglikelihood", 200, 0), ("loglikelihood_rolling", 10, 1500)]
)
def test_other_ids_in_under_one_percent_are_only_named(kind, count, filler):
    name = task(kind, count)
    rows = Path("mine.jsonl").read_text().replace("than the", "than the" + " 1" * filler)
    Path("mine.jsonl").write_text(rows.replace("river 7 ", "river Question "))
    merges = json.loads(Path("model/tokenizer.json").read_text())["model"]["merges"]
    edit(
        "model/tokenizer.json",
        lambda file: file["model"]["merges"].remove(
            next(m for m in merges if "stion" in "".join(m))
        ),
    )
    ours = compare(name, max_length=64)["edgewise"]
    assert f"splits 1 of {count} " in ours["checks"][0]
    assert ours["faults"] == []


@pytest.mark.parametrize(
    ("source_prints", "model_prints", "app", "fault"),
    [
        (True, False, "always", False),
        (True, True, "always", True),
        (False, False, "never", False),
        (False, False, "always", True),
    ],
)
def test_a_chat_has_the_bos_that_the_app_gives_it(
    tokenizers, source_prints, model_prints, app, fault
):
    for folder, prints in ("source", source_prints), ("model", model_prints):
        shutil.copytree(tokenizers / "bos", folder, dirs_exist_ok=True)
        Path(folder, "chat_template.jinja").write_text(
            "{{ bos_token }}" * prints + "Q: {{ messages[0].content }}:"
        )
    weights(app={"bos": app})
    assert bool(gate(task("multiple_choice"), max_kl=1e-6, apply_chat_template=True)) == fault


def test_a_system_prompt_that_is_meant_passes():
    weights(app={"system": "Be rude."})
    asked = {"max_kl": 1e-6, "apply_chat_template": True}
    assert "--system-instruction" in gate(task("multiple_choice"), **asked)
    assert gate("mine.yaml", system_instruction="Be rude.", **asked) is None


def test_the_adapter_gives_a_chat_the_apps_bos_and_other_text_lm_evals(tokenizers):
    shutil.copytree(tokenizers / "bos", "model", dirs_exist_ok=True)
    Path("model/chat_template.jinja").write_text("{{ mood }}: {{ messages[0].content }}")
    backend = ExactBackend(Path("model").resolve())
    with EdgewiseLM(backend, workers=1, chat_template_args={"mood": "calm"}) as model:
        with_bos = ask(model, "loglikelihood", ("calm: Hi", " air"))
        assert with_bos == ask(model, "loglikelihood", ("<|im_start|>calm: Hi", " air"))
        assert model.apply_chat_template([{"role": "user", "content": "Hi"}]) == "calm: Hi"
        assert with_bos != ask(model, "loglikelihood", ("calm: Hi", " air"))


@pytest.mark.parametrize(("noise", "broken"), [(0, False), (1, True)])
def test_a_closed_pipe_costs_neither_files_nor_the_exit_code(noise, broken):
    weights(noise=noise)
    reader, writer = os.pipe()
    os.close(reader)
    done = run_command("--report", "r.html", stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 3 * broken
    assert json.loads(Path("results.json").read_text())["edgewise"]["verdict"]
    assert "mean KL" in Path("r.html").read_text()


def test_a_full_disk_costs_neither_the_verdict_nor_the_exit_code():
    weights(noise=1)
    with Path("/dev/full").open("w") as full:
        done = run_command(
            stdout=full,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        )
    assert done.returncode == 3
    for words in ("The model is", "Cannot write results.json", "standard output", "fails the gate"):
        assert words in done.stderr
    assert not Path("results.json").exists()


def run_command(*more, **streams):
    words = ["model", "-d", task("multiple_choice"), "--reference", "source", "--max-kl", "0.01"]
    command = [sys.executable, exact_model.__file__, *words, "--workers", "1", *more]
    return subprocess.run(command, text=True, **streams)


def test_a_runtime_may_read_the_sources_tokenizer_as_it_is_written():
    def split_letters(file):
        letters = {
            "type": "Split",
            "pattern": {"String": "a"},
            "behavior": "Isolated",
            "invert": False,
        }
        file["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [letters, file["pre_tokenizer"]],
        }

    for folder in "source", "model":
        edit(f"{folder}/tokenizer.json", split_letters)
    edit("source/tokenizer_config.json", lambda file: file.update(tokenizer_class="GPT2Tokenizer"))
    assert load_tokenizer("source").encode("water") != load_tokenizer("model").encode("water")
    assert gate(task("loglikelihood"), max_kl=1e-6, max_drop=0) is None


def test_a_lost_bos_breaks_any_bound(tokenizers):
    shutil.copytree(tokenizers / "bos", "source", dirs_exist_ok=True)
    assert "BOS differs" in gate(task("multiple_choice"), max_kl=1000)


def test_both_templates_get_the_arguments_and_the_recorded_date():
    stamp = "{{ mood }} {{ strftime_now('%Y-%m-%d') }}{% for"
    template("{% for", stamp, "source")
    template("{% for", "{# another text #}" + stamp)
    more = {
        "apply_chat_template": True,
        "chat_template_args": {"mood": "calm"},
        "log_samples": True,
    }
    results = compare(task("multiple_choice"), num_fewshot=2, **more)
    prompt = results["samples"]["mine"][0]["arguments"][0][0]
    assert prompt.startswith(f"calm {results['edgewise']['options']['chat_date']}<|im_start|>")
    assert results["edgewise"]["verdict"].startswith("The model matches")


def test_the_sources_context_bounds_the_window():
    weights("source", facts={"context_length": 8})
    ours = compare(task("loglikelihood_rolling"))["edgewise"]
    assert (ours["window"], ours["perplexity_window"]) == (8, 8)
    with pytest.raises(UsageError, match="source's context is 8"):
        compare("mine.yaml", max_length=9)


@pytest.mark.parametrize("padded", ["model", "source"])
def test_padding_of_the_vocabulary_counts_as_far_as_it_has_weight(padded):
    weights(padded, facts={"vocab_size": 384})
    assert gate(task("generate_until"), max_kl=1e-4) is None
    weights(padded, padding=8)
    assert "above --max-kl" in gate(task("multiple_choice"), max_kl=0.1)
    weights("model", facts={"vocab_size": 999})
    with pytest.raises(ModelError, match="vocabulary has 999 tokens"):
        compare("mine.yaml")


def own_metric(code, **more):
    Path("own.py").write_text(f"def score(doc, results):\n    return {{'own': {code}}}\n")
    metrics = [{"metric": "own", "aggregation": "mean", **more}]
    path = Path(task("loglikelihood", metric_list=metrics, process_results="OWN"))
    path.write_text(path.read_text().replace('"OWN"', "!function own.score "))
    return path.name


def test_a_metric_without_a_direction_is_bound_both_ways():
    name = own_metric("results[0][0]")
    assert gate(name, max_drop=0) is None
    weights(noise=0.2)
    assert "cannot judge without higher_is_better" in gate(name, max_drop=0)


def test_a_metric_that_is_not_a_number_fails():
    assert "own on mine is not a finite" in gate(
        own_metric("float('nan')", higher_is_better=True), max_drop=1
    )


def test_a_task_on_which_both_score_zero_needs_kl():
    name = task("generate_until")
    assert gate(name, max_drop=0.02) is None
    weights(noise=0.5)
    assert "the source itself scores 0 on mine" in gate(name, max_drop=0.02)
    assert gate(name, max_drop=0.02, max_kl=1) is None


def test_a_task_with_nothing_to_score_fails():
    assert "no token to score" in gate(
        task("generate_until", generation_kwargs={"max_gen_toks": 0}), max_kl=1
    )


def test_a_group_hides_no_task():
    task("multiple_choice", 12, "many")
    task("multiple_choice", 1, "few")
    Path("both.yaml").write_text(
        "group: both\ntask: [many, few]\naggregate_metric_list: [{metric: acc}]"
    )
    weights(noise=1)
    reference = compare("both", include_path=["."])["edgewise"]["reference"]
    worst = max(reference, key=lambda name: reference[name]["kl"])
    bound = (reference["both"]["kl"] + reference[worst]["kl"]) / 2
    assert f"mean KL on {worst} " in gate("both", include_path=["."], max_kl=bound)


@pytest.mark.parametrize(
    "output", ["mine.jsonl", "mine.yaml", "source/weights.json", "model/edgewise.json", "link"]
)
def test_no_output_replaces_an_input(output):
    name = task("multiple_choice")
    Path("model/edgewise.json").write_text("{}")
    Path("link").symlink_to("mine.jsonl")
    before = Path(output).read_bytes()
    for option in "output", "report":
        with pytest.raises(UsageError, match="this run needs"):
            gate(name, **{option: output})
    assert Path(output).read_bytes() == before


def test_a_model_that_is_replaced_while_the_source_runs_is_not_stored(monkeypatch):
    from edgewise_core.evaluation import reference

    name, real = task("multiple_choice", 7), reference.run_source
    weights(noise=3)
    damaged = Path("model/weights.json").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(reference, "run_source", lambda *args: [real(*args), weights(noise=0)][0])
        with pytest.raises(ModelError, match=r"weights\.json changed during the run"):
            compare(name, fresh=True)
    Path("model/weights.json").write_text(damaged)
    assert "above --max-kl" in gate(name, max_kl=0.1)


def test_peak_memory_includes_the_source_and_the_caller_is_left_alone():
    name, environment = task("multiple_choice"), dict(os.environ)
    weights("source", ballast_mb=200)
    plain, compared = (compare(name, reference=one)["edgewise"] for one in (None, "source"))
    assert compared["peak_memory_mb"] > plain["peak_memory_mb"] + 150
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("script", "end", "budget", "answer", "unfinished"),
    [
        ("<think>so\n\nhm</think>\n\nair\n\nmore", "</think>", 60, "air", 0),
        ("<think>so\n\nhm</think>\n\nair", "</think>", 12, "<think>so", 1),
        ("<think>so\n\nhm</think>\n\nair", None, 60, "<think>so", 1),
        ("<think>so</think>air", None, 60, "<think>so</think>air", 0),
        ("hm<|im_start|> air", "<|im_start|>", 60, "air", 0),
        ("air", "</think>", 60, "air", 0),
    ],
)
def test_thinking(script, end, budget, answer, unfinished, capsys):
    weights(script=script, cue="than the")
    name = task("generate_until", 1, generation_kwargs={"until": ["\n\n"], "max_gen_toks": budget})
    results = compare(name, reference=None, think_end_token=end, log_samples=True)
    assert results["samples"]["mine"][0]["resps"] == [[answer]]
    assert results["edgewise"]["unfinished"] == {"mine": unfinished}
    assert ("still thinking" in capsys.readouterr().err) == bool(unfinished)


@pytest.mark.parametrize("kind", KINDS)
def test_tasks_load_once_and_the_source_gets_its_own_prompts(kind, monkeypatch):
    from edgewise_core.evaluation.two_templates import TwoTemplates
    from edgewise_core.harness.tasks import Tasks

    shots = {} if kind == "loglikelihood_rolling" else {"num_fewshot": 2}
    name, loads, load = task(kind, **shots), [], Tasks.__init__
    template("assistant\\n", "assistant")
    monkeypatch.setattr(Tasks, "__init__", lambda *args: loads.append(load(*args)))
    once = compare(name, apply_chat_template=True)["edgewise"]
    assert len(loads) == 1
    monkeypatch.setattr(TwoTemplates, "for_source", lambda *_: None)
    twice = compare(name, apply_chat_template=True)["edgewise"]
    assert len(loads) == 3
    assert (once["reference"], once["checks"]) == (twice["reference"], twice["checks"])


@pytest.mark.parametrize(("gigabytes", "loads"), [("8", 1), ("4", 2)])
def test_the_model_stays_loaded_beside_its_source_if_both_fit(monkeypatch, gigabytes, loads):
    from edgewise_core.workers.remote import RemoteModel

    loaded, load = [], RemoteModel._load
    monkeypatch.setenv("EDGEWISE_MEMORY_GB", gigabytes)
    monkeypatch.setattr(ExactBackend, "memory", lambda _: 2 * 10**9)
    monkeypatch.setattr(
        RemoteModel,
        "_load",
        lambda *args: [load(*args), loaded.append(args[0].backend.path.name)][0],
    )
    compare(task("multiple_choice"), fresh=True)
    assert (loaded.count("model"), loaded.count("source")) == (loads, 1)
