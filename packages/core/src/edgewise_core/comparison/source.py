"""The source model: transformers, in float32, with its results kept in the journal."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from edgewise_core import machine
from edgewise_core.backend import Model
from edgewise_core.chat import ChatTemplate
from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError, require
from edgewise_core.evaluation.journal import Journal
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.runner import Outcome, Runner, code_hash
from edgewise_core.evaluation.session import Description
from edgewise_core.evaluation.work import Work
from edgewise_core.files import read_json_object
from edgewise_core.hub import model_files, model_folder
from edgewise_core.tokenizer_files import load_tokenizer


class SourceBackend:
    source = None

    def __init__(self, name: str) -> None:
        require("torch", "transformers", "tiktoken", package="core", extra="reference")
        self.path = model_folder(name)
        config = read_json_object(self.path / "config.json")
        self.vocab_size: int | None = config.get("text_config", config).get("vocab_size")
        if not any(self.path.glob("*.safetensors")):
            raise ModelError(
                f"{name} has no .safetensors weights. Give --reference the Hugging Face model "
                "that was exported; pickled weights are not loaded."
            )

    def files(self) -> list[Path]:
        return [path for path in model_files(self.path) if not path.name.startswith("results")]

    def memory(self) -> int:
        # 16-bit weights double, and are mapped beside their copy while they load.
        return 3 * sum(path.stat().st_size for path in self.files()) + 600 * 2**20

    def load(self, threads: int) -> Model:
        import torch
        import transformers

        from edgewise_core.comparison.transformers_engine import TransformersEngine

        torch.set_num_threads(threads)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.path,
                dtype=torch.float32,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            model = model.to(device).eval()
        except torch.OutOfMemoryError:
            raise ModelError(
                "The source model does not fit the GPU in float32. To run it on the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            ) from None
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.path} lacks weights such as {missing[0]}. Fetch it again.")
        return Model(
            engine=TransformersEngine(model),
            tokenizer=load_tokenizer(self.path),
            runtime="transformers",
            version=f"{transformers.__version__} (torch {torch.__version__})",
            device=device,
            settings={"dtype": "float32"},
        )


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


def recall_description(runner: Runner, notify: Callable[[str], None]) -> bool:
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
        if not recall_description(source, notify):
            notify("Loading the source model...")
            stored = json.dumps(dataclasses.asdict(source.description)).encode()
            with contextlib.closing(Journal(notify)) as journal:
                journal.put(_description_key(source), stored)
        return source.run(works, as_reference=True)


def _description_key(runner: Runner) -> bytes:
    libraries = [version(name) for name in ("torch", "transformers", "tokenizers")]
    hardware = [machine.instruction_set(), _gpu_hint()]
    parts = [runner.content_hash, code_hash(runner.backend), libraries, hardware]
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def _gpu_hint() -> bool:
    """Whether torch will find a GPU, as far as one can tell without importing it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(shutil.which("nvidia-smi")) and not hidden and "+cpu" not in version("torch")
