"""The xpu-gen command."""

import sys
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.cli import generation as shared
from edgewise_core.system.command import Command, notice, threads_option, write
from edgewise_xpu_gen import DEVICES, ENGINES

if TYPE_CHECKING:
    from edgewise_xpu_gen import Generation, Generator


@click.command(cls=Command)
@click.option(
    "-m",
    "--converted-model-path",
    "model",
    required=True,
    metavar="DIR",
    help="A Hugging Face folder or Hub id, or what xpu-convert, optimum-intel or ipex-llm wrote.",
)
@click.option("--prompt", help='[default: "What is AI?"]')
@shared.generation_options(n_predict=32)
@click.option("--device", type=click.Choice(DEVICES, case_sensitive=False), default="auto")
@click.option("--engine", type=click.Choice(ENGINES, case_sensitive=False), default="auto")
@click.option(
    "--bits",
    type=click.Choice(["4", "8"]),
    help="For a model that is not yet converted.  [default: 4]",
)
@threads_option
@click.option("--tokenizer", metavar="DIR", help="For a folder that has none.")
@click.option("--trust-remote-code", is_flag=True, help="Let ipex-llm run the model's own code.")
@click.version_option(package_name="edgewise-xpu-gen")
def xpu_gen(
    prompt: str | None, as_json: bool, bits: str | None, batch_size: int, **values: Any
) -> None:
    """Generate text with a quantised chat model, on an Intel GPU or the CPU."""
    from edgewise_xpu_gen import Prompt, load

    options, many = shared.take_options(values), shared.take_prompts(values, prompt)
    one = Prompt("What is AI?" if prompt is None else prompt)
    generator = load(bits=int(bits) if bits else None, notify=notice, **values)
    about = {"engine": generator.engine_name, "device": generator.device}
    if many:
        shared.write_many(generator, many, options, batch_size, lambda _: about)
    elif as_json:
        answer = generator.generate(one, options)
        figures = shared.record(answer, shared.TIME_KEYS)
        figures["peak_memory_mb"] = round(answer.peak_memory_mb)
        shared.write_json(shared.record(answer, shared.TEXT_KEYS) | about | figures)
    elif sys.stdout.isatty():
        write(f"\n\n{shared.timings(generator.generate(one, options, on_text=write))}\n")
    else:
        write(_as_original(generator, str(one.prompt), generator.generate(one, options)))


def _as_original(generator: "Generator", prompt: str, answer: "Generation") -> str:
    if answer.finish_reason == "stop":
        output = generator.tokenizer.decode(answer.prompt_tokens, special=True) + answer.text
    else:
        output = generator.tokenizer.decode(answer.prompt_tokens + answer.tokens, special=True)
    rule = "-" * 20
    return (
        f"Inference time: {answer.seconds} s\n"
        f"{rule} Prompt {rule}\n{prompt}\n{rule} Output {rule}\n{output}\n"
    )
