"""What an app would get from the model's own tokenizer, template and stop tokens."""

from collections.abc import Sequence

import numpy as np

from edgewise_core.chat import ChatTemplate, adds_bos
from edgewise_core.check import jobs
from edgewise_core.check.measure import REPLY_TOKENS, Source, write
from edgewise_core.check.samples import Sample
from edgewise_core.errors import ModelError
from edgewise_core.evaluation.checks import Checks, Finding, other_ids
from edgewise_core.evaluation.work import Instance, Work
from edgewise_core.results.schema import Replies, Said
from edgewise_core.scoring.plan import Query
from edgewise_core.system.text import to_a_word
from edgewise_core.tokenizer import Tokenizer, bos_text_of
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.host import Text
from edgewise_core.workers.remote import RemoteModel

_CONTINUED_TOKENS = 32


def _sent(sample: Sample, chat: ChatTemplate | None, bos_text: str) -> Text:
    """Raises ModelError if the template fails."""
    if not sample.messages:
        return Text(sample.text, adds_bos(sample.text, bos_text))
    if chat is None:  # an app can only send the bare words
        return Text(sample.messages[-1]["content"], True)
    text = sample.prompt().render(chat)
    return Text(text, adds_bos(text, bos_text, chat))


def _work(samples: Sequence[Sample], texts: Sequence[Text], ids: Sequence[Sequence[int]]) -> Work:
    kinds = ("generate_until" if one.messages else "loglikelihood_rolling" for one in samples)
    return Work(
        "the texts",
        [Instance(kind, (text.text,), None) for kind, text in zip(kinds, texts, strict=True)],
        [[]] * len(samples),
        [Query(np.array(tokens, np.int32), len(tokens)) for tokens in ids],
        list(range(len(samples))),
    )


def findings(
    model: RemoteModel, source: Source, samples: Sequence[Sample], system: str | None
) -> list[Finding]:
    """Faults first. Raises ModelError if the two vocabularies are not the same."""
    about, folder = model.description, source.remote.backend.path
    assert source.tokenizer is not None
    checks = Checks(model, source.tokenizer, samples[0].variables, system)
    kept, ours, failure = [], [], None
    for sample in (one for one in samples if about.chat or not one.messages):
        try:
            ours.append(_sent(sample, about.chat, about.prefix_text))
            kept.append(sample)
        except ModelError as error:
            failure = failure or Finding(str(error), True, "template")
    vocab_size = getattr(source.remote.backend, "vocab_size", None)
    checks.refuse_another_vocabulary(vocab_size, [text.text for text in ours])
    shipped = _work(kept, ours, [ids.tolist() for ids in model.encode(ours)])

    def paired_with(tokenizer: Tokenizer) -> list[tuple[Work, Work]]:
        texts = [_sent(sample, tokenizer.chat, bos_text_of(tokenizer)) for sample in kept]
        ids = [tokenizer.encode(text.text, special=text.special) for text in texts]
        return [(shipped, _work(kept, texts, ids))]

    pairs = paired_with(source.tokenizer)
    if any(other_ids(pairs)):  # as in `Reference.run`
        written = paired_with(load_tokenizer(folder, as_written=True))
        pairs = min(pairs, written, key=lambda one: len(list(other_ids(one))))
    found = checks.findings(pairs, chatting=about.chat is not None and source.chats)
    if failure:
        return [failure, *(finding for finding in found if finding.about != "template")]
    return found


def _budget(sample: Sample) -> int:
    return REPLY_TOKENS if sample.messages else _CONTINUED_TOKENS


def _said(text: str, ended: bool) -> Said:
    return Said(text=(text if ended else to_a_word(text.rstrip("\ufffd"))).strip(), cut=not ended)


def models_reply(model: RemoteModel, sample: Sample, window: int) -> Said | None:
    """None if it cannot be asked."""
    about = model.description
    try:
        text = _sent(sample, about.chat, about.prefix_text)
    except ModelError:
        return None
    prompt = model.encode([text])[0].tolist()
    if not 0 < len(prompt) < window:
        return None
    (tokens,) = write(model, [prompt], min(_budget(sample), window - len(prompt)))
    ended = tokens[-1] in about.stop_ids
    return _said(model.call(jobs.decode, [(tokens[: len(tokens) - ended],)])[0], ended)


def beside_the_sources(
    source: Source, answered: Sequence[tuple[Sample, Said]], window: int
) -> list[Replies]:
    tokenizer = source.tokenizer
    assert tokenizer is not None
    encoded = source.encode([sample.prompt() for sample, _ in answered])
    asked = [(*one, ids) for one, (ids, _) in zip(answered, encoded, strict=True)]
    asked = [(sample, said, ids) for sample, said, ids in asked if len(ids) < window]
    budget = max((_budget(sample) for sample, *_ in asked), default=0)
    replies = []
    for (sample, said, ids), tokens in zip(
        asked, source.write([ids for *_, ids in asked], budget), strict=True
    ):
        tokens = tokens[: window - len(ids)]
        ended = tokens[-1] in tokenizer.stop_ids
        theirs = _said(tokenizer.decode(tokens[: len(tokens) - ended], special=True), ended)
        prompt = sample.text or sample.prompt().messages[-1]["content"]
        replies.append(Replies(prompt=prompt, reference=theirs, model=said))
    return replies
