"""et-eval and ExecuTorchLM against lm-eval's own hf backend."""

import ast
import subprocess
import sys

import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager

import edgewise_et_eval
from edgewise_et_eval import ExecuTorchLM
from et_models import CONTEXT

TASKS = ["choose", "read", "write"]


def answers(results):
    return {task: [s["filtered_resps"] for s in rows] for task, rows in results["samples"].items()}


def evaluate(model, model_args=None):
    manager = TaskManager(include_path=".", include_defaults=False)
    return lm_eval.simple_evaluate(model, model_args, TASKS, task_manager=manager, device="cpu")


def assert_like_hf(results, source):
    got, want = answers(results), answers(evaluate("hf", f"pretrained={source}"))
    assert got["write"] == want["write"]
    for task in ("choose", "read"):
        np.testing.assert_allclose(np.array(got[task], float), np.array(want[task]), atol=2e-3)


def test_pte_scores_and_piped_output(models, et_eval):
    one, two = (et_eval("--pte", models.ours, "--tasks", *TASKS, "--workers", n, "--threads", 1)
                for n in (1, 2))  # fmt: skip
    assert_like_hf(one.results, models.deep_source)
    assert answers(one.results) == answers(two.results)
    assert one.results["edgewise"]["window"] == CONTEXT
    assert one.results["edgewise"]["tokens"]["run"] < one.results["edgewise"]["tokens"]["requested"]
    lines = dict(line.split(": ", 1) for line in one.stdout.splitlines())
    assert {task: ast.literal_eval(text) for task, text in lines.items()} == one.results["results"]


def test_an_eval_llama_line_with_a_pte(models, et_eval):
    result = et_eval(
        *("--pte", models.pte("last"), "--tokenizer_path", models.source / "tokenizer.json"),
        *("-c", models.checkpoint, "-kv", "-X", "-d", "fp32", "--max_seq_length", 48),
        *("--tokenizer_bin", models.source / "tokenizer.json", "--tasks", *TASKS, "-f", 0),
    )
    assert_like_hf(result.results, models.source)
    assert "Ignoring --xnnpack" in result.stderr
    assert "Ignoring --use_kv_cache, --dtype-override, --checkpoint" in result.stderr
    assert result.results["edgewise"]["window"] == 48
    assert result.results["edgewise"]["model"]["settings"]["runner"]


def test_an_eval_llama_line_with_a_checkpoint(models, et_eval, tmp_path):
    result = et_eval(
        *("--model", "llama3_2", "-c", models.checkpoint, "-p", models.params, "-kv"),
        *("--output_eager_checkpoint_file", "saved.pth", "--tasks", *TASKS, "--workers", 1),
    )
    assert_like_hf(result.results, models.source)
    assert (tmp_path / "saved.pth").is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a model"),
        (["--model", "llama3"], "Give both --checkpoint and --params"),
        (["--model", "."], "has no config.json"),
        (["--attention_sink_eval_tokens", "9"], "has no meaning here"),
    ],
)
def test_wrong_usage(et_eval, words, message):
    result = et_eval(*words)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.usefixtures("et_eval")
def test_python_api_by_class_and_by_name(models):
    with ExecuTorchLM(models.pte("static"), workers=1) as model:
        assert_like_hf(evaluate(model), models.source)
    # The length that the file was exported for, which is one more than it holds.
    by_name = evaluate(
        "executorch", f"path={models.pte('no_cache')},workers=1,max_length={CONTEXT}"
    )
    assert_like_hf(by_name, models.source)


@pytest.mark.usefixtures("et_eval")
def test_the_function_on_a_file_and_before_export(models):
    options = {"include_path": ["."], "log_samples": True, "workers": 1, "image_splitting": False}
    exported = edgewise_et_eval.evaluate(models.ours, TASKS, runner=True, **options)
    assert_like_hf(exported, models.deep_source)
    assert "through the module API" in exported["edgewise"]["model"]["notices"][-1]
    eager = edgewise_et_eval.evaluate(
        None, "choose", model=models.source, use_kv_cache=True, **options
    )
    assert eager["edgewise"]["model"]["settings"]["flags"] == ["--use_kv_cache"]


def test_help_imports_no_runtime():
    code = (
        "import sys, edgewise_et_eval.cli, edgewise_et_eval.export.cli, edgewise_et_eval.backends;"
        "assert not {'torch', 'executorch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
