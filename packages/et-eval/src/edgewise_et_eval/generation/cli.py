"""The et-generate command."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.cli import generation as shared
from edgewise_core.system.command import (
    Command,
    labelled,
    notice,
    pairs_option,
    threads_option,
    write,
)
from edgewise_et_eval.file_options import file_options

if TYPE_CHECKING:
    from edgewise_core import Answer
    from edgewise_et_eval.generation.values import Check

_KEYS = (*shared.TEXT_KEYS, *shared.PICTURE_KEYS, *shared.TIME_KEYS)
_BOUND = click.FloatRange(0)


@click.command(cls=Command)
@file_options
@click.option("--prompt", required=True, help="Pictures go at <image>, or else before it.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="May be repeated.")
@click.option(
    "--n-predict",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="The most new tokens.",
)
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@pairs_option("--chat-template-args", help="Such as enable_thinking=false.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--reference",
    is_flag=False,
    flag_value="",
    metavar="[MODEL]",
    help="Check against this source model (Hub id or folder); alone, against the recorded one.",
)
@click.option(
    "--atol", type=_BOUND, help="Exit 3 if a logit differs by more.  [default: 0.03 for floats]"
)
@click.option(
    "--max-kl", type=_BOUND, help="Exit 3 if the mean KL is above this.  [default: 2 if quantised]"
)
@click.option("--model", help="Run this Hugging Face id or folder before export, with no --pte.")
@click.option(
    "--quantize",
    type=click.Choice(["8da4w", "none"], case_sensitive=False),
    help="With --model, by ExecuTorch's own rounding.  [default: none]",
)
@click.option("-G", "--group-size", type=click.IntRange(1), help="With --quantize.  [default: 32]")
@click.option("--max-length", type=click.IntRange(2), help="The context, where no file says it.")
@threads_option
@click.version_option(package_name="edgewise-et-eval")
def et_generate(
    prompt: str,
    images: tuple[str, ...],
    as_json: bool,
    reference: str | None,
    atol: float | None,
    max_kl: float | None,
    **options: Any,
) -> None:
    """Answer a prompt, with or without pictures, from an ExecuTorch model.

    The greedy answer goes to stdout as it comes, and its timings to stderr.
    """
    from edgewise_et_eval.generation.api import Generator
    from edgewise_et_eval.generation.values import CheckError

    if reference is None and (atol, max_kl) != (None, None):
        raise click.UsageError("--atol and --max-kl compare with the source. Add --reference.")
    asked = {name: options.pop(name) for name in ("n_predict", "raw")}
    asked["on_text"] = None if as_json else write
    with Generator(**options, reference=reference, notify=notice) as generator:
        if reference is None:
            _report(generator.generate(prompt, images, **asked), None, as_json)
            return
        try:
            check = generator.check(prompt, images, atol=atol, max_kl=max_kl, **asked)
        except CheckError as error:
            _report(error.check.answer, error.check, as_json)
            raise
        _report(check.answer, check, as_json)


def _report(answer: "Answer", check: "Check | None", as_json: bool) -> None:
    if as_json:
        record = shared.record(answer, _KEYS)
        if check:
            record["reference"] = dataclasses.asdict(check)
            del record["reference"]["answer"]
        shared.write_json(record)
        return
    click.echo()
    notice("\n" + shared.timings(answer))
    if check:
        notice("\n" + labelled(_differences(check)))


def _differences(check: "Check") -> Iterator[tuple[str, str]]:
    yield "Prefill logits", f"differ by {check.prefill_max_diff:.3g} at most"
    if len(check.answer.tokens) > 1:
        yield "Decode logits", f"differ by {check.decode_max_diff:.3g} at most"
    yield "KL from the source", f"{check.kl:.3g} nats a token"
    if parting := check.first_difference:
        at = f"number {parting.index + 1} is {parting.text!r}"
        yield "Greedy tokens", f"{at}; the source's is {parting.source_text!r}"
    else:
        yield "Greedy tokens", "equal"
    yield "Relative error by stage", ", ".join(f"{k} {v:.2g}" for k, v in check.stages.items())
