"""Prompts for the batcher's benchmark: a seeded task over 1 to 8 sentences, or real questions."""

import json
import random

MODELS = {"t5": "google/flan-t5-small", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
BUDGETS = {"t5": 64, "smol": 48}
_TASKS = [
    "Translate to German: {}",
    "Summarize: {}",
    "{} Is this good news? Answer yes or no.",
    "Write a title for this text: {}",
    "{} What happened next?",
    "Translate to French: {}",
]
_WHO = [
    "The mayor",
    "A young engineer",
    "Our neighbour",
    "The old teacher",
    "A tired nurse",
    "The company",
    "Her brother",
    "One of the farmers",
    "The committee",
    "Nobody",
]
_DID = ["repaired", "sold", "photographed", "complained about", "finally found", "painted"]
_WHAT = [
    "the wooden bridge",
    "a broken radio",
    "three small boats",
    "the last train",
    "an empty house by the river",
    "the school library",
    "a map of the northern coast",
]
_WHEN = ["on Monday", "after the storm", "before anyone woke up", "last winter", "at noon"]


def make_prompts(tokenizer, count, questions=None):
    """`questions` is a JSON Lines file with the key `question`, as gsm8k's test.jsonl is."""
    if questions:
        lines = questions.read_text(encoding="utf-8").splitlines()[:count]
        return _encoded(tokenizer, [json.loads(line)["question"] for line in lines])
    rng = random.Random(count)
    texts = []
    for _ in range(count):
        sentences = (
            " ".join(map(rng.choice, (_WHO, _DID, _WHAT, _WHEN))) + "."
            for _ in range(rng.randint(1, 8))
        )
        texts.append(rng.choice(_TASKS).format(" ".join(sentences)))
    return _encoded(tokenizer, texts)


def _encoded(tokenizer, texts):
    if not tokenizer.chat_template:
        return tokenizer(texts)["input_ids"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
