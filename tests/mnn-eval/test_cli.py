import json
import os
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_mnn_eval import MNNLM, evaluate
from edgewise_mnn_eval.backend import MnnBackend
from lm_requests import ask

QUICK = ["-d", "edgewise_quick_choice", "--limit", 4]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_piped_output_is_the_originals(exported, mnn_eval):
    done = mnn_eval(exported("int4") / "config.json", *QUICK, "--set", "dynamic_option=0")
    assert json.loads(done.stdout) == {"results": done.results["results"]}
    model = done.results["edgewise"]["model"]
    assert (model["runtime"], model["device"], model["sharing"]) == ("MNN", "cpu", "tree")
    assert model["settings"].items() >= {"memory": "low", "dynamic_option": 0}.items()
    assert (model["settings"]["arithmetic"], model["settings"]["activations"]) == (
        "float32",
        "int8",
    )
    assert done.results["edgewise"]["window"] == 512


def test_the_function_gives_the_commands_results(exported, mnn_eval):
    flags = ["--no-share", "--exact", "-f", 1, "--seed", "1,2,3,4", "--system-instruction", "-x"]
    flags += ["--set", "precision=high"]
    expected = mnn_eval(exported("int4"), *QUICK, *flags, "--workers", 1).results
    options = {"share": False, "exact": True, "num_fewshot": 1, "seed": [1, 2, 3, 4], "limit": 4}
    options |= {"settings": {"precision": "high"}}
    options |= {"system_instruction": "-x", "log_samples": True, "fresh": True, "workers": 1}
    found = evaluate(exported("int4"), ["edgewise_quick_choice"], **options)
    assert found["samples"] == expected["samples"]
    assert found["edgewise"]["model"] == expected["edgewise"]["model"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit": 0}, "--limit"),
        ({"limt": 3}, "mean limit"),
        ({"max_kl": 0.1}, "run the command"),
        ({"tasks": []}, "one task"),
    ],
)
def test_the_function_ignores_no_option(options, words):
    with pytest.raises(UsageError, match=words):
        evaluate("model", **{"tasks": "edgewise_quick", **options})


def test_help_imports_nothing_heavy():
    code = "import sys, edgewise_mnn_eval.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "MNN", "datasets", "torch"} & set(loaded)


def test_every_way_to_name_a_model_gives_one_score(copied):
    folder = copied("int4")

    def score(path, **options):
        with MNNLM(path, workers=1, fresh=True, **options) as model:
            return ask(model, "loglikelihood", ("The water is", " colder than the air"))

    expected = score(folder / "config.json")
    assert score(folder) == score(folder / "llm.mnn") == expected
    assert score(folder, exact=True) == score(folder, settings={"memory": "normal"}) != expected
    edit_json(folder / "config.json", chunk=2, chunk_limits=[2, 1], use_mmap=True, all_logits=True)
    assert score(folder) == expected


def test_files_without_a_context_length_get_the_default_windows(copied, mnn_eval):
    folder = copied("llama")
    (folder / "edgewise.json").unlink()
    assert MnnBackend(folder).folder.context_length == 512
    edit_json(folder / "llm_config.json", max_position_embeddings=None)
    ours = mnn_eval(folder, *QUICK).results["edgewise"]
    assert (ours["window"], ours["perplexity_window"]) == (32768, 2048)


def test_an_export_of_format_1_opens():
    backend = MnnBackend(Path(__file__).parent / "fixtures/tiny-int4")
    assert backend.source == "tiny-qwen3"
    assert backend.load(1).engine.facts.context_length == 512


def test_lm_eval_knows_the_model_by_name(exported):
    from edgewise_core.harness import quick

    manager = lm_eval.tasks.TaskManager(include_defaults=False, include_path=quick.__path__[0])
    settings = {"tasks": ["edgewise_quick"], "limit": 2, "task_manager": manager}
    by_name = lm_eval.simple_evaluate("mnn", f"path={exported('int4')},exact=True", **settings)
    direct = lm_eval.simple_evaluate(MNNLM(exported("int4"), exact=True, fresh=True), **settings)
    assert by_name["samples"] == direct["samples"]
    assert lm_eval.api.registry.get_model("dummy")


