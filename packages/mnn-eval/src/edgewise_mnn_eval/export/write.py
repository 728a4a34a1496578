"""Exporting a Hugging Face model with llmexport, offline and without running the model's code."""

import contextlib
import importlib
import importlib.util
import io
import json
import os
import sys
from pathlib import Path

from edgewise_core.errors import EdgewiseError, UsageError, require
from edgewise_core.system.files import new_folder, read_json_object, staged
from edgewise_core.system.hub import model_files, model_folder, source_name
from edgewise_core.workers.process import Process, WorkerDiedError
from edgewise_mnn_eval.files.folder import RECORD, RECORD_FORMAT, ModelFolder


def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, bits: int = 4) -> None:
    """Write the MNN form of a Hub id or folder into `output`, which must be new or empty."""
    require("llmexport", "torch", "transformers", package="mnn-eval", extra="export")
    if bits not in (4, 8, 16):
        raise UsageError(f"bits is {bits}; it must be 4, 8 or 16.")
    target = new_folder(output)
    source = model_folder(model)
    config = read_json_object(source / "config.json")
    if not any(source.glob("*.safetensors")):
        raise EdgewiseError(
            f"{model} has no .safetensors weights, and other formats are pickles that can run "
            "code. If you trust it, load it in transformers and call save_pretrained."
        )
    with staged(target) as folder, contextlib.closing(Process()) as worker:
        scratch = folder.with_name(f"{folder.name}-work")
        _link_data_files(source, scratch / "source")
        try:
            worker.call(_run_llmexport, scratch, bits)
        except WorkerDiedError as death:
            raise EdgewiseError(f"The exporter {death}. Nothing was written.") from None
        (scratch / "model").rename(folder)
        record = {
            "format": RECORD_FORMAT,
            "source": source_name(model),
            "context_length": config.get("text_config", config).get("max_position_embeddings"),
            "bits": bits,
        }
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        ModelFolder.open(folder, {})


def _link_data_files(source: Path, target: Path) -> None:
    """llmexport always trusts remote code, so it gets a view of the model that has none."""
    target.mkdir(parents=True)
    for path in model_files(source):
        if path.name.endswith("config.json"):
            config = read_json_object(path)
            config.pop("auto_map", None)
            (target / path.name).write_text(json.dumps(config), encoding="utf-8")
        else:
            (target / path.name).symlink_to(path)


def _run_llmexport(scratch: Path, bits: int) -> None:
    """Runs in a worker: llmexport 0.0.5 changes sys.argv, writes logs to the cwd, and exits."""
    # Importing this module would run `pip install`, and upload the machine's id and arguments.
    sys.modules["MNN.tools.utils.log"] = None  # type: ignore[assignment]
    os.environ.update(HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1")
    os.chdir(scratch)
    # The package imports its own modules as top-level ones.
    spec = importlib.util.find_spec("llmexport")
    assert spec is not None
    assert spec.submodule_search_locations
    sys.path.insert(0, spec.submodule_search_locations[0])
    llmexport = importlib.import_module("llmexport")
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            # Relative paths, since one that holds "bge" is taken for an embedding model.
            llmexport.export(
                "source", export="mnn", dst_path="model", quant_bit=bits, mnnconvert=""
            )
    except SystemExit as stop:
        cause = stop.__context__
        raise EdgewiseError(
            f"llmexport cannot export this model ({type(cause).__name__}: {cause}). It needs an "
            "architecture that both it and transformers know without the model's own code."
        ) from None
