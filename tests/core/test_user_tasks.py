"""Task files and data as people write them: the clean file's prompts, or the line and the cause."""

import csv
import gzip
import io
import json
import logging
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.options import Options
from edgewise_core.harness.tasks import Tasks
from edgewise_core.system.rows import read_rows

DATA = {
    "json": '{"q": "Où?", "a": "ici"}\n{"q": "谁?", "a": "我"}\n',
    "csv": "q,a\nOù?,ici\n谁?,我\n",
}
CLEAN = [("Où?", " ici"), ("谁?", " 我")]
CHOICE = {"output_type": "multiple_choice", "doc_to_target": "a", "doc_to_choice": ["x", "y"]}
COLUMNS = CHOICE | {"doc_to_choice": "{{[x, y]}}"}
SWAPPED = CHOICE | {"doc_to_choice": "{{[b, a]}}", "doc_to_target": "x"}
WRITE = {"output_type": "generate_until", "doc_to_target": "a", "metric_list": None}


def metric(name):
    return {"metric_list": [{"metric": name}]}


def instances(*tasks, notify=print, **options):
    built = Tasks(Options(tasks=tuple(map(str, tasks)), **options), notify).build(None)
    return [instance for some in built.values() for instance in some]


def arguments(*tasks, **options):
    return [instance.args for instance in instances(*tasks, **options)]


def correct(task):
    """Each question's accuracy for a model that likes the first choice best."""
    tasks = Tasks(Options(tasks=(str(task),)), print)
    answers = [(-1.0 - instance.idx, False) for instance in tasks.build(None)["mine"]]
    return [sample["acc"] for sample in tasks.score({"mine": answers})["samples"]["mine"]]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mes tâches [2]").mkdir()
    return tmp_path / "mes tâches [2]"


@pytest.fixture
def task(folder):
    def write(kind, data, save=str, options=(), **keys):
        (folder / f"data.{kind}").write_bytes(save(data).encode(errors="surrogateescape"))
        config = {
            "task": "mine",
            "dataset_path": kind,
            "dataset_kwargs": {"data_files": {"test": f"data.{kind}"}, **dict(options)},
            "test_split": "test",
            "output_type": "loglikelihood",
            "doc_to_text": "{{q}}",
            "doc_to_target": " {{a}}",
            "metric_list": [{"metric": "acc"}],
        }
        config = {key: value for key, value in (config | keys).items() if value is not None}
        (folder / "mine.yaml").write_bytes(save(yaml.safe_dump(config)).encode())
        return folder / "mine.yaml"

    return write


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda t: "\ufeff" + t,
        lambda t: t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\r"),
        lambda t: "\n" + t.replace("\n", "\n \n"),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "blank lines"],
)
def test_files_as_people_save_them(task, folder, kind, save):
    assert arguments(task(kind, DATA[kind], save)) == CLEAN
    assert arguments("mine", include_path=[folder]) == CLEAN


@pytest.mark.parametrize(
    ("kind", "data", "options"),
    [
        ("csv", DATA["csv"].replace(",", ";"), {}),
        ("csv", DATA["csv"].replace(",", "\t"), {}),
        ("csv", DATA["csv"].replace(",", "|"), {"sep": "|"}),
        ("csv", ",q,a,\n,,,\n0,Où?,ici,\n1,谁?,我\n,,\n", {}),
        ("csv", "Quiz, part 1;\nBy:;me\n;\n Q ;A\nOù?;ici\n谁?;我\n", {}),
        ("csv", 'q, a\nOù?, "ici"\n谁?, 我\n', {}),
        ("csv", "sep=|\n" + DATA["csv"].replace(",", "|"), {}),
        ("json", DATA["json"].replace('"a"', '"A "', 1), {}),
        ("csv", "A title\n" + DATA["csv"], {"skiprows": 1}),
        ("json", json.dumps([{"q": q, "a": a[1:]} for q, a in CLEAN], indent=2), {}),
        ("json", json.dumps({"x": [{"q": q, "a": a[1:]} for q, a in CLEAN]}), {"field": "x"}),
        (
            "json",
            DATA["json"].replace('"ici"', '"ici", "x": [1]').replace('"我"', '"我", "x": 2'),
            {},
        ),
    ],
)
def test_other_layouts(task, kind, data, options):
    assert arguments(task(kind, data, options=options)) == CLEAN


