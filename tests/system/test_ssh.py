"""--on, through a real ssh and sshd."""

import contextlib
import getpass
import json
import os
import pickle
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from bench_backend import OwnLoopBackend
from boards import HOST
from edgewise_core.bench.run import Plan, bench
from edgewise_core.errors import EdgewiseError, ModelError, silent
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.run import evaluate
from edgewise_core.workers import board as boards
from edgewise_core.workers import ssh
from edgewise_core.workers.remote import RemoteModel
from fake_backend import FakeBackend, command, fake_model

pytestmark = pytest.mark.system


def scored(path, **options):
    tasks = ["edgewise_quick_choice"]
    asked = Options(**{"tasks": tasks, "log_samples": True, "fresh": True, "limit": 12, **options})
    results = evaluate(FakeBackend(path), asked)
    return [sample["resps"] for sample in results["samples"][tasks[0]]], results["edgewise"]


def opened(path, notify=silent):
    return contextlib.closing(RemoteModel(FakeBackend(path), workers=1, on=HOST, notify=notify))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_scores_are_the_same_and_files_are_copied_once(board, tmp_path, capsys):
    board.use_this_python()
    folder = tmp_path / 'mo\'del "$(touch made)" `touch made`; -oA=é'
    folder.mkdir()
    path = fake_model(folder, log=str(tmp_path / "log"), padding="x" * 9_000_000)
    path = path.rename(folder / "-$HOME; a.json")
    there, about = scored(path, on=f"{getpass.getuser()}@{HOST}", workers=2)
    loaded = Path((tmp_path / "log").read_text().splitlines()[0].split(" ", 1)[1])
    assert (loaded.parents[1], loaded.name) == (board.store, path.name)
    assert there == scored(path, workers=1)[0]
    assert about["model"]["processor"] in Path("/proc/cpuinfo").read_text()
    assert about["model"]["path"] == str(path)
    assert "Copying the model to" in capsys.readouterr().err

    told = []
    with opened(path.rename(tmp_path / "renamed.json"), told.append):
        assert told == []
    loaded.write_text(loaded.read_text().replace("xx", "xy"))  # a worn card
    with opened(tmp_path / "renamed.json", told.append) as model:
        assert model.description.runtime == "fake"
    assert told == [f"Copying the model to {HOST} (9.0 MB)."]


def test_bench_times_it_there(board, tmp_path):
    board.use_this_python()
    plan = Plan(prompt_tokens=[8], on=HOST)
    (row,) = bench(OwnLoopBackend(fake_model(tmp_path)), plan, silent).edgewise.bench
    assert (row.loop, row.decode_tokens_per_s) == ("its own loop", 50)
    assert list(board.store.glob("*/model.json"))


def in_the_middle(action):
    """Once a few units are in the journal."""
    from edgewise_core.evaluation.journal import Journal

    done, put = [], Journal.put

    def counted(self, key, payload):
        put(self, key, payload)
        done.append(key)
        if len(done) == 2:
            action()

    return counted, done


def test_a_lost_link_costs_only_the_running_unit(board, tmp_path, monkeypatch, capsys):
    board.use_this_python()
    path = fake_model(tmp_path, delay=0.002, log=str(tmp_path / "log"))
    want = scored(path, workers=1)

    def outage():
        board.stop()
        os.kill(board.last_ssh(), signal.SIGKILL)
        threading.Timer(1, board.start).start()

    counted, done = in_the_middle(outage)
    monkeypatch.setattr("edgewise_core.evaluation.journal.Journal.put", counted)
    got = scored(path, on=HOST, workers=1)
    assert (got[0], len(done)) == (want[0], want[1]["units"])
    said = capsys.readouterr().err
    assert f"Waiting for {HOST}" in said
    assert f"A worker lost its link to {HOST}" in said
    _, *workers = (int(line.split()[0]) for line in (tmp_path / "log").read_text().splitlines())
    assert len(workers) == 2
    wait_for(lambda: all(map(gone, workers)))


def test_a_board_that_stays_away_leaves_its_work_in_the_journal(board, tmp_path, monkeypatch):
    board.use_this_python()
    path = fake_model(tmp_path, delay=0.003)

    def outage():
        board.stop()
        os.kill(board.last_ssh(), signal.SIGKILL)

    counted, done = in_the_middle(outage)
    monkeypatch.setattr("edgewise_core.evaluation.journal.Journal.put", counted)
    monkeypatch.setattr(boards, "RECONNECT_SECONDS", 0.1)
    with pytest.raises(EdgewiseError, match=f"{HOST} cannot be reached any more .*refused"):
        scored(path, on=HOST, workers=1)
    board.start()
    kept = len(done)
    about = scored(path, on=HOST, workers=1, fresh=False)[1]
    assert 2 <= about["resumed_units"] == kept < about["units"]


