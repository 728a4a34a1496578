"""Loading a model in a worker, and proving which shortcuts it allows."""

import functools
import platform

import MNN.nn

from edgewise_core import tokenizer as tokenizers
from edgewise_core.backend import Model
from edgewise_core.errors import EdgewiseError, ModelError
from edgewise_core.system.files import check_length
from edgewise_core.workers.process import native_output
from edgewise_mnn_eval.engine import overflow
from edgewise_mnn_eval.engine.llm import MnnEngine
from edgewise_mnn_eval.engine.shortcuts import allow_sharing
from edgewise_mnn_eval.engine.tokenizer import MnnTokenizer, check_whole
from edgewise_mnn_eval.files.config import mnn_can_read
from edgewise_mnn_eval.files.embeddings import Embeddings, check_layout
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.graph import is_quantised, weight_bytes
from edgewise_mnn_eval.files.settings import BACKENDS
from edgewise_mnn_eval.files.upstream import EXPORT_ARGS, check_runnable


def load(
    folder: ModelFolder, threads: int, *, share: bool, tree: bool, later: bool = False
) -> Model:
    """With `later`, the second copy, for trees and batches, waits for `Model.extend`."""
    check_length(folder.file("llm_weight"), weight_bytes(folder.file("llm_model")))
    kind, where = folder.config.get("model_type", ""), folder.base / EXPORT_ARGS
    check_runnable(folder.export_args, kind, where, MNN.version(), platform.machine())
    adapter = _adapter_notice(folder)
    check_whole(folder)
    check_layout(folder)
    device = folder.settings["backend_type"]
    if device != "cpu":
        _check_backend(device)
    engine = MnnEngine(folder, threads)
    embeddings = Embeddings(folder, engine.facts.vocab_size)
    tokenizer = MnnTokenizer(engine.llm, folder, engine.facts.vocab_size)
    tokenizers.check_size(tokenizer, engine.facts.vocab_size, "Export the model again.")
    if engine.arithmetic == "float16":
        overflow.check_range(folder, embeddings, tokenizer.encode(overflow.SAMPLE), threads)
    notices = [
        f"MNN itself cannot read {path}, so this model would fail on a device. Save the file as "
        "UTF-8 without a byte order mark."
        for path in (*folder.config_files, folder.file("context_file"))
        if path.is_file() and not mnn_can_read(path)
    ]
    notices += filter(None, [tokenizer.notice, adapter])

    def allow(tree: bool) -> None:
        if shortfall := allow_sharing(engine, folder, embeddings, threads, tree):
            notices.append(shortfall)

    if share:
        allow(tree and not later)
    if tree and later and not engine.facts.rewind:
        allow(True)  # for its notice
    return Model(
        engine=engine,
        tokenizer=tokenizer,
        runtime="MNN",
        version=MNN.version(),
        device=device,
        settings={**folder.settings, **_arithmetic(folder, engine)},
        notices=notices,
        extend=functools.partial(allow, True) if later and engine.facts.rewind else None,
    )


def _arithmetic(folder: ModelFolder, engine: MnnEngine) -> dict[str, str]:
    """What the settings came to here: `precision: low` is float32 on x86, for one."""
    on_cpu = (folder.settings["backend_type"], folder.settings["memory"]) == ("cpu", "low")
    rounded = on_cpu and is_quantised(folder.file("llm_model"))
    return {
        "arithmetic": engine.arithmetic,
        "activations": "int8" if rounded else engine.arithmetic,
    }


def _adapter_notice(folder: ModelFolder) -> str | None:
    graph, adapters = folder.file("llm_model"), folder.adapters
    if graph in adapters:
        if weight_bytes(graph) != weight_bytes(folder.file("llm_weight").with_suffix("")):
            raise ModelError(
                f"{graph}.weight is missing, and {graph.name} is no LoRA of the model beside it. "
                "Copy or export the model again."
            )
        return f"Running the LoRA {graph.name} on the weights of {folder.file('llm_weight').name}."
    if adapters:
        return f"Running the base model, {graph.name}. For its LoRA, name {adapters[0]}."
    return None


def _check_backend(name: str) -> None:
    """MNN falls back to the CPU, and its only sign of that is a line on standard output."""
    with native_output(1) as lines:
        MNN.nn.create_runtime_manager(({"backend": BACKENDS[name]},))
    if any("Can't Find type" in line for line in lines):
        raise EdgewiseError(
            f"MNN's {name} backend is not available here, and MNN would use the CPU instead. "
            "Install a build of MNN that has it, or pass --set backend_type=cpu."
        )
