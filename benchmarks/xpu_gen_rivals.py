"""xpu-gen's rivals. bench_xpu_gen.py runs each in a process of its own, and reads one JSON object.

Each rival is a function from a job to `generate(prompts, count)`, which returns the new text or
ids of each prompt, their number in all, and the time at which the first token was known.
"""

import argparse
import contextlib
import copy
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
NO_TELEMETRY |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OLLAMA_NO_CLOUD": "1"}
clock = time.perf_counter


def bandwidth(threads):
    """The best rate, in bytes a second, of reading 1 GB."""
    parts, times = np.array_split(np.ones(2**27, np.int64), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = clock()
            list(pool.map(np.max, parts))
            times.append(clock() - started)
    return 2**30 / min(times)


@contextlib.contextmanager
def ipex_llm(job):
    import torch
    from ipex_llm.transformers import AutoModelForCausalLM

    torch.set_num_threads(job["threads"])
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], load_in_4bit=True, optimize_model=True, use_cache=True
    )

    def generate(prompts, count):
        ids, times = torch.tensor([prompt["ids"] for prompt in prompts]), []
        with torch.inference_mode():
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                eos_token_id=-1,
                logits_processor=[lambda _, logits: times.append(clock()) or logits],
            )
        return output[:, -count:].tolist(), count * len(prompts), times[0]

    yield generate


@contextlib.contextmanager
def openvino_genai(job):
    import openvino as ov
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(job["model"], "CPU", INFERENCE_NUM_THREADS=job["threads"])

    def generate(prompts, count):
        ids = np.array([prompt["ids"] for prompt in prompts])
        inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        started = clock()
        result = pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True)
        first = started + result.perf_metrics.get_ttft().mean / 1000
        return result.tokens, sum(map(len, result.tokens)), first

    yield generate


@contextlib.contextmanager
def llama_cpp_python(job):
    """Through its low-level calls, the only ones that run a batch."""
    import llama_cpp as lc

    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(job["model"].encode(), lc.llama_model_default_params())
    vocab_size = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
    contexts, batch = {}, lc.llama_batch_init(8192, 0, 1)
    for sequences in 1, 16:
        settings = lc.llama_context_default_params()
        length = len((job["prompt"] if sequences == 1 else job["warm_up"])["ids"]) + 128
        settings.n_ctx, settings.n_batch, settings.n_seq_max = length * sequences, 8192, sequences
        settings.n_threads = settings.n_threads_batch = job["threads"]
        contexts[sequences] = lc.llama_init_from_model(model, settings)

    def generate(prompts, count):
        context = contexts[len(prompts)]
        lc.llama_memory_clear(lc.llama_get_memory(context), False)
        pending, outputs, position, first = [p["ids"] for p in prompts], [[] for _ in prompts], 0, 0
        for _ in range(count):
            size = len(pending[0])
            batch.n_tokens = size * len(prompts)
            for row in range(batch.n_tokens):
                sequence, i = divmod(row, size)
                batch.token[row], batch.pos[row] = pending[sequence][i], position + i
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = i == size - 1
            assert lc.llama_decode(context, batch) == 0
            logits = np.ctypeslib.as_array(lc.llama_get_logits(context), (len(prompts), vocab_size))
            pending, position = logits.argmax(1)[:, None].tolist(), position + size
            outputs = [old + new for old, new in zip(outputs, pending, strict=True)]
            first = first or clock()
        return outputs, count * len(prompts), first

    yield generate


@contextlib.contextmanager
def ollama(job):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    home = Path(job["model"]).with_suffix(".ollama")
    home.mkdir(exist_ok=True)
    (home / "Modelfile").write_text(f"FROM {job['model']}\n")
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NUM_PARALLEL": "16"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt, count):
        options = {"num_predict": count, "num_thread": job["threads"], "num_ctx": 256}
        options |= {"temperature": 0, "repeat_penalty": 1}
        body = {"model": "rival", "prompt": prompt["text"], "raw": True, "stream": False}
        data = json.dumps(body | {"options": options}).encode()
        return json.load(opener.open(f"http://{host}/api/generate", data))

    def generate(prompts, count):
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(lambda prompt: ask(prompt, count), prompts))
        first = clock() - answers[0]["eval_duration"] / 1e9
        return [a["response"] for a in answers], sum(a["eval_count"] for a in answers), first

    with subprocess.Popen([job["program"], "serve"], env=env, stdout=sys.stderr) as server:
        try:
            create = [job["program"], "create", "rival", "-f", home / "Modelfile"]
            deadline = clock() + 120
            while subprocess.run(create, env=env, stdout=sys.stderr).returncode:
                assert clock() < deadline and server.poll() is None, "ollama did not start"
                time.sleep(0.2)
            yield generate
        finally:
            server.terminate()


