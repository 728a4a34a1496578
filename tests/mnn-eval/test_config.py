"""MNN's JSON files as people edit and save them."""

import json
import shutil
from pathlib import Path

import pytest

from edgewise_core.errors import EdgewiseError
from edgewise_mnn_eval import MNNLM
from edgewise_mnn_eval.backend import MnnBackend
from lm_requests import ask

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "mes modèles 模型")


def score(path):
    with MNNLM(path, workers=1, fresh=True) as model:
        return ask(model, "loglikelihood", ("The water is", " colder than the air"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_way_of_saving_gives_one_score(folder, encoding, caplog):
    (folder / "llm.mnn.weight").rename(folder / "poids é.weight")
    for name in ("config.json", "llm_config.json"):
        values = json.loads((folder / name).read_text())
        values |= {"system_prompt": "你好, ça va? 🙂", "llm_weight": "poids é.weight"}
        text = f"\n{json.dumps(values, indent=2, ensure_ascii=False)}\n"
        (folder / name).write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))
    assert score(folder) == score(FIXTURE)
    assert caplog.text.count("MNN itself cannot read") == (0 if encoding == "utf-8" else 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("config.json", '"memory": "low"', '"memory": "Low"', "line 7: MNN would not understand"),
        ("config.json", '"memory": "low",', '"memory": "low"', "line 8"),
        ("config.json", '"llm.mnn",', "null,", "line 2: 'llm_model' has a wrong value"),
        ("config.json", "0.8", "NaN", "line 9: 'temperature' has a wrong value"),
        ("config.json", '"mixed"', r'"\ud83d"', "line 8: 'sampler_type' has a wrong value"),
        ("llm_config.json", '"hidden_size": 64', '"hidden_size": "64"', "line 3: 'hidden_size'"),
        ("llm_config.json", '"hidden_size"', '"Hidden_size"', "lacks hidden_size"),
        ("llm_config.json", '"<|im_start|>",', "1,", "line 8: 'jinja' .*bos"),
        ("llm_config.json", "49482", "-49482", "line 13: 'tie_embeddings' .*weight_offset"),
        ("llm_config.json", "2560", "256", "line 13: tie_embeddings does not fit"),
        ("edgewise.json", '"bits": 4', '"bits": 0', "line 5: 'bits'"),
        ("edgewise.json", "512", '"512"', "line 4: 'context_length'"),
    ],
)
def test_a_wrong_value_is_named_with_its_file_and_line(folder, name, old, new, words):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_bytes(text.replace(old, new).replace("\n", "\r\n").encode())
    with pytest.raises(EdgewiseError, match=f"模型/{name}.*{words}"):
        MnnBackend(folder).load(1)


def test_a_wrong_override_is_named():
    with pytest.raises(EdgewiseError, match="--set: 'llm_model'"):
        MnnBackend(FIXTURE, settings={"llm_model": 3})
