"""`edgewise compare` on check and bench files, and as a gate."""

import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from edgewise_core.cli.main import edgewise
from edgewise_core.results import compare as comparison
from edgewise_core.results.statistics import mean_interval, surely_larger

FIXTURES = Path(__file__).parent / "fixtures"
INT4, INT8 = (FIXTURES / f"results-1-int{bits}.json" for bits in (4, 8))
STORED = json.loads(INT8.read_text())["edgewise"]
# As in real checks, texts differ from each other far more than two exports do on one text.
TEXTS = np.random.default_rng(0).lognormal(0, 1, 24)
TEXTS /= TEXTS.mean()


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(*words, code=0):
    done = CliRunner().invoke(edgewise, ["compare", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def write(name, model, **about):
    model = STORED["model"] | {"hash": name.partition("-")[0], **model}
    path = Path(f"{name}.json")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"edgewise": {"format": 2, "model": model, **about}}))
    return path


def bench(name, rate=100.0, noise=0.02, lengths=(128, 1024), busy=False, **model):
    rows = []
    for length in lengths:
        row = {
            "first_token_seconds": length / 400,
            "prefill_tokens_per_s": 400,
            "decode_tokens_per_s": rate if length > 128 else 150,
            "peak_memory_mb": 200,
        }
        spread = {key: [value * (1 - noise), value * (1 + noise)] for key, value in row.items()}
        rows.append({"prompt_tokens": length, "threads": 4, **row, "spread": spread, "busy": busy})
    return write(name, model, bench=rows)


def check(name, kl=0.1, texts=TEXTS, source=None, model=None, **fields):
    sums, sizes = 50 * kl * texts, np.full(len(texts), 50)
    figures = {
        "grade": "close",
        "passed": True,
        "kl": sums.sum() / sizes.sum(),
        "kl_interval": mean_interval(sums, sizes),
        "tokens": 50 * len(texts),
        "fingerprint": "the built-in texts",
        "per_text": [[total, 50] for total in sums],
    }
    reference = STORED["reference_model"] | ({"hash": source} if source else {})
    faults = fields.pop("faults", [])
    return write(
        name, model or {}, check=figures | fields, reference_model=reference, faults=faults
    )


def test_files_of_one_model_are_joined_and_drawn():
    files = [INT8, INT4]
    for name, path, kl, size in ("int8", INT8, 0.01, 150), ("int4", INT4, 0.1, 80):
        model = {"hash": json.loads(path.read_text())["edgewise"]["model"]["hash"]}
        files += [
            bench(f"{name}-bench", 8000 / size, **model),
            check(f"{name}-check", kl, model=model),
        ]
    runs = comparison.load(files[2:])
    assert list(runs) == ["int8", "int4"]
    output = compare(*files, "--report", "r.html")
    runs = comparison.load(files)
    assert [bool(r.results and r.edgewise.check and r.edgewise.bench) for r in runs.values()] == [
        1,
        1,
    ]
    assert re.search(r"1024 +2.56 +400 ± 2% +\+0% +100 ± 2% +\+88% +200", output)
    assert "-0.1622 to +0.0194" in output
    page = Path("r.html").read_text()
    assert "Quality against size and speed, at 1024 tokens on 4 threads" in page
    *_, trade, speed = map(base64.b64decode, re.findall('base64,([^"]*)', page))
    assert b"Decode tokens/s" in trade
    assert b"Prompt tokens" in speed


def test_two_releases_of_the_same_file_stay_apart():
    same = {"hash": "same"}
    files = [
        *(check(f"{release}/check", model=same) for release in ("old", "new")),
        *(bench(f"{release}/bench", rate, **same) for release, rate in (("new", 50), ("old", 100))),
    ]
    assert list(comparison.load(files)) == ["old", "new"]
    assert "in new, decode at 1024" in compare(*files, "--max-slowdown", 0.1, code=3)
    compare(files[0], files[0], "--max-kl-rise", 0)


def test_what_differs_between_joined_files_is_said():
    files = [check("a-check"), bench("a-bench", settings={"precision": "high"})]
    assert "runs with precision=low and high" in compare(*files, "--report", "r.html")


