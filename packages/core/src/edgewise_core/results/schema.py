"""Reading a results file. The classes name what a comparison needs of it; other keys pass."""

import graphlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from edgewise_core.errors import UsageError
from edgewise_core.results.file import FORMAT, KL_EDGES, Results, scores
from edgewise_core.system.files import read_json_object

# The bounds keep out NaN, the infinities, and whole numbers that no float can hold.
Number = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**15)]


class Metric(Struct):
    score: Number
    reference: Number
    difference: Number
    interval: tuple[Number, Number] | None


class Damaged(Struct):
    doc_id: Any
    kl: Amount
    context: str
    tokens: list[tuple[str, Amount]]


class Parted(Struct):
    doc_id: Any
    character: Count
    shared: str
    model: str
    reference: str


class Generation(Struct):
    texts: Count
    identical: Count
    median_parting: Amount | None
    earliest: list[Parted]


class Reference(Struct):
    metrics: dict[str, Metric]
    changed: Count
    positions: Count
    kl: Amount | None
    kl_p99: Amount | None
    kl_max: Amount | None
    top1: Annotated[float, Meta(ge=0, le=1)] | None
    ppl_ratio: Annotated[float, Meta(gt=0, le=1.7e308)] | None
    kl_histogram: list[Count] = field(default_factory=list)
    worst: list[Damaged] = field(default_factory=list)
    generation: Generation | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        figures = (self.kl, self.kl_p99, self.kl_max, self.top1, self.ppl_ratio)
        binned = (len(self.kl_histogram) + 1, sum(self.kl_histogram))
        if self.positions and (None in figures or binned != (len(KL_EDGES), self.positions)):
            raise ValueError("The KL figures do not fit the positions")


class Model(Struct):
    path: str
    size_mb: Amount
    runtime: str
    version: str
    device: str
    settings: dict[str, Any]
    hardware: list[str]
    workers: Count
    threads: Count
    notices: list[str]


class Source(Struct):
    name: str
    hash: str


class Options(Struct):
    apply_chat_template: bool


class Fingerprint(Struct):
    questions: str
    prompts: str
    cuts: str


class Tokens(Struct):
    requested: Count
    run: Count


class Seconds(Struct):
    total: Amount


class Speed(Struct):
    prefill_tokens_per_s: Amount
    decode_tokens_per_s: Amount
    worker_memory_mb: Amount


class Edgewise(Struct):
    model: Model
    options: Options
    window: Count
    perplexity_window: Count
    truncated: dict[str, Count]
    tokens: Tokens
    seconds: Seconds
    speed: Speed
    fingerprints: dict[str, Fingerprint]
    per_document: dict[str, dict[str, list[Any]]]
    reference: dict[str, Reference] = field(default_factory=dict)
    reference_model: Source | msgspec.UnsetType = msgspec.UNSET
    checks: list[str] = field(default_factory=list)
    verdict: str = ""


class Samples(Struct):
    effective: Count


class File(Struct, rename={"shots": "n-shot", "samples": "n-samples"}):
    results: dict[str, dict[str, Number | bool | str | list[Any] | dict[str, Any] | None]]
    shots: dict[str, Any]
    samples: dict[str, Samples]
    higher_is_better: dict[str, dict[str, Any]]
    edgewise: Edgewise
    group_subtasks: dict[str, list[str]] = field(default_factory=dict)


def read(path: Path) -> Results:
    results = read_json_object(path)
    ours = results.get("edgewise")
    if not isinstance(ours, dict) or not isinstance(ours.get("format"), int):
        raise UsageError(f"{path} is not a results file of mnn-eval or et-eval. Name one that is.")
    if ours["format"] != FORMAT:
        raise UsageError(f"{path} has results format {ours['format']}. Upgrade Edgewise.")
    if fault := _fault(results):
        raise UsageError(f"{path} is damaged. {fault}. Restore it, or run the evaluation again.")
    return results


def _fault(results: Results) -> str | None:
    try:
        file = msgspec.convert(results, File)
        graphlib.TopologicalSorter(file.group_subtasks).prepare()
    except (msgspec.ValidationError, UnicodeError) as error:
        return str(error)
    except graphlib.CycleError as error:
        return f"The group {error.args[1][0]} holds itself"
    ours = file.edgewise
    tasks = {*file.samples, *ours.fingerprints, *(file.results.keys() - file.group_subtasks)}
    parts: list[tuple[str, Mapping[str, Any], set[str]]] = [
        ("results", file.results, tasks),
        ("n-shot", file.shots, tasks),
        ("n-samples", file.samples, tasks),
        ("truncated", ours.truncated, tasks),
        ("fingerprints", ours.fingerprints, tasks),
    ]
    if "reference" in results["edgewise"]:
        scored = {name for name in file.results if scores(results, name)}
        parts.append(("reference", ours.reference, tasks | scored))
    for key, part, needed in parts:
        if missing := needed - part.keys():
            return f"`{key}` lacks {min(missing)}"
    return None
