"""The options that name an exported model, for et-eval and et-generate."""

from pathlib import Path

import click

from edgewise_core.system.command import FILE, stacked

_OPTIONS = (
    click.option(
        "--pte",
        "--pt2",
        type=click.Path(path_type=Path),
        help="The exported .pte file, or a .pt2 program.",
    ),
    click.option("--ptd", type=FILE, help="Its weights, if they are in a file of their own."),
    click.option(
        "-t",
        "--tokenizer",
        "--tokenizer_path",
        "--tokenizer-path",
        help="A Hub id, folder, tokenizer.json, SentencePiece, tiktoken or llama2.c file. "
        "Default: the one beside the model.",
    ),
    click.option(
        "--image-splitting/--no-image-splitting",
        default=True,
        help="Cut a picture into tiles if the processor does (SmolVLM: up to 17), or never.",
    ),
)
file_options = stacked(_OPTIONS)