def test_where_data_files_are_found(task, folder, tmp_path, monkeypatch):
    def files(test, **options):
        return arguments(
            task("csv", DATA["csv"], options={"data_files": {"test": test}}), **options
        )

    (folder / "packed.csv.gz").write_bytes(gzip.compress(DATA["csv"].encode()))
    assert files("packed.csv.gz") == files("d*.csv") == files(str(folder / "data.csv")) == CLEAN
    with pytest.raises(UsageError, match=r"no file absent.csv in .* or .*tâches"):
        files("absent.csv")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text("q,a\nHere?,yes\n")
    notices = []
    assert files("data.csv", notify=notices.append) == [("Here?", " yes")]
    assert "could mean either" in notices[0]


def test_a_task_inside_a_group_finds_its_data_and_is_checked(task, folder):
    member = yaml.safe_load(task("csv", "q,a\nWho?,\n").read_text())
    (folder / "group.yaml").write_text(yaml.safe_dump({"group": "all", "task": [member]}))
    with pytest.raises(UsageError, match=r"data.csv, line 2: 'a' is empty"):
        arguments(folder / "group.yaml")


@pytest.mark.parametrize("options", [{}, {"skiprows": 0}])
@pytest.mark.parametrize(
    "cells",
    [["007", "12"], ["1.50", "2.25"], ["3", "0.5"], ["1e3", "+1"], ["NA", "None"], ["1", "9" * 30]],
)
def test_csv_cells_print_as_written(task, cells, options):
    data = "q,a\n" + "".join(f"{cell},{cell}\n" for cell in cells)
    assert arguments(task("csv", data, options=options)) == [(cell, f" {cell}") for cell in cells]


def test_json_values_print_as_written(task):
    data = '{"q": "2024-01-02", "a": 3, "x": [1]}\n{"q": "2025-03-04", "a": 0.5, "x": {}}'
    assert arguments(task("json", data)) == [("2024-01-02", " 3"), ("2025-03-04", " 0.5")]
    assert arguments(task("json", json.dumps({"q": "A", "a": 10**30}))) == [("A", f" {10**30}")]


def test_numbers_serve_as_labels_and_as_text(task):
    assert correct(task("csv", "q,a\nOne?,0\nTwo?,1\n", **CHOICE)) == [1, 0]
    numbers = CHOICE | {"doc_to_choice": "{{[x, y]}}"}
    assert arguments(task("csv", "q,x,y,a\nSum?,3,4,1\n", **numbers)) == [
        ("Sum?", " 3"),
        ("Sum?", " 4"),
    ]
    assert arguments(task("csv", "q,a\n1,2\n", doc_to_text="q", doc_to_target="a")) == [("1", "2")]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [(["True", "False"], [1, 0]), (["yes", "no"], [1, 0]), (["no", "yes"], [0, 1])],
)
def test_a_truth_value_picks_the_choice_that_means_it(task, choices, expected):
    keys = CHOICE | {"doc_to_choice": choices}
    assert correct(task("csv", "q,a\nWet?,TRUE\nDry?,FALSE\n", **keys)) == expected


