"""A task that the user wrote, which stops where lm-eval would score something else in silence."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import jinja2
from lm_eval.api.task import ConfigurableTask

from edgewise_core.errors import Notify, UsageError
from edgewise_core.harness import task_file
from edgewise_core.harness.answers import Answer, Doc, way_of
from edgewise_core.harness.empty import EmptyFieldError, marked
from edgewise_core.harness.task_file import is_template, variables

# As Python's str.format has it; not TeX's \frac{a}{b} or x^{n}.
_SINGLE_BRACES = re.compile(r"(?<![\w{}^])\{ *(\w+) *\}(?!\})")
_COMPUTES = re.compile(r"\{\{.*(\.index\(|[-+] *\d|\| *int\b)")


@dataclass
class Origin:
    """Where a task's data came from, filled in while it loads."""

    columns: Sequence[str] = ()
    """Those that the task asks for."""
    folders: list[Path] = field(default_factory=list)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The file and line of each row, by split, where they are known."""


class UserTask(ConfigurableTask):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], file: Path, origin: Origin) -> None:
        self._file = file
        self.origin = origin
        self._ways: dict[bool, str] = {}
        task_file.check(config, file)
        super().__init__(config=config)

    def download(self, *arguments: Any, **options: Any) -> None:
        super().download(*arguments, **options)
        key = "test_split" if self.config.test_split else "validation_split"
        if isinstance(self.dataset, dict) and self.config[key] not in self.dataset:
            raise UsageError(
                f"{self._file}: Set test_split to one of the data's splits, "
                f"{', '.join(self.dataset)}. It is {self.config[key]!r} now."
            )

    def check_rows(self, notify: Notify) -> None:
        """Every row, whatever --limit is. lm-eval reads answers only after the run."""
        docs = self._questions
        prompts = {
            repr([self.doc_to_text(doc), self.resolve_field(doc, self.config.description)])
            + repr(self.doc_to_prefix(doc))
            for doc in docs
        }
        if len(prompts) == 1:
            self._check_same_prompt(docs)
        elif self.OUTPUT_TYPE in ("multiple_choice", "generate_until"):
            self._check_blank_questions(docs)
        targets = [self.doc_to_target(doc) for doc in docs]
        for doc in docs if self.config.doc_to_choice is not None and not self._picks else ():
            choices = self.doc_to_choice(doc)
            if self.multiple_input and (pick := self.doc_to_text(doc)) not in range(len(choices)):
                raise UsageError(
                    f"{self._place(doc)}: doc_to_text gives {pick!r:.200}. It picks the right "
                    f"prompt here, so it must be a number from 0 to {len(choices) - 1}."
                )
        if self.config.process_results is None:
            self._check_targets(docs, targets)
        if self._ways.get(False) == "number" and self.config.doc_to_target in self.features:
            numbers = {one for target in targets for one in _listed(target)}
            if 0 not in numbers and len(numbers) > 1:
                notify(f"No answer in {self.config.task} is 0. They are read as counted from 0.")

    def _check_same_prompt(self, docs: Sequence[Doc]) -> None:
        source = self.config.doc_to_text
        meant = source == "" or (is_template(source) and not variables(source))
        if not (
            (meant and self.OUTPUT_TYPE != "generate_until")
            or self.OUTPUT_TYPE == "loglikelihood_rolling"
            or getattr(self, "MULTIMODAL", False)
            or self.multiple_input
            or all(doc == docs[0] for doc in docs)
        ):
            raise UsageError(
                f"{self._file}: doc_to_text gives every row the same prompt, "
                f"{self.doc_to_text(docs[0])!r:.200}. Put the question's column in it, as in "
                f"{{{{{next(iter(docs[0]))}}}}}. If only the answers should differ, write the "
                "prompt as \"{{'text'}}\"."
            )

    def _check_blank_questions(self, docs: Sequence[Doc]) -> None:
        source = self.config.doc_to_text
        if not isinstance(source, str) or "{%" in source or getattr(self, "MULTIMODAL", False):
            return
        used = sorted((variables(source) or {source}) & set(self.features))
        for doc in docs if used else ():
            if all(isinstance(doc[name], str) and not doc[name].strip() for name in used):
                raise UsageError(
                    f"{self._place(doc)}: {used[0]!r} is empty, so this row asks nothing. Fill it "
                    "in, or delete the row."
                )

    def _check_targets(self, docs: Sequence[Doc], targets: Sequence[Any]) -> None:
        metrics = set(self._metric_fn_list)
        several = metrics <= {"exact_match", "bypass"} or any(
            callable(entry["metric"]) for entry in self.config.metric_list or ()
        )
        if self.OUTPUT_TYPE == "multiple_choice":
            several = not metrics & {"f1", "mcc", "brier_score", "acc_mutual_info", "likelihood"}
        elif self.OUTPUT_TYPE != "generate_until" or self._picks:
            several = False
        for doc, target in zip(docs, targets, strict=True):
            listed, cure = isinstance(target, list), None
            if listed != bool(self.multiple_target) or target == []:
                cure = "Give every row one answer, or every row a list of some. To keep a text "
                cure += "in brackets as text, give doc_to_target the bare name of its column."
            elif listed and not several:
                cure = f"{self.OUTPUT_TYPE} with {', '.join(sorted(metrics))} takes one answer."
            elif not self._picks and not all(isinstance(x, str) for x in _listed(target)):
                cure = "It must be text. Pick that out in doc_to_target."
            elif "f1" in metrics and self._picks and len(self.doc_to_choice(doc)) > 2:
                cure = "lm-eval's f1 takes two choices only. Use acc or mcc."
            if cure:
                raise UsageError(
                    f"{self._place(doc)}: The answer {target!r:.200} cannot be scored. {cure}"
                )

    def question(self, doc: Doc, *, example: bool = False) -> Any:
        """Equal for rows that ask the same, whatever their other columns or order of choices."""
        text = self.doc_to_text(doc)
        if self.multiple_input or not str(text).strip():
            text = self.doc_to_target(doc, self.fewshot_cfg.doc_to_target if example else None)
        return text, self.config.doc_to_choice is not None and sorted(self.doc_to_choice(doc))

    def doc_to_text(self, doc: Doc, doc_to_text: Any = None) -> Any:
        text = self._written("doc_to_text", doc, doc_to_text)
        return str(text) if isinstance(text, int | float) and not self._picks_prompt else text

    def doc_to_target(self, doc: Doc, doc_to_target: Any = None) -> Any:
        target = self._written("doc_to_target", doc, doc_to_target)
        if self._picks:
            choices, way = self.doc_to_choice(doc), self._way(example=doc_to_target is not None)
            picked = [Answer(one, choices, doc).readings()[way] for one in _listed(target)]
            if isinstance(target, list):
                return picked
            # lm-eval's hash of a target tells text from a number.
            as_text = way == "text" and self.OUTPUT_TYPE == "multiple_choice"
            return choices[picked[0]] if as_text and isinstance(target, str) else picked[0]
        if self.config.doc_to_choice is not None:
            # As an index, true would pick the second of "True" and "False".
            truth = isinstance(target, bool) and Answer(target, self.doc_to_choice(doc), doc)
            return truth.readings().get("text", target) if truth else target
        if self.config.process_results is not None:
            return target
        texts = [str(one) if isinstance(one, int | float) else one for one in _listed(target)]
        return texts if isinstance(target, list) else texts[0]

    def _written(self, key: str, doc: Doc, source: Any = None) -> Any:
        """What lm-eval makes of a field."""
        return self._field(key, getattr(super(), key), doc, source)

    @functools.cached_property
    def _picks(self) -> bool:
        """Whether the target picks one of the choices."""
        return (
            self.config.doc_to_choice is not None
            and self.config.process_results is None
            and self.OUTPUT_TYPE in ("multiple_choice", "generate_until")
            and not self._picks_prompt
        )

    @functools.cached_property
    def _picks_prompt(self) -> bool:
        """As in Winogrande. lm-eval takes any number for such a pick, even the question 1984."""
        return self.config.doc_to_choice is not None and all(
            type(number := self._written("doc_to_text", doc)) is int
            and 0 <= number < len(self.doc_to_choice(doc))
            and isinstance(self._written("doc_to_target", doc), str)
            for doc in self._questions[:1]
        )

    @functools.cached_property
    def _questions(self) -> list[Doc]:
        return list(self.task_docs)

    def _way(self, *, example: bool) -> str:
        if example not in self._ways:
            source = self.fewshot_cfg.doc_to_target if example else self.config.doc_to_target
            answers = [
                Answer(value, self.doc_to_choice(doc), doc)
                for doc in (self.sampler.fewshot_docs() if example else self._questions)
                for value in _listed(self._written("doc_to_target", doc, source))
            ]
            numbers = _computes(source) and all(
                type(one.value) is int and "number" in one.readings() for one in answers
            )
            self._ways[example] = "number" if numbers else way_of(answers, self._place)
        return self._ways[example]

    def doc_to_choice(self, doc: Doc, doc_to_choice: Any = None) -> Any:
        choices = self._written("doc_to_choice", doc, doc_to_choice)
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
        # A prefix such as "Answer" must not put the answer's column into the prompt.
        if field in doc and field != self.config.doc_to_target:
            return doc[field]  # a description may be absent
        if not is_template(field):
            return field
        return self._field("description or gen_prefix", super().resolve_field, doc, field)

    def doc_to_prefix(self, doc: Doc) -> Any:
        return self.resolve_field(doc, self.config.gen_prefix)

    def _field(self, key: str, get: Callable[..., Any], doc: Doc, source: Any) -> Any:
        source = getattr(self.config, key, None) if source is None else source
        if source is None and self.prompt is None and self.config.process_results is None:
            raise UsageError(f"{self._file} gives no {key}. Add it.")
        template = isinstance(source, str) and source not in self.features
        if template:
            self._check_template(key, source, doc)
        try:
            value = get({k: marked(v, k) for k, v in doc.items()} if template else doc, source)
            if value is None and (isinstance(source, str) or self.config.process_results is None):
                raise EmptyFieldError(source if isinstance(source, str) else key)
            if isinstance(value, list) and None in value:
                raise EmptyFieldError(
                    f"{source if isinstance(source, str) else key}[{value.index(None)}]"
                )
        except EmptyFieldError as empty:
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

    def _check_template(self, key: str, source: str, doc: Doc) -> None:
        for name in _SINGLE_BRACES.findall(source) if "{% raw" not in source else ():
            if name in doc and key != "doc_to_choice":
                raise UsageError(
                    f"{self._file}: In {key}, {{{name}}} would be printed as it is. "
                    f"Write {{{{{name}}}}}."
                )
        if is_template(source) or not source:
            return
        # lm-eval would take the misspelt name of a column for the text itself.
        if key == "doc_to_target":
            choices = self.doc_to_choice(doc) if self.config.doc_to_choice is not None else []
            meant = source.isdigit() or source in choices
        else:
            meant = not re.fullmatch(r"[^\W\d]\w*", source)
        if not meant:
            raise self._no_column(key, f"there is no column {source!r}", doc)

    def _no_column(self, key: str, reason: str, doc: Doc) -> UsageError:
        return UsageError(
            f"{self._file}: In {key}, {reason}. The columns of {self._place(doc)} are "
            f"{', '.join(map(repr, doc)):.400}. Spell names as they are there, and write a "
            "fixed text as \"{{'text'}}\"."
        )

    def _place(self, doc: Doc) -> str:
        """The first row with the document's values, which process_docs may have changed."""
        places = self.origin.places
        for split in sorted(places, key=lambda name: name != self.config.test_split):
            rows = self.dataset.get(split) if isinstance(self.dataset, dict) else None
            if isinstance(rows, datasets.Dataset) and len(rows) == len(places[split]):
                shared = [name for name in rows.column_names if name in doc]
                for place, row in zip(places[split], rows, strict=True):
                    if shared and all(row[name] == doc[name] for name in shared):
                        return place
        texts = {name: value for name, value in doc.items() if isinstance(value, str | int)}
        return f"{self.config.task}, the row {texts!r:.200}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _computes(source: Any) -> bool:
    """Whether a number from here is meant as one, which a bare column's may not be."""
    return not isinstance(source, str) or bool(_COMPUTES.search(source))
