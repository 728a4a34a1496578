"""Driving llmexport. This belongs in a worker: it changes sys.argv, logs to the cwd, and exits."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import io
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers

from edgewise_core.engine import Engine
from edgewise_core.errors import EdgewiseError, ModelError, reason
from edgewise_core.source import proof
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.files import content_hash, read_json_object
from edgewise_core.system.machine import give_back_memory
from edgewise_core.system.patching import patched
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_mnn_eval.engine.chat import CHATS
from edgewise_mnn_eval.engine.llm import MnnEngine
from edgewise_mnn_eval.engine.tokenizer import TEXT_PREFIX, read_header
from edgewise_mnn_eval.export import weights
from edgewise_mnn_eval.export.prompt import drop_prefix, fit_template
from edgewise_mnn_eval.export.repairs import repair
from edgewise_mnn_eval.files.folder import ModelFolder
from edgewise_mnn_eval.files.upstream import EXPORT_ARGS
from edgewise_quant import BRIDGE, Quantised


def prove(config: Mapping[str, Any]) -> None:
    def build(twin: Path, output: Path) -> Engine:
        _convert(Checkpoint.find(twin), output, 16)
        return MnnEngine(ModelFolder.open(output, {"memory": "normal", "precision": "high"}), 1)

    proof.prove(
        config,
        build,
        exporter="mnn-export",
        cure="Use a family of docs/models.md, or try the exporter in MNN's repository and check "
        "its folder with `mnn-eval --reference`.",
        packages=["edgewise_mnn_eval"],
        libraries=["llmexport", "MNN"],
    )


def write(source: Checkpoint, output: Path, bits: int, quantised: Quantised | None) -> list[str]:
    """Write the new folder `output`, and return what the user should be told of it."""
    _convert(Checkpoint.find(quantised.folder) if quantised else source, output, bits, quantised)
    give_back_memory()  # MNN is about to load the export
    return _fit_prompt(source, output)


def tokenizer_bytes(source: Checkpoint) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        _copy_text_files(source, source.config, view := Path(scratch, "source"))
        tokenizer = _llmexport().LlmTokenizer(str(view), source.model_type)
        return Path(tokenizer.export(scratch)).stat().st_size


def _convert(
    source: Checkpoint, output: Path, bits: int, quantised: Quantised | None = None
) -> None:
    llmexport, sys.argv = _llmexport(), ["llmexport"]  # it leaves sys.argv empty
    model = _text_model(source)
    parser = argparse.ArgumentParser()
    llmexport.build_args(parser)
    args = parser.parse_args(["--path=source", "--dst_path=model", "--export=mnn", "--mnnconvert="])
    args.quant_bit = bits
    loader = SimpleNamespace(from_pretrained=lambda *_, **__: model)
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as scratch,
        contextlib.chdir(scratch),
        patched(llmexport.LlmModel, get_model_class=lambda _: loader),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        _copy_text_files(source, model.config.to_dict(), Path("source"))
        try:
            exporter = llmexport.LlmExporter(args)
            repair(exporter, model)
            stops = {*exporter.tokenizer.stop_ids, *source.stop_ids}
            exporter.tokenizer.stop_ids = sorted(i for i in stops if i < model.config.vocab_size)
            codes = weights.codes_of(exporter, model, quantised) if quantised else None
            if quantised and BRIDGE in quantised.grids:
                weights.add_bridge(exporter, llmexport.FakeLinear)
            converter = weights.converter(llmexport.MNNConverter, codes)
            with patched(llmexport, MNNConverter=converter):
                exporter.export("mnn")
        except SystemExit as stop:
            raise EdgewiseError(f"llmexport: {reason(stop.__context__ or stop)}") from None
        Path("model").rename(output)
    _tidy(output)
    settings: dict[str, Any] = {"tokenizer_file": next(output.glob("tokenizer.*")).name}
    if bits < 16:
        settings["dynamic_option"] = 2  # activations get a scale for each block of weights
    if model.config.model_type.startswith("gemma3"):
        settings["precision"] = "normal"  # its activations overflow float16
    _update(output / "config.json", settings)


def _tidy(output: Path) -> None:
    """Leave what an app needs, with the same bytes for the same model."""
    graph, dump = output / "llm.mnn", output / "llm.mnn.json"
    # MNN keys its caches by the graph's random id, so ours must differ when the weights do.
    random = read_json_object(dump)["mnn_uuid"]
    ours = uuid.UUID(content_hash([output / "llm.mnn.weight"])[:32])
    graph.write_bytes(graph.read_bytes().replace(random.encode(), str(ours).encode()))
    dump.unlink()
    (output / EXPORT_ARGS).unlink()  # its paths are our scratch folders


@functools.cache
def _llmexport() -> Any:
    # Importing this module would run `pip install`, and upload the machine's id and arguments.
    sys.modules["MNN.tools.utils.log"] = None  # type: ignore[assignment]
    os.environ.update(HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1")
    # The package imports its own modules as top-level ones.
    spec = importlib.util.find_spec("llmexport")
    assert spec is not None
    assert spec.submodule_search_locations
    sys.path.insert(0, spec.submodule_search_locations[0])
    return importlib.import_module("llmexport")


def _text_model(source: Checkpoint) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        source.folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{source.name} lacks weights such as {missing[0]}. Fetch it again.")
    if source.text_config is not source.config:
        model.model, model.config = model.model.language_model, model.config.get_text_config()
    return model


def _copy_text_files(source: Checkpoint, config: Mapping[str, Any], target: Path) -> None:
    """llmexport always trusts remote code, so it gets a view of the model that has none."""
    target.mkdir()
    for path in source.text_files():
        if path.name == "config.json":
            values = dict(config)
        elif path.name.endswith("config.json"):
            values = read_json_object(path)
        else:
            shutil.copyfile(path, target / path.name)
            continue
        values.pop("auto_map", None)
        (target / path.name).write_text(json.dumps(values), encoding="utf-8")


def _fit_prompt(source: Checkpoint, output: Path) -> list[str]:
    tokenizer = load_tokenizer(source.folder)
    if tokenizer.chat is None:
        return []
    folder = ModelFolder.open(output, {})
    prefix, notices = read_header(folder)[2], []
    bos = tokenizer.decode(prefix, special=True)
    if not tokenizer.chat.render(CHATS[0]).startswith(bos):
        drop_prefix(folder.file("tokenizer_file"))
        _update(output / "llm_config.json", {TEXT_PREFIX: prefix})
        notices.append(
            f"The chat template never prints {bos}, so the folder's tokenizer does not add it. If "
            f"the app sends plain text, without the template, put the ids {prefix} before it."
        )
        bos = ""
    engine = MnnEngine(folder, 1)
    jinja, notice = fit_template(engine.llm, tokenizer.chat, bos)
    notices += [notice] if notice else []
    _update(output / "llm_config.json", {"jinja": folder.config.get("jinja", {}) | jinja})
    text = tokenizer.chat.render(CHATS[2]).removeprefix(bos)
    if engine.llm.tokenizer_encode(text) != tokenizer.encode(bos + text, special=False):
        notices.append("MNN's tokenizer splits a chat's prompt otherwise than the source's does.")
    return notices


def _update(path: Path, values: Mapping[str, Any]) -> None:
    text = json.dumps({**read_json_object(path), **values}, indent=4, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
