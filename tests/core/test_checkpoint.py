import fnmatch
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.source.backend import source_of
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record, SourceName

FIXTURES = Path(__file__).parent / "fixtures"
CONFIG = {"text_config": {"vocab_size": 7, "max_position_embeddings": 9, "eos_token_id": [1, 2]}}
OWN = {
    "config.json": json.dumps(CONFIG),
    "tokenizer.json": "{}",
    "model.safetensors.index.json": '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": "one",
    "2.safetensors": "two",
}
STRAY = dict.fromkeys(["consolidated.safetensors", "results.json", "key.json", "model.bin"], "x")


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model", OWN | STRAY)


def test_a_folder_gives_its_facts_and_only_its_own_files(folder):
    found = Checkpoint.find(folder)
    assert (found.vocab_size, found.context_length, found.stop_ids) == (7, 9, [1, 2])
    assert [file.name for file in found.files()] == list(OWN)
    # Records on users' disks hold this hash.
    assert found.source.hash == "d576a7a19870b8312e14fc2ee7646f75f3cda92f562da102e76abbb36dd48e57"


@pytest.mark.parametrize(
    ("gone", "added", "message"),
    [
        ("*.safetensors*", {}, "Pickled"),
        ("2.*", {}, "lacks 2.safetensors"),
        ("config.json", {}, "no config.json"),
        ("config.json", {"adapter_config.json": "{}"}, "merge_and_unload"),
        ("none", {"adapter_model.safetensors": ""}, "merge_and_unload"),
        ("none", {"model.safetensors.index.json": '{"weight_map": {"a": "../b"}}'}, "beside it"),
    ],
)
def test_what_is_refused(folder, gone, added, message):
    for file in folder.glob(gone):
        file.unlink()
    with pytest.raises(ModelError, match=message):
        Checkpoint.find(write(folder, added)).files()


def bare_reference(export):
    source = pickle.loads(pickle.dumps(Record.read(export).source))
    return source_of(SimpleNamespace(source=source, path=export), "")


def test_a_bare_reference_stops_when_the_folder_has_changed(folder, tmp_path):
    Record(Checkpoint.find(folder).source).write(tmp_path)
    assert bare_reference(write(folder, {"results.json": "new"}).parent).path == folder
    write(folder, {"2.safetensors": "trained further"})
    with pytest.raises(ModelError, match="has changed"):
        bare_reference(tmp_path)
    shutil.rmtree(folder)
    with pytest.raises(ModelError, match="--reference MODEL"):
        bare_reference(tmp_path)


def test_a_bare_reference_fetches_the_recorded_revision_or_stops(monkeypatch, tmp_path):
    commits = {"old": OWN | STRAY}

    def download(name, revision, allow_patterns, **_):
        files = commits[revision := revision or list(commits)[-1]]
        wanted = {n: files[n] for pattern in allow_patterns for n in fnmatch.filter(files, pattern)}
        return write(tmp_path / revision, wanted)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    Record(Checkpoint.find("org/name").source).write(tmp_path)
    commits["new"] = OWN
    assert bare_reference(tmp_path).path == tmp_path / "old"
    assert {file.name for file in (tmp_path / "old").iterdir()} == set(OWN)
    del commits["old"]
    with pytest.raises(EdgewiseError, match="at revision old"):
        bare_reference(tmp_path)


def test_records_of_every_format_open(tmp_path):
    first, second = (Record.read(FIXTURES / f"record-{n}") for n in (1, 2))
    assert first == Record("tiny-qwen3", {"context_length": 512, "bits": 4})
    assert second.source.revision == "12fd25f77366fa6b3b4b768ec3050bf629380bac"
    second.write(tmp_path)
    assert (tmp_path / "edgewise.json").read_text() == (
        FIXTURES / "record-2/edgewise.json"
    ).read_text()
    pte = Record.read(FIXTURES.parents[1] / "et-eval/fixtures/format-1/model.pte")
    assert pte == Record("org/name", {"quantize": "8da4w", "group_size": 32})
    with pytest.raises(ModelError, match="format 3"):
        Record.read(write(tmp_path, {"edgewise.json": '{"format": 3}'}))


def test_the_record_of_a_file_that_was_replaced_is_void(tmp_path):
    file = write(tmp_path, {"m.pte": "one"}) / "m.pte"
    Record(SourceName("org/name"), {"bits": 4}).write(file)
    assert Record.read(file) == Record("org/name", {"bits": 4})
    file.write_text("two")
    assert Record.read(file) == Record()


def test_reading_needs_no_torch(folder):
    code = "import sys; from edgewise_core.source.checkpoint import Checkpoint as C; "
    code += "C.find(sys.argv[1]).source; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
