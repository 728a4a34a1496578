"""A runtime for core's tests: the exact fake engine, with faults to order.

Run as a script, it is a whole evaluation command: fake_backend.py MODEL.json [OPTIONS].
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgewise_core.backend import Model
from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Facts
from edgewise_core.system import machine
from edgewise_core.testing import FakeEngine
from tiny_models import CHAT_TEMPLATE


class ByteTokenizer:
    vocab_size, bos_id, eos_id, stop_ids = 259, 1, 2, frozenset([2])
    chat = ChatTemplate(CHAT_TEMPLATE)

    def encode(self, text, *, special=True):
        return [byte + 3 for byte in text.encode()]

    def decode(self, ids, *, special=False):
        pieces = (bytes([i - 3]) if i > 2 else f"<{i}>".encode() * special for i in ids)
        return b"".join(pieces).decode(errors="replace")


class FaultyEngine(FakeEngine):
    def __init__(self, spec):
        facts = {"vocab_size": 259, "rewind": True, "max_tree": 256, **spec.get("facts", {})}
        super().__init__(Facts(**facts))
        self.spec = spec

    def row(self, prefix):
        spec = self.spec
        time.sleep(spec.get("delay", 0))
        if "fault" in spec and spec["on"] in ByteTokenizer().decode(prefix):
            if spec["fault"] == "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            while spec["fault"] == "spin":
                pass
            if spec["fault"] == "hang":
                Path(spec["log"]).write_text("hanging")
                time.sleep(3600)
            return np.full(259, float(spec["fault"]), np.float32)
        return super().row(prefix)


@dataclass
class FakeBackend:
    path: Path
    source = None

    def files(self):
        return [self.path]

    def memory(self):
        return 1

    def load(self, threads):
        spec = json.loads(self.path.read_text())
        print("a banner from the runtime")
        if spec.get("crash_at_load"):
            os.abort()
        if (once := self.path.with_name("die once")).exists():
            once.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if hardware := os.environ.get("FAKE_HARDWARE"):
            machine.instruction_set = lambda: hardware
        if library := os.environ.get("FAKE_LIBRARY"):
            ctypes.CDLL(library)
        if "log" in spec:
            with Path(spec["log"]).open("a") as log:
                print(os.getpid(), self.path, file=log)
        return Model(
            engine=FaultyEngine(spec),
            tokenizer=ByteTokenizer(),
            runtime="fake",
            version=os.environ.get("FAKE_VERSION", "1"),
            settings={"mode": os.environ.get("FAKE_MODE", "plain")},
        )


def fake_model(folder, **spec):
    path = folder / "model.json"
    path.write_text(json.dumps(spec))
    return path


def command(model, *options):
    return [sys.executable, __file__, str(model), *map(str, options)]


def fake_eval(model, *options, **env):
    """Run the command beside the model, with a journal of its own there."""
    env = {**os.environ, "XDG_CACHE_HOME": str(model.parent / "cache"), **env}
    done = subprocess.run(
        command(model, *options), cwd=model.parent, env=env, capture_output=True, text=True
    )
    output = model.parent / "results.json"
    done.results = json.loads(output.read_text()) if output.exists() else None
    return done


if __name__ == "__main__":
    import click

    import fake_backend
    from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options

    @click.command(cls=EvaluationCommand)
    @click.argument("model", type=click.Path(resolve_path=True, path_type=Path))
    @evaluation_options(default_tasks="edgewise_quick_choice")
    def main(model, **shared):
        from edgewise_core.evaluation.run import run

        run(fake_backend.FakeBackend(model), Options(**shared), piped=lambda r: str(r["results"]))

    main()
