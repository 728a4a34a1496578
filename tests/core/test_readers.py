"""Every reader of a file that users write: any damage gives a result or a message, and soon."""

import base64
import contextlib
import gzip
import io
import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.check.user_file import read_samples
from edgewise_core.errors import EdgewiseError, ModelError, UsageError
from edgewise_core.generation.prompts import read_prompts
from edgewise_core.harness import task_yaml
from edgewise_core.harness.catalogue import Catalogue, files_of
from edgewise_core.results import compare, gate
from edgewise_core.system import rows, text
from edgewise_core.system.files import read_json_object
from edgewise_core.tokenizer_files import load_tokenizer
from fuzzing import capped, damaged_bytes, damaged_json
from tiny_models import CHAT_TEMPLATE, tiny_tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
USER = {"role": "user", "content": "Où?"}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHATS = [
    {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}], "tools": [{"name": "f"}]},
    {"conversations": [{"from": "human", "value": [{"text": "Hi"}]}], "system": "Be brief."},
    {"text": "Plain."},
]
PROMPTS = [{"prompt": "Hi", "system": "Be brief.", "n_predict": 3, "id": 1}, {"messages": [USER]}]
SHEET = 'id,prompt,n_predict\n1,"Où, ""ça""?",3\n2,Hi,\n'
TASK = {"task": "mine", "include": ["base.yaml"], "metric_list": [{"metric": "acc"}], "tag": ["a"]}
SETTINGS = {
    "tokenizer_config.json": {
        "added_tokens_decoder": {"2": {"content": "<|im_end|>", "special": True}},
        "eos_token": {"content": "<|im_end|>"},
        "chat_template": [{"name": "default", "template": CHAT_TEMPLATE}],
    },
    "generation_config.json": {"eos_token_id": [2, 0], "repetition_penalty": 1.1},
    "config.json": {"model_type": "llama", "text_config": {"bos_token_id": 1}},
}
RANKS = b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    (folder / "base.yaml").write_text("test_split: test\n")
    tiny_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@contextlib.contextmanager
def read_or_refused():
    with capped(), contextlib.suppress(EdgewiseError):
        yield


def damaged(draw, value, write=json.dumps):
    if draw(st.booleans()):
        return write(damaged_json(draw, value)).encode()
    return damaged_bytes(draw, write(value).encode())


def lines(value):
    return "\n".join(map(json.dumps, value if isinstance(value, list) else [value]))


def nested(depth):
    return "[" * depth + "]" * depth


def read_sheet(path):
    return rows.read_rows("csv" if ".csv" in path.suffixes else "json", [path], names=["prompt"])


@pytest.mark.parametrize(
    ("read", "value"), [(read_samples, CHATS), (read_prompts, PROMPTS), (read_sheet, PROMPTS)]
)
@given(data=st.data())
def test_damaged_json_lines(folder, read, value, data):
    (path := folder / "a.jsonl").write_bytes(damaged(data.draw, value, lines))
    with read_or_refused():
        assert read(path)


@pytest.mark.parametrize(
    ("read", "name"),
    [(read_samples, "a.txt"), (read_prompts, "a"), (read_sheet, "a.csv"), (read_sheet, "a.csv.gz")],
)
@given(data=st.data())
def test_damaged_sheets_and_text(folder, read, name, data):
    written = data.draw(st.just(SHEET) | st.text('a,;\t"\n\r \ufeff{['))
    whole = gzip.compress(written.encode(), mtime=0) if ".gz" in name else written.encode() + b"\n"
    (folder / name).write_bytes(damaged_bytes(data.draw, whole))
    with read_or_refused():
        assert read(folder / name)


@given(st.lists(st.text(st.characters(categories="LNPS"), min_size=1), min_size=1), st.data())
def test_paragraphs_come_back_however_they_are_saved(folder, paragraphs, data):
    gap = data.draw(st.sampled_from(["\n\n", "\r\n\r\n", "\r\r", "\n \t\n\n"]))
    mark = data.draw(st.sampled_from(["", "\ufeff"]))
    (folder / "a.txt").write_bytes((mark + gap.join(["First", *paragraphs]) + gap).encode())
    assert [sample.text for sample in read_samples(folder / "a.txt")] == ["First", *paragraphs]


@given(data=st.data())
def test_damaged_task_files(folder, data):
    (path := folder / "task.yaml").write_bytes(damaged(data.draw, TASK, yaml.safe_dump))
    with read_or_refused():
        assert Catalogue([], print).add_file(path) is not None
        assert files_of(path)[0] == path.resolve()


@given(data=st.data())
def test_damaged_tokenizer_settings(folder, data):
    broken = data.draw(st.sampled_from(list(SETTINGS)))
    for name, value in SETTINGS.items():
        whole = damaged(data.draw, value) if name == broken else json.dumps(value).encode()
        (folder / name).write_bytes(whole)
    with read_or_refused():
        tokenizer = load_tokenizer(folder)
        assert tokenizer.decode(tokenizer.encode("Où?")) == "Où?"
        assert all(type(id_) is int and id_ >= 0 for id_ in tokenizer.stop_ids)
        assert tokenizer.chat is None or isinstance(tokenizer.chat.render([USER]), str)


@given(data=st.data())
def test_damaged_tiktoken_ranks(folder, data):
    (folder := folder / "ranks").mkdir(exist_ok=True)
    (folder / "tokenizer_config.json").write_text('{"split_pattern": "."}')
    (folder / "tiktoken.model").write_bytes(damaged_bytes(data.draw, RANKS))
    with read_or_refused():
        tokenizer = load_tokenizer(folder)
        assert tokenizer.decode(tokenizer.encode("\0\1\2 Où?")) == "\0\1\2 Où?"


