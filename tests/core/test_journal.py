import contextlib
import importlib
import json
import os
import random
import resource
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from edgewise_core.cli.main import edgewise
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.evaluation.journal import Journal
from edgewise_core.workers.identity import code_hash
from edgewise_core.workers.remote import RemoteModel
from fake_backend import FakeBackend, command, fake_eval, fake_model
from lm_requests import ask

OPTIONS = ["-f", 5, "--log-samples", "--workers", 2, "--threads", 1]


def start(model, *options, **settings):
    env = {**os.environ, "XDG_CACHE_HOME": str(model.parent / "cache")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(command(model, *options), cwd=model.parent, env=env, **quiet, **settings)


def stored(folder):
    path = folder / "cache/edgewise/journal/units-1.sqlite"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db,
    ):
        return db.execute("SELECT count(*) FROM units").fetchone()[0]
    return 0


def wait_for(condition):
    # Counted in turns, not in seconds, so that a busy machine does not fail the test.
    for _ in range(30_000):
        if condition():
            return
        time.sleep(0.004)
    pytest.fail("it never happened")


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fake_eval(fake_model(tmp_path_factory.mktemp("unbroken")), *OPTIONS).results


def test_twenty_kills_of_the_command_lose_nothing(tmp_path, unbroken):
    model, moments = fake_model(tmp_path, delay=0.01), random.Random(0)
    for kill in range(20):
        # Every fourth kill may come during start-up, and the rest come just after a new unit.
        before = stored(tmp_path)
        early = time.monotonic() + (9999 if kill % 4 else moments.uniform(0, 1.5))
        process = start(model, *OPTIONS, "--workers", 1)
        wait_for(lambda: stored(tmp_path) > before or time.monotonic() > early)  # noqa: B023
        time.sleep(moments.uniform(0, 0.05))
        workers = process.children()
        process.kill()
        assert process.wait() == -signal.SIGKILL
        wait_for(lambda: all(map(gone, workers)))  # noqa: B023
    done = fake_eval(model, *OPTIONS)
    assert done.results["samples"] == unbroken["samples"]
    assert f"reusing {done.results['edgewise']['resumed_units']} of" in done.stderr
    assert done.results["edgewise"]["resumed_units"] >= 15


def test_twenty_kills_of_workers_change_no_score(tmp_path, unbroken):
    log, moments = tmp_path / "loads", random.Random(1)
    (tmp_path / "die once").touch()  # while it loads
    process = start(fake_model(tmp_path, delay=0.01, log=str(log)), *OPTIONS, "--workers", 1)
    count = 0
    for _ in range(20):
        # Once the unit of the last kill is done: two deaths on one unit would end the run.
        wait_for(lambda: stored(tmp_path) > count)  # noqa: B023
        time.sleep(moments.uniform(0, 0.02))
        worker = psutil.Process(int(log.read_text().splitlines()[-1].split()[0]))
        loads = log.read_text()
        worker.kill()
        wait_for(lambda: log.read_text() != loads)  # noqa: B023
        count = stored(tmp_path)
    assert process.communicate()[1].count("killed by SIGKILL") == 20
    assert json.loads((tmp_path / "results.json").read_text())["samples"] == unbroken["samples"]


