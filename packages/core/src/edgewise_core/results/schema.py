"""The results file, as it is written and read. docs/results.md describes each key.

A key whose value is its default is left out of the file. Format 2 added the keys that are marked.
"""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, field

FORMAT = 2
KL_EDGES = np.logspace(-8, 2, 41)
"""The bins of `kl_histogram`. Values beyond them count in the first and the last."""

# The bounds keep out NaN, the infinities, and whole numbers that no float can hold.
Number = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**15)]


class Metric(Struct, kw_only=True, omit_defaults=True):
    score: Number
    reference: Number
    difference: Number
    interval: tuple[Number, Number] | None
    questions: Count
    to_wrong: Count | None = None
    to_right: Count | None = None


class Damaged(Struct, kw_only=True):
    doc_id: Any
    kl: Amount
    context: str
    tokens: list[tuple[str, Amount]]


class Parted(Struct, kw_only=True):
    doc_id: Any
    character: Count
    shared: str
    model: str
    reference: str


class Generation(Struct, kw_only=True):
    texts: Count
    identical: Count
    median_parting: Amount | None
    earliest: list[Parted]
    source_unfinished: Count = 0  # 2


class Collapsed(Struct, kw_only=True):
    count: Count
    texts: Count
    kl: Amount | None
    kl_of_rest: Amount | None


class Comparison(Struct, kw_only=True, omit_defaults=True):
    """A task or group against the source."""

    metrics: dict[str, Metric]
    flipped: Count
    changed: Count
    positions: Count
    kl: Amount | None
    kl_interval: tuple[Amount, Amount] | UnsetType | None = UNSET  # 2
    kl_p99: Amount | None
    kl_max: Amount | None
    top1: Annotated[float, Meta(ge=0, le=1)] | None
    ppl_ratio: Annotated[float, Meta(gt=0, le=1.7e308)] | None
    kl_histogram: Sequence[Count] = ()
    collapsed: Collapsed | None = None  # 2
    worst: Sequence[Damaged] = ()
    generation: Generation | None = None

    def __post_init__(self) -> None:
        figures = (self.kl, self.kl_p99, self.kl_max, self.top1, self.ppl_ratio)
        binned = (len(self.kl_histogram) + 1, sum(self.kl_histogram))
        if self.positions and (None in figures or binned != (len(KL_EDGES), self.positions)):
            raise ValueError("The KL figures do not fit the positions")


class Ran(Struct, kw_only=True, omit_defaults=True):
    """A model, and how it really ran: `RemoteModel.summary`."""

    name: str | None = None
    path: str
    hash: str
    size_mb: Amount
    runtime: str
    version: str
    device: str
    settings: Mapping[str, Any]
    processor: str = ""  # 2
    hardware: list[str]
    workers: Count
    threads: Count
    sharing: str
    batch: Count = 0  # 2
    notices: list[str]

    @property
    def megabytes(self) -> float:
        """In millions of bytes, as the exporters and --max-mb count. `size_mb` is in 2**20."""
        return self.size_mb * 2**20 / 1e6

    @property
    def known_settings(self) -> dict[str, Any]:
        """Those to show. A runtime gives null for one that it cannot tell."""
        return {key: value for key, value in self.settings.items() if value is not None}


class Asked(Struct, kw_only=True):
    limit: Any = None
    seed: Any = None
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    apply_chat_template: bool = False
    system_instruction: str | None = None
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)  # 2
    chat_date: str | None = None  # 2
    think_end_token: str | None = None  # 2


class Fingerprint(Struct, kw_only=True):
    questions: str
    prompts: str
    cuts: str


class Tokens(Struct, kw_only=True):
    requested: Count
    run: Count


class Pictures(Struct, kw_only=True):
    requested: Count
    encoded: Count


class Seconds(Struct, kw_only=True, omit_defaults=True):
    load: Amount | None = None
    score: Amount | None = None
    source: Amount | None = None  # 2
    total: Amount


class Speed(Struct, kw_only=True):
    prefill_tokens_per_s: Amount
    decode_tokens_per_s: Amount
    worker_memory_mb: Amount


class Blame(Struct, kw_only=True):
    name: str
    kl: Number


class Cause(Struct, kw_only=True):
    kind: str
    text: str


class Step(Struct, kw_only=True):
    text: str
    command: str | None = None


class Said(Struct, kw_only=True, omit_defaults=True):
    text: str
    cut: bool = False
    """It had not ended when its budget of tokens did."""


class Replies(Struct, kw_only=True):
    prompt: str
    reference: Said
    model: Said


class Span(Struct, kw_only=True):
    """The tokens at positions from `start` up to `stop`."""

    start: Count
    stop: Count
    kl: Amount
    tokens: Count


class Parts(Struct, kw_only=True):
    """Three distances on the same tokens, by way of the source with the file's weights."""

    weights: Amount
    activations: Amount
    residue: Amount
    measured: Amount
    tokens: Count


Grade = Literal["faithful", "close", "damaged", "broken"]


