"""What can be found wrong within seconds, by setting the shipped files against the source's."""

from collections.abc import Sequence
from itertools import zip_longest
from os.path import commonprefix

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import ModelError
from edgewise_core.evaluation.requests import texts_of
from edgewise_core.evaluation.work import Work
from edgewise_core.tokenizer import Tokenizer
from edgewise_core.workers.host import Text
from edgewise_core.workers.remote import Runner

_TEXTS, _CHARACTERS = 200, 2000
_CONVERSATION = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Good day."},
    {"role": "user", "content": "What is AI?"},
]


def check_against_source(
    runner: Runner, works: Sequence[Work], source: Tokenizer, vocab_size: int | None
) -> list[str]:
    """Raise if the two models cannot be compared; return what else differs."""
    model = runner.description
    if vocab_size not in (None, model.facts.vocab_size):
        raise ModelError(
            f"The model's vocabulary has {model.facts.vocab_size:,} tokens and the reference's "
            f"has {vocab_size:,}. Give --reference the model that was exported."
        )

    def spell(ids: Sequence[int | None]) -> str:
        known = [token for token in ids if token is not None]
        return ", ".join(f"{n} {source.decode([n], special=True)!r}" for n in known) or "nothing"

    findings = _check_ids(runner, works, source)
    bare, wrapped = (ids.tolist() for ids in runner.encode([Text("a", False), Text("a", True)]))
    added = [token for token in wrapped if token not in bare]
    expected = [t for t in source.encode("a") if t not in source.encode("a", special=False)]
    if added != expected:
        findings.append(
            f"BOS differs: the shipped tokenizer adds {spell(added)} to a text, and the "
            f"source's adds {spell(expected)}."
        )
    elif None not in (model.bos_id, source.bos_id) and model.bos_id != source.bos_id:
        findings.append(
            f"BOS differs: it is {spell([model.bos_id])}, and {spell([source.bos_id])} in the "
            "source."
        )
    if source.eos_id is not None and source.eos_id not in model.stop_ids:
        findings.append(
            f"EOS differs: generation stops at {spell(model.stop_ids)}, but the source ends its "
            f"answers with {spell([source.eos_id])}."
        )
    ours, theirs = _render(model.chat), _render(source.chat)
    if ours != theirs:
        at = max(0, len(commonprefix([ours, theirs])) - 20)
        findings.append(
            f"The chat template differs: it gives {ours[at : at + 60]!r} where the source's "
            f"gives {theirs[at : at + 60]!r}."
        )
    return findings


def _check_ids(runner: Runner, works: Sequence[Work], source: Tokenizer) -> list[str]:
    instances = [instance for work in works for instance in work.instances]
    spread = instances[:: max(1, len(instances) // _TEXTS)]
    texts = [texts_of(one, runner.description)[-1].text[-_CHARACTERS:] for one in spread]
    shipped = [ids.tolist() for ids in runner.encode([Text(text, False) for text in texts])]
    differences, garbled = [], []
    for text, ours in zip(texts, shipped, strict=True):
        theirs = source.encode(text, special=False)
        if ours == theirs:
            continue
        at, (mine, other) = next(
            (index, pair)
            for index, pair in enumerate(zip_longest(ours, theirs))
            if len({*pair}) > 1
        )
        around = source.decode(theirs[max(0, at - 3) : at + 3], special=True)
        differences.append(f"At {around!r} it gives id {mine} where the source's gives {other}.")
        mean = ("".join(source.decode(ids, special=True).split()) for ids in (ours, theirs))
        if len(set(mean)) > 1:
            garbled.append(differences[-1])
    if len(garbled) > len(texts) / 2:
        raise ModelError(
            f"The shipped tokenizer is not the source's: its ids mean other text. {garbled[0]} "
            "Ship the source's tokenizer, or give --reference the model that was exported."
        )
    if not differences:
        return []
    return [
        f"The shipped tokenizer splits {len(differences)} of {len(texts)} sampled texts otherwise "
        f"than the source's. {differences[0]} Both models get the shipped ids, so the comparison "
        "leaves out the harm of this."
    ]


def _render(chat: ChatTemplate | None) -> str:
    try:
        return "(no template)" if chat is None else chat.render(_CONVERSATION)
    except ModelError as error:
        return f"({error})"
