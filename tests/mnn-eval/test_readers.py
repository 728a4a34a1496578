"""Our readers of MNN's binary files: right on any sound file, and quick to refuse a damaged one."""

import contextlib
import dataclasses
import json
import re
import shutil
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgewise_core.errors import ModelError
from edgewise_mnn_eval.engine.tokenizer import read_header
from edgewise_mnn_eval.files import config, mtok
from edgewise_mnn_eval.files.embeddings import Embeddings
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.graph import weight_bytes
from fuzzing import ODD_VALUES, capped, damaged_bytes

FIXTURE = Path(__file__).parent / "fixtures/tiny-int4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ModelFolder.open(shutil.copytree(FIXTURE, tmp_path_factory.mktemp("fuzz") / "m"), {})


def graph_of(externals, repeats=1):
    """A Net whose ops are convolutions with these `external` lists."""
    builder, ops = flatbuffers.Builder(), []
    for external in externals:
        parts = builder.CreateNumpyVector(np.array(external, "<i8"))
        builder.StartObject(7)
        builder.PrependUOffsetTRelativeSlot(6, parts, 0)
        main = builder.EndObject()
        builder.StartObject(3)
        builder.PrependUint8Slot(1, 9, 0)
        builder.PrependUOffsetTRelativeSlot(2, main, 0)
        ops += [builder.EndObject()] * repeats
    builder.StartVector(4, len(ops), 4)
    for op in ops:
        builder.PrependUOffsetTRelative(op)
    vector = builder.EndVector()
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(3, vector, 0)
    builder.Finish(builder.EndObject())
    return builder.Output()


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 2**40), max_size=5), min_size=1, max_size=8))
def test_a_graph_needs_the_end_of_its_last_weights(folder, externals):
    folder.file("llm_model").write_bytes(graph_of(externals))
    assert weight_bytes(folder.file("llm_model")) == max(map(sum, externals))


@settings(max_examples=80)
@given(st.data())
def test_a_damaged_graph(folder, data):
    sound = data.draw(st.sampled_from(["exported", "small"]))
    whole = (FIXTURE / "llm.mnn").read_bytes() if sound == "exported" else graph_of([[1, 2]] * 3)
    folder.file("llm_model").write_bytes(damaged_bytes(data.draw, whole))
    with capped(), contextlib.suppress(ModelError):
        assert isinstance(weight_bytes(folder.file("llm_model")), int)


def test_ops_that_share_one_long_list_do_not_take_quadratic_time(folder):
    folder.file("llm_model").write_bytes(graph_of([[1] * 50_000], repeats=20_000))
    with capped(), pytest.raises(ModelError, match="not an MNN graph"):
        weight_bytes(folder.file("llm_model"))


@settings(max_examples=40)
@given(st.tuples(*[st.lists(st.integers(0, 2**31 - 1), max_size=5)] * 3), st.binary())
def test_a_tokenizer_header_gives_its_ids(folder, groups, rest):
    lines = [[430, 3], map(len, groups), [token for group in groups for token in group]]
    header = "".join(" ".join(map(str, line)) + " \n" for line in lines)
    folder.file("tokenizer_file").write_bytes(header.encode() + rest)
    assert read_header(folder) == groups


@given(st.data(), st.sampled_from([b"2", b"-2", b"9" * 20, b"9" * 5000, b"7 " * 2**20]))
def test_a_damaged_tokenizer_header(folder, data, last):
    whole = b"430 3\n3 1 0\n0 1 2 %s \n" % last + bytes(40)
    folder.file("tokenizer_file").write_bytes(damaged_bytes(data.draw, whole))
    with capped(), contextlib.suppress(ModelError):
        assert all(0 <= token < 2**31 for group in read_header(folder) for token in group)


def with_layout(folder, layout, **more):
    values = {"tie_embeddings": layout, **more}
    config.check(values, str)
    return dataclasses.replace(folder, config={**folder.config, **values})


@settings(max_examples=60)
@given(
    bits=st.sampled_from([4, 8]),
    block=st.sampled_from([0, 16, 32, 64]),
    kind=st.sampled_from(["fp16", "fp32"]),
    symmetric=st.booleans(),
    as_list=st.booleans(),
    seed=st.integers(0, 99),
)
def test_quantised_embeddings_in_each_layout(folder, bits, block, kind, symmetric, as_list, seed):
    dice, shape = np.random.default_rng(seed), (20, 64 // (block or 64))
    codes = dice.integers(0, 2**bits, (*shape, block or 64), np.uint8)
    zero, scale = dice.random((2, *shape, 1)).astype(kind.replace("fp", "float"))
    packed = (codes[..., ::2] << 4 | codes[..., 1::2] if bits == 4 else codes).tobytes()
    alphas = (scale if symmetric else np.concatenate([zero, scale], -1)).tobytes()
    folder.file("embedding_file").write_bytes(packed + alphas)
    layout = {"weight_offset": 0, "alpha_offset": len(packed), "alpha_size": len(alphas)}
    layout |= {"quant_bit": bits, "quant_block": block}
    layout = [*layout.values(), kind == "fp16"] if as_list else {**layout, "alpha_dtype": kind}
    expected = (codes - 2.0 ** (bits - 1)) * scale + (0 if symmetric else zero)
    found = Embeddings(with_layout(folder, layout), 20)([19, 0])
    np.testing.assert_allclose(found, expected[[19, 0]].reshape(2, 64), atol=1e-4)


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 5), ODD_VALUES, max_size=2))
def test_a_damaged_embedding_layout(folder, changes):
    sound = json.loads((FIXTURE / "llm_config.json").read_text())
    numbers = [*sound["tie_embeddings"], sound["hidden_size"]]
    *layout, width = (changes.get(index, number) for index, number in enumerate(numbers))
    folder.file("embedding_file").write_bytes(bytes(100))
    with capped(), contextlib.suppress(ModelError):
        embeddings = Embeddings(with_layout(folder, layout, hidden_size=width), 320)
        # An unknown layout only turns tree attention off.
        with contextlib.suppress(ValueError), np.errstate(all="ignore"):
            assert embeddings([0, 319]).shape == (2, width)


def test_a_tokenizer_that_is_cut_before_its_last_added_token_is_known():
    path = Path(__file__).with_name("fixtures") / "tiny-int4/tokenizer.mtok"
    body = path.read_bytes().split(b"\n", 3)[3]
    end = re.search(rb"<\|im_start\|>.{9}<\|im_end\|>", body[-200:], re.DOTALL).end() - 200
    whole = [length for length in range(len(body) + 1) if not mtok.is_cut(body[:length])]
    assert whole == list(range(len(body) + end, len(body) + 1))
