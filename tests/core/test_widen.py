import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from edgewise_core.source.few_rows import product
from edgewise_core.source.model import SourceModel
from edgewise_core.source.widen import set_threads, stepping, stored_dtype, widen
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


def test_blocks_of_a_wide_matrix_give_one_product():
    linear = torch.nn.Linear(2048, 600).bfloat16()
    weight, bias = linear.weight.float(), linear.bias.float()
    widen(linear)
    for shape in (1, 1), (2, 5), (1, 0):
        x = torch.randn(*shape, 2048)
        torch.testing.assert_close(linear(x), torch.nn.functional.linear(x, weight, bias))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 32), st.sampled_from([1, 2, 7, 600, 1001]), st.sampled_from([1, 13, 1030]))
def test_few_rows_give_the_plain_product_on_any_number_of_threads(rows, outputs, width):
    x, weight = torch.randn(rows, width), torch.randn(outputs, width).bfloat16()
    one, *more = (product(x.numpy(), weight.view(torch.int16).numpy(), n) for n in (1, 2, 5))
    assert one == pytest.approx((x.double() @ weight.double().T).numpy(), abs=2e-4)
    assert all(one.tobytes() == other.tobytes() for other in more)


def test_threads_that_are_given_in_a_step_hold_after_it(source):
    with stepping():
        set_threads(2)
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 2


@pytest.fixture
def source(tmp_path):
    threads = torch.get_num_threads()
    yield SourceModel(save_family(tmp_path / "source", "llama", dtype="bfloat16"), 1, "all")
    torch.set_num_threads(threads)


def test_probes_skip_the_mlps_and_leave_them_as_they_were(source):
    def logits():
        with torch.inference_mode():
            return source.model(torch.arange(3, 9)[None]).logits

    before = logits()
    with source.without_mlps():
        assert not torch.allclose(logits(), before, atol=1e-3)
    assert torch.equal(logits(), before)


def test_the_source_takes_the_other_cores_only_while_they_are_idle(source, tmp_path):
    source.take_idle_cores(idle := tmp_path / "idle", 1, 2)
    seen = []
    for change in idle.touch, idle.unlink:
        change()
        source.model(torch.arange(3, 9)[None])
        seen.append(torch.get_num_threads())
    assert seen == [2, 1]
