import contextlib
import dataclasses
import json
import random
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgewise_core.errors import ModelError, UsageError
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_et_eval.backends import open_file
from edgewise_et_eval.engine.vocabulary import fit
from edgewise_et_eval.pte.runtime import check_header
from et_models import write_pte
from fuzzing import capped, damaged_bytes
from tiny_models import VOCAB_SIZE


def failure(models, path):
    with pytest.raises(ModelError) as caught:
        open_file(path, tokenizer=models.source).load(1)
    assert "0x" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keep", "words"), [(0, "not an ExecuTorch"), (60, "cut short"), (-1, "cut short")]
)
def test_truncated_file(models, tmp_path, keep, words):
    (tmp_path / "m.pte").write_bytes(models.pte("last").read_bytes()[:keep])
    assert words in failure(models, tmp_path / "m.pte")


@given(data=st.data())
def test_any_header_passes_or_is_refused_in_words(models, data):
    whole, path = models.ours.read_bytes(), models.root / "header.pte"
    kind, magic = data.draw(st.sampled_from([(".pte", b"ET12eh00"), (".ptd", b"FT01FH01")]))
    path.write_bytes(damaged_bytes(data.draw, whole[:4] + magic + whole[12:], within=48))
    with capped(), contextlib.suppress(ModelError):
        check_header(path, kind)
    path.write_bytes(whole[: data.draw(st.integers(12, len(whole) - 1))])
    with pytest.raises(ModelError, match="cut short"):
        check_header(path, ".pte")


@pytest.mark.parametrize("seed", range(3))
def test_damaged_program_gives_words_from_the_command(models, et_eval, tmp_path, seed):
    data, rng = bytearray(models.pte("last").read_bytes()), random.Random(seed)
    for _ in range(64):
        data[rng.randrange(64, int.from_bytes(data[16:24], "little"))] = rng.randrange(256)
    (tmp_path / "m.pte").write_bytes(data)
    result = et_eval("--pte", "m.pte", "-t", models.source, "--tasks", "choose", "--workers", 1)
    assert result.exit_code == 1
    assert "damaged" in result.stderr
    assert "0x" not in result.stderr


def test_missing_operator_and_backend_are_named(models, tmp_path):
    path = tmp_path / "m.pte"
    path.write_bytes(models.pte("last").read_bytes().replace(b"custom_sdpa", b"absent_sdpa"))
    assert "lacks: llama::absent_sdpa" in failure(models, path)
    path.write_bytes(models.ours.read_bytes().replace(b"XnnpackBackend", b"UnknownBackend"))
    assert "lowered to UnknownBackend" in failure(models, path)


def test_a_model_that_is_no_language_model(models, tmp_path):
    path = write_pte(tmp_path / "m.pte", torch.nn.ReLU(), (torch.zeros(1, 3, 4, 4),))
    assert "takes [1, 3, 4, 4] torch.float32" in failure(models, path)


def test_missing_files(models, tmp_path):
    with pytest.raises(ModelError, match="no file"):
        open_file(tmp_path / "m.pte")
    with pytest.raises(UsageError, match=r"holds 0 \.pte files"):
        open_file(tmp_path)
    shutil.copy(models.pte("last"), tmp_path)
    with pytest.raises(UsageError, match="no tokenizer beside"):
        open_file(tmp_path)


@pytest.fixture
def tokenizer(models):
    return load_tokenizer(models.source)


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 1, VOCAB_SIZE // 2, 2 * VOCAB_SIZE])
def test_tokenizer_of_another_size(tokenizer, vocab_size):
    with pytest.raises(ModelError, match="do not belong together"):
        fit(tokenizer, vocab_size, {})


def test_padded_vocabulary_and_right_ids_pass_in_silence(tokenizer):
    fitted, notices = fit(tokenizer, VOCAB_SIZE + 64, {"get_bos_id": [1], "get_eos_ids": [2, 0]})
    assert (fitted.stop_ids, notices) == ({0, 2}, [])


@pytest.mark.parametrize("ids", [[0], [2, 70], [128009]])
def test_generation_stops_at_the_files_own_ids_as_on_a_device(tokenizer, ids):
    fitted, (notice,) = fit(tokenizer, VOCAB_SIZE, {"get_eos_ids": ids})
    assert "but the tokenizer's is" in notice
    assert (fitted.eos_id, fitted.stop_ids) == (2, set(ids))


def test_a_stop_token_that_the_file_lacks_is_reported(tokenizer):
    two = dataclasses.replace(tokenizer, stop_ids=frozenset({0, 2}))
    fitted, (notice,) = fit(two, VOCAB_SIZE, {"get_eos_ids": [2]})
    assert fitted.stop_ids == {2}
    assert "<|endoftext|>" in notice


@pytest.mark.parametrize("metadata", [{"get_bos_id": [0]}, {"get_eos_id": [0]}])
def test_ids_that_disagree_are_reported_and_not_used(tokenizer, metadata):
    fitted, (notice,) = fit(tokenizer, VOCAB_SIZE, metadata)
    assert "but the tokenizer's is" in notice
    assert (fitted.bos_id, fitted.eos_id, fitted.stop_ids) == (1, 2, {2})


def test_a_lone_tokenizer_takes_its_ids_from_the_file(models, tmp_path):
    lone = load_tokenizer(shutil.copy(models.source / "tokenizer.json", tmp_path))
    fitted, notices = fit(lone, VOCAB_SIZE, {"get_bos_id": [1], "get_eos_ids": [2]})
    assert (fitted.bos_id, fitted.eos_id, notices) == (1, 2, [])
    fitted, (notice,) = fit(lone, VOCAB_SIZE, {})
    assert fitted.eos_id == 0
    assert "<|endoftext|>" in notice
    vocabulary = dataclasses.replace(lone.vocabulary, token_id=lambda _: None)
    with pytest.raises(ModelError, match="which token is EOS"):
        fit(dataclasses.replace(lone, vocabulary=vocabulary), VOCAB_SIZE, {})


def test_disagreement_with_a_real_file_is_a_notice(models, tmp_path):
    shutil.copy(models.source / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    model = open_file(models.pte("positions"), tokenizer=tmp_path).load(1)
    assert "The file's EOS is 2 ('<|im_end|>')" in model.notices[0]
