"""From lm-eval's requests to token ids, by the rules of its hf backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgewise_core.chat import ChatTemplate, adds_bos
from edgewise_core.errors import EdgewiseError, UsageError, reason
from edgewise_core.evaluation.work import Instance, Windows, Work
from edgewise_core.generation.sampling import Sampling, Streams
from edgewise_core.harness.visuals import take_pictures
from edgewise_core.scoring.plan import Ids, Query
from edgewise_core.tokenizer import Tokenizer, bos_text_of
from edgewise_core.vision.gallery import MAX_PICTURES, Shown, Slot, encode_shown
from edgewise_core.workers.host import Description, Text, spell_pictures
from edgewise_core.workers.remote import RemoteModel
from edgewise_core.workers.writing import Completion

CHAT_DATE = "2024-07-26"
"""What templates take for today, so that a run repeats tomorrow. Llama 3's own default."""
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
# Settings that we do not implement, with the values at which they do nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "use_cache": True}


@dataclass(frozen=True)
class Rules:
    """What decides an instance's ids and its answer, besides the tokenizer."""

    windows: Windows
    seed: int = 1234
    chat: ChatTemplate | None = None
    """The template that made the prompts."""
    think_end: str | None = None


def texts_of(
    instance: Instance, bos_text: str, chat: ChatTemplate | None, shown: Sequence[Shown] = ()
) -> list[Text]:
    """The texts to encode for an instance, the whole one last."""
    context = instance.args[0]
    texts = [context]
    if instance.request_type == "loglikelihood":
        whole = context + instance.args[1]
        if not context.rstrip():
            return [Text(whole, False)]
        # Trailing whitespace belongs to the continuation's first token.
        texts = [context.rstrip(), whole]
    elif instance.request_type == "loglikelihood_rolling":
        chat = None  # lm-eval leaves documents as they are
    slots = tuple(slot for slot, _ in shown)
    return [Text(text, adds_bos(text, bos_text, chat), slots) for text in texts]


def chat_of(model: Description, variables: Mapping[str, Any]) -> ChatTemplate:
    if model.chat is None:
        raise UsageError("The model's files hold no chat template. Drop --apply-chat-template.")
    return model.chat.given(variables, CHAT_DATE)


def prepare(
    task: str,
    instances: Sequence[Instance],
    model: RemoteModel,
    rules: Rules,
    source: Tokenizer | None = None,
) -> Work:
    """With the model's own tokenizer, or else with `source`."""
    work = Work(task, instances, _show(task, instances, model))
    # What stands for an empty context is lm-eval's choice and no part of either's files.
    windows, prefix = rules.windows, model.description.prefix_id
    bos_text = bos_text_of(source) if source else model.description.prefix_text
    needs = [
        texts_of(one, bos_text, rules.chat, shown)
        for one, shown in zip(instances, work.shown, strict=True)
    ]
    distinct = list(dict.fromkeys(text for texts in needs for text in texts))
    if source:
        ids = {text: np.array(encode_shown(source, *text), np.int32) for text in distinct}
    else:
        ids = dict(zip(distinct, model.encode(distinct), strict=True))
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
            _add_pair(work, owner, encoded, prefix, windows.request)
        elif instance.request_type == "loglikelihood_rolling":
            _add_document(work, owner, encoded[0], prefix, windows.perplexity)
        else:
            tokens = encoded[0] if len(encoded[0]) else np.array([prefix], np.int32)
            _add_completion(work, owner, tokens, rules, streams.next(tokens))
    return work


def _show(task: str, instances: Sequence[Instance], model: RemoteModel) -> list[list[Shown]]:
    taken = take_pictures(task, instances)
    distinct = list(dict.fromkeys(picture for pictures in taken for picture in pictures))
    if not distinct:
        return [[]] * len(instances)
    if not model.description.facts.pictures:
        raise UsageError(f"{task} has pictures, and this model takes text only. Drop the task.")
    if len(distinct) > MAX_PICTURES:
        raise UsageError(f"{task} has over {MAX_PICTURES:,} pictures. Split it, or give --limit.")
    (texts,) = model.call(spell_pictures, [([picture.size for picture in distinct],)])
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
        work.queries.append(Query(tokens[-window - 1 :], scored))
        work.query_owners.append(owner)


def _add_document(work: Work, owner: int, tokens: Ids, prefix: int, window: int) -> None:
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    for pair in get_rolling_token_windows(tokens.tolist(), prefix, window, context_len=1):
        context, continuation = make_disjoint_window(pair)
        work.queries.append(Query(np.array(context + continuation, np.int32), len(continuation)))
        work.query_owners.append(owner)


def _add_completion(work: Work, owner: int, tokens: Ids, rules: Rules, stream: int) -> None:
    window = rules.windows.request
    asked, until, sampling = generation_rules(work.instances[owner].args[1], rules.seed)
    # Where the budget alone would fill the window, the prompt may keep up to half of it.
    budget = asked if asked < window else max(window - len(tokens), window // 2)
    if work.shown[owner]:
        budget = min(asked, window - len(tokens))
    work.truncated += len(tokens) + asked > window
    stream = stream if sampling.temperature else 0
    kept = tokens[budget - window :]
    work.completions.append(Completion(kept, budget, until, sampling, stream, rules.think_end))
    work.completion_owners.append(owner)


def generation_rules(given: Mapping[str, Any], seed: int) -> tuple[int, tuple[str, ...], Sampling]:
    """The budget, stop strings and sampling that a task's generation_kwargs ask for."""
    from lm_eval.models.utils import normalize_gen_kwargs

    try:
        rules = dict(normalize_gen_kwargs({k: v for k, v in given.items() if v is not None}, 256))
        chosen = {name: kind(rules.pop(name)) for name, kind in _SAMPLING.items() if name in rules}
    except (TypeError, ValueError) as error:
        message = f"A generation setting in {dict(given)} is no number: {reason(error)}."
        raise UsageError(message) from None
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
