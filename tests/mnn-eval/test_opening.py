from importlib.metadata import entry_points
from pathlib import Path

import pytest

from edgewise_core.backend import Opening

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"
open_model = entry_points(group="edgewise.runtimes")["mnn"].load()


@pytest.mark.parametrize("name", ["", "config.json", "llm.mnn"])
def test_each_way_of_naming_a_model_opens_it(name):
    backend = open_model(str(FIXTURE / name), Opening(settings={"memory": "normal"}))
    assert (backend.folder.base, backend.folder.settings["memory"]) == (FIXTURE, "normal")


def test_other_models_are_left_to_their_runtimes(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": []}')
    for name in (tmp_path, tmp_path / "config.json", tmp_path / "model.pte", "owner/model"):
        assert open_model(str(name), Opening()) is None


def test_a_chat_keeps_its_cache_and_loads_one_copy():
    engine = open_model(str(FIXTURE), Opening(scoring=False)).load(1).engine
    assert (engine.facts.rewind, engine.facts.max_tree, engine.graph) == (True, 0, None)
