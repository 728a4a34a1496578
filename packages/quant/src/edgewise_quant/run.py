"""Calibrated quantisation, step by step. Each step is kept on disk, so that a run can go on."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors.torch
import torch
import transformers

from edgewise_core.check.samples import Sample
from edgewise_core.engine import Facts, check_tokens
from edgewise_core.errors import EdgewiseError, ModelError, Notify, QualityError, UsageError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import cache_folder, content_hash, read_json_object, staged
from edgewise_core.system.progress import progress
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_quant import calibration, gpu, gradients, saving
from edgewise_quant.budget import Budget
from edgewise_quant.grid import Grid
from edgewise_quant.network import Network, torch_settings
from edgewise_quant.rounding import Rounder
from edgewise_quant.sampler import sampler
from edgewise_quant.stored import Quantised, store
from edgewise_quant.survey import survey
from edgewise_quant.target import BRIDGE, TABLE, Matrix, Target
from edgewise_quant.transform import RECORD_FORMAT, Transform, can_rotate

_KEPT_SECONDS = 7 * 24 * 3600


class Recipe(NamedTuple):
    rows: int
    length: int
    probe: tuple[int, int]
    """The rows and the length that choose the transform and the bits."""
    refit: bool


RECIPES = {"quick": Recipe(32, 64, (8, 48), False), "full": Recipe(64, 128, (16, 64), True)}


class Job(NamedTuple):
    checkpoint: Checkpoint
    target: Target
    level: str
    max_mb: float | None
    samples: Sequence[Sample]
    threads: int
    notify: Notify


@contextlib.contextmanager
def quantising(job: Job, scratch: Path) -> Iterator[Quantised]:
    """The result's files last until the block ends. A `full` run keeps them in the cache, where
    they also outlast an interruption."""
    with contextlib.ExitStack() as stack:
        with torch_settings(), gpu.guarded():
            run = _Run(job)
            if job.level == "full":
                work = stack.enter_context(_resumable(run.key(), job.notify))
            else:
                work = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            quantised = run.finish(work)
            del run
        yield quantised


class _Run:
    """Making one checks all that can be checked before the long work."""

    def __init__(self, job: Job) -> None:
        self.job, target = job, job.target
        _ = job.checkpoint.shards  # which fetches them
        self.network = network = Network(job.checkpoint, job.threads)
        recipe = RECIPES[job.level]
        length = min(recipe.length, job.checkpoint.context_length or recipe.length)
        self.recipe = recipe._replace(length=length)
        network.device = gpu.choose(network, recipe.rows * length, job.notify)
        tokenizer = load_tokenizer(job.checkpoint.folder)
        self.starts = calibration.starts(tokenizer, job.samples, recipe.rows, length)
        facts = Facts(vocab_size=len(network.table.weight))
        check_tokens(facts, [token for start in self.starts for token in start])
        self.tied = network.tied and target.tied != "untie"
        self.budget = Budget(network.matrices(untie=not self.tied), target, job.max_mb)
        width = network.head.in_features
        self.bridge = Matrix(BRIDGE, width, width, BRIDGE, None)
        self.rotate = (
            network.text_only
            and can_rotate(network.layers, network.norm)
            and (not self.tied or (target.tied == "bridge" and self.budget.has_room(self.bridge)))
        )

    def key(self) -> str:
        """A hash of all that the result depends on."""
        job, budget = self.job, self.budget
        code = content_hash(sorted(Path(__file__).parent.glob("*.py")))
        plan = [(m, grids, job.target.together(m)) for m, grids in budget.choices.items()]
        inputs = [job.checkpoint.revision or job.checkpoint.content_hash, self.starts, self.recipe]
        target = [plan, budget.spare, self.tied, self.rotate, job.target.activations]
        machine = [code, torch.__version__, transformers.__version__, job.threads]
        machine.append(gpu.name(self.network.device))
        return hashlib.sha256(repr([inputs, target, machine]).encode()).hexdigest()[:32]

    def finish(self, work: Path) -> Quantised:
        recipe, layers = self.recipe, len(self.network.layers)
        tokens, probe = recipe.rows * recipe.length, recipe.probe[0] * recipe.probe[1]
        # Each step's time, in that of one token's way through the model.
        costs = {
            "sampling": 2 * tokens,
            "transforming": probe + 500,
            "choosing bits": (3 * probe + 1000) * bool(self.budget.open),
            "rounding": (4 * tokens + 4000) if recipe.refit else (2 * tokens + 2500),
        }
        if resumed := (work / "plan.json").exists():
            self.job.notify("Resuming the run that was interrupted...")
        else:
            self._check_disk(work)
            self.job.notify(f"Calibrating on {tokens:,} tokens...")
        form = "{desc:14} {percentage:3.0f}% {bar} {remaining} left"
        total = costs["rounding"] if resumed else sum(costs.values())
        with progress(total, self.job.notify, bar_format=form) as advance:

            def step(name: str, parts: int) -> Callable[..., None]:
                advance(0, name.capitalize())
                return lambda done=1: advance(costs[name] * done / parts)

            if resumed:
                self.network.release()
            else:
                with staged(work / "plan.json") as path:
                    path.write_text(json.dumps(self._plan(step)), encoding="utf-8")
            plan = read_json_object(work / "plan.json")
            grids = {name: Grid(**grid) for name, grid in plan["grids"].items()}
            self._round(work, plan, grids, step("rounding", layers + 1))
        record = {
            "format": RECORD_FORMAT,
            "effort": self.job.level,
            "max_mb": self.job.max_mb,
            "calibration": {
                "tokens": tokens,
                "hash": hashlib.sha256(json.dumps(plan["tokens"]).encode()).hexdigest()[:16],
                "from_file": bool(self.job.samples),
            },
            "refitted": recipe.refit,
            "transform": plan["transform"],
            "bits": {name: grid.bits for name, grid in grids.items()},
        }
        return Quantised(work / "model", grids, record, plan["size"])

    def _check_disk(self, work: Path) -> None:
        needed = 5 * sum(weight.numel() for weight in self.network.model.parameters())
        if (free := shutil.disk_usage(work).free) < needed:
            raise EdgewiseError(
                f"Calibration needs {needed / 1e9:.1f} GB of disk in {work.parent}, which has "
                f"{free / 1e9:.1f} GB free. Make room, or give --effort none."
            )

    def _plan(self, step: Callable[[str, int], Callable[..., None]]) -> dict[str, Any]:
        network, recipe, layers = self.network, self.recipe, len(self.network.layers)
        tell = step("sampling", recipe.rows * recipe.length)
        whole = sampler(network.model, network.layers, network.device)
        tokens = calibration.continued(whole, self.starts, recipe.length, tell)
        del whole
        network.release()
        probe = network.batch(tokens[: recipe.probe[0], : recipe.probe[1]])
        bridged, tell = self.rotate and self.tied, step("transforming", layers)
        transform, streams = survey(network, probe, rotated=self.rotate, bridged=bridged, tell=tell)
        if transform.bridged:
            self.budget.add(self.bridge)
        losses = {}
        if choices := self.budget.open:
            tell = step("choosing bits", layers + 1)
            losses = gradients.losses(network, probe, streams, transform, choices, tell)
        grids = self.budget.spend(losses)
        return {
            "tokens": tokens.tolist(),
            "transform": transform.to_json(),
            "grids": {name: dataclasses.asdict(grid) for name, grid in grids.items()},
            "size": self.budget.size(grids),
        }

    def _table(self, transform: Transform) -> torch.Tensor:
        values = self.network.table.weight.to("cpu", torch.float32, copy=True)
        return transform.stream(values, in_place=True)

    def _round(
        self, work: Path, plan: dict[str, Any], grids: dict[str, Grid], tell: Callable[..., None]
    ) -> None:
        network, folder, state = self.network, work / "model", work / "streams.safetensors"
        layers = len(network.layers)
        transform = Transform.from_json(plan["transform"])
        batch = network.batch(torch.tensor(plan["tokens"]))
        activations = self.job.target.activations
        rounder = Rounder(
            network, batch, grids, activations, self.tied, lambda n, m: store(folder, n, m)
        )
        ours, first = transform.stream(batch.hidden), 0
        source = ours if self.recipe.refit else None
        if state.exists():
            kept = safetensors.torch.load_file(state, str(ours.device))
            ours, source, first = kept["ours"], kept.get("source"), int(kept["done"])
            tell(first)
        for index in range(first, layers):
            layer = transform.apply(index, network.part(index))
            saving.save_layer(folder, network, index, layer)
            ours, source = rounder.round(index, layer, ours, source)
            del layer
            if source is not None:
                with staged(state) as path:
                    kept = {"ours": ours, "source": source, "done": torch.tensor(index + 1)}
                    safetensors.torch.save_file({k: v.contiguous() for k, v in kept.items()}, path)
            tell()
        tail = transform.apply(layers, network.part(layers))
        table = tail[-1].weight if self.tied else self._table(transform)
        saving.save_rest(folder, network, table, tail, tied=self.tied)
        if TABLE in grids:
            rounder.round_blind(TABLE, table)
        del table
        rounder.round(layers, tail, ours, source)


@contextlib.contextmanager
def _resumable(key: str, notify: Notify) -> Iterator[Path]:
    """A folder that is deleted at the end, unless the run is interrupted."""
    work = cache_folder("quant") / key
    work.parent.mkdir(parents=True, exist_ok=True)
    for other in work.parent.glob("*/"):
        with contextlib.suppress(OSError):
            if other != work and time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
    with filelock.FileLock(work.with_suffix(".lock")):
        work.mkdir(exist_ok=True)
        try:
            yield work
        except (ModelError, QualityError, UsageError):  # which would only happen again
            shutil.rmtree(work)
            raise
        except BaseException:
            if (work / "plan.json").exists():
                notify(f"The same command will go on from here. Its work so far is in {work}.")
            raise
        shutil.rmtree(work)
