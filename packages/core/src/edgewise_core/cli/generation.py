"""The options and the output that the generating commands share. Light, for --help."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.errors import UsageError
from edgewise_core.system.command import F, labelled, notice, pairs_option, stacked, write

if TYPE_CHECKING:
    from edgewise_core.generation.answer import Answer, Options
    from edgewise_core.generation.generator import Generator
    from edgewise_core.generation.prompts import Prompt

TEXT_KEYS = ("text", "tokens", "finish_reason", "prompt_token_count")
PICTURE_KEYS = ("image_token_count", "image_seconds")
TIME_KEYS = (
    *("prefill_tokens_per_s", "decode_tokens_per_s", "first_token_seconds", "seconds"),
    *("load_seconds", "peak_memory_mb"),
)


def generation_options(*, n_predict: int) -> Callable[[F], F]:
    """Add what `take_options` and `take_prompts` read, and `as_json` and `batch_size`."""
    option = click.option
    return stacked(
        [
            option(
                "--prompts-file",
                type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
                help="Run each line (text, JSON or CSV) as a prompt, and print JSON Lines.",
            ),
            option(
                "--n-predict",
                type=click.IntRange(0),
                default=n_predict,
                show_default=True,
                help="The most new tokens.",
            ),
            option("--system", help="The system prompt.  [default: the model's own]"),
            option("--raw", is_flag=True, help="Continue the prompt, with no chat template."),
            pairs_option("--chat-template-args", help="Such as enable_thinking=false."),
            option("--temperature", type=float, help="[default: 0; 1 with --top-p or --top-k]"),
            option("--top-p", type=float, default=1.0, help="Sample within this probability."),
            option("--top-k", type=int, default=0, help="Sample among this many tokens."),
            option("--seed", type=int, default=0, help="The seed for sampling."),
            option("--repetition-penalty", type=float, help="[default: the runtime's own]"),
            option("--stop", multiple=True, help="End before this text. May be repeated."),
            option("--ignore-eos", is_flag=True, help="Go on past the model's end token."),
            option("--json", "as_json", is_flag=True, help="Print one JSON object."),
            option(
                "--batch-size",
                type=click.IntRange(1, 1024),
                default=16,
                show_default=True,
                help="Prompts run at once, where the engine can.",
            ),
        ]
    )


def take_options(values: dict[str, Any]) -> "Options":
    """Remove from a command's `values` those that say how to answer."""
    from edgewise_core.generation.answer import Options
    from edgewise_core.generation.sampling import Sampling

    temperature, top_p, top_k, seed = map(values.pop, ("temperature", "top_p", "top_k", "seed"))
    if temperature is None:
        temperature = float(top_p != 1 or top_k != 0)
    values["sampling"] = Sampling(temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    return Options(**{name: values.pop(name) for name in Options.__dataclass_fields__})


def take_prompts(values: dict[str, Any], prompt: str | None) -> "dict[str, Prompt] | None":
    from edgewise_core.generation.prompts import read_prompts

    file = values.pop("prompts_file")
    if prompt is not None and file:
        raise UsageError("Give either --prompt or --prompts-file.")
    return read_prompts(file) if file else None


def record(answer: "Answer", keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(answer, key) for key in keys}


def write_json(value: Mapping[str, Any]) -> None:
    write(json.dumps(value) + "\n")


def write_many(
    generator: "Generator",
    prompts: "Mapping[str, Prompt]",
    options: "Options",
    batch_size: int,
    more: Callable[[int], Mapping[str, Any]],
) -> None:
    """`more` gives further keys for the line of that index."""
    answers = generator.generate_many(prompts, options, batch_size=batch_size)
    started, tokens = time.perf_counter(), 0
    for index, (prompt, answer) in enumerate(zip(prompts.values(), answers, strict=True)):
        given = {k: value for k in ("id", "prompt") if (value := getattr(prompt, k)) is not None}
        write_json({"index": index, **given, **record(answer, TEXT_KEYS), **more(index)})
        tokens += len(answer.tokens)
    seconds = time.perf_counter() - started
    notice(f"{tokens} new tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s with prefill.")


def timings(answer: "Answer") -> str:
    return labelled(_timings(answer))


def _timings(answer: "Answer") -> Iterator[tuple[str, str]]:
    yield "Load time", f"{answer.load_seconds:.2f} s"
    if answer.image_token_count:
        yield "Pictures", f"{answer.image_seconds:.3f} s for {answer.image_token_count} tokens"
    if speed := answer.prefill_tokens_per_s:
        yield "Time to first token", f"{answer.first_token_seconds:.3f} s"
        yield "Prefill", f"{speed:.1f} tokens/s for {answer.prompt_token_count} tokens"
    if speed := answer.decode_tokens_per_s:
        yield "Decode", f"{speed:.1f} tokens/s for {len(answer.tokens)} tokens"
    yield "Peak memory", f"{answer.peak_memory_mb:.0f} MB"
    if answer.finish_reason == "length":
        yield "Cut short", "by --n-predict or the end of the context"
