"""Drawn pictures, and lm-eval tasks about them."""

import json
import random

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["circle", "square", "triangle"]


def drawing(seed, size=(320, 240)):
    """A shape on white, with the names of its colour and its form."""
    draws = random.Random(seed)
    colour, shape = COLOURS[seed % len(COLOURS)], SHAPES[seed % len(SHAPES)]
    image = Image.new("RGB", size, "white")
    radius = min(size) * draws.uniform(0.25, 0.4)
    x, y = (draws.uniform(radius, side - radius) for side in size)
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return image, colour, shape


def write_tasks(folder, count, size=(320, 240)):
    """`see_choose` has four choices for each of `count` pictures, and `see_write` generates."""
    (folder / "pictures").mkdir(parents=True)
    with (folder / "drawings.jsonl").open("w") as rows:
        for seed in range(count):
            image, colour, shape = drawing(seed, size)
            image.save(folder / "pictures" / f"{seed}.png")
            row = {"picture": f"pictures/{seed}.png", "shape": shape, "colour": colour}
            print(json.dumps({**row, "label": COLOURS.index(colour)}), file=rows)
    kinds = {
        "see_choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": [f"The colour is {colour}." for colour in COLOURS],
            "doc_to_target": "label",
        },
        "see_write": {
            "output_type": "generate_until",
            "doc_to_target": "colour",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6},
        },
    }
    for name, settings in kinds.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "drawings.jsonl")}},
            "test_split": "test",
            "doc_to_image": ["picture"],
            "doc_to_text": "<image>What colour is the {{shape}}?",
            **settings,
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder
