"""Every command, on the toy runtime of docs/architecture.md, declared as that page says."""

import json
import os
import pty
import re
import runpy
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import edgewise_core
from edgewise_core import Options, runtimes
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.testing import check_engine
from tiny_models import VOCAB_SIZE, save_tiny_model, tiny_tokenizer

GUIDE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
TABLE = np.random.default_rng(0).standard_normal((VOCAB_SIZE, VOCAB_SIZE), np.float32)
EDGEWISE = [sys.executable, "-m", "edgewise_core"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    (folder / "bigram.py").write_text("\n".join(re.findall("```python\n(.*?)```", GUIDE, re.S)))
    declared = tomllib.loads(GUIDE.split("```toml\n")[1].split("```")[0])["project"]["entry-points"]
    ((group, points),) = declared.items()
    (info := folder / "bigram-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bigram\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nbigram = {points['bigram']}\n")
    np.save(folder / "table.npy", TABLE)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _installed(toy, monkeypatch):
    monkeypatch.chdir(toy)
    monkeypatch.syspath_prepend(toy)
    monkeypatch.setenv("PYTHONPATH", str(toy))


def edgewise(*words, code=0, input=""):
    done = subprocess.run([*EDGEWISE, *words], input=input, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def greedy(text, count):
    chat = [{"role": "user", "content": text}]
    ids = tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"][-1:]
    while len(ids) <= count and (len(ids) == 1 or ids[-1] != 2):
        ids.append(int(TABLE[ids[-1]].argmax()))
    return ids[1:]


def assert_scores_are_right(results):
    sample = results["samples"]["edgewise_quick_text"][0]
    ids = [1, *tiny_tokenizer().encode(sample["target"])]
    logprobs = TABLE - np.log(np.exp(TABLE).sum(1, keepdims=True))
    assert sample["resps"][0][0] == pytest.approx(logprobs[ids[:-1], ids[1:]].sum())


def test_the_toy_meets_the_contract():
    check_engine(runpy.run_path("bigram.py")["BigramEngine"](TABLE), TABLE.__getitem__)


def test_eval_with_the_model_on_either_side_and_as_a_command_of_its_own():
    more = ["--limit", "2", "--log-samples", "--workers", "1"]
    tasks = ["-d", "edgewise_quick_choice", "edgewise_quick_text"]
    edgewise("eval", *tasks, "table.npy", "-o", "after.json", *more)
    edgewise("eval", "table.npy", *tasks, "-o", "before.json", *more)
    own = [sys.executable, "-c", "import bigram; bigram.main()", "table.npy", "-o", "own.json"]
    subprocess.run([*own, *tasks, *more], check=True)
    for name in "after", "before", "own":
        assert_scores_are_right(json.loads(Path(f"{name}.json").read_text()))
    assert "bigram 1" in edgewise("compare", "before.json", "after.json").stdout


def test_bench():
    done = edgewise(
        "bench", "table.npy", "--prompt-tokens", "8,32", "--threads", "1", "-o", "b.json"
    )
    ours = json.loads(Path("b.json").read_text())["edgewise"]
    assert [(row["prompt_tokens"], row["threads"]) for row in ours["bench"]] == [(8, 1), (32, 1)]
    for row in ours["bench"]:
        assert f"{row['decode_tokens_per_s']:.0f} ±" in done.stdout
    assert "bigram 1 on cpu" in done.stdout


def test_check(tmp_path):
    save_tiny_model(tmp_path)
    ask = ["check", "table.npy", "--threads", "1"]
    assert "Name it: --reference" in edgewise(*ask, code=2).stderr
    done = edgewise(*ask, "--reference", tmp_path, "--max-kl", "0.1", "--explain", code=3)
    assert "FAIL" in done.stdout
    assert "cannot read its files' weights" in done.stdout


def test_evaluate():
    options = {"limit": 1, "log_samples": True, "workers": 1}
    assert_scores_are_right(edgewise_core.evaluate("table.npy", "edgewise_quick_text", **options))


def test_generate(tmp_path):
    want, ask = greedy("Hi", 6), ["generate", "table.npy", "--n-predict", "6"]
    record = json.loads(edgewise(*ask, "--prompt", "Hi", "--json").stdout)
    assert (record["tokens"], record["runtime"]) == (want, "bigram")
    piped = edgewise(*ask, input="Hi\n")
    assert (piped.stdout, "Prefill" in piped.stderr) == (record["text"] + "\n", True)
    assert "over 16 MB" in edgewise(*ask, input="a" * 17 * 2**20, code=2).stderr
    (tmp_path / "prompts.txt").write_text("Hi\nHo\n")
    lines = edgewise(*ask, "--prompts-file", tmp_path / "prompts.txt").stdout.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == [want, want]


def test_the_source_replies_beside_the_model(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    save_tiny_model(tmp_path)
    ask = ["generate", "table.npy", "--n-predict", "6", "--prompt", "Hi", "--json"]
    record = json.loads(edgewise(*ask, "--reference", tmp_path).stdout)
    chat = [{"role": "user", "content": "Hi"}]
    ids = tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).generate(
        torch.tensor([ids]), max_new_tokens=6, do_sample=False
    )
    assert record["reference"]["tokens"] == theirs[0, len(ids) :].tolist()
    assert record["tokens"] == greedy("Hi", 6)


def test_a_terminal_chats_and_keeps_its_cache():
    ours, theirs = pty.openpty()
    os.write(ours, b"Hello\nAgain\n/new\nHello\n/exit\n")
    words = [*EDGEWISE, "generate", "table.npy", "--n-predict", "3"]
    done = subprocess.run(words, stdin=theirs, capture_output=True, check=True, timeout=120)
    turns = re.findall(rb"(\d+) of the prompt's (\d+) cached", done.stderr)
    first, second, anew = (tuple(map(int, turn)) for turn in turns)
    assert first[0] == 0
    assert first[1] <= second[0] < second[1]
    assert anew[1] == first[1]


def test_threads_share_a_loaded_model_that_outlives_the_first():
    loaded, options = [], Options(n_predict=9, raw=True)
    first = threading.Thread(target=lambda: loaded.append(edgewise_core.load("table.npy")))
    first.start()
    first.join()
    with loaded[0] as model:

        def answer(text):
            many = model.generate_many([text, "z"], options)
            return model.generate(text, options).tokens, [one.tokens for one in many]

        alone = list(map(answer, "abcdefgh"))
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(answer, "abcdefgh")) == alone
        assert len({tuple(one) for one, _ in alone}) > 4
    with pytest.raises(UsageError, match="closed"):
        model.generate("a")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "-d", "arc_easy", "piqa"], "edgewise eval MODEL -d TASKS"),
        (["eval", "-d", "arc_easy", "no/model"], "no file or folder no/model"),
        (["eval", "tokenizer.json"], "No installed runtime"),
        (["bench", "table.npy", "--threads", "1,0"], "0 is not in the range"),
        (["bench", "table.npy", "--prompt-tokens", "2k"], "'2k' is not a valid"),
        (["bench", "table.npy", "-o", "table.npy"], "a file that this run needs"),
        (["generate", "table.npy"], "There is no prompt"),
        (["generate", "table.npy", "--set", "fast"], "KEY=VALUE"),
    ],
)
def test_wrong_usage(words, message):
    assert message in edgewise(*words, code=2).stderr


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.pte", "pip install ./packages/et-eval"),
        ("llm_config.json", "pip install ./packages/mnn-eval"),
        ("openvino_model.xml", "pip install ./packages/xpu-gen"),
        ("model.safetensors", "Export it with"),
    ],
)
def test_a_model_with_no_runtime_gets_its_cure(file, message, tmp_path, monkeypatch):
    monkeypatch.setattr(runtimes, "GROUP", "none.installed")
    (tmp_path / file).touch()
    with pytest.raises(EdgewiseError, match=message):
        edgewise_core.load(tmp_path)


def test_help_imports_no_library():
    code = "import sys, edgewise_core.cli.main; assert not {'numpy', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