@pytest.mark.parametrize(
    ("answers", "keys"),
    [
        (["A", "B"], {}),
        (["(a)", " b."], {}),
        (["X ", "y"], {}),
        (["\uff10", "\uff11"], {}),
        (["0.0", "1.0"], {}),
        (["1", "2"], {"doc_to_target": "{{a - 1}}"}),
        (["1", "2"], {"doc_to_choice": ["1", "2"]}),
        (["12", "0"], {"doc_to_choice": ["12", "0"], "doc_to_target": "{{a}}"}),
        (["0", "1"], {"doc_to_choice": ["1", "0"], "doc_to_target": "{{a | int}}"}),
    ],
)
def test_answers_as_people_write_them(task, answers, keys):
    file = task("csv", "q,a\nOne?,{}\n1984,{}\n".format(*answers), **CHOICE | keys)
    assert correct(file) == [1, 0]
    first, second = (keys.get("doc_to_choice") or "xy")[:2]
    prompts = [prompt for prompt, _ in arguments(file, num_fewshot=1)[::2]]
    assert prompts == [f"1984 {second}\n\nOne?", f"One? {first}\n\n1984"]


def test_a_number_may_pick_the_prompt(task):
    keys = COLUMNS | {"doc_to_text": "a", "doc_to_target": "q"}
    assert correct(task("csv", "x,y,q,a\nHe,It,ran,0\nHe,It,rained,1\n", **keys)) == [1, 0]


def test_a_fixed_prompt_or_target_can_be_asked_for(task):
    keys = {"doc_to_text": "{{'Say:'}}", "doc_to_target": "{{' yes'}}"}
    assert arguments(task("csv", DATA["csv"], **keys)) == [("Say:", " yes")] * 2


@pytest.mark.parametrize("prefix", ["Answer", "answer"])
def test_a_one_word_prefix_is_text(task, prefix):
    keys = WRITE | {"gen_prefix": prefix, "doc_to_target": "answer"}
    assert arguments(task("csv", "q,answer\nWho?,me\n", **keys))[0][0] == f"Who? {prefix}"


@pytest.mark.parametrize(
    "keys", [{}, {"fewshot_split": "test"}, {"fewshot_config": {"sampler": "first_n"}}]
)
def test_examples_never_hold_the_question(task, keys):
    rows = "".join(f"{n},Town {n % 7}?,x\n" for n in range(9))  # two are asked twice
    file = task("csv", "id,q,a\n" + rows, **keys)
    for instance in instances(file, num_fewshot=7):
        assert instance.args[0].count(instance.doc["q"]) == 1
        assert instance.args[0].count("Town") == 8
    with pytest.raises(UsageError, match="7 examples besides"):
        instances(file, num_fewshot=8)


def test_sampling_options_must_have_an_effect(task):
    file = task("csv", DATA["csv"], **WRITE)
    for idle in {"temperature": 0.7}, {"top_k": 5}, {"do_sample": False, "min_p": 0.1}:
        with pytest.raises(UsageError, match="decoding is greedy"):
            arguments(file, gen_kwargs=idle)
    warm = {"do_sample": True, "temperature": 0.7}
    assert arguments(file, gen_kwargs=warm)[0][1].items() >= warm.items()
    with pytest.raises(UsageError, match="no text is generated"):
        arguments(task("csv", DATA["csv"]), gen_kwargs=warm)


def test_a_metric_that_overflows_costs_no_other(task):
    keys = WRITE | {"output_type": "loglikelihood_rolling"}
    tasks = Tasks(Options(tasks=[str(task("csv", "q,a\nA," + "河" * 200, **keys))]), print)
    tasks.build(None)
    scores = tasks.score({"mine": [-1200.0]})["results"]["mine"]
    assert scores["word_perplexity,none"] == math.inf
    assert scores["byte_perplexity,none"] == pytest.approx(math.exp(2))


def with_function(file, key, code):
    file.with_name("own.py").write_text(code)
    file.write_text(f"{file.read_text()}{key}: !function own.run\n")
    return file


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import not_installed", "needs the module not_installed"),
        ("raise ModuleNotFoundError(name='langdetect')", r"core\[ifeval\]. Run: .* install"),
        ("import evaluate; evaluate.load('squad_v2')", "squad_v2 .* HF_EVALUATE_OFFLINE=0"),
        ("import nltk; nltk.data.find('corpora/none')", "-m nltk.downloader none"),
    ],
)
def test_what_scoring_lacks_is_told_when_the_task_loads(task, line, message):
    code = f"def run(doc, results):\n    {line}"
    file = with_function(task("csv", DATA["csv"]), "process_results", code)
    with pytest.raises(EdgewiseError, match=message):
        Tasks(Options(tasks=[str(file)]), print)


