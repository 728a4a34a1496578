"""`edgewise compare` on stored results files."""

import copy
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgewise_core.cli.main import edgewise
from edgewise_core.results import charts, file, schema, verdict

FIXTURES = Path(__file__).parent / "fixtures"
INT4, INT8 = (FIXTURES / f"results-1-int{bits}.json" for bits in (4, 8))
GONE = object()
JUNK = [GONE, None, "text\ud800", -1, 0, 0.5, 10**400, float("nan"), True, [], [1], {}, {"a": 1}]


def compare(*arguments):
    return CliRunner().invoke(edgewise, ["compare", *map(str, arguments)], catch_exceptions=False)


def places(value, path=()):
    if isinstance(value, dict | list) and path != ("configs",):
        for key in value if isinstance(value, dict) else range(min(len(value), 1)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def changed(results, path, value):
    results = inner = copy.deepcopy(results)
    for key in path[:-1]:
        inner = inner[key]
    if value is GONE:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return results


def test_damage_anywhere_gives_tables_or_one_message(tmp_path, monkeypatch):
    sound, dice, odd = json.loads(INT4.read_text()), random.Random(0), tmp_path / "odd.json"
    # Laying the figures out is what takes the time, and not what reads the results.
    monkeypatch.setattr(charts.Figure, "savefig", lambda *_, **__: None)
    codes = []
    for path in places(sound):
        for value in (GONE, dice.choice(JUNK[1:])):
            odd.write_text(json.dumps(changed(sound, path, value)))
            files = dice.choice([[odd], [odd, INT8], [INT8, odd]])
            done = compare(*files, *["--report", tmp_path / "r.html"] * (dice.random() < 0.1))
            assert done.exit_code == 0 or "odd" in done.output.partition("Error: ")[2], path
            codes.append(done.exit_code)
    assert set(codes) == {0, 2}


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["edgewise", "speed"], GONE, "missing required field `speed`"),
        (["edgewise", "model", "size_mb"], "82", "$.edgewise.model.size_mb"),
        (["edgewise", "truncated"], {}, "`truncated` lacks edgewise_quick_choice"),
        (["group_subtasks", "edgewise_quick"], ["edgewise_quick"], "holds itself"),
        (["edgewise", "format"], 3, "Upgrade"),
        (["edgewise"], GONE, "not a results file"),
    ],
)
def test_the_message_names_the_file_and_the_key(tmp_path, path, value, words):
    odd = tmp_path / "odd.json"
    odd.write_text(json.dumps(changed(json.loads(INT4.read_text()), path, value)))
    done = compare(INT8, odd)
    assert done.exit_code == 2
    assert str(odd) in done.output
    assert words in done.output


def test_results_of_format_1_open(tmp_path):
    done = compare(INT4, INT8, "--report", tmp_path / "r.html")
    assert "-0.0194 to +0.1622" in done.output
    assert "worse than its source" in (tmp_path / "r.html").read_text()
    rows = [line.split() for line in done.output.splitlines()]
    assert ["edgewise_quick_choice", "acc", "(source)", "0.7250"] in rows


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("results-*.json")), ids=lambda path: path.stem
)
def test_stored_results_are_read_whole(path):
    stored = json.loads(path.read_text())
    again = schema.as_json(file.read(path))
    for key in "format", "options":  # which gain what format 2 added
        old, new = stored["edgewise"].pop(key), again["edgewise"].pop(key)
    assert old.items() <= new.items()
    assert again == stored


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["metric_list", 0, "ignore_case"], True, "other rules (metric_list)"),
        (["filter_list"], [{"name": "none", "filter": [{"function": "regex"}]}], "(filter_list)"),
        (["process_results"], "def score(doc, results): ...", "(process_results)"),
    ],
)
def test_runs_that_were_scored_by_other_rules_are_refused(tmp_path, path, value, words):
    odd = changed(json.loads(INT4.read_text()), ["configs", "edgewise_quick_choice", *path], value)
    (tmp_path / "odd.json").write_text(json.dumps(odd))
    done = compare(INT8, tmp_path / "odd.json")
    assert done.exit_code == 2
    assert words in done.output


def test_the_order_of_metrics_and_a_functions_address_are_no_rules(tmp_path):
    for name, address in ("a", "0x7f01"), ("b", "0x7f02"):
        results = json.loads(INT4.read_text())
        config = results["configs"]["edgewise_quick_choice"]
        config["filter_list"] = [{"filter_fn": f"<function first at {address}>"}]
        config["metric_list"].sort(key=str, reverse=name == "a")
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    assert compare(tmp_path / "a.json", tmp_path / "b.json").exit_code == 0


def test_the_report_names_no_local_folder(tmp_path):
    for name in "ab":
        results = json.loads(INT4.read_text())
        ours = results["edgewise"]
        ours["model"]["path"] = "/home/ann/hush hush/int4/config.json"
        ours["model"]["notices"] = [
            "/home/ann/hush hush/int4/lora.mnn is left out.",
            r"See C:\ann\x.bin",
        ]
        ours["model"]["settings"]["tmp_path"] = f"/var/ann/{name}"
        ours["reference_model"] |= {"name": "ann/smol", "path": "/home/ann/smol"}
        (tmp_path / "ann" / name).mkdir(parents=True)
        (tmp_path / "ann" / name / "results.json").write_text(json.dumps(results))
    compare(*sorted(tmp_path.glob("ann/*/results.json")), "--report", tmp_path / "r.html")
    page = re.sub('src="data:[^"]*"', "", (tmp_path / "r.html").read_text())
    assert not re.search(r"\bann\b|hush", page)
    for words in (
        "Model: int4<",
        "Source: smol<",
        "a/results.json",
        "lora.mnn is left",
        "tokens/s",
    ):
        assert words in page


def test_distances_are_pooled_over_tokens_and_not_over_tasks():
    results = file.read(INT4)
    a, b = results.edgewise.reference.values()
    a.positions, a.kl, a.top1, a.ppl_ratio = 1, 4, 0, 16
    b.positions, b.kl, b.top1, b.ppl_ratio = 3, 0, 1, 1
    results.edgewise.reference["edgewise_quick"] = a
    far = verdict.distance(results)
    assert (far.kl, far.top1, far.ppl_ratio) == pytest.approx((1, 0.75, 2))


def test_what_sets_runs_apart_is_shown(tmp_path):
    other = json.loads(INT4.read_text())
    other["edgewise"]["model"]["settings"] |= {"memory": "normal", "bits": None}
    other["edgewise"]["model"]["threads"] = 4
    other["edgewise"]["checks"] = ["BOS differs."]
    other["edgewise"]["reference_model"]["hash"] = "another"
    (tmp_path / "other.json").write_text(json.dumps(other))
    output = compare(INT4, tmp_path / "other.json").output
    for words in ("cpu, memory=low ", "cpu, memory=normal ", "other: BOS differs.", "of threads"):
        assert words in output
    assert "different reference models" in output
    assert "(source)" not in output
    assert "None" not in output


def test_compare_imports_nothing_heavy():
    code = "import sys, edgewise_core.results.charts; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "lm_eval", "torch"} & set(loaded)
