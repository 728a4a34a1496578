"""Workers that share one loaded model."""

import contextlib
import dataclasses
import os
import signal
import time

import psutil
import pytest

from edgewise_core.errors import EdgewiseError
from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_core.system import machine
from edgewise_core.system.memory import Room
from edgewise_core.workers import host
from edgewise_core.workers.forks import Forks
from edgewise_core.workers.process import WorkerDiedError
from edgewise_core.workers.remote import RemoteModel
from fake_backend import FakeBackend, fake_model
from forking_backend import ForkingBackend, read_file
from lm_requests import ask

FEW = [(f"Question {n}:", f" answer {k}") for n in range(3) for k in "ab"]
MANY = [(f"{n} is the question that is asked:", f" answer {k}") for n in range(70) for k in "ab"]


@pytest.fixture
def backend(tmp_path):
    def make(**spec):
        return ForkingBackend(fake_model(tmp_path, log=str(tmp_path / "log"), **spec))

    make.log = lambda word="model.json": (tmp_path / "log").read_text().count(word)
    return make


def forks_of(backend):
    return contextlib.closing(Forks(lambda one: one.call(host.load, backend, 1, 60), 60, []))


def test_a_further_worker_costs_little_and_has_its_own_place_in_open_files(backend):
    with forks_of(backend(megabytes=120)) as forks:
        first, second = forks.spawn(), forks.spawn()
        assert first.call(read_file, 3) == second.call(read_file, 3) == b'{"l'
        for worker in first, second:
            sizes = psutil.Process(worker.pid).memory_full_info()
            assert sizes.rss > 120 * 2**20 > 8 * sizes.uss
        assert 120 < forks.peak_memory() / 2**20 < 200
        assert backend.log() == 1


def test_a_crash_is_named_and_costs_no_other_worker_and_no_load(backend):
    with forks_of(backend()) as forks:
        first, second = forks.spawn(), forks.spawn()
        with pytest.raises(WorkerDiedError, match=r"SIGSEGV \(its last output: 'oh'"):
            first.call(exec, f"import os; os.write(1, b'oh'); os.kill({first.pid}, 11)")
        assert [second.call(abs, -1), forks.spawn().call(abs, -2), backend.log()] == [1, 2, 1]
        pids = [second.pid, second.call(os.getppid)]
    for _ in range(500):
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pids[0]).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
                continue
        break
    else:
        pytest.fail("a fork outlived its model")
    assert not psutil.pid_exists(pids[1])


def test_scores_are_the_same_also_after_the_loaded_process_is_killed(backend):
    model = backend()
    with EdgewiseLM(FakeBackend(model.path), workers=1, threads=1, fresh=True) as lm:
        alone = ask(lm, "loglikelihood", *FEW)
    with EdgewiseLM(model, workers=3, threads=1, fresh=True) as lm:
        assert (ask(lm, "loglikelihood", *FEW), backend.log()) == (alone, 2)
        os.kill(*lm._remote.call(os.getppid, [()]), signal.SIGKILL)
        assert (ask(lm, "loglikelihood", *FEW), backend.log()) == (alone, 3)


def test_a_runtime_with_threads_is_not_forked(backend):
    notices = []
    remote = RemoteModel(backend(thread=True), workers=2, threads=1, notify=notices.append)
    with contextlib.closing(remote):
        while len(set(remote.call(os.getpid, [()] * 50))) < 2:
            time.sleep(0.05)
    assert backend.log() == 2
    assert notices == [
        "Each worker loaded its own copy of the weights, since the runtime starts threads."
    ]


def test_a_crash_at_load_is_tried_three_times_for_all_workers(backend):
    remote = RemoteModel(backend(crash_at_load=True), workers=4, threads=1, notify=pytest.fail)
    with contextlib.closing(remote), pytest.raises(EdgewiseError, match="loading the model crash"):
        _ = remote.description


@pytest.mark.parametrize("forks", [True, False], ids=["Linux", "other systems"])
def test_a_second_copy_is_loaded_only_for_work_that_repays_it(backend, monkeypatch, forks):
    room = dataclasses.replace(Room.here(), forks=forks)
    monkeypatch.setattr(Room, "here", lambda: room)
    model = backend(facts={"max_tree": 0}, size={"extension": 1})
    with EdgewiseLM(model, workers=2, threads=1, fresh=True) as lm:
        few = ask(lm, "loglikelihood", *FEW)
        assert (backend.log("extended"), lm._remote.summary()["sharing"]) == (0, "rollback")
        assert ask(lm, "loglikelihood", *FEW, *MANY)[: len(FEW)] == few
        assert lm._remote.summary()["sharing"] == "tree"
        while len(set(lm._remote.call(os.getpid, [()] * 50))) < 2:
            time.sleep(0.05)
        assert backend.log("extended") == backend.log() == (1 if forks else 2)


def test_a_second_copy_that_does_not_fit_is_left_out(backend, monkeypatch, caplog):
    monkeypatch.setenv("EDGEWISE_MEMORY_GB", "4")
    size = {"shared": 2 * 10**9, "extension": 2 * 10**9}
    with EdgewiseLM(backend(facts={"max_tree": 0}, size=size), workers=1) as lm:
        ask(lm, "loglikelihood", *MANY)
        assert lm._remote.summary()["sharing"] == "rollback"
    assert "A second copy of the weights (2.0 GB)" in caplog.text


def test_long_requests_take_fewer_workers_or_are_refused_with_a_length(backend, monkeypatch):
    monkeypatch.setenv("EDGEWISE_MEMORY_GB", "4")
    monkeypatch.setattr(machine, "cores", lambda: 4)
    model = backend(size={"shared": 10**9, "per_token": 10**7})
    with EdgewiseLM(model) as lm:
        for length, crew, loads in (20, (4, 1), 1), (70, (3, 1), 1), (200, (1, 4), 2):
            ask(lm, "loglikelihood", ("a" * length, " b"))
            assert ((lm._remote.workers, lm._remote.threads), backend.log()) == (crew, loads)
        with pytest.raises(EdgewiseError, match=r"5\.2 GB .* 401 tokens.* --max-length 256\."):
            ask(lm, "loglikelihood", ("a" * 400, " b"))
    with EdgewiseLM(model, max_length=256) as lm:
        assert ask(lm, "loglikelihood", ("a" * 400, " b"))[0][0] < 0
