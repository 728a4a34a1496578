"""The real SmolVLM-256M, exported in float32, against transformers' own `generate`."""

import pytest

from drawings import drawing
from edgewise_et_eval import Generator
from edgewise_et_eval.export.write import export
from tiny_vision_models import Transformers

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "What shape is this, and what colour?"
SIZES = [(320, 240), (512, 512), (300, 700), (1600, 1200), (64, 48)]
pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def pte(tmp_path_factory):
    path = tmp_path_factory.mktemp("smolvlm") / "model.pte"
    export(MODEL, path, quantize="none")
    return path


@pytest.mark.parametrize("split", [False, True])
def test_greedy_tokens_and_prefill_logits(pte, split):
    theirs = Transformers(MODEL, do_image_splitting=split)
    with Generator(pte, image_splitting=split) as generator:
        for seed, size in enumerate(SIZES):
            images = [drawing(seed, size)[0]]
            result = generator.check(PROMPT, images, n_predict=24)
            answer = result.answer
            print(size, answer.image_token_count, result.prefill_max_diff, repr(answer.text))
            assert answer.tokens == theirs.greedy(theirs.chat(PROMPT, images), images, 24)
            assert result.prefill_max_diff < 1e-3  # 1.7e-4 was measured
            assert (answer.image_token_count > 64) == split
