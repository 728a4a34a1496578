"""Exporting a Hugging Face model with llmexport, offline and without running the model's code."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from edgewise_core.errors import EdgewiseError, Notify, UsageError, require, silent
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.record import Record
from edgewise_core.system.files import new_folder
from edgewise_core.workers.process import Process, WorkerDiedError, by_name
from edgewise_mnn_eval.backend import MnnBackend
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_quant import Effort, Outcome, Quantised, publish


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    bits: int = 4,
    effort: str = "quick",
    max_mb: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    notify: Notify = silent,
) -> Outcome:
    """Write the MNN form of a Hub id or folder into `output`, which must be new or empty."""
    require("llmexport", "torch", "transformers", package="mnn-eval", extra="export")
    from edgewise_mnn_eval.export import grids

    if bits not in (4, 8, 16):
        raise UsageError(f"bits is {bits}; it must be 4, 8 or 16.")
    wanted, destination = Effort(effort, max_mb, calibration), new_folder(output)
    once = functools.cache(notify)  # a folder may be written twice
    source = Checkpoint.find(model)
    _check_kind(source, notify)
    if not source.revision:
        source.files()  # a folder without weights is refused at once
    with contextlib.ExitStack() as stack:
        worker = functools.cache(lambda: stack.enter_context(contextlib.closing(Process(threads))))

        def call(function: str, *args: Any) -> Any:
            try:
                return worker().call(by_name, "edgewise_mnn_eval.export.worker", function, *args)
            except WorkerDiedError as death:
                raise EdgewiseError(f"The exporter {death}. Nothing was written.") from None

        def write(folder: Path, quantised: Quantised | None) -> MnnBackend:
            for message in call("write", source, folder, bits, quantised):
                once(message)
            # It has loaded the model, and keeps that memory, which the check now needs.
            worker().close()
            worker.cache_clear()
            fields: dict[str, Any] = {
                "context_length": _context(source, folder, once),
                "bits": bits,
            }
            if quantised:
                fields["quantisation"] = quantised.record
            Record(name, fields).write(folder)
            return MnnBackend(folder, share=False)

        call("prove", source.config)
        source.files()
        name, room = source.source, call("tokenizer_bytes", source) if max_mb else 0
        target = grids.target(source, bits, room) if bits < 16 else None
        return publish(source, destination, write, target, wanted, threads=threads, notify=notify)


def _check_kind(source: Checkpoint, notify: Notify) -> None:
    if "quantization_config" in source.config:
        raise EdgewiseError(f"{source.name} is quantised already. Export the model it came from.")
    if source.text_config.get("attn_logit_softcapping"):
        raise EdgewiseError(
            f"{source.name} caps its attention scores (attn_logit_softcapping), which MNN's "
            "attention cannot do. Use Gemma 3, or another family of docs/models.md."
        )
    others = [key for key in ("vision_config", "audio_config") if source.config.get(key)]
    if source.model_type == "gemma3":
        notify("Only the text model is exported: llmexport cannot write Gemma 3's image encoder.")
    elif others or source.text_config is not source.config:
        raise EdgewiseError(
            f"mnn-export writes text models, and cannot prove the export of a {source.model_type} "
            f"model's {' or '.join(others) or 'other parts'}. Use the exporter in MNN's "
            "repository, and check its folder with `mnn-eval --reference`."
        )


def _context(source: Checkpoint, folder: Path, notify: Notify) -> int | None:
    context = ModelFolder.open(folder, {}).context_length
    if context and context < (source.context_length or 0):
        notify(f"Keep chats within {context:,} tokens: MNN cannot switch to longrope's long RoPE.")
    return context
