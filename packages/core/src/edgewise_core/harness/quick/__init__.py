"""The data of the task edgewise_quick. A model wrote the questions, their labels and the text.

It shows within seconds whether a model works. It is no benchmark.
"""

import json
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

_FOLDER = Path(__file__).parent
_EXAMPLES = 5


def questions(**_: Any) -> Any:
    lines = (_FOLDER / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    train, test = Dataset.from_list(rows[:_EXAMPLES]), Dataset.from_list(rows[_EXAMPLES:])
    return DatasetDict(train=train, test=test)


def pages(**_: Any) -> Any:
    texts = (_FOLDER / "pages.txt").read_text(encoding="utf-8").split("\n---\n")
    return DatasetDict(test=Dataset.from_dict({"text": [text.strip() for text in texts]}))
