"""Reading pictures, and their places among tokens."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgewise_core.errors import EdgewiseError
from edgewise_core.vision.gallery import Gallery, Slot, encode_shown
from edgewise_core.vision.pictures import Picture
from fake_backend import ByteTokenizer

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
PLAIN = Image.fromarray(GREYS).convert("RGB")


def saved(tmp_path, image, name="picture.png", **options):
    image.save(tmp_path / name, **options)
    return Picture.of(tmp_path / name)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "I;16"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    deep = Image.fromarray(GREYS.astype(np.uint16) * 257)
    image = deep if mode == "I;16" else Image.fromarray(GREYS).convert(mode)
    assert saved(tmp_path, image) == Picture.of(image) == Picture.of(PLAIN)


def test_what_is_transparent_is_white(tmp_path):
    black = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    black.putpixel((1, 0), (0, 0, 0, 255))
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    for picture in saved(tmp_path, black), saved(tmp_path, palette, "p.gif", transparency=0):
        left, right = np.asarray(picture.read())[0]
        assert (left.min(), right.max() < 2) == (255, True)


@pytest.mark.parametrize(("tag", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_a_jpegs_rotation_tag(tmp_path, tag, turn):
    upright, exif = PLAIN.resize((60, 40)), Image.Exif()
    exif[0x0112] = tag
    picture = saved(tmp_path, upright.rotate(turn, expand=True), "a.JPG", exif=exif, quality=95)
    sent = pickle.loads(pickle.dumps(picture))
    (tmp_path / "a.JPG").unlink()
    assert sent.size == (60, 40)
    assert np.abs(np.asarray(sent.read(), int) - np.asarray(upright)).max() < 8


def test_unreadable_pictures(tmp_path):
    (tmp_path / "text.png").write_text("version https://git-lfs.github.com/spec/v1")
    Image.new("L", (1, 300)).save(tmp_path / "thin.png")
    Image.new("F", (4, 4)).save(tmp_path / "float.tiff")
    PLAIN.save(tmp_path / "page.eps")
    for name, message in [
        ("text.png", "not a picture of a known kind"),
        ("page.eps", "not a picture of a known kind"),
        ("thin.png", "1 by 300"),
        ("float.tiff", "32-bit"),
        ("none.png", "There is no picture"),
        ("", "Is a directory"),
    ]:
        with pytest.raises(EdgewiseError, match=message):
            Picture.of(tmp_path / name)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_rows_reach_their_places_however_the_tokens_are_cut(row_counts, data):
    """The byte tokenizer has no token for the mark, like a bare SentencePiece file."""
    slots = [Slot(n, f"[{'<image>' * rows}]") for n, rows in enumerate(row_counts)]
    pictures = [Picture.of(Image.new("L", (1, 1), n)) for n in range(len(slots))]
    tokens = np.array(encode_shown(ByteTokenizer(), "a<image>" * len(slots), True, slots))
    gallery = Gallery(
        lambda image, rows: 1000 * (1 + image.getpixel((0, 0))[0]) + np.arange(rows)[:, None]
    )
    gallery.show(list(zip(slots, pictures, strict=True)))
    embeddings, cut = tokens[:, None].astype(np.float32), data.draw(st.integers(0, len(tokens)))
    gallery.fill(tokens[:cut], embeddings[:cut])
    gallery.fill(tokens[cut:], embeddings[cut:])
    a, left, right = ByteTokenizer().encode("a[]")
    expected = [
        [a, left, *range(1000 * n, 1000 * n + rows), right] for n, rows in enumerate(row_counts, 1)
    ]
    assert embeddings[:, 0].tolist() == np.concatenate(expected).tolist()
    assert gallery.encoded == len(slots)
