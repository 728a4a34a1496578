import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgewise_core.workers.process import Process
from edgewise_mnn_eval.export import write
from tiny_models import save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "llama": (16, "llama", {"add_bos": True}),
    "int4": (4, "qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
    "wide": (4, "llama", {"vocab_size": 49152, "max_position_embeddings": 8192}),
    "lfm2": (16, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "gemma3": (
        8,
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2},
    ),
}


@pytest.fixture(scope="session")
def exporter(_own_cache):
    """One worker for all exports, since its imports take far longer than a tiny model does."""
    worker = Process()
    yield worker
    worker.close()


@pytest.fixture(scope="session")
def export(exporter):
    """Without calibration, and without the run against the source, unless they are asked for."""

    def run(*args, effort="none", checked=False, **options):
        with pytest.MonkeyPatch.context() as patch:
            lent = SimpleNamespace(call=exporter.call, close=lambda: None)
            patch.setattr(write, "Process", lambda *_: lent)
            if not checked:
                unchecked = functools.partial(write.publish, reference=lambda: None)
                patch.setattr(write, "publish", unchecked)
            write.export(*args, effort=effort, **options)
        return args[1]

    return run


@pytest.fixture(scope="session")
def exported(tmp_path_factory, export):
    """A function from a name in TINY, or "smol-BITS", to its folder. Each is exported once."""
    root = tmp_path_factory.mktemp("modèles bge")

    @functools.cache
    def folder(name):
        if name in TINY:
            bits, kind, settings = TINY[name]
            # The exporter stores untied embeddings in bfloat16.
            source = save_tiny_model(root / f"{name}-source", kind, dtype="bfloat16", **settings)
        else:
            bits, source = int(name.removeprefix("smol-")), SMOL
        export(source, root / name, bits=bits)
        return root / name

    return folder


@pytest.fixture
def copied(exported, tmp_path):
    return lambda name: shutil.copytree(exported(name), tmp_path / "model")


@pytest.fixture
def mnn_eval(tmp_path):
    def run(model, *options):
        program = Path(sys.executable).with_name("mnn-eval")
        command = [program, "-m", model, "--log-samples", *map(str, options)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        output = tmp_path / "results.json"
        done.results = json.loads(output.read_text()) if output.exists() else None
        return done

    return run