@settings(max_examples=150)
@given(data=st.data())
def test_damaged_results(folder, data):
    clean = FIXTURES / "results-2-int4.json"
    (path := folder / "new.json").write_bytes(damaged(data.draw, json.loads(clean.read_bytes())))
    with read_or_refused():
        runs = compare.load([clean, path])
        assert compare.summary(runs)
        gate.judge(runs, gate.Bounds(max_drop=0.01))


def refused_past(read, path, megabytes):
    with path.open("wb") as file:
        file.truncate(megabytes * 2**20 + 1)  # sparse
    with capped(1, 100), pytest.raises(EdgewiseError, match=f"{path.name} is over {megabytes} MB"):
        read(path)


@pytest.mark.parametrize(
    ("read", "name", "megabytes"),
    [
        (read_sheet, "a.csv", 256),
        (read_samples, "a.txt", 64),
        (read_prompts, "a.txt", 64),
        (read_json_object, "config.json", 256),
        (task_yaml.read, "a.yaml", 1),
        (load_tokenizer, "tokenizer.json", 256),
    ],
)
def test_a_file_past_its_limit_is_refused_at_once(tmp_path, read, name, megabytes):
    refused_past(read, tmp_path / name, megabytes)


def test_the_limit_holds_for_packed_files_and_pipes(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_MB", 2)
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 4000)
    with capped(1, 100), pytest.raises(UsageError, match=r"Unpacked, .* is over 2 MB"):
        read_sheet(path)
    assert len(text.read_stream(io.BytesIO(bytes(2**20)), "It", 1, "")) == 2**20


@pytest.mark.parametrize("read", [read_samples, read_prompts, read_sheet])
@pytest.mark.parametrize("depth", [32, 500, 100_000])
def test_deep_json_lines_are_refused(tmp_path, read, depth):
    (path := tmp_path / "a.jsonl").write_text(f'\n{{"id": {nested(depth)}}}')
    with capped(1), pytest.raises(UsageError, match=r"line 2: .* too deeply; the limit is 32"):
        read(path)


@pytest.mark.parametrize("depth", [32, 500, 100_000])
def test_a_deep_config_or_results_file_is_refused(tmp_path, depth):
    (path := tmp_path / "a.json").write_text(f'{{"id": {nested(depth)}}}')
    with capped(1), pytest.raises(EdgewiseError, match=r"a.json.*(too deeply|recursion depth)"):
        read_json_object(path)


def test_json_at_the_limit_of_nesting_is_read(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{{"a": {nested(31)}, "b": []}}')
    assert read_sheet(path)[0]["a"] == [json.loads(nested(31))]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a.csv", ",".join(map(str, range(20_000))) + "\n1" * 20_000),
        ("a.jsonl", lines([{str(n): 1} for n in range(20_000)])),
    ],
    ids=["csv", "json"],
)
def test_too_many_columns_are_refused(tmp_path, name, written):
    (tmp_path / name).write_text(written)
    with capped(2), pytest.raises(UsageError, match="over 1,000 columns"):
        read_sheet(tmp_path / name)


def test_odd_counts_and_long_runs_of_tabs_in_a_prompts_file(tmp_path):
    (path := tmp_path / "a").write_text('{"prompt": "Hi", "n_predict": 64.0}')
    assert [repr(prompt.n_predict) for prompt in read_prompts(path).values()] == ["64"]
    path.write_text("prompt,n_predict\nHi," + "9" * 5000)
    with pytest.raises(UsageError, match="line 2: n_predict"):
        read_prompts(path)
    path.write_text("\t" * 100_000 + "Hi")
    with capped(1):
        assert [prompt.prompt for prompt in read_prompts(path).values()] == ["Hi"]


DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (f"a: {nested(100_000)}", "line 1: This is nested too deeply; the limit is 32"),
        (DOUBLING, "over 100,000 values"),
        ("a: &a [*a]", "over 100,000 values"),
        ("a: 1\nb: {a: 1}\na: 2", "line 3: The key 'a' is given twice"),
        ("a:\n\tb: 1", "line 2: .* in place of tabs"),
        ("a:\xa0b\nc: d", "line 2: .* no-break spaces"),
        ("a: Question: {{q}}", "line 1: .* put quotes"),
        ("", "has no keys"),
    ],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("way", ["named", "included", "in a folder"])
def test_yaml_that_is_refused(tmp_path, written, message, way):
    (path := tmp_path / "bad.yaml").write_text(written, encoding="utf-8")
    if way == "included":
        (path := tmp_path / "task.yaml").write_text("task: mine\ninclude: bad.yaml")

    def refuse(notice):
        raise UsageError(notice)

    with capped(2), pytest.raises(UsageError, match=f"^(?!.*valid task).*bad.yaml.*{message}"):
        Catalogue([tmp_path] if way == "in a folder" else [], refuse).add_file(path)


def test_anchors_merges_and_functions_are_read(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &a {x: 1}\nb: {<<: *a, y: x}\nf: !function m.f")
    config = task_yaml.read(path)
    assert (config["b"], config["f"]) == ({"x": 1, "y": "x"}, f"{path.resolve().parent}{os.sep}m.f")


@pytest.mark.parametrize("given", ["12", [2, "0"], 2.5, True, 2**40])
def test_a_stop_id_that_is_no_id_is_refused(folder, tmp_path, given):
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": given}))
    with pytest.raises(ModelError, match=r"eos_token_id is .* whole number"):
        load_tokenizer(tmp_path)
