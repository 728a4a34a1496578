import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgewise_core.errors import EdgewiseError, UsageError
from tiny_models import save_tiny_model

# Notes every process that Python starts and every address that it looks up or connects to.
WATCH = """
import os, sys
def watch(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "os.system", "subprocess.Popen"):
        with open(os.environ["EVENTS"], "a") as log:
            print(event, args[:2], file=log)
        if event != "subprocess.Popen" or "pip" in str(args[:2]).replace("pipe", ""):
            raise OSError("not in this test")
sys.addaudithook(watch)
"""


def add_remote_code(source, **changes):
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (source / "config.json").write_text(json.dumps(config | changes))
    (source / "own.py").write_text(f"open({str(source / 'ran')!r}, 'w')")


def test_the_command_calls_nobody_and_runs_none_of_the_models_code(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    add_remote_code(source)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WATCH)
    (tmp_path / "work").mkdir()
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "EVENTS": str(tmp_path / "events")}
    command = [
        Path(sys.executable).with_name("mnn-export"),
        "../source",
        "-o",
        "out",
        "--bits",
        "8",
    ]
    subprocess.run(command, cwd=tmp_path / "work", env=env, check=True)
    events = (tmp_path / "events").read_text()
    assert "edgewise_core.workers.process" in events
    assert not any(word in events for word in ("socket.", "os.system", "install"))
    assert not (source / "ran").exists()
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["out"]
    record = json.loads((tmp_path / "work/out/edgewise.json").read_text())
    assert record.items() >= {"source": str(source), "context_length": 512, "bits": 8}.items()


def test_a_failed_export_leaves_nothing(tmp_path, export):
    source = save_tiny_model(tmp_path / "source")
    add_remote_code(source, model_type="unheard_of")
    with pytest.raises(EdgewiseError, match="unheard_of"):
        export(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
    assert not (source / "ran").exists()


def test_nothing_is_overwritten_or_unpickled(tmp_path, export):
    source = save_tiny_model(tmp_path / "source")
    with pytest.raises(UsageError, match="already exists"):
        export(source, source)
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    with pytest.raises(EdgewiseError, match="Pickled"):
        export(source, tmp_path / "out")
