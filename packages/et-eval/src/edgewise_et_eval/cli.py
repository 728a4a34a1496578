"""The et-eval command, and the same as a function."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.evaluation.options import EvaluationCommand, Options, evaluation_options
from edgewise_core.system.command import FILE, notice
from edgewise_et_eval.file_options import file_options
from edgewise_et_eval.pre_export import original_flags as original

if TYPE_CHECKING:
    from edgewise_core.backend import Backend


class _Command(EvaluationCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, original.respell(args))


@click.command(cls=_Command)
@file_options
@click.option("--runner", is_flag=True, help="Use ExecuTorch's C++ tokenizer and runner.")
@click.option("--tokenizer_bin", "--tokenizer-bin", type=FILE, help="--runner, with this file.")
@evaluation_options(default_tasks="wikitext", aliases={"max_length": ["--max_seq_length"]})
@click.option("--model", help="Evaluate this Hugging Face id or folder before export.")
@click.option("-c", "--checkpoint", type=FILE, help="Evaluate this .pth file before export.")
@click.option("-p", "--params", type=FILE, help="The checkpoint's params.json.")
@original.original_options
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    help="Where a model runs before export. Default: CUDA if there is one.",
)
@click.option(
    "--output_eager_checkpoint_file",
    "save_to",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the state dict of the model after its source transforms.",
)
@click.version_option(package_name="edgewise-et-eval")
def et_eval(**values: Any) -> None:
    """Score an ExecuTorch language model on lm-eval tasks.

    Give the exported file with --pte. To score a model before export, give --model, or
    --checkpoint with --params, and eval_llama's flags for the source transforms.
    """
    from edgewise_core.evaluation.run import run

    options = Options.take(values)
    run(_backend(options, **values), options, piped=_lines)


def evaluate(pte: str | Path | None, tasks: str | Sequence[str], **options: Any) -> dict[str, Any]:
    """The results that et-eval would write, given options such as `limit=100`.

    For a model before export, `pte` is None and `model` or `checkpoint` names it.
    """
    from edgewise_core.evaluation.api import evaluate_as

    return evaluate_as(et_eval, _backend, {"pte": pte, "tasks": tasks, **options})


def _backend(options: Options, **values: Any) -> "Backend":
    for flag, reason in original.REFUSED_FLAGS.items():
        if original.take(values, [flag]):
            raise click.UsageError(f"{flag.spellings[0]} has no meaning here: {reason}. Drop it.")
    if unused := original.take(values, original.EXPORT_FLAGS):
        notice(f"Ignoring {', '.join(unused)}: no meaning here, as nothing is exported.")
    transforms = original.take(values, original.MODEL_FLAGS)
    choose = _exported if values["pte"] else _before_export
    return choose(options, transforms, **values)


def _lines(results: dict[str, Any]) -> str:
    return "\n".join(f"{task}: {metrics}" for task, metrics in results["results"].items())


def _exported(options: Options, transforms: dict[str, Any], pte: Path, **values: Any) -> "Backend":
    from edgewise_et_eval.backends import open_file

    others = {f"--{name}": values.pop(name) for name in ("model", "checkpoint", "params")}
    others["--output_eager_checkpoint_file"] = values.pop("save_to")
    if unused := [*transforms, *(flag for flag, value in others.items() if value)]:
        notice(f"Ignoring {', '.join(unused)}: no meaning with --pte, as the file settles them.")
    shared = {name: getattr(options, name) for name in ("max_length", "share", "reference")}
    return open_file(pte, **shared, **values)


def _before_export(
    options: Options,
    transforms: dict[str, Any],
    *,
    model: str | None,
    checkpoint: Path | None,
    params: Path | None,
    tokenizer: str | None,
    device: str,
    save_to: Path | None,
    image_splitting: bool,
    **for_files: Any,
) -> "Backend":
    from edgewise_et_eval.backends import EagerBackend, find_tokenizer, hub_model

    if unused := [f"--{name}" for name, value in for_files.items() if value]:
        notice(f"Ignoring {', '.join(unused)}: no meaning without --pte.")
    source = None
    if checkpoint and params:
        transforms |= {"--model": model} if model else {}
        path = checkpoint.absolute()
        vocabulary = find_tokenizer(tokenizer, path)
    elif checkpoint or params or (model in original.ARCHITECTURES and not Path(model).is_dir()):
        raise click.UsageError(
            "Give both --checkpoint and --params, or give --model a Hugging Face id or folder. "
            "Random weights have no score."
        )
    elif model:
        path, vocabulary, source = hub_model(model, tokenizer)
    else:
        raise click.UsageError("Name a model with --pte, --model, or --checkpoint and --params.")
    flags, file_flags = original.exporter_arguments(transforms)
    backend = EagerBackend(
        path=path,
        tokenizer=vocabulary,
        params=params and params.absolute(),
        source=source,
        flags=flags,
        file_flags=file_flags,
        max_length=options.max_length,
        device=device,
        save_to=str(save_to.absolute()) if save_to else None,
        image_splitting=image_splitting,
    )
    if save_to and save_to.exists() and any(map(save_to.samefile, backend.files())):
        raise click.UsageError(f"{save_to} is one of the model's own files. Save to another name.")
    return backend
