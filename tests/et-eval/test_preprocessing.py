"""Our Pillow steps against transformers' processors, and bad processor files."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from edgewise_core.errors import ModelError
from edgewise_et_eval.engine.preprocessing import read_preprocessor
from tiny_models import tiny_tokenizer

_SQUARE = {"height": 24, "width": 24}
_TILES = {"size": {"longest_edge": 62}, "max_image_size": {"longest_edge": 16}}
PROCESSORS = [
    ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": _SQUARE}),
    ("CLIP", {"size": {"shortest_edge": 21}, "crop_size": _SQUARE, "do_normalize": False}),
    ("Llava", {"size": {"shortest_edge": 24}, "crop_size": _SQUARE, "do_pad": True}),
    ("Siglip", {"size": {"height": 16, "width": 24}}),
    ("Idefics3", _TILES),
    ("Idefics3", {**_TILES, "do_image_splitting": False}),
    ("Idefics3", {**_TILES, "do_resize": False}),
    ("SmolVLM", {**_TILES, "size": {"longest_edge": 47}}),
]


@pytest.mark.parametrize(("kind", "options"), PROCESSORS)
def test_equal_to_transformers(tmp_path, kind, options):
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    theirs.save_pretrained(tmp_path)
    ours = read_preprocessor(tmp_path)
    prompts = kind == "Idefics3" and transformers.Idefics3Processor(theirs, tiny_tokenizer(), 2)

    @settings(max_examples=40)
    @given(st.integers(4, 120), st.integers(4, 120))
    @example(50, 50)
    def same(width, height):
        noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
        image = Image.fromarray(noise)
        inputs = theirs([image], **({"return_row_col_info": True} if prompts else {}))
        expected = np.array(inputs["pixel_values"])
        pixels = np.stack([ours.pixels(tile) for tile in ours.tiles(image)])
        np.testing.assert_allclose(pixels, expected.reshape(-1, *expected.shape[-3:]), atol=1e-6)
        if prompts:
            assert ours.spell(image.size, 2) == prompts.replace_image_token(inputs, 0)

    same()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_mean": None}, "lacks the setting 'image_mean'"),
        ({"do_normalize": "false"}, "do_normalize must be true or false"),
        ({"image_std": [1, 2]}, "is bad"),
        ({"image_mean": [None, 0, 0]}, "must be numbers"),
        ({"image_processor_type": "Gemma3ImageProcessor"}, "names Gemma3ImageProcessor"),
    ],
)
def test_bad_settings(tmp_path, change, message):
    good = transformers.CLIPImageProcessorPil().to_dict()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(good | change))
    with pytest.raises(ModelError, match=message):
        read_preprocessor(tmp_path)
