"""A task that the user wrote, which stops where lm-eval would score something else in silence."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import jinja2
import lm_eval.utils
from lm_eval.api.task import ConfigurableTask

from edgewise_core.errors import UsageError

Doc = Mapping[str, Any]


class _EmptyFieldError(Exception):
    pass


class _Empty(jinja2.StrictUndefined):
    """A null in a template: it can be tested or given a default, but never printed."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Empty)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(None)

    def __repr__(self) -> str:
        return str(self)


def _marked(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return _Empty(name, exc=_EmptyFieldError) if value is None else value  # type: ignore[arg-type]


@dataclass
class Origin:
    """Where a task's data came from, filled in while it loads."""

    folders: list[Path] = field(default_factory=list)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The file and line of each row, by split, where they are known."""


class UserTask(ConfigurableTask):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], file: Path, origin: Origin) -> None:
        self._file = file
        self.origin = origin
        # These tests compare by identity, so they must be told that _Empty stands for None.
        lm_eval.utils.env.tests["none"] = lambda x: x is None or isinstance(x, _Empty)
        lm_eval.utils.env.tests["defined"] = lambda x: (
            isinstance(x, _Empty) or jinja2.tests.test_defined(x)
        )
        choices = config.get("doc_to_choice")
        if isinstance(choices, list) and not all(isinstance(choice, str) for choice in choices):
            raise UsageError(f"{file}: YAML read doc_to_choice as {choices}. Put each in quotes.")
        super().__init__(config=config)

    def download(self, *arguments: Any, **options: Any) -> None:
        super().download(*arguments, **options)
        key = "test_split" if self.config.test_split else "validation_split"
        if isinstance(self.dataset, dict) and self.config[key] not in self.dataset:
            raise UsageError(
                f"{self._file}: Set test_split to one of the data's splits, "
                f"{', '.join(self.dataset)}. It is {self.config[key]!r} now."
            )

    def doc_to_text(self, doc: Doc, doc_to_text: Any = None) -> Any:
        text = self._field("doc_to_text", super().doc_to_text, doc, doc_to_text)
        return self._as_text(text)

    def doc_to_target(self, doc: Doc, doc_to_target: Any = None) -> Any:
        target = self._field("doc_to_target", super().doc_to_target, doc, doc_to_target)
        if isinstance(target, bool) and self.config.doc_to_choice is not None:
            # As an index, true would pick the second of "True" and "False".
            words = [str(choice).strip().lower() for choice in self.doc_to_choice(doc)]
            true_first = words[:1] in (["true"], ["yes"]) or words[1:2] in (["false"], ["no"])
            return int(target != true_first)
        return self._as_text(target)

    def doc_to_choice(self, doc: Doc, doc_to_choice: Any = None) -> Any:
        choices = self._field("doc_to_choice", super().doc_to_choice, doc, doc_to_choice)
        listed = isinstance(choices, list | tuple) and choices
        if not listed or ("" in choices and self.config.process_results is None):
            raise UsageError(
                f"{self._place(doc)}: doc_to_choice gives {choices!r:.200}. It must be a list, "
                'with no empty choice: "{{[a, b, c]}}" makes one of columns.'
            )
        return [str(choice) if isinstance(choice, int | float) else choice for choice in choices]

    def resolve_field(self, doc: Doc, field: str | None = None) -> Any:
        if not field:
            return None
        if field in doc:  # a description may be absent
            return doc[field]
        return self._field("description or gen_prefix", super().resolve_field, doc, field)

    def doc_to_prefix(self, doc: Doc) -> Any:
        return self.resolve_field(doc, self.config.gen_prefix)

    def construct_requests(self, doc: Doc, ctx: Any, **options: Any) -> Any:
        # lm-eval reads the answer only after the run, and counts one that is no choice as wrong.
        if self.config.process_results is None:
            answer = self.doc_to_text(doc) if self.multiple_input else self.doc_to_target(doc)
            if self.OUTPUT_TYPE == "multiple_choice":
                self._check_answer(doc, answer)
        return super().construct_requests(doc, ctx, **options)

    def _check_answer(self, doc: Doc, answer: Any) -> None:
        choices = self.doc_to_choice(doc)
        for one in answer if isinstance(answer, list) else [answer]:
            if one not in (choices if isinstance(one, str) else range(len(choices))):
                raise UsageError(
                    f"{self._place(doc)}: The answer {one!r:.200} is none of the choices "
                    f"{choices!r:.400}. Give a choice's exact text, or its number from 0 to "
                    f"{len(choices) - 1}."
                )

    def _as_text(self, value: Any) -> Any:
        """A column of numbers is text, unless it can pick a choice."""
        plain = self.config.doc_to_choice is None and self.config.process_results is None
        return str(value) if plain and isinstance(value, int | float) else value

    def _field(self, key: str, get: Callable[..., Any], doc: Doc, source: Any) -> Any:
        source = getattr(self.config, key, None) if source is None else source
        if source is None and self.prompt is None and self.config.process_results is None:
            raise UsageError(f"{self._file} gives no {key}. Add it.")
        template = isinstance(source, str) and source not in self.features
        if template and re.fullmatch(r"[^\W\d]\w*", source):
            # lm-eval would take the misspelt name of a column for the text itself.
            names = [name.strip().lower() for name in doc]
            if difflib.get_close_matches(source.lower(), names, cutoff=0.8):
                raise self._no_column(key, f"there is no column {source!r}", doc)
        try:
            value = get({k: _marked(v, k) for k, v in doc.items()} if template else doc, source)
            if value is None and (isinstance(source, str) or self.config.process_results is None):
                raise _EmptyFieldError(source if isinstance(source, str) else key)
            if isinstance(value, list) and None in value:
                raise _EmptyFieldError(
                    f"{source if isinstance(source, str) else key}[{value.index(None)}]"
                )
        except _EmptyFieldError as empty:
            raise UsageError(
                f"{self._place(doc)}: '{empty}' is empty, and {key} in {self._file} uses it. "
                "Fill it in, delete the row, or test it with {% if ... %} in the template."
            ) from None
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{self._file}: {key} is not a valid template: {error}") from None
        except jinja2.UndefinedError as error:
            raise self._no_column(key, str(error), doc) from None
        except (SyntaxError, ValueError, TypeError, LookupError) as error:
            raise UsageError(
                f"{self._place(doc)}: {key} in {self._file} fails on this row "
                f"({type(error).__name__}: {error}). Correct the row, or {key}."
            ) from error
        return value

    def _no_column(self, key: str, reason: str, doc: Doc) -> UsageError:
        return UsageError(
            f"{self._file}: In {key}, {reason}. The columns of {self._place(doc)} are "
            f"{', '.join(map(repr, doc)):.400}. Spell names as they are there."
        )

    def _place(self, doc: Doc) -> str:
        """The first row with the document's values, which process_docs may have changed."""
        places = self.origin.places
        for split in sorted(places, key=lambda name: name != self.config.test_split):
            rows = self.dataset.get(split) if isinstance(self.dataset, dict) else None
            if isinstance(rows, datasets.Dataset) and len(rows) == len(places[split]):
                shared = [name for name in rows.column_names if name in doc]
                for place, row in zip(places[split], rows.data.to_pylist(), strict=True):
                    if shared and all(row[name] == doc[name] for name in shared):
                        return place
        texts = {name: value for name, value in doc.items() if isinstance(value, str | int)}
        return f"{self.config.task}, the row {texts!r:.200}"