RIVALS = {
    "ipex-llm": ipex_llm,
    "OpenVINO GenAI": openvino_genai,
    "llama-cpp-python": llama_cpp_python,
    "ollama": ollama,
}


def speed(job):
    with RIVALS[job["name"]](job) as generate:
        generate([job["warm_up"]], 2)
        started = clock()
        outputs, count, first = generate([job["prompt"]], job["count"])
        result = {
            "output": outputs[0],
            "prefill": len(job["prompt"]["ids"]) / (first - started),
            "decode": (count - 1) / (clock() - first),
        }
        if job["batch"]:
            started = clock()
            _, count, _ = generate(job["batch"], job["count"])
            result["batch"] = count / (clock() - started)
    return result


def quality(job):
    """Mean KL from the saved float32 logits."""
    from edgewise_core.logits import kl_divergence
    from edgewise_core.testing import all_logits
    from edgewise_xpu_gen import load

    if job["model"].endswith(".gguf"):
        import llama_cpp

        model = llama_cpp.Llama(
            job["model"], logits_all=True, n_threads=job["threads"], verbose=False
        )

        def logits(ids):
            model.reset()
            model.eval(ids)
            return model.scores[: len(ids)]
    else:
        engine = load(
            job["model"], engine=job["engine"], device="cpu", threads=job["threads"]
        ).engine

        def logits(ids):
            return all_logits(engine, ids)

    pairs = zip(np.load(job["reference"], mmap_mode="r"), job["texts"], strict=True)
    return np.mean([kl_divergence(expected, logits(ids)).mean() for expected, ids in pairs])


def moonlight_linears(layers, threads):
    """Tokens a second of ipex-llm's 4-bit layers alone, in the shapes that one token meets."""
    import torch
    from ipex_llm.transformers.convert import ggml_convert_low_bit, ggml_tensor_qtype

    def quantised(shapes):
        block = torch.nn.Sequential(*(torch.nn.Linear(*shape, bias=False) for shape in shapes))
        block.config = argparse.Namespace(model_type="llama")
        return list(
            ggml_convert_low_bit(block, ggml_tensor_qtype["sym_int4"], optimize_model=False)
        )

    def mlp(inner):
        return [(2048, inner), (2048, inner), (inner, 2048)]

    torch.set_num_threads(threads)
    attention = [(2048, 3072), (2048, 576), (512, 4096), (2048, 2048)]
    sparse = quantised(attention + 6 * mlp(1408) + mlp(2816))
    linears = quantised([*attention, *mlp(11264), (2048, 163840)])
    for _ in range(layers - 1):
        for layer in sparse:
            linears.append(copy.copy(layer))
            # Weights of its own, so that none is read from the processor's cache.
            linears[-1]._parameters = {**layer._parameters, "weight": copy.deepcopy(layer.weight)}
    assert {type(layer).__name__ for layer in linears} == {"LowBitLinear"}
    inputs, times = [torch.randn(1, 1, layer.in_len) for layer in linears], []
    with torch.inference_mode():
        for _ in range(5):
            started = clock()
            for layer, x in zip(linears, inputs, strict=True):
                layer(x)
            times.append(clock() - started)
    return 1 / min(times)


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    with contextlib.redirect_stdout(sys.stderr):
        if sys.argv[1] == "linears":
            answer = moonlight_linears(*map(int, sys.argv[2:]))
        else:
            answer = {"speed": speed, "quality": quality}[sys.argv[1]](json.loads(sys.argv[2]))
    print(json.dumps(answer))