def test_the_files_that_were_read_are_listed(task, folder):
    base = task("csv", "A title\n" + DATA["csv"], options={"skiprows": 1}).rename(folder / "base")
    (file := folder / "mine.yaml").write_text("include: base\n")
    with_function(file, "process_docs", "def run(docs): return docs")
    files = Tasks(Options(tasks=[str(file)]), print).files
    assert set(files) == {file, base, folder / "own.py", folder / "data.csv"}


def test_the_callers_state_is_left_alone_and_does_not_count(task, monkeypatch):
    def state():
        levels = [logging.getLogger(name).level for name in ("", "lm_eval", "datasets")]
        return dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), levels

    code = """import os, random, datasets, huggingface_hub.constants as hub
def run(doc):
    assert hub.HF_HUB_DISABLE_TELEMETRY and not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    os.environ["LEFT_BEHIND"] = "1"
    return str(random.random())
"""
    file = with_function(task("csv", DATA["csv"], doc_to_text=None), "doc_to_text", code)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    prompts = []
    for seed in 1, 2:
        random.seed(seed)
        np.random.seed(seed)
        before = state()
        prompts.append(arguments(file))
        assert state() == before
    assert prompts[0] == prompts[1] != arguments(file, seed=[5] * 4)


HOLES = {
    "csv": 'q,a,x,unused\n"Two\nlines?",1,here,\n\nWho?,0,,\n',
    "json": '{"q": "Two\\nlines?", "a": 1, "x": "here", "y": null}\n\n\n\n{"q": "Who?", "a": 0}',
}


@pytest.mark.parametrize("kind", HOLES)
@pytest.mark.parametrize(
    "keys",
    [
        {"doc_to_text": "{{q}} {{x}}"},
        {"doc_to_text": "{{x | trim}}"},
        {"doc_to_text": "{{q ~ x}}"},
        {"doc_to_text": "{{[q, x] | join(' ')}}"},
        {"doc_to_text": "x"},
        {"description": "About {{x}}"},
        {"output_type": "generate_until", "doc_to_target": "x", "metric_list": []},
        CHOICE | {"doc_to_choice": "{{[q, x]}}"},
    ],
)
def test_an_empty_field_is_never_scored_as_none(task, kind, keys):
    with pytest.raises(UsageError, match=rf"data.{kind}, line 5: 'x' is empty"):
        arguments(task(kind, HOLES[kind], **keys))


@pytest.mark.parametrize("kind", HOLES)
@pytest.mark.parametrize(
    "template",
    [
        "{% if x %}{{x}}{% else %}-{% endif %}",
        "{{ '-' if x is none else x }}",
        "{{ x if x != None else '-' }}",
        "{{ x or '-' }}",
        "{{ x | default('-') }}",
        "{{ [x, '-'] | select | first }}",
    ],
)
def test_an_empty_field_may_be_tested(task, kind, template):
    assert arguments(task(kind, HOLES[kind], doc_to_text=template)) == [("here", " 1"), ("-", " 0")]


