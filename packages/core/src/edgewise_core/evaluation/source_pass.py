"""Running the source model, with its results kept in the journal."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from importlib.metadata import version

from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.source.backend import SourceBackend
from edgewise_core.system import machine
from edgewise_core.workers.host import Description
from edgewise_core.workers.remote import Runner, code_hash


def open_source(backend: SourceBackend, options: Options, notify: Callable[[str], None]) -> Runner:
    """A runner that loads nothing yet."""
    # With --ray, --workers counts the cluster's, and the source runs here.
    workers = 1 if _gpu_hint() else None if options.ray else options.workers
    return Runner(
        backend,
        workers=workers,
        threads=options.threads,
        share=options.share,
        fresh=options.fresh,
        notify=notify,
    )


def _recall_description(runner: Runner, notify: Callable[[str], None]) -> bool:
    """Importing torch only to learn that all is cached would cost more than the comparison."""
    with contextlib.closing(Journal(notify)) as journal:
        stored = journal.get(_description_key(runner))
    if stored is not None:
        fields = json.loads(stored)
        chat = fields["chat"] and ChatTemplate(**fields["chat"])
        runner.assume(Description(**{**fields, "facts": Facts(**fields["facts"]), "chat": chat}))
    return stored is not None


def run_source(
    source: Runner, model: Runner, works: Sequence[Work], notify: Callable[[str], None]
) -> dict[str, Outcome]:
    """The two models are never in memory together."""
    source.before_start = model.unload
    with contextlib.closing(source):
        if not _recall_description(source, notify):
            notify("Loading the source model...")
            stored = json.dumps(dataclasses.asdict(source.description)).encode()
            with contextlib.closing(Journal(notify)) as journal:
                journal.put(_description_key(source), stored)
        if any(map(any, (work.shown for work in works))) and not source.description.facts.pictures:
            raise ModelError(
                "The reference cannot be shown pictures. Give the LLaVA or SmolVLM model that was "
                "exported, or drop the tasks with pictures."
            )
        return run_works(source, works, as_reference=True)


def _description_key(runner: Runner) -> bytes:
    libraries = [version(name) for name in ("torch", "transformers", "tokenizers")]
    hardware = [machine.instruction_set(), _gpu_hint()]
    parts = [runner.content_hash, code_hash(runner.backend), libraries, hardware]
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def _gpu_hint() -> bool:
    """Whether torch will find a GPU, as far as one can tell without importing it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(shutil.which("nvidia-smi")) and not hidden and "+cpu" not in version("torch")
