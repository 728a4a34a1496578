"""A config.json or llm_config.json with any damage opens, or is refused in words, and soon."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.errors import EdgewiseError
from edgewise_mnn_eval.files.folder import ModelFolder
from fuzzing import capped, damaged_bytes, damaged_json

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"
NAMES = ["config.json", "llm_config.json"]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("fuzz") / "m")


@settings(max_examples=300)
@given(broken=st.sampled_from(NAMES), as_json=st.booleans(), data=st.data())
def test_a_damaged_config(copy, broken, as_json, data):
    for name in NAMES:
        whole = (FIXTURE / name).read_bytes()
        if name == broken and as_json:
            whole = json.dumps(damaged_json(data.draw, json.loads(whole))).encode()
        elif name == broken:
            whole = damaged_bytes(data.draw, whole)
        (copy / name).write_bytes(whole)
    with capped(), contextlib.suppress(EdgewiseError):
        folder = ModelFolder.open(copy, {})
        assert all(path.is_file() for path in folder.files())
        assert folder.config["hidden_size"] > 0