@pytest.mark.parametrize(
    ("kind", "data", "keys", "message"),
    [
        ("csv", "x,a\nWho?,me\n", {}, r"'q' is undefined. The columns of .*data.csv.* 'x', 'a'"),
        ("csv", DATA["csv"], {"doc_to_target": "gold"}, r"no column 'gold'.* 'q', 'a'"),
        ("csv", DATA["csv"], {"doc_to_target": "right one"}, "no column 'right one'"),
        ("csv", "q,A, a\nWho?,me,you\n", {}, "line 1: Each of .* could be 'a'"),
        ("csv", DATA["csv"], {"doc_to_text": "Q: {q}"}, r"Write \{\{q\}\}"),
        ("csv", DATA["csv"], {"doc_to_text": "Q: $q"}, "every row the same prompt"),
        ("csv", "q,a\nA,1\nB,0\n", CHOICE | {"doc_to_choice": ["1", "0"]}, "line 2: .* another"),
        ("csv", "q,x\nA,A\n", SWAPPED | {"doc_to_choice": ["B", "A"]}, "letter of another"),
        ("csv", "q,x,y,a\nA,u,v,1\nB,1,0,0\n", COLUMNS, "line 3: .* number of another"),
        ("csv", "q,a\nA,x\nB,y\nC,0\n", CHOICE, "line 4: .* Write them all alike"),
        ("csv", "q,a\nA,0\nB,2\n", CHOICE, "line 3: The answer 2 is none of"),
        ("csv", "q,a\nA,0\nB,-1\n", CHOICE, "line 3: The answer -1 is none of"),
        ("csv", "q,a,b,x\nA,u,v,A\n", SWAPPED, "line 2: The answer 'A' is none of"),
        ("csv", "q,a\nA,0\n", CHOICE | {"output_type": None}, "Add `output_type: multiple_c"),
        ("csv", "q,a\nA,0\n", CHOICE | {"output_type": "loglikelihood"}, "must be text"),
        ("csv", "q,a\nA,0\n", CHOICE | {"doc_to_choice": [*"xyz"]} | metric("f1"), "two choices"),
        ("csv", DATA["csv"], {"output_type": "generate_until"}, "acc cannot score generate_until"),
        ("csv", DATA["csv"], metric("acc_norm"), "acc_norm cannot score loglikelihood"),
        ("csv", DATA["csv"], WRITE | metric("exact_macth"), "Did you mean exact_match"),
        ("csv", DATA["csv"], {"doc_to_txt": "q"}, "Did you mean doc_to_text"),
        ("csv", DATA["csv"], WRITE | {"generation_kwargs": {"top_p": 0.9}}, "top_p would have no"),
        ("csv", DATA["csv"], {"generation_kwargs": {"temperature": 1}}, "no text is generated"),
        ("csv", 'q,a\nA,b\nB,"[1, 2]"\n', WRITE | {"doc_to_target": "{{a}}"}, "line 3: .* bare"),
        ("json", '{"q": "A", "a": ["b"]}', {"doc_to_target": "a"}, "line 1: .* takes one answer"),
        ("json", '{"q": "A", "a": ["b"]}\n{"q": "B", "a": []}', WRITE, "line 2: .* cannot be"),
        ("json", '{"q": "A", "a": "b"}\n{"q": "B", "a": ["c"]}', WRITE, "line 2: .* every row"),
        ("json", '{"q": "A", "a": {"text": "b"}}', WRITE, "line 1: .* must be text"),
        ("json", DATA["json"] + '{"q": " ", "a": "b"}', WRITE, "line 3: .* asks nothing"),
        ("json", '{"q": "A", "a": [0, 1]}', CHOICE | metric("mcc"), "line 1: .* takes one answer"),
        ("csv", "q,a\nWho, me?,yes\n", {}, "line 2: This row has 3 cells"),
        ("csv", 'q,a\nA,b\n"Who?,me\nC,d\n', {}, "line 3: The quotes"),
        ("csv", "q,a,a\nA,b,c\n", {}, "line 1: .* twice"),
        ("csv", "q,a\nA,b\nq,a\n", {}, "line 3: .* repeats the header"),
        ("csv", "q,a\nA,b\nO\udcf9?,ici\n", {}, "line 3: This is not UTF-8"),
        ("csv", "q,a\n", {}, "no rows"),
        ("csv", "q,a\nA,1\nB,2\n", CHOICE, "line 3: .* counted from 1"),
        ("csv", "q,a\nA,x\nB,Z\n", CHOICE, "line 3: The answer 'Z' is none of"),
        ("csv", "q,a\nA,0\n", CHOICE | {"doc_to_choice": "q"}, "line 2: .* must be a list"),
        ("csv", "q,a\nA,0\n", CHOICE | {"doc_to_choice": [True, False]}, "in quotes"),
        ("csv", "q,a\nA,0\n", CHOICE | {"doc_to_choice": None}, "gives no doc_to_choice"),
        ("csv", DATA["csv"], {"test_split": "dev"}, "one of the data's splits, test"),
        ("csv", DATA["csv"], {"doc_to_text": "{{q"}, "doc_to_text is not a valid template"),
        ("json", DATA["json"] + '\n{"q": "A", "a": "b"\n', {}, "line 4: This is not valid JSON"),
        ("json", DATA["json"] + "7", {}, "line 3: A row must be a JSON object"),
        ("json", DATA["json"] + '{"q": "A", "q": "B"}', {}, "line 3: The key 'q' is given twice"),
        ("json", DATA["json"] + '{"q": "A", "a": NaN}', {}, "line 3: 'a' is empty"),
        ("json", DATA["json"] + '{"q": "\\ud83d"}', {}, "line 3: .* half of a character"),
        ("json", "[" * 100_000, {}, "line 1: .* nested too deeply"),
        ("json", '{"q": "A", "a": ["b", null]}', {"doc_to_target": "{{a[1]}}"}, r"'a\[1\]' is"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_names_its_place_and_cause(task, kind, data, keys, message):
    with pytest.raises(EdgewiseError, match=message):
        arguments(task(kind, data, **keys), limit=1)


def test_faults_in_task_files(task, folder):
    first, second, notices = task("csv", DATA["csv"]), folder / "second.yaml", []
    second.write_bytes(first.read_bytes())
    with pytest.raises(UsageError, match="both define mine"):
        arguments(first, second)
    arguments("mine", include_path=[folder], notify=notices.append)
    assert "second.yaml, because" in notices.pop()
    second.write_text("task: other\n  bad: [")
    with pytest.raises(UsageError, match="no task 'other'"):
        arguments("other", include_path=[folder], notify=notices.append)
    assert "second.yaml, line 2" in notices.pop()
    second.write_bytes("task: other\ndescription: café".encode("latin-1"))
    with pytest.raises(UsageError, match=r"second.yaml, line 2: This is not UTF-8"):
        arguments(second)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_fewshot": "0"}, "num_fewshot is '0'"),
        ({"metric_list": [{"metric": "acc", "higher_is_better": "false"}]}, "is 'false'"),
    ],
)
def test_a_quoted_number_or_truth_value_is_named(task, keys, message):
    with pytest.raises(UsageError, match=message):
        arguments(task("csv", DATA["csv"], **keys))


CELLS = st.text("01.-e ,;\"'\nxé", min_size=1, max_size=5).filter(str.strip)


@settings(max_examples=200)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_any_cells_that_a_spreadsheet_writes_come_back(tmp_path_factory, rows, separator):
    text, file = io.StringIO(), tmp_path_factory.getbasetemp() / "cells.csv"
    csv.writer(text, delimiter=separator).writerows([("q", "a"), *rows])
    file.write_bytes(text.getvalue().encode())
    columns, _ = read_rows("csv", [file], None)
    assert [tuple(map(str, row)) for row in zip(*columns.values(), strict=True)] == rows


def test_the_manuals_example(folder):
    page = (Path(__file__).parents[2] / "docs/evaluation.md").read_text(encoding="utf-8")
    page = page.partition("## Your own tasks")[2]
    for name in "capitals.yaml", "capitals.csv":
        block = page.split(f"```{name.partition('.')[2]}\n")[1].partition("```")[0]
        (folder / name).write_text(block, encoding="utf-8")
    assert [answer for _, answer in arguments(folder / "capitals.yaml")] == [
        " Quito",
        " Lima",
        " Bogotá",
    ]
