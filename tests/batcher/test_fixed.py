import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batcher_models import build, reference, workload
from edgewise_batcher import batch_inference, batch_inference_causal
from edgewise_core.errors import UsageError

L, EOS = 8, 1
PROMPTS = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=L - 1), max_size=12)
SETTINGS = (
    st.integers(1, 14),
    st.none() | st.integers(0, 10),
    st.lists(st.integers(0, 6), max_size=2),
)


def following(source, target):
    return hash((*source, 99, *target)) % 7


def alone(source, target, limit, stops):
    new = []
    while len(target + new) < L and len(new) != limit and not set(new[-1:]) & set(stops):
        new.append(following(source, target + new))
    return new


def padded(ids, width=L):
    gap = [0] * (width - len(ids))
    return torch.tensor(ids + gap), torch.tensor([1] * len(ids) + gap)


def lists(outputs):
    assert all(output.dtype == torch.int64 for output in outputs)
    return [output.tolist() for output in outputs]


def never_ends(*tensors):
    return tensors[-1] + 10


def first_call(dataset, function=batch_inference, **options):
    calls = []

    def model(*tensors):
        calls.append([tensor.tolist() for tensor in tensors])
        return never_ends(*tensors)

    function(dataset, model, L, EOS, **options)
    return calls[0]


@given(PROMPTS, *SETTINGS, st.sampled_from([None, 8]))
def test_encoder_decoder_equals_one_at_a_time(prompts, slots, limit, stops, start):
    def model(enc_ids, enc_mask, dec_ids, dec_mask, lens):
        for buffer in enc_ids, enc_mask, dec_ids, dec_mask:
            assert buffer.shape == (slots, L)
        assert enc_ids.dtype == dec_ids.dtype == lens.dtype == torch.int64
        assert enc_mask.dtype == dec_mask.dtype == torch.float16
        assert torch.equal(dec_mask.bool(), torch.arange(L) < lens[:, None])
        assert not dec_ids[dec_mask == 0].any() and enc_mask.any(1).all() and lens.max() < L
        rows = zip(enc_ids, enc_mask, dec_ids, lens, strict=True)
        return torch.tensor([following(s[m == 1].tolist(), t[:n].tolist()) for s, m, t, n in rows])

    options = {"output_length": limit, "micro_batch_size": slots, "decoder_start_token_id": start}
    got = batch_inference(map(padded, prompts), model, L, stops, **options)
    assert lists(got) == [alone(prompt, [start or 0], limit, stops) for prompt in prompts]


@given(PROMPTS, *SETTINGS)
def test_causal_equals_one_at_a_time(prompts, slots, limit, stops):
    def model(ids, lens):
        assert ids.shape == (slots, L) and ids.dtype == lens.dtype == torch.int64
        assert (ids[torch.arange(L) >= lens[:, None]] == 77).all()
        return [following([], row[:size].tolist()) for row, size in zip(ids, lens, strict=True)]

    got = batch_inference_causal(map(torch.tensor, prompts), model, L, stops, 77, limit, slots)
    assert lists(got) == [alone([], prompt, limit, stops) for prompt in prompts]


def test_a_transformers_model_behind_the_callback_equals_generate():
    model, prompts = build("t5"), [prompt[:12] for prompt in workload(7)[0]]

    def next_token(enc_ids, enc_mask, dec_ids, dec_mask, lens):
        logits = model(enc_ids, enc_mask, dec_ids, dec_mask).logits
        return logits[torch.arange(3), lens - 1].argmax(-1)

    dataset = (padded(prompt, 12) for prompt in prompts)
    got = batch_inference(
        dataset, next_token, 12, eos_token_id=1, output_length=6, micro_batch_size=3
    )
    assert lists(got) == reference(model, prompts, [6] * 7)


@pytest.mark.parametrize("function", [batch_inference, batch_inference_causal])
def test_nothing_to_do_calls_no_model(function):
    assert function([], None, L, EOS) == []
    assert lists(function([[3], [4]], None, L, EOS, output_length=0)) == [[], []]


@pytest.mark.parametrize(("limit", "size"), [(None, 7), (9, 7), (1, 1), (2, 2), (3, 3), (4, 4)])
def test_output_length_counts_new_tokens(limit, size):
    (result,) = batch_inference([[3]], never_ends, L, EOS, output_length=limit, details=True)
    assert (result.tokens, result.finish_reason) == (list(range(11, 11 + size)), "length")


@pytest.mark.parametrize("ids", [[3], [3, 4], [3, 4, 1]])
@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        torch.tensor,
        lambda ids: np.array([ids], np.int32),
        lambda ids: (torch.tensor(ids), torch.ones(len(ids))),
        lambda ids: [ids, [1] * len(ids)],
        lambda ids: list(torch.tensor(ids)),
        lambda ids: {"input_ids": ids, "attention_mask": [True] * len(ids)},
        lambda ids: padded(ids)[0],
        lambda ids: padded(ids, 20),
    ],
)
def test_every_form_of_item_is_padded_alike(form, ids):
    assert first_call([form(ids)])[:2] == [[part.tolist()] for part in padded(ids)]


def test_a_long_item_is_cut_only_on_request():
    long = [*range(11, 20), EOS]
    for function in batch_inference, batch_inference_causal:
        with pytest.raises(UsageError, match=r"Item 1 has 10 tokens.*truncate=True") as caught:
            function([[3], long], never_ends, L, EOS, output_length=1)
        assert [result.tokens for result in caught.value.finished] == [[11]]
    with pytest.raises(UsageError, match="Item 0 has 8 tokens"):
        batch_inference_causal([long[:L]], never_ends, L, EOS)
    assert first_call([long], truncate=True)[0] == [[*range(11, 18), EOS]]
    assert first_call([long[:-1]], truncate=True)[0] == [long[:L]]
    causal = first_call([long], batch_inference_causal, truncate=True, output_length=3)
    assert causal == [[[*long[-5:], 0, 0, 0]], [5]]


@pytest.mark.parametrize("eos", [12, [13, 12], {12, 14}, torch.tensor([99, 12]), np.int32(12)])
def test_any_eos_id_stops(eos):
    assert lists(batch_inference([[3]], never_ends, L, eos)) == [[11, 12]]


@pytest.mark.parametrize(
    "form", [torch.Tensor.int, torch.Tensor.numpy, torch.Tensor.tolist, lambda ids: ids[:, None]]
)
def test_every_form_of_answer_is_accepted(form):
    got = batch_inference([[3]] * 3, lambda *t: form(never_ends(*t)), L, 12, micro_batch_size=2)
    assert lists(got) == [[11, 12]] * 3


def test_idle_rows_hold_padding_with_one_visible_position():
    call = first_call([[3]], pad_token_id=5, micro_batch_size=2)
    assert [buffer[1] for buffer in call] == [[5] * L, [1] + [0] * 7] * 2 + [1]


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ([3], {"output_length": -1}, "output_length is -1"),
        ([3], {"micro_batch_size": 0}, "micro_batch_size is 0"),
        ([3], {"micro_batch_size": 2}, r"shape \[1\] for 2"),
        ([], {}, "Item 0 is empty"),
        ("text", {}, "Item 0 is str"),
        (([3, 4], [1]), {}, "2 ids and a mask of 1"),
        (([3, 4], [0, 0]), {}, "with 0 set"),
    ],
)
def test_mistakes_are_named(item, options, message):
    with pytest.raises(UsageError, match=message):
        batch_inference([item], lambda *_: torch.tensor([4]), L, EOS, **options)
