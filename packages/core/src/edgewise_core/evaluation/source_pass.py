"""Running the source model, with its results kept in the journal."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError, Notify
from edgewise_core.evaluation.jobs import run_works
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.work import Outcome, Work
from edgewise_core.source.backend import SourceBackend
from edgewise_core.system import machine
from edgewise_core.workers.host import Description
from edgewise_core.workers.identity import code_hash, libraries_hash
from edgewise_core.workers.remote import RemoteModel


def open_source(backend: SourceBackend, options: Options, notify: Notify) -> RemoteModel:
    """It loads nothing yet."""
    # With --ray or --on, --workers counts those that are there, and the source runs here.
    workers = 1 if _gpu_hint() else None if options.ray or options.on else options.workers
    return RemoteModel(
        backend,
        workers=workers,
        threads=None if options.on else options.threads,
        share=options.share,
        fresh=options.fresh,
        notify=notify,
    )


def describe_source(source: RemoteModel) -> Description:
    """From the journal if it can be: importing torch only to learn that all is cached would cost
    more than the comparison."""
    if not recall_source(source):
        source.notify("Loading the source model...")
        # Its template is read from its files, where it is needed.
        fields = dataclasses.asdict(dataclasses.replace(source.description, chat=None))
        with contextlib.closing(Journal(source.notify)) as journal:
            journal.put(_description_key(source), json.dumps(fields).encode())
    return source.description


def recall_source(source: RemoteModel) -> bool:
    """Give it its description, if the journal has one."""
    with contextlib.closing(Journal(source.notify)) as journal:
        if source.fresh or (stored := journal.get(_description_key(source))) is None:
            return False
    fields = json.loads(stored)
    known = Description(**{**fields, "facts": Facts(**fields["facts"])})
    if same := known.build == code_hash(source.backend) + libraries_hash(known.libraries):
        source.assume(known)
    return same


def _description_key(source: RemoteModel) -> bytes:
    names = ("torch", "transformers", "tokenizers")
    libraries = [(version(name), getattr(find_spec(name), "origin", None)) for name in names]
    code = code_hash(source.backend)
    parts = [source.content_hash, code, libraries, machine.instruction_set(), _gpu_hint()]
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def run_source(source: RemoteModel, works: Sequence[Work]) -> list[Outcome]:
    """It is unloaded afterwards."""
    with contextlib.closing(source):
        sees = describe_source(source).facts.pictures
        if any(map(any, (work.shown for work in works))) and not sees:
            raise ModelError(
                "The reference cannot be shown pictures. Give the LLaVA or SmolVLM model that was "
                "exported, or drop the tasks with pictures."
            )
        return run_works(source, works, as_reference=True)


def _gpu_hint() -> bool:
    """Whether torch will find a GPU, as far as one can tell without importing it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(shutil.which("nvidia-smi")) and not hidden and "+cpu" not in version("torch")