@pytest.mark.parametrize(
    ("model", "file", "kept", "words"),
    [
        ("llama", "config.json", None, "config.json is missing"),
        ("llama", "config.json", 0.5, "config.json is not valid JSON"),
        ("llama", "llm_config.json", None, "llm_config.json is missing"),
        ("llama", "llm.mnn", None, "llm.mnn is missing"),
        ("llama", "llm.mnn", 0.5, "llm.mnn is cut short"),
        ("llama", "llm.mnn", 0.99, "llm.mnn is cut short"),
        ("llama", "llm.mnn.weight", None, "llm.mnn.weight is missing"),
        ("llama", "llm.mnn.weight", 0.5, "llm.mnn.weight is cut short"),
        ("llama", "llm.mnn.weight", 0.99, "llm.mnn.weight is cut short"),
        ("int4", "llm.mnn.weight", 0.99, "llm.mnn.weight is cut short"),
        ("llama", "embeddings_bf16.bin", None, "embeddings_bf16.bin is missing"),
        ("llama", "embeddings_bf16.bin", 0.99, "embeddings_bf16.bin is cut short"),
        ("llama", "tokenizer.mtok", None, "tokenizer.mtok is missing"),
        ("llama", "tokenizer.mtok", 0.001, "tokenizer.mtok is damaged"),
        ("llama", "tokenizer.mtok", 0.5, "tokenizer.mtok is cut short"),
        ("llama", "tokenizer.mtok", 0.9, "tokenizer.mtok is cut short"),
        ("llama", "tokenizer.mtok", 0.97, "tokenizer.mtok is cut short"),
    ],
)
def test_a_missing_or_cut_file_is_named(copied, model, file, kept, words):
    path = copied(model) / file
    path.unlink() if kept is None else os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(EdgewiseError, match=words):
        MNNLM(path.parent, workers=1)


@pytest.mark.parametrize(("byte", "words"), [(b"\xff", "NaN"), (b"\0", "same logit")])
def test_weights_that_give_no_real_logits_print_no_score(copied, mnn_eval, byte, words):
    weights = copied("llama") / "llm.mnn.weight"
    weights.write_bytes(byte * weights.stat().st_size)
    done = mnn_eval(weights.parent, *QUICK)
    assert (done.returncode, done.stdout, done.results) == (1, "", None)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend_type": "cuda"}, "cuda backend is not available"),
        ({"backend_type": "opencl"}, "opencl backend is not available"),
        ({"backend_type": "cdua"}, "Use one of: cpu"),
        ({"memory": "Low"}, "Use one of: normal"),
        ({"dynamic_option": "2"}, "Use one of: 0"),
        ({"precison": "high"}, "Did you mean precision"),
        ({"thread_num": 2}, "--threads"),
        ({"chunk": 8}, "sets chunk itself"),
    ],
)
def test_settings_that_mnn_would_ignore_are_errors(exported, settings, words):
    with pytest.raises(EdgewiseError, match=words):
        MNNLM(exported("llama"), settings=settings, workers=1)


def test_a_hugging_face_folder_is_sent_to_the_exporter(exported):
    with pytest.raises(UsageError, match="mnn-export"):
        MnnBackend(MnnBackend(exported("llama")).source)


def test_a_zeroed_block_of_weights_fails_the_gate(copied, mnn_eval, tmp_path):
    folder, gate = copied("llama"), [*QUICK, "--reference", "--max-kl", "1e-4", "--workers", 1]
    sound = mnn_eval(folder, *gate)
    assert sound.returncode == 0
    assert "The model matches its source" in sound.stderr
    with (folder / "llm.mnn.weight").open("r+b") as weights:
        weights.seek(60_000)
        weights.write(bytes(8_000))
    damaged = mnn_eval(folder, *gate, "--report", "report.html")
    assert damaged.returncode == 3
    assert "above --max-kl" in damaged.stderr
    assert "Loading the source" not in damaged.stderr
    assert json.loads(damaged.stdout) == {"results": damaged.results["results"]}
    assert "most damaged questions" in (tmp_path / "report.html").read_text()
