"""The xpu-gen command."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.errors import UsageError
from edgewise_core.system.command import Command, labelled, notice, threads_option, write
from edgewise_xpu_gen import DEVICES, ENGINES

if TYPE_CHECKING:
    from edgewise_xpu_gen import Generation, Generator, Options, Prompt

_BITS = click.Choice(["4", "8"])
_version = click.version_option(package_name="edgewise-xpu-gen")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "-m",
    "--converted-model-path",
    "model",
    required=True,
    metavar="DIR",
    help="A Hugging Face folder or Hub id, or what xpu-convert, optimum-intel or ipex-llm wrote.",
)
@click.option("--prompt", help='[default: "What is AI?"]')
@click.option(
    "--prompts-file",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="Run each line (text or JSON) as a prompt, and print JSON Lines in the same order.",
)
@click.option("--n-predict", type=click.IntRange(0), default=32, help="The most new tokens.")
@click.option("--system", help="The system prompt.  [default: the model's own]")
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@click.option("--temperature", type=float, help="[default: 0, greedy; 1 with --top-p or --top-k]")
@click.option("--top-p", type=float, default=1.0, help="Sample within this much probability.")
@click.option("--top-k", type=int, default=0, help="Sample among this many tokens; 0 is all.")
@click.option("--seed", type=int, default=0, help="The seed for sampling.")
@click.option("--stop", multiple=True, help="End before this text. May be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end token.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--device", type=click.Choice(DEVICES, case_sensitive=False), default="auto")
@click.option("--engine", type=click.Choice(ENGINES, case_sensitive=False), default="auto")
@click.option("--bits", type=_BITS, help="For a model that is not yet converted.  [default: 4]")
@threads_option
@click.option("--batch-size", type=click.IntRange(1, 1024), default=16, help="Prompts run at once.")
@click.option("--tokenizer", metavar="DIR", help="For a folder that has none.")
@click.option("--trust-remote-code", is_flag=True, help="Let ipex-llm run the model's own code.")
@_version
def xpu_gen(
    prompt: str | None,
    prompts_file: Path | None,
    temperature: float | None,
    top_p: float,
    top_k: int,
    seed: int,
    as_json: bool,
    bits: str | None,
    batch_size: int,
    **rest: Any,
) -> None:
    """Generate text with a quantised chat model, on an Intel GPU or the CPU."""
    started = time.perf_counter()
    from edgewise_xpu_gen import Options, Prompt, Sampling, load
    from edgewise_xpu_gen.prompts import read_prompts

    if prompt is not None and prompts_file:
        raise UsageError("Give either --prompt or --prompts-file.")
    if temperature is None:
        temperature = float(top_p != 1 or top_k != 0)
    options = Options(
        sampling=Sampling(temperature=temperature, top_p=top_p, top_k=top_k, seed=seed),
        **{name: rest.pop(name) for name in ("n_predict", "system", "raw", "stop", "ignore_eos")},
    )
    one = Prompt("What is AI?" if prompt is None else prompt)
    many = read_prompts(prompts_file) if prompts_file else None
    generator = load(bits=int(bits) if bits else None, notify=notice, **rest)
    load_seconds = time.perf_counter() - started
    if many:
        _print_many(generator, many, options, batch_size)
    elif as_json:
        result = generator.generate(one, options)
        figures = {
            "prefill_tokens_per_s": result.prefill_tokens_per_s,
            "decode_tokens_per_s": result.decode_tokens_per_s,
            "first_token_seconds": result.first_token_seconds,
            "seconds": result.seconds,
            "load_seconds": load_seconds,
            "peak_memory_mb": _peak_mb(),
        }
        write(json.dumps(_record(generator, result) | figures) + "\n")
    elif sys.stdout.isatty():
        _print_live(generator, one, options, load_seconds)
    else:
        _print_as_original(generator, one, options)


def _peak_mb() -> int:
    from edgewise_core.system.machine import peak_memory

    return round(peak_memory() / 2**20)


def _record(generator: "Generator", result: "Generation") -> dict[str, Any]:
    return {
        "text": result.text,
        "tokens": result.tokens,
        "finish_reason": result.finish_reason,
        "prompt_token_count": len(result.prompt_tokens),
        "engine": generator.engine_name,
        "device": generator.device,
    }


def _print_as_original(generator: "Generator", prompt: "Prompt", options: "Options") -> None:
    result = generator.generate(prompt, options)
    if result.finish_reason == "stop":
        output = generator.tokenizer.decode(result.prompt_tokens, special=True) + result.text
    else:
        output = generator.tokenizer.decode(result.prompt_tokens + result.tokens, special=True)
    rule = "-" * 20
    write(
        f"Inference time: {result.seconds} s\n"
        f"{rule} Prompt {rule}\n{prompt.prompt}\n{rule} Output {rule}\n{output}\n"
    )


def _print_live(
    generator: "Generator", prompt: "Prompt", options: "Options", load_seconds: float
) -> None:
    result = generator.generate(prompt, options, on_text=write)
    rows = (
        ("Load time", load_seconds, ".2f", "s"),
        ("Time to first token", result.first_token_seconds, ".3f", "s"),
        ("Prefill", result.prefill_tokens_per_s, ".1f", "tokens/s"),
        ("Decode", result.decode_tokens_per_s, ".1f", "tokens/s"),
        ("Peak memory", _peak_mb(), "d", "MB"),
    )
    known = [(name, f"{x:{form}} {unit}") for name, x, form, unit in rows if x is not None]
    write(f"\n\n{labelled(known)}\n")


def _print_many(
    generator: "Generator", prompts: "dict[str, Prompt]", options: "Options", batch_size: int
) -> None:
    started, tokens = time.perf_counter(), 0
    results = generator.generate_many(prompts, options, batch_size=batch_size)
    for index, (prompt, result) in enumerate(zip(prompts.values(), results, strict=True)):
        given = {
            key: value for key in ("id", "prompt") if (value := getattr(prompt, key)) is not None
        }
        write(json.dumps({"index": index, **given, **_record(generator, result)}) + "\n")
        tokens += len(result.tokens)
    seconds = time.perf_counter() - started
    notice(f"{tokens} new tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s with prefill.")