def test_ctrl_c_does_not_wait_for_the_running_unit(tmp_path):
    log = tmp_path / "loads"
    model = fake_model(tmp_path, fault="hang", on="hexagon", log=str(log))
    process = start(
        model, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    wait_for(lambda: stored(tmp_path) and "hanging" in log.read_text())
    workers = process.children()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 1
    assert workers
    assert all(map(gone, workers))


def test_two_runs_at_once(tmp_path, unbroken):
    model = fake_model(tmp_path)
    for process in [start(model, *OPTIONS, "-o", f"{name}.json") for name in "ab"]:
        assert "cannot be used" not in process.communicate()[1]
    for name in "ab":
        assert json.loads((tmp_path / f"{name}.json").read_text())["samples"] == unbroken["samples"]
    assert stored(tmp_path) == unbroken["edgewise"]["units"]


def test_a_full_disk_damages_nothing(tmp_path, unbroken):
    model = fake_model(tmp_path)
    (tmp_path / "results.json").write_text('"earlier"')
    limit = (60_000, 60_000)
    full = start(
        model, *OPTIONS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    errors = full.communicate()[1]
    assert full.returncode == 1
    assert errors.count("cannot be used") == 1
    assert "Traceback" not in errors
    assert (tmp_path / "results.json").read_text() == '"earlier"'
    done = fake_eval(model, *OPTIONS)
    assert done.results["samples"] == unbroken["samples"]
    assert done.results["edgewise"]["resumed_units"] > 0


def test_any_change_prevents_reuse(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = fake_model(tmp_path, name="a")

    def reused(text="abc", **options):
        with EdgewiseLM(FakeBackend(model), **{"workers": 1, "threads": 1, **options}) as lm:
            ask(lm, "loglikelihood", (text, " d"))
            ask(lm, "generate_until", (text, {"max_gen_toks": 2, "temperature": 1}))
            return lm._remote.totals.resumed_units

    assert [reused(), reused(), reused(workers=2), reused(fresh=True)] == [0, 2, 2, 0]
    assert [reused("abd"), reused(threads=2), reused(max_length=3), reused(seed=5)] == [0, 0, 0, 1]
    for name, value in [("FAKE_MODE", "other"), ("FAKE_VERSION", "2")]:
        monkeypatch.setenv(name, value)
        assert reused() == 0
    fake_model(tmp_path, name="b")
    assert [reused(), reused()] == [0, 2]
    monkeypatch.setenv("FAKE_HARDWARE", "another processor")
    assert reused() == 0


def test_another_binary_of_the_same_version_prevents_reuse(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, binary = fake_model(tmp_path), Path(np.random._sfc64.__file__).read_bytes()

    def reused(name, content):
        (tmp_path / name).write_bytes(content)
        monkeypatch.setenv("FAKE_LIBRARY", str(tmp_path / name))
        with EdgewiseLM(FakeBackend(model), workers=1) as lm:
            ask(lm, "loglikelihood", ("abc", " d"))
            return lm._remote.totals.resumed_units

    found = [
        reused("a.so", binary + b"1"),
        reused("a.so", binary + b"2"),
        reused("b.so", binary + b"1"),
    ]
    assert found == [0, 0, 1]


def test_our_code_is_known_by_every_file(tmp_path, monkeypatch):
    package = tmp_path / "toy_runtime"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("class Backend: pass")
    monkeypatch.syspath_prepend(tmp_path)
    backend, hashes = importlib.import_module("toy_runtime").Backend(), set()
    for text in "ab":
        (package / "inner/kernel.cl").write_text(text)
        hashes.add(code_hash(backend))
    assert len(hashes) == 2


def test_a_loaded_model_may_be_replaced_but_not_written_to(tmp_path):
    with EdgewiseLM(FakeBackend(model := fake_model(tmp_path)), workers=1) as lm:
        model.write_text("{ }")
        with pytest.raises(ModelError, match="changed during the run"):
            ask(lm, "loglikelihood", ("never asked before", " d"))
        model.rename(tmp_path / "old")
        fake_model(tmp_path)
        assert ask(lm, "loglikelihood", ("never asked before", " d"))[0][0] < 0


@pytest.mark.parametrize(("fault", "words"), [("hang", "did nothing"), ("spin", "was stuck")])
def test_a_worker_without_progress_is_replaced_and_then_named(tmp_path, monkeypatch, fault, words):
    monkeypatch.setenv("EDGEWISE_PATIENCE", "1")
    model = fake_model(tmp_path, fault=fault, on="a", log=str(tmp_path / "log"))
    named = pytest.raises(EdgewiseError, match=f"Stopped at .*'a'.* the second {words}")
    with EdgewiseLM(FakeBackend(model), workers=1, threads=1) as lm, named:
        ask(lm, "loglikelihood", ("a", "b"))


def test_a_slow_worker_is_left_to_work(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EDGEWISE_PATIENCE", "1")
    with EdgewiseLM(FakeBackend(fake_model(tmp_path, delay=0.25)), workers=1) as lm:
        assert ask(lm, "loglikelihood", ("a", "slow worker"))[0][0] < 0
    assert "worker" not in caplog.text


def test_a_backend_may_bound_its_workers(tmp_path):
    backend, notices = FakeBackend(fake_model(tmp_path)), []
    backend.most_workers = 1
    found = [RemoteModel(backend, workers=n, notify=notices.append).workers for n in (None, 3)]
    assert (found, len(notices)) == ([1, 1], 1)


def test_the_least_recently_used_units_go_first(tmp_path):
    path = tmp_path / "journal"
    with contextlib.closing(Journal(pytest.fail, path, max_bytes=400_000)) as journal:
        for index in range(200):
            journal.put(bytes([index]), os.urandom(10_000))
            assert journal.get(b"\0")
        assert [bool(journal.get(bytes([key]))) for key in (1, 100, 199)] == [False, False, True]
    assert path.stat().st_size <= 400_000


def test_damage_is_never_served(tmp_path):
    path, notices = tmp_path / "journal", []
    with contextlib.closing(Journal(pytest.fail, path)) as journal:
        journal.put(b"key", b"the right scores")
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong"))
    assert Journal(pytest.fail, path).get(b"key") is None
    (tmp_path / "other").write_text("no database " * 99)
    assert Journal(notices.append, tmp_path / "other").get(b"key") is None
    assert "edgewise cache --clear" in notices[0]


def test_a_journal_of_format_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal")) as db:
        db.executescript((Path(__file__).parent / "fixtures/journal-1.sql").read_text())
    assert Journal(pytest.fail, tmp_path / "journal").get(b"key") == b'"some text"'


def test_the_cache_command_shows_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "edgewise/journal").mkdir(parents=True)
    (tmp_path / "edgewise/journal/units").write_bytes(bytes(3 * 2**20))
    (tmp_path / "not ours").touch()
    assert "3.0 MB" in CliRunner().invoke(edgewise, ["cache"]).output
    assert "Deleted" in CliRunner().invoke(edgewise, ["cache", "--clear"]).output
    assert "Nothing is cached" in CliRunner().invoke(edgewise, ["cache"]).output
    assert (tmp_path / "not ours").exists()
