"""From lm-eval's requests to token ids, by the rules of its hf backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.work import Windows, Work
from edgewise_core.generation.sampling import Sampling, Streams
from edgewise_core.harness.visuals import take_pictures
from edgewise_core.scoring.plan import Ids, Request
from edgewise_core.vision.gallery import MAX_PICTURES, Shown, Slot
from edgewise_core.workers.host import Description, Prompt, Text, spell_pictures
from edgewise_core.workers.remote import Runner

_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
# Settings that we do not implement, with the values at which they do nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "use_cache": True}


def texts_of(instance: Any, model: Description, shown: Sequence[Shown] = ()) -> list[Text]:
    """The texts to encode for an instance."""
    context = instance.args[0]
    texts = [context]
    if instance.request_type == "loglikelihood":
        whole = context + instance.args[1]
        if not context.rstrip():
            return [Text(whole, False)]
        # Trailing whitespace belongs to the continuation's first token.
        texts = [context.rstrip(), whole]
    prefix, slots = model.prefix_text, tuple(slot for slot, _ in shown)
    return [Text(text, not (prefix and text.startswith(prefix)), slots) for text in texts]


def chat_of(model: Description) -> ChatTemplate:
    if model.chat is None:
        raise UsageError("The model's files hold no chat template. Drop --apply-chat-template.")
    return model.chat


def prepare(
    task: str, instances: Sequence[Any], runner: Runner, windows: Windows, seed: int
) -> Work:
    model = runner.description
    work = Work(task, instances, _show(task, instances, runner))
    needs = [texts_of(one, model, shown) for one, shown in zip(instances, work.shown, strict=True)]
    distinct = list(dict.fromkeys(text for texts in needs for text in texts))
    ids = dict(zip(distinct, runner.encode(distinct), strict=True))
    streams = Streams()
    for owner, (instance, texts) in enumerate(zip(instances, needs, strict=True)):
        encoded = [ids[text] for text in texts]
        # A cut could take part of a picture, or all of it, and leave a plausible score.
        if work.shown[owner] and len(encoded[-1]) >= windows.request:
            raise EdgewiseError(
                f"In {work.name(owner)}, the pictures and text take {len(encoded[-1])} tokens and "
                f"the window is {windows.request}. Give --no-image-splitting, or export the model "
                "with a longer context."
            )
        if instance.request_type == "loglikelihood":
            _add_pair(work, owner, encoded, model.prefix_id, windows.request)
        elif instance.request_type == "loglikelihood_rolling":
            _add_document(work, owner, encoded[0], model.prefix_id, windows.perplexity)
        else:
            tokens = encoded[0] if len(encoded[0]) else np.array([model.prefix_id], np.int32)
            _add_prompt(work, owner, tokens, windows.request, seed, streams.next(tokens))
    return work


def _show(task: str, instances: Sequence[Any], runner: Runner) -> list[list[Shown]]:
    taken = take_pictures(task, instances)
    distinct = list(dict.fromkeys(picture for pictures in taken for picture in pictures))
    if not distinct:
        return [[]] * len(instances)
    if not runner.description.facts.pictures:
        raise UsageError(f"{task} has pictures, and this model takes text only. Drop the task.")
    if len(distinct) > MAX_PICTURES:
        raise UsageError(f"{task} has over {MAX_PICTURES:,} pictures. Split it, or give --limit.")
    (texts,) = runner.call(spell_pictures, [([picture.size for picture in distinct],)])
    slots = {picture: Slot(number, texts[number]) for number, picture in enumerate(distinct)}
    return [[(slots[picture], picture) for picture in pictures] for pictures in taken]


def _add_pair(work: Work, owner: int, encoded: list[Ids], prefix: int, window: int) -> None:
    if len(encoded) == 1:
        (tokens,) = encoded
        if not len(tokens) or tokens[0] != prefix:
            tokens = np.insert(tokens, 0, prefix)
        scored = len(tokens) - 1
    else:
        context, tokens = encoded
        scored = len(tokens) - len(context)
        if not np.array_equal(tokens[: len(context)], context):
            if scored <= 0:
                raise EdgewiseError(
                    f"In {work.name(owner)}, the answer {work.instances[owner].args[1]!r} merges "
                    "into the prompt's last token, so there is no token to score. Put a space "
                    "between them (target_delimiter)."
                )
            work.straddled += 1
            tokens = np.concatenate([context, tokens[len(context) :]])
        if not len(context):
            tokens = np.insert(tokens, 0, prefix)
    if scored > window:
        raise EdgewiseError(
            f"In {work.name(owner)}, the answer alone has {scored} tokens and the window is "
            f"{window}. Raise --max-length, or export the model with a longer context."
        )
    if scored:  # an empty continuation is certain
        work.truncated += len(tokens) > window + 1
        work.requests.append(Request(tokens[-window - 1 :], scored))
        work.request_owners.append(owner)


def _add_document(work: Work, owner: int, tokens: Ids, prefix: int, window: int) -> None:
    for pair in get_rolling_token_windows(tokens.tolist(), prefix, window, context_len=1):
        context, continuation = make_disjoint_window(pair)
        work.requests.append(Request(np.array(context + continuation, np.int32), len(continuation)))
        work.request_owners.append(owner)


def _add_prompt(work: Work, owner: int, tokens: Ids, window: int, seed: int, stream: int) -> None:
    asked, until, sampling = generation_rules(work.instances[owner].args[1], seed)
    # Where the budget alone would fill the window, the prompt may keep up to half of it.
    budget = asked if asked < window else max(window - len(tokens), window // 2)
    if work.shown[owner]:
        budget = min(asked, window - len(tokens))
    work.truncated += len(tokens) + asked > window
    stream = stream if sampling.temperature else 0
    work.prompts.append(Prompt(tokens[budget - window :], budget, until, sampling, stream))
    work.prompt_owners.append(owner)


def generation_rules(given: Mapping[str, Any], seed: int) -> tuple[int, tuple[str, ...], Sampling]:
    """The budget, stop strings and sampling that a task's generation_kwargs ask for."""
    try:
        rules = dict(normalize_gen_kwargs({k: v for k, v in given.items() if v is not None}, 256))
        chosen = {name: kind(rules.pop(name)) for name, kind in _SAMPLING.items() if name in rules}
    except (TypeError, ValueError) as error:
        raise UsageError(f"A generation setting in {dict(given)} is no number: {error}.") from None
    budget, until, sample = (rules.pop(name) for name in ("max_gen_toks", "until", "do_sample"))
    for name, value in rules.items():
        if name not in _NEUTRAL or _NEUTRAL[name] != value:
            raise UsageError(
                f"The generation setting {name}={value} is not supported. Use until, "
                f"max_gen_toks, do_sample, {', '.join(_SAMPLING)}, or unset it with "
                f"--gen-kwargs {name}=None."
            )
    if sample and not chosen.setdefault("temperature", 1.0):
        raise UsageError("do_sample=True needs a temperature above 0. Add it to --gen-kwargs.")
    return budget, tuple(map(str, until)), Sampling(seed=seed, **chosen) if sample else Sampling()