def test_the_board_frees_the_model_when_the_link_falls_silent(board, tmp_path, monkeypatch):
    board.use_this_python()
    monkeypatch.setattr(ssh, "_BEAT", 0.1)
    monkeypatch.setattr(ssh, "_SILENCE", 2)
    with opened(fake_model(tmp_path)) as model:
        (pid,) = model.call(os.getpid, [()])
        time.sleep(3)
        assert not gone(pid)
        os.kill(board.last_ssh(), signal.SIGSTOP)
        wait_for(lambda: gone(pid))


@pytest.mark.parametrize(("how", "shared"), [(signal.SIGKILL, False), (signal.SIGINT, True)])
def test_and_when_the_command_is_ended(board, tmp_path, how, shared):
    board.use_this_python()
    if shared:  # such a connection outlives the ssh that made it
        with (board.folder / "ssh_config").open("a") as config:
            config.write(f"ControlMaster auto\nControlPath {board.folder}/s\nControlPersist 3\n")
    log = tmp_path / "log"
    path = fake_model(tmp_path, fault="spin", on="Question", log=str(log))
    with subprocess.Popen(
        command(path, "--on", HOST, "--workers", 1),
        cwd=tmp_path,
        # A test run in the background would pass on its own deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as run:
        try:
            wait_for(lambda: log.exists() and log.read_text())
            run.send_signal(how)
            assert run.wait(30) != 0
        finally:
            run.kill()
    wait_for(lambda: gone(int(log.read_text().split()[0])))


def test_faults_there_are_told_here(board, tmp_path):
    board.use_this_python()
    with pytest.raises(EdgewiseError, match="crashed with SIGSEGV"):
        scored(fake_model(tmp_path, fault="segfault", on="Question"), on=HOST, workers=1)
    with opened(path := fake_model(tmp_path, fault="nan", on="")) as model:
        with pytest.raises(ModelError, match="NaN"):
            model.description  # noqa: B018
        with pytest.raises(EdgewiseError, match=f"'{path}/x'"):
            model.once(os.stat, path / "x")


def test_what_the_board_lacks_comes_with_the_command(board, tmp_path):
    path = fake_model(tmp_path)
    cure = rf"python3 -m venv ~/.edgewise && ~/.edgewise/bin/pip install numpy=={np.__version__} "
    with pytest.raises(EdgewiseError, match=f"{HOST} has no python3.*{cure}"):
        opened(path)
    (old := tmp_path / "site/numpy-1.24.2.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: numpy\nVersion: 1.24.2\n")
    board.use_this_python(old.parent)
    with pytest.raises(EdgewiseError, match=f"has numpy 1.24.2, where this machine .*{cure}"):
        opened(path)
    assert not board.store.exists()

    (old / "METADATA").unlink()
    old.rmdir()
    (old.parent / "tabulate.py").write_text(
        "raise ModuleNotFoundError(\"No module named 'tabulate'\")"
    )
    with opened(path) as model, pytest.raises(EdgewiseError, match=f"{cure}.* tabulate=="):
        model.once(exec, "import tabulate")


def test_a_login_that_fails_says_why(board, tmp_path):
    (board.folder / "user.pub").write_text("")
    with pytest.raises(EdgewiseError, match=f"Permission denied.*`ssh {HOST} true`"):
        opened(fake_model(tmp_path))


@pytest.mark.parametrize("head", [b"", json.dumps({"value": {"python": "3"}}).encode()])
def test_a_board_that_answers_with_other_things_is_refused(board, tmp_path, head):
    head = head or pickle.dumps({"value": None})
    replies = ssh.ssh_agent.frame({}) + ssh.ssh_agent.LENGTHS.pack(len(head), 0) + head
    (tmp_path / "replies").write_bytes(ssh._READY.encode() + b"\n" + replies)
    board.python(f"/bin/cat {tmp_path}/replies; /bin/cat >/dev/null; :")
    with pytest.raises(EdgewiseError, match="sent what Edgewise does not send"):
        opened(fake_model(tmp_path))
