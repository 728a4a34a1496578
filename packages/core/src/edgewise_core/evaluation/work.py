"""From lm-eval's requests to token ids and back, by the rules of its hf backend."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.runner import Runner
from edgewise_core.evaluation.session import Description, Prompt, Text, spell_pictures
from edgewise_core.evaluation.visuals import take_pictures
from edgewise_core.planning import Ids, Request
from edgewise_core.sampling import Sampling, Streams
from edgewise_core.vision import MAX_PICTURES, Shown, Slot

_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
# Settings that we do not implement, with the values at which they do nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "use_cache": True}


@dataclass(frozen=True)
class Windows:
    """The most tokens that the model is fed at once."""

    request: int
    perplexity: int

    @classmethod
    def choose(cls, asked: int | None, context_length: int | None) -> "Windows":
        if context_length and asked == context_length + 1:
            asked = context_length  # ExecuTorch exports for a length of N hold N - 1 tokens
        if asked and context_length and asked > context_length:
            raise UsageError(
                f"--max-length is {asked}, but the model's context is {context_length}. "
                "Lower it, or leave it out."
            )
        known = asked or context_length
        return cls(known or 32_768, known or 2_048)


@dataclass
class Outcome:
    rows: np.ndarray
    """A `session.ROW` for each scored token of each request in turn."""
    texts: list[str]


@dataclass
class Work:
    """One task's instances, as requests to score and prompts to continue."""

    task: str
    instances: Sequence[Any]
    shown: Sequence[Sequence[Shown]]
    """Each instance's pictures."""
    requests: list[Request] = field(default_factory=list)
    request_owners: list[int] = field(default_factory=list)
    """The index of each request's instance."""
    prompts: list[Prompt] = field(default_factory=list)
    prompt_owners: list[int] = field(default_factory=list)
    truncated: int = 0
    straddled: int = 0
    """Requests in which one token spans the end of the context and the start of the answer."""

    def name(self, owner: int) -> str:
        instance = self.instances[owner]
        text = instance.args[0]
        place = "request" if instance.doc_id is None else f"{self.task}, question {instance.doc_id}"
        return f"{place} ({'...' * (len(text) > 60)}{text[-60:]!r})"

    def cuts(self) -> str:
        """A hash of where the window cut the text; the same for any window that cuts nothing."""
        windows = Counter(self.request_owners)
        split = any(count > 1 for count in windows.values())
        lengths = [len(request.tokens) for request in self.requests]
        lengths += [n for prompt in self.prompts for n in (len(prompt.tokens), prompt.budget)]
        return f"{zlib.crc32(repr(lengths).encode()):08x}" if self.truncated or split else "none"

    def offsets(self) -> list[int]:
        """Where each request's rows start among all of the task's, and where the last ends."""
        return [0, *np.cumsum([request.scored for request in self.requests], dtype=int).tolist()]

    def warnings(self, windows: Windows) -> list[str]:
        of = f"of {len(self.instances)} requests"
        cut = (
            f"{self.task}: {self.truncated} {of} do not fit the window of {windows.request} "
            "tokens, and are cut."
        )
        straddled = (
            f"{self.task}: in {self.straddled} {of} a token spans the end of the prompt and the "
            "start of the answer. As in lm-eval, that token is not scored."
        )
        return [cut] * bool(self.truncated) + [straddled] * bool(self.straddled)

    def answers(self, outcome: Outcome) -> list[Any]:
        """What lm-eval expects for each instance."""
        totals = [0.0] * len(self.instances)
        greedy = [True] * len(self.instances)
        logprobs, best = outcome.rows["logprob"], outcome.rows["best"]
        for request, owner, start in zip(
            self.requests, self.request_owners, self.offsets(), strict=False
        ):
            span = slice(start, start + request.scored)
            totals[owner] += float(logprobs[span].sum())
            greedy[owner] &= bool((best[span] == request.tokens[-request.scored :]).all())
        answers: list[Any] = [
            (total, flag) if instance.request_type == "loglikelihood" else total
            for instance, total, flag in zip(self.instances, totals, greedy, strict=True)
        ]
        for owner, text in zip(self.prompt_owners, outcome.texts, strict=True):
            answers[owner] = text
        return answers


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
