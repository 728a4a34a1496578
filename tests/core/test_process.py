import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgewise_core.workers.process import Process, WorkerDiedError


def test_a_worker_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append((one := Process(), one.call(os.getpid))))
    thread.start()
    thread.join()
    ((worker, pid),) = made
    with contextlib.closing(worker):
        worker.call(time.sleep, 0.2)
        assert worker.call(os.getpid) == pid


def test_each_thread_gets_its_own_reply():
    texts = [str(number) * 50_000 for number in range(100)]
    with contextlib.closing(Process()) as worker, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: worker.call(str, text), texts)) == texts


def test_an_interrupted_calls_reply_never_goes_to_the_next():
    with contextlib.closing(Process()) as worker:
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        script = f"import os, time; os.kill({os.getpid()}, {signal.SIGUSR1:d}); time.sleep(60)"
        with pytest.raises(KeyboardInterrupt):
            worker.call(exec, script)
        signal.signal(signal.SIGUSR1, before)
        with pytest.raises(WorkerDiedError, match="was closed"):
            worker.call(abs, -1)


def test_only_a_worker_that_does_nothing_is_given_up():
    with contextlib.closing(Process(patience=1)) as worker:
        worker.call(exec, "import time\nfor _ in range(8): time.sleep(0.25)")
        time.sleep(1.5)  # between calls
        assert worker.call(abs, -1) == 1
        with pytest.raises(WorkerDiedError, match="did nothing for 1 seconds"):
            worker.call(time.sleep, 600)


def test_a_worker_that_spins_is_given_up():
    spin = "from edgewise_core.workers.process import allow_cpu\nallow_cpu(0.1)\nwhile True: pass"
    with contextlib.closing(Process()) as worker, pytest.raises(WorkerDiedError, match="stuck"):
        worker.call(exec, spin)


def test_numpy_leaves_a_workers_threads_to_the_runtime():
    with contextlib.closing(Process(3)) as worker:
        counts = [worker.call(os.getenv, f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS")]
    assert counts == ["3", "1"]
