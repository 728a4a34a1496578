"""The least that times each runtime, by other means than `edgewise bench` uses.

Usage: bare_loops.py mnn|executorch|xpu-gen MODEL THREADS PROMPT_TOKENS NEW_TOKENS REPEATS
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

runtime, model, threads, length, new, repeats = *sys.argv[1:3], *map(int, sys.argv[3:])
model = Path(model)


def mnn():
    import MNN.llm

    llm = MNN.llm.create(str(model / "config.json"))._c_obj
    llm.set_config(json.dumps({"thread_num": threads, "banned_tokens": [0, 1, 2]}))
    llm.load()
    prompt = (llm.tokenizer_encode("It was a bright cold day, and ") * length)[:length]
    while True:
        llm.reset()
        llm.generate_init()
        started = time.perf_counter()
        llm.generate(prompt, 0)
        middle = time.perf_counter()
        llm.set_context({"gen_seq_len": 1})  # or it would take the next call for a prompt
        steps = 1 + len(llm.generate(prompt[:1], new - 1))
        yield middle - started, (time.perf_counter() - middle) / steps


def executorch():
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    import torch
    from executorch.extension.pybindings import _portable_lib

    root = Path(_portable_lib.__file__).parents[2]
    for library in [*root.glob("extension/llm/custom_ops/*.so"), *root.glob("kernels/*/*.so")]:
        torch.ops.load_library(library)
    sys.path.append(str(root / "extension/llm/runner"))  # its package imports transformers
    from _llm_runner import GenerationConfig, TextLLMRunner

    _portable_lib._unsafe_reset_threadpool(threads)
    file = model if model.is_file() else next(model.glob("*.pte"))
    runner = TextLLMRunner(str(file), str(file.with_name("tokenizer.json")))
    config = GenerationConfig(max_new_tokens=1 + new, temperature=0, echo=False)
    while True:
        told = []
        runner.reset()
        runner.generate(
            " on" * length, config, None, lambda s, to=told: to.append(s.to_json_string())
        )
        stats = json.loads(told[0])
        assert (stats["prompt_tokens"], stats["generated_tokens"]) == (length, new), stats
        first = stats["first_token_ms"]
        yield (
            (first - stats["inference_start_ms"]) / 1e3,
            (stats["inference_end_ms"] - first) / 1e3 / new,
        )


def xpu_gen():
    from edgewise_xpu_gen.backend import open_model

    loaded = open_model(model, device="cpu").load(threads)
    engine, step = loaded.engine, loaded.engine.facts.max_call
    prompt = (loaded.tokenizer.encode("It was a bright cold day, and ") * length)[:length]
    while True:
        started = time.perf_counter()
        for start in range(0, length, step):
            logits = engine.forward(
                prompt[start : start + step], start, int(start + step >= length)
            )
        middle = time.perf_counter()
        for position in range(length, length + new):
            token = int(logits[0].argmax())
            loaded.tokenizer.decode([token])  # as the other two loops make text
            logits = engine.forward([token], position, 1)
        yield middle - started, (time.perf_counter() - middle) / new


laps = {"mnn": mnn, "executorch": executorch, "xpu-gen": xpu_gen}[runtime]()
prefill, step = zip(*[next(laps) for _ in range(1 + repeats)][1:], strict=True)
figures = {
    "prefill_tokens_per_s": length / statistics.median(prefill),
    "decode_tokens_per_s": 1 / statistics.median(step),
    "peak_memory_mb": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    / 1024,
}
print(f"\nFIGURES {json.dumps(figures)}", flush=True)
os._exit(0)
