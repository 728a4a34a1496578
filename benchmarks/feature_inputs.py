"""The models and files that bench_features.py runs on. Each is made once, under its --work."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path

from edgewise_core.system.hub import model_folder
from measure import BIN, run_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from drawings import write_tasks

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXPORTS = {
    "mnn-135m": ["mnn-export", SMALL],
    "mnn-360m": ["mnn-export", LARGE],
    "et-135m": ["et-export", SMALL],
    "et-360m": ["et-export", LARGE],
    "vlm-8da4w": ["et-export", VISION],
    "vlm-float": ["et-export", VISION, "--quantize", "none"],
    "xpu-135m": ["xpu-convert", SMALL],
    "xpu-360m": ["xpu-convert", LARGE],
}
_CACHED = "-kv --use_sdpa_with_kv_cache"
FORMS = {
    "full logits": f"{_CACHED} --generate_full_logits",
    "last logits": _CACHED,
    "one token a call": f"{_CACHED} --disable_dynamic_shape",
    "sliding window": f"{_CACHED} --generate_full_logits --local_global_attention [32] "
    "--max_seq_length 64",
    "no KV cache": "--generate_full_logits",
}


class Inputs:
    def __init__(self, work):
        self.work = work

    def __getitem__(self, name):
        """One of EXPORTS, or else what `KIND-ARGUMENT` gives by the method of that name."""
        if name not in EXPORTS:
            kind, *arguments = name.split("-", 1)
            return getattr(self, kind)(*arguments)
        if not (self.work / name).exists():
            self.export(name)
        return self.work / name

    def export(self, name):
        """Make it anew, and return the run."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        program, *words = EXPORTS[name]
        output = self.work / name / ("model.pte" if program == "et-export" else "")
        return run_command([BIN / program, *words, "-o", output])

    def form(self, name):
        """Four layers of the small model, in float32, by ExecuTorch's own exporter."""
        path = self.work / "forms" / f"{name.replace(' ', '_')}.pte"
        if not path.exists():
            command = [sys.executable, "-m", "executorch.examples.models.llama.export_llama"]
            options = "-X --xnnpack-extended-ops --max_seq_length 256 --max_context_length 256"
            command += [*self._checkpoint, *options.split(), *FORMS[name].split()]
            run_command([*command, "--output_name", path], cwd=path.parent)
        return path

    @functools.cached_property
    def _checkpoint(self):
        import torch

        from edgewise_et_eval.pre_export.huggingface import convert

        (folder := self.work / "forms").mkdir(parents=True, exist_ok=True)
        source = convert(model_folder(SMALL), 256)
        torch.save(source.weights, folder / "model.pth")
        (folder / "params.json").write_text(json.dumps(source.params | {"n_layers": 4}))
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copyfile(model_folder(SMALL) / name, folder / name)
        return ["-c", folder / "model.pth", "-p", folder / "params.json"]

    def pictures(self):
        """A folder of tasks on 16 drawings of 12 megapixels."""
        folder = self.work / "pictures"
        return folder if folder.exists() else write_tasks(folder, 16, (4000, 3000))

    def picture(self):
        return self.pictures() / "pictures/1.png"

    def text(self, count):
        return " ".join(_questions(count))

    def prompts(self, count):
        path = self.work / f"prompts-{count}.jsonl"
        path.write_text("\n".join(map(json.dumps, _questions(count))))
        return path

    def chats(self, count):
        path = self.work / f"chats-{count}.jsonl"
        lines = (Path(__file__).parents[1] / "docs/chats.jsonl").read_bytes().splitlines(True)
        path.write_bytes(b"".join(lines[: int(count)]))
        return path

    @functools.cache  # noqa: B019
    def results(self, limit):
        """The stem of four results files with a reference, PATH.0 to PATH.3."""
        path = self.work / f"results-{limit}"
        options = ["-d", "piqa", "--limit", limit, "--reference", "-o", path]
        run_command([BIN / "mnn-eval", "-m", self["mnn-135m"], *options])
        for number in range(4):
            shutil.copyfile(path, f"{path}.{number}")
        return path


def _questions(count):
    path = Path(os.environ["EDGEWISE_DATA_DIR"], "openai/gsm8k/main/test.jsonl")
    lines = path.read_text(encoding="utf-8").splitlines()[: int(count)]
    return [json.loads(line)["question"] for line in lines]
