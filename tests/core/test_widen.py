import pytest
import torch
from transformers import AutoModelForCausalLM

from edgewise_core.source.widen import stored_dtype, widen
from families import save_family


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "lfm2", "moonlight"])
def test_a_widened_model_gives_the_logits_of_float32(tmp_path, family):
    save_family(tmp_path / "wide", family, hidden_size=96)
    wide = AutoModelForCausalLM.from_pretrained(tmp_path / "wide", dtype=torch.bfloat16)
    wide.save_pretrained(tmp_path)
    dtype = stored_dtype([tmp_path / "model.safetensors"])
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    widen(narrow)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = torch.arange(3, 40)[None]
    with torch.inference_mode():
        torch.testing.assert_close(narrow(ids).logits, plain(ids).logits, rtol=0, atol=1e-4)
    matrices = [w for w in narrow.model.layers.parameters() if w.ndim > 1 and w.shape[-1] > 3]
    assert sum(w.numel() for w in matrices if w.dtype == torch.float32) < 1000  # the router
