import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from edgewise_core.workers.cluster import moved, root_of
from fake_backend import fake_eval, fake_model

OPTIONS = ["-f", "5", "--log-samples"]


@dataclass
class Nested:
    path: Path
    parts: dict

    def files(self):
        return [self.parts["weights"], self.parts["words"]]


def test_a_model_moves_whole_wherever_its_files_lie(tmp_path):
    def backend(root):
        parts = {"weights": root / "a/b/weights.bin", "words": root / "a/c/tokenizer.json"}
        return Nested(root, parts | {"name": Path("org/name")})

    here = backend(tmp_path)
    assert moved(here, root_of(here), Path("/node")) == backend(Path("/node"))


@pytest.mark.system
def test_ray_gives_the_local_scores_and_survives_a_lost_node(tmp_path):
    script = Path(__file__).with_name("ray_cluster.py")
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    env = {**os.environ, "PYTHONPATH": str(script.parents[1]), "RAY_AUTH_MODE": "disabled"}
    done = subprocess.run(
        [*isolated, sys.executable, script, tmp_path, *OPTIONS],
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    loaded = [line.split(maxsplit=1)[1] for line in (tmp_path / "loads").read_text().splitlines()]

    plain = fake_eval(fake_model(tmp_path), *OPTIONS).results
    assert report["local"]["samples"] == report["cluster"]["samples"] == plain["samples"]
    assert report["cluster"]["edgewise"]["model"]["hardware"] == ["head", "other"]
    assert report["errors"].count("Its work was run again") == 1
    # Three workers, and one copy of the model on each of the two nodes.
    assert len(loaded) == 3
    assert set(loaded) == {str(path) for path in tmp_path.glob("[ho]*/edgewise/ray/*/model.json")}
    assert len(set(loaded)) == 2
