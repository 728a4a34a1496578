"""The options that name an exported model, for et-eval and et-generate."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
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


def file_options(command: F) -> F:
    for add in reversed(_OPTIONS):
        command = add(command)
    return command
