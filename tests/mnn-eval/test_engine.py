import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.testing import check_engine
from edgewise_mnn_eval.backend import MnnBackend
from tiny_models import reference_logits


def test_a_16_bit_export_meets_the_contract_against_transformers(exported):
    backend = MnnBackend(exported("llama"))
    source = AutoModelForCausalLM.from_pretrained(backend.source, dtype="float32")
    check_engine(backend.load(1).engine, reference_logits(source), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "rewind", "tree", "notice"),
    [
        ("llama", True, True, None),
        ("int4", True, True, None),
        ("gemma3", True, False, "Tree attention is off"),
        ("lfm2", False, False, "cannot be rolled back"),
    ],
)
def test_each_architecture_takes_the_fastest_path_that_is_right(
    exported, name, rewind, tree, notice
):
    for exact in (False, True):
        model = MnnBackend(exported(name), exact=exact).load(1)
        assert (model.engine.facts.rewind, bool(model.engine.facts.max_tree)) == (rewind, tree)
        assert model.engine.facts.batches == tree
        assert notice in model.notices[0] if notice else not model.notices
    check_engine(model.engine, atol=1e-3)


WINDOW_MEMORY = """
import sys
from edgewise_core import cursor
from edgewise_core import logits
from edgewise_core.system import machine
from edgewise_mnn_eval.engine import llm as engine
from edgewise_mnn_eval.files import folder
model = cursor.Cursor(engine.MnnEngine(folder.ModelFolder.open(sys.argv[1], {}), 1))
before = machine.peak_memory()
rows = sum(len(list(map(logits.log_normaliser, b))) for b in model.feed([5] * 8192, 0, 8192))
print(rows, (machine.peak_memory() - before) / 2**20, file=sys.stderr)
"""


def test_the_logits_of_a_long_window_take_bounded_memory(exported):
    command = [sys.executable, "-c", WINDOW_MEMORY, exported("wide")]
    rows, added = subprocess.run(command, capture_output=True, check=True).stderr.split()[-2:]
    assert int(rows) == 8192
    assert float(added) < 300


def test_a_much_smaller_tokenizer_is_refused(exported):
    with pytest.raises(ModelError, match="320 tokens and the model's vocabulary has 49,152"):
        MnnBackend(exported("wide")).load(1)


def test_the_tokenizer_agrees_with_transformers(exported):
    backend = MnnBackend(exported("llama"))
    ours, theirs = backend.load(1).tokenizer, AutoTokenizer.from_pretrained(backend.source)
    assert (ours.vocab_size, ours.bos_id, ours.eos_id, ours.stop_ids) == (320, 1, 2, {2})
    for text in ["", "The answer", " é 🙂 答案\n\n  x", "<|im_start|>user\nHi<|im_end|>"]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.encode(text, special=False) == ids[1:]
        for cut in range(len(ids) + 1):
            assert ours.decode(ids[:cut]) == theirs.decode(ids[:cut], skip_special_tokens=True)
    for text in ("a\0b", "a\ud800"):
        with pytest.raises(EdgewiseError, match="cannot be given"):
            ours.encode(text)