class Check(Struct, kw_only=True, omit_defaults=True):
    grade: Grade
    kl: Amount
    kl_interval: tuple[Amount, Amount] | None
    tokens: Count
    blame: Sequence[Blame] = ()
    passed: bool | None = None
    max_kl: Amount | None = None
    settled: bool | None = None
    texts: Count | None = None
    chats: str | None = None
    fingerprint: str | None = None
    per_text: Sequence[tuple[Amount, Count]] = ()
    top1: Annotated[float, Meta(ge=0, le=1)] | None = None
    ppl_ratio: Annotated[float, Meta(gt=0, le=1.7e308)] | None = None
    by_kind: dict[str, Amount] = field(default_factory=dict)
    by_position: Sequence[Span] = ()
    replies: Sequence[Replies] = ()
    parts: Parts | None = None
    causes: Sequence[Cause] = ()
    next: Sequence[Step] = ()
    notes: Sequence[str] = ()
    date: str | None = None


class Timing(Struct, kw_only=True):
    prompt_tokens: Count
    threads: Count
    first_token_seconds: Amount
    prefill_tokens_per_s: Amount
    decode_tokens_per_s: Amount
    peak_memory_mb: Amount
    spread: dict[str, tuple[Amount, Amount]] = field(default_factory=dict)
    """Of each of the four medians above."""
    new_tokens: Count | None = None
    repeats: Count | None = None
    loop: str | None = None
    load_seconds: Amount | None = None
    cold: bool = False
    memory_before_load_mb: Amount | None = None
    processors: Count | None = None
    other_load: Amount | None = None
    busy: bool = False


class About(Struct, kw_only=True, omit_defaults=True):
    """The key `edgewise`. A run without tasks needs only `model`."""

    model: Ran
    options: Asked = field(default_factory=Asked)
    window: Count | None = None
    perplexity_window: Count | None = None
    truncated: dict[str, Count] = field(default_factory=dict)
    straddled: dict[str, Count] = field(default_factory=dict)
    unfinished: dict[str, Count] = field(default_factory=dict)  # 2
    tokens: Tokens | None = None
    pictures: Pictures | None = None
    units: Count | None = None
    resumed_units: Count | None = None
    seconds: Seconds | None = None
    speed: Speed | None = None
    peak_memory_mb: Amount | None = None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    per_document: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    reference: dict[str, Comparison] = field(default_factory=dict)
    reference_model: Ran | None = None
    checks: Sequence[str] = ()
    faults: Sequence[str] = ()  # 2
    verdict: str = ""
    check: Check | None = None  # 2
    bench: Sequence[Timing] = ()  # 2
    bench_model: Ran | None = None
    """Where `bench` ran, once `compare` has joined it to another file."""


class Counts(Struct, kw_only=True):
    original: Count
    effective: Count


class Results(Struct, kw_only=True, rename={"shots": "n-shot", "counts": "n-samples"}):
    """lm-eval's own keys, and ours."""

    results: dict[str, dict[str, Number | bool | str | list[Any] | dict[str, Any] | None]] = field(
        default_factory=dict
    )
    groups: dict[str, Any] | UnsetType = UNSET
    group_subtasks: dict[str, list[str]] = field(default_factory=dict)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    shots: dict[str, Any] = field(default_factory=dict)
    higher_is_better: dict[str, dict[str, Any]] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)
    """Its keys are the tasks, without the groups."""
    samples: dict[str, Any] | UnsetType = UNSET
    edgewise: About

    def metrics(self, name: str) -> dict[str, Any]:
        """A task's or group's values by "metric,filter", without their standard errors."""
        values = self.results[name]
        return {key: values[key] for key in values if "," in key and "_stderr," not in key}

    def scores(self, name: str) -> dict[str, float]:
        """Those of `metrics` that are finite numbers."""
        return {k: v for k, v in self.metrics(name).items() if isinstance(v, int | float)}

    def members(self, name: str) -> list[str]:
        """The tasks under a group; a task is its own only member."""
        children = self.group_subtasks.get(name)
        return [leaf for child in children for leaf in self.members(child)] if children else [name]

    def rises(self, name: str, key: str) -> bool | None:
        """Whether a higher score is better. None if the task does not say."""
        metric = key.partition(",")[0]
        said = [self.higher_is_better.get(task, {}).get(metric) for task in self.members(name)]
        known = {direction for direction in said if isinstance(direction, bool)}
        return known.pop() if len(known) == 1 else None

    def headline(self) -> list[str]:
        """The groups that have scores of their own, and the tasks that no such group covers."""
        scored = [name for name in self.results if self.metrics(name)]
        leaves = {name: set(self.members(name)) for name in scored}
        covered = {
            name
            for name in scored
            for group in scored
            if group != name and group not in leaves[group] and leaves[name] <= leaves[group]
            if leaves[name] != leaves[group] or name in leaves[name]
        }
        return [name for name in scored if name not in covered]


def as_json(results: Results) -> dict[str, Any]:
    """What the file holds, and what `evaluate` returns."""
    whole: dict[str, Any] = plain(results)
    return whole | {"edgewise": {"format": FORMAT, **whole["edgewise"]}}


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it."""
    if isinstance(value, Struct):
        value = msgspec.to_builtins(value, enc_hook=plain)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if inspect.isfunction(value):  # as lm-eval records the others; its name holds an address
        with contextlib.suppress(OSError):
            return inspect.getsource(value)
    if isinstance(value, bool | None):
        return value
    # msgspec takes no subclass of these, such as a recorded source's name.
    return int(value) if isinstance(value, int) else str(value)


def metric_name(key: str) -> str:
    metric, _, filter_name = key.partition(",")
    return metric if filter_name == "none" else f"{metric} ({filter_name})"