def test_the_best_and_the_smallest_that_passes_are_named():
    files = [
        check("int8", 0.01, model={"size_mb": 150}),
        check("int4", 0.1, model={"size_mb": 80}),
        check("int2", 3, model={"size_mb": 50}, grade="broken", passed=False),
    ]
    output = compare(*files)
    assert "int8 is nearest to the source" in output
    assert "The smallest that passes is int4 (83.9 MB, close, 0.1)" in output
    output = compare(files[0], check("mine", fingerprint="my chats"))
    assert "different texts" in output
    assert "nearest" not in output


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ({}, {"rate": 91}, 0, "passed"),
        ({}, {"rate": 300}, 0, "passed"),
        ({}, {"rate": 89}, 3, "decode at 1024 tokens on 4 threads went from 100 to 89.0"),
        ({"noise": 0.1}, {"rate": 85, "noise": 0.1}, 0, "Within the noise"),
        ({"noise": 0.1}, {"rate": 85, "noise": 0.1, "busy": True}, 3, "on a busy machine"),
        ({}, {"busy": True}, 0, "too busy"),
        ({"busy": True}, {}, 3, "first run's machine was busy"),
        ({}, {"lengths": [128]}, 3, "no row for 1024"),
        ({"processor": "A53"}, {"processor": "A76"}, 3, "another processor"),
        ({"rate": 0}, {}, 3, "no rate"),
    ],
)
def test_max_slowdown(old, new, code, words):
    assert words in compare(
        bench("old", **old), bench("new", **new), "--max-slowdown", 0.1, code=code
    )


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        ({"kl": 0.109}, 0, "passed"),
        ({"kl": 0.12}, 3, "from 0.1 to 0.12"),  # far inside either interval, but on every text
        ({"texts": TEXTS + 5 * (np.arange(24) == 3)}, 0, "Within the noise"),
        ({"texts": TEXTS[:8], "kl": 0.1}, 0, "passed"),  # it stopped earlier
        ({"kl": 0.5, "per_text": []}, 3, "from 0.1 to 0.5"),
        ({"grade": "broken"}, 3, "from close to broken"),
        ({"fingerprint": "others"}, 3, "other texts"),
        ({"source": "another"}, 3, "another source"),
        ({"faults": ["It has lost its stop token."]}, 3, "lost its stop token"),
    ],
)
def test_max_kl_rise(new, code, words):
    assert words in compare(check("old"), check("new", **new), "--max-kl-rise", 0.01, code=code)


def test_equal_exports_are_seldom_surely_apart():
    dice, sizes = np.random.default_rng(0), np.full(24, 50)
    pairs = [[np.c_[TEXTS * dice.lognormal(0, 0.3, 24), sizes] for _ in "ab"] for _ in range(1000)]
    assert 10 < sum(surely_larger(*pair) for pair in pairs) < 60


def test_evaluations_are_gated_on_scores_and_kl():
    assert "passed" in compare(INT4, INT8, "--max-drop", 0, "--max-kl-rise", 0)
    assert "mean KL on edgewise_quick_choice" in compare(INT8, INT4, "--max-kl-rise", 0.1, code=3)
    output = compare(INT8, INT4, "--max-drop", 0.02, code=3)
    assert "perplexity on edgewise_quick_text" in output.partition("Error")[2]
    assert "acc on edgewise_quick_choice" in output.partition("Within the noise")[2]
    assert "acc on" not in output.partition("Error")[2]
    compare(INT8, INT4, "--max-drop", 10)


@pytest.mark.parametrize(
    ("change", "words"), [(None, "not a finite number"), (0.0, "the first run scores 0")]
)
def test_scores_that_cannot_fall_are_not_judged(change, words):
    results = json.loads(INT8.read_text())
    results["results"]["edgewise_quick_choice"] |= {"acc,none": change, "acc_norm,none": change}
    Path("odd.json").write_text(json.dumps(results))
    assert words in compare("odd.json", INT8, "--max-drop", 0.02, code=3)


@pytest.mark.parametrize("flag", ["--max-drop", "--max-kl-rise", "--max-slowdown"])
def test_a_bound_with_nothing_to_judge_fails_and_the_report_is_still_written(flag):
    assert "cannot judge b" in compare(
        check("a"), bench("b"), flag, 0.5, "--report", "r.html", code=3
    )
    assert Path("r.html").exists()
    assert "no second run" in compare(INT8, flag, 0.5, code=3)
    for wrong in "nan", "-1", "inf":
        compare(INT8, INT4, flag, wrong, code=2)


def test_a_slowdown_in_percent_is_refused():
    assert "0.1 is 10%" in compare(INT8, INT4, "--max-slowdown", 10, code=2)
