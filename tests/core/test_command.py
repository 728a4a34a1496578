import ast
import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

from fake_backend import command, fake_eval, fake_model


def test_a_run_writes_the_results_and_keeps_the_earlier_file(tmp_path):
    (tmp_path / "results.json").write_text('"earlier"')
    tasks = ["-d", "edgewise_quick_choice", "edgewise_quick_text"]
    done = fake_eval(
        fake_model(tmp_path), *tasks, "--limit", 3, "--max_length", 64, "--log_samples"
    )
    results, ours = done.results, done.results["edgewise"]
    assert ast.literal_eval(done.stdout) == results["results"]
    assert [path.read_text() for path in tmp_path.glob("results-*.json")] == ['"earlier"']
    assert (ours["format"], ours["window"], ours["resumed_units"]) == (2, 64, 0)
    assert (results["n-shot"][tasks[1]], results["versions"][tasks[1]]) == (0, 1.0)
    assert ours["options"]["apply_chat_template"] is False
    samples = results["samples"]["edgewise_quick_choice"]
    cut = sum(len("".join(pair)) > 65 for sample in samples for pair in sample["arguments"])
    assert ours["truncated"] == {"edgewise_quick_choice": cut, "edgewise_quick_text": 0}
    assert f"{cut} of 12 requests do not fit the window of 64" in done.stderr
    assert 0 < ours["tokens"]["run"] < ours["tokens"]["requested"]
    assert ours["per_document"]["edgewise_quick_choice"]["acc,none"] == [s["acc"] for s in samples]
    assert isinstance(samples[0]["resps"][0][0][0], float)


def test_a_models_text_reaches_a_pipe_whole_and_cannot_steer_a_terminal():
    run = [
        sys.executable,
        "-c",
        r"from edgewise_core.system.command import write; write('é\x1b[2J\a')",
    ]
    assert subprocess.run(run, capture_output=True).stdout == "é\x1b[2J\a".encode()
    reader, writer = pty.openpty()
    subprocess.run(run, stdout=writer, check=True)
    assert os.read(reader, 99) == "é[2J".encode()


def test_a_terminal_gets_a_table_and_a_progress_bar(tmp_path):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=writer, check=True)
    run = command(fake_model(tmp_path), "-f", 2, "--fresh")
    process = subprocess.Popen(run, cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(reader, 4096):
            shown += chunk
    assert process.wait() == 0
    screen = shown.decode()
    for expected in ("Std. error", "Truncated", "± 0.0", "Window: 32768 tokens, and 2048", "tok/s"):
        assert expected in screen
    assert "banner" not in screen


def test_scores_do_not_depend_on_workers_or_sharing(tmp_path):
    model = fake_model(tmp_path)
    runs = [
        fake_eval(model, "--fresh", "--log-samples", "-f", 1, *options).results
        for options in (["--workers", 1], ["--workers", 2], ["--no-share"])
    ]
    assert runs[0]["samples"] == runs[1]["samples"] == runs[2]["samples"]
    assert runs[2]["edgewise"]["tokens"]["run"] > 3 * runs[0]["edgewise"]["tokens"]["run"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"fault": "nan", "on": "hexagon"}, "NaN"),
        ({"fault": "0", "on": "hexagon"}, "same logit"),
        (
            {"fault": "segfault", "on": "hexagon"},
            "killed a worker twice; the second crashed with SIGSEGV",
        ),
        ({"crash_at_load": True}, "loading the model crashed with SIGABRT"),
    ],
)
def test_a_broken_model_gives_words_and_no_score(tmp_path, spec, words):
    done = fake_eval(fake_model(tmp_path, **spec))
    assert (done.returncode, done.stdout, done.results) == (1, "", None)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    if "on" in spec:
        assert re.search(r"edgewise_quick_choice, questions? [\d, ]*\b15\b", done.stderr)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--limit", "0"], "--limit"),
        (["--limit", "nan"], "--limit"),
        (["--seed", "1,2"], "--seed"),
        (["--gen-kwargs", "hot"], "--gen-kwargs"),
        (["--max-kl", "0.1"], "Add --reference"),
        (["--max-kl", "nan", "--reference"], "--max-kl"),
        (["-o", "model.json"], "this run needs"),
        (["-o", "model.json/results.json"], "Cannot write"),
        (["--reference"], "does not record its source"),
        (["--max-length", "900"], "context is 512"),
    ],
)
def test_wrong_usage_exits_2_before_any_work(tmp_path, options, words):
    done = fake_eval(fake_model(tmp_path, facts={"context_length": 512}), *options)
    assert (done.returncode, done.stdout, done.results) == (2, "", None)
    assert words in done.stderr
