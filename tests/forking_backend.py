"""The fake runtime with weights in memory, an open file, and a second copy on offer."""

import dataclasses
import json
import os
import threading
from pathlib import Path

import numpy as np

from edgewise_core.system.memory import Footprint
from fake_backend import FakeBackend

held = {}


class ForkingBackend(FakeBackend):
    def footprint(self):
        return Footprint(**{"forks": True, **json.loads(self.path.read_text()).get("size", {})})

    def load(self, threads):
        model, spec = super().load(threads), json.loads(self.path.read_text())
        held["weights"] = np.ones(spec.get("megabytes", 0) * 2**20, np.uint8)
        held["file"] = self.path.open("rb", buffering=0)
        if spec.get("thread"):
            threading.Thread(target=threading.Event().wait, daemon=True).start()

        def extend():
            with Path(spec["log"]).open("a") as log:
                print(os.getpid(), "extended", file=log)
            model.engine.facts = dataclasses.replace(model.engine.facts, max_tree=256)

        model.extend = extend
        return model


def read_file(count):
    return held["file"].read(count)
