"""The Python interfaces, for bench_features.py. Usage: feature_calls.py FUNCTION [ARGUMENT...]"""

import importlib
import json
import os
import sys
from pathlib import Path


def _package(tool):
    return importlib.import_module(f"edgewise_{tool.replace('-', '_')}")


def _prompts(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def evaluate(tool, model, limit):
    _package(tool).evaluate(model, "piqa", limit=int(limit), fresh=True)


def in_lm_eval(tool, model, limit):
    # lm-eval's own loader finds a data set as a folder below the working directory.
    os.chdir(os.environ["EDGEWISE_DATA_DIR"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    import lm_eval

    kind = getattr(_package(tool), "MNNLM" if tool == "mnn-eval" else "ExecuTorchLM")
    with kind(model, fresh=True) as adapter:
        lm_eval.simple_evaluate(adapter, tasks=["piqa"], limit=int(limit))


def answer(call, model, folder, count):
    with _package("et-eval").Generator(model, image_splitting=False) as generator:
        for image in sorted(Path(folder).glob("*/*.png"))[: int(count)]:
            getattr(generator, call)("Describe this.", [image], n_predict=32)


def chat(model, turns):
    from edgewise_core import load

    with load(model) as loaded:
        conversation = loaded.chat()
        for turn in range(int(turns)):
            conversation.say(f"Tell me a fact about the number {turn}.")


def generate_many(model, file):
    from edgewise_xpu_gen import Options, load

    list(load(model).generate_many(_prompts(file), Options(ignore_eos=True)))


def batch(name, file):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from edgewise_batcher import hf

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    hf.generate(model, AutoTokenizer.from_pretrained(name)(_prompts(file)).input_ids, 32)


def schedule(count):
    from edgewise_batcher import Request, run

    requests = (Request([1, 2, 3], 32) for _ in range(int(count)))
    run(lambda jobs, _new: [7] * len(jobs), requests, slots=64)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
