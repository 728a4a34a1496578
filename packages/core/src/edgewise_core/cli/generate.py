"""`edgewise generate`."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from edgewise_core.cli import generation as shared
from edgewise_core.cli.model import model_argument, reference_option, settings_option
from edgewise_core.errors import UsageError
from edgewise_core.system.command import Command, notice, stacked, threads_option, write

if TYPE_CHECKING:
    from edgewise_core.generation.answer import Answer, Options
    from edgewise_core.generation.prompts import Prompt
    from edgewise_core.workers.speaker import RemoteGenerator

_SHORT_FORMS = ("engine", "device", "bits", "tokenizer")
_KEYS = (*shared.TEXT_KEYS, *shared.PICTURE_KEYS, *shared.TIME_KEYS)


@click.command(cls=Command)
@model_argument(required=True)
@click.option("--prompt", help="Without it, standard input is the prompt, or a terminal chats.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="May be repeated.")
@click.option("--no-image-splitting", is_flag=True, help="One tile for each picture.")
@shared.generation_options(n_predict=256)
@reference_option("Show this source model's reply too; alone, the recorded one's.")
@click.option("--max-length", type=click.IntRange(2), help="The context, where no file says it.")
@threads_option
@settings_option
@stacked(click.option(f"--{key}", help=f"Short for --set {key}=...") for key in _SHORT_FORMS)
@click.option("--trust-remote-code", is_flag=True, help="Let ipex-llm run the model's own code.")
def generate(
    model: str,
    prompt: str | None,
    images: tuple[str, ...],
    as_json: bool,
    batch_size: int,
    **values: Any,
) -> None:
    """Answer a prompt, or chat, with MODEL on its own runtime.

    The answer goes to stdout as it comes, and its timings to stderr.
    """
    from edgewise_core.generation.prompts import Prompt
    from edgewise_core.system.text import decode, read_stream

    options, many = shared.take_options(values), shared.take_prompts(values, prompt)
    if many and images:
        raise UsageError('--image goes with --prompt. In a prompts file, give a line "images".')
    if prompt is None and not many and not sys.stdin.isatty():
        piped = read_stream(sys.stdin.buffer, "Standard input", 16, "No context holds so much.")
        prompt = decode(piped, "Standard input").removesuffix("\n")
        if not prompt.strip():
            raise UsageError("There is no prompt. Give --prompt TEXT, or chat on a terminal.")
    if prompt is None and not many and (as_json or options.raw):
        raise UsageError("A chat takes neither --json nor --raw. Give --prompt TEXT.")
    one = Prompt(prompt or "", images=images)
    with contextlib.ExitStack() as stack:
        ours, source = (each and stack.enter_context(each) for each in _open(model, **values))
        assert ours is not None
        loaded = ours.loaded
        about = {"runtime": loaded.runtime, "device": loaded.device, "settings": loaded.settings}
        if source:
            sizes = [picture.size for p in (many or {"": one}).values() for picture in p.images]
            source.spell_pictures_as(ours, sizes)
            penalty = options.repetition_penalty or loaded.repetition_penalty
            options = dataclasses.replace(options, repetition_penalty=penalty)
        if many:
            _many(ours, source, many, options, batch_size, about)
        elif prompt is None:
            _chat(ours, source, one.images, options)
        elif as_json:
            record = shared.record(ours.generate(one, options), _KEYS) | about
            if source:
                record["reference"] = shared.record(source.generate(one, options), _KEYS)
            shared.write_json(record)
        else:
            answer = _show(lambda each: each.generate(one, options, on_text=write), ours, source)
            notice(f"\n{shared.timings(answer)}")


def _open(
    model: str,
    *,
    settings: dict[str, Any],
    reference: str | None,
    max_length: int | None,
    threads: int | None,
    no_image_splitting: bool,
    **short_forms: Any,
) -> "tuple[RemoteGenerator, RemoteGenerator | None]":
    from edgewise_core.backend import Opening
    from edgewise_core.runtimes import open_model
    from edgewise_core.workers.speaker import RemoteGenerator

    settings |= {key: value for key, value in short_forms.items() if value}
    if bits := short_forms["bits"]:
        settings["bits"] = int(bits) if bits.isdecimal() else bits
    if no_image_splitting:
        settings["image_splitting"] = False
    opening = Opening(
        settings=settings,
        scoring=False,
        max_length=max_length,
        reference=reference or None,
        notify=notice,
    )
    ours = RemoteGenerator(open_model(model, opening), threads, notice)
    if reference is None:
        return ours, None
    from edgewise_core.source.backend import source_of

    return ours, RemoteGenerator(source_of(ours.backend, reference), threads, notice)


def _show(say: "Callable[[Any], Answer]", ours: object, source: object | None) -> "Answer":
    """Stream the model's reply, and under it the source's."""
    if source:
        write("Model:\n")
    answer = say(ours)
    write("\n")
    if source:
        write("\nSource:\n")
        say(source)
        write("\n")
    return answer


def _many(
    ours: "RemoteGenerator",
    source: "RemoteGenerator | None",
    prompts: "Mapping[str, Prompt]",
    options: "Options",
    batch_size: int,
    about: Mapping[str, Any],
) -> None:
    theirs = list(source.generate_many(prompts, options)) if source else []

    def more(index: int) -> Mapping[str, Any]:
        if not theirs:
            return about
        return {**about, "reference": shared.record(theirs[index], shared.TEXT_KEYS)}

    shared.write_many(ours, prompts, options, batch_size, more)


def _chat(
    ours: "RemoteGenerator",
    source: "RemoteGenerator | None",
    images: Sequence[Any],
    options: "Options",
) -> None:
    if not ours.loaded.has_chat_template:
        raise UsageError("The model has no chat template. Give --raw and --prompt TEXT.")
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history; Windows has none)

    notice("Type a message. /new starts again, Ctrl-C stops a reply, and Ctrl-D or /exit ends.")
    chat = ours.chat(options)
    while True:
        try:
            text = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            text = "/exit"
        if text == "/exit":
            write("\n")
            return
        if text == "/new":
            chat = ours.chat(options)
        elif text:
            # The source answers the model's conversation, so that both reply to the same thing.
            twin = source and dataclasses.replace(chat, generator=source)
            shown = () if chat.messages else images
            try:
                answer = _show(lambda each: each.say(text, shown, on_text=write), chat, twin)  # noqa: B023
            except KeyboardInterrupt:
                notice("\nStopped.")
            except UsageError as error:
                notice(f"\n{error} Or type /new.")
            else:
                notice(_turn_figures(answer))


def _turn_figures(answer: "Answer") -> str:
    parts = [f"{len(answer.tokens)} tokens"]
    if speed := answer.decode_tokens_per_s:
        parts.append(f"{speed:.1f} a second")
    parts.append(f"{answer.cached_token_count} of the prompt's {answer.prompt_token_count} cached")
    return f"[{', '.join(parts + ['cut short'] * (answer.finish_reason == 'length'))}]"
