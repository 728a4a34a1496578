"""xpu-gen against ipex-llm, llama-cpp-python, ollama and OpenVINO GenAI, at 4 bits on the CPU.

Ours is timed through its command. Loading is left out on all sides. The text is wikitext's test
set, from --data-dir. A rival whose program is not given is left out, and said to be.
The steps `release` and `latent` time the native engine against the programs in --release instead.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import xpu_gen_release
from edgewise_core.system.files import staged
from edgewise_core.system.hub import model_folder
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_xpu_gen import convert
from edgewise_xpu_gen.weights.folder import ConvertedFolder
from measure import run_command
from xpu_gen_rivals import NO_TELEMETRY, bandwidth

XPU_GEN = Path(sys.executable).with_name("xpu-gen")
RIVALS = Path(__file__).with_name("xpu_gen_rivals.py")
WIKITEXT = "EleutherAI/wikitext_document_level/wikitext-2-raw-v1/test.jsonl"
NEW_TOKENS = 32


def write_gguf(source, target):
    """Q4_0 with a Q8_0 embedding, for a Llama with SmolLM2's tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401
    from safetensors.numpy import load_file

    config = json.loads((source / "config.json").read_text())
    words = json.loads((source / "tokenizer.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    vocab, special = words["model"]["vocab"], {token["id"] for token in words["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([3 if id_ in special else 1 for id_ in range(len(vocab))])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(source / "model.safetensors").items():
        values = tensor.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE turns neighbours
            values = (
                values.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        kind = "F32" if values.ndim == 1 else "Q8_0" if "embed" in name else "Q4_0"
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare(args):
    """Each contestant's model. Those under --work are kept for the next run."""
    source, work = model_folder(args.model), args.work.absolute() / args.model.rpartition("/")[2]
    for bits in 4, 8:
        if not (work / f"int{bits}").exists():
            convert(source, work / f"int{bits}", bits=bits)
    if not (gguf := work / "q4_0.gguf").exists():
        with staged(gguf) as file:
            write_gguf(source, file)
    if args.optimum_cli and not (work / "optimum").exists():
        line = [args.optimum_cli, "export", "openvino", "-m", source, work / "optimum"]
        line += ["--task", "text-generation-with-past", "--weight-format", "int4"]
        subprocess.run([*line, "--group-size", "32", "--sym", "--ratio", "1"], check=True)
    models = {
        "xpu-gen native": work / "int4",
        "xpu-gen openvino": work / "int4",
        "ipex-llm": args.ipex_python and source,
        "llama-cpp-python": gguf,
        "ollama": args.ollama and gguf,
        "OpenVINO GenAI": (work / "optimum").exists() and work / "optimum",
    }
    if absent := [name for name, model in models.items() if not model]:
        print(f"Left out: {', '.join(absent)}. See --help.")
    wanted = [name for name in models if re.search(args.only, name)]
    return work, {name: models[name] for name in wanted if models[name]}


def ask_rival(args, step, name, **job):
    python = args.ipex_python if name == "ipex-llm" else sys.executable
    job |= {"name": name, "threads": args.threads, "program": args.ollama}
    run = run_command([python, RIVALS, step, json.dumps(job, default=str)])
    return json.loads(run.stdout), run.peak_mb


def time_ours(args, engine, model, prompt, batch):
    line = [XPU_GEN, "-m", model, "--engine", engine, "--device", "cpu", "--raw", "--ignore-eos"]
    line += ["--threads", str(args.threads), "--n-predict", str(NEW_TOKENS)]
    run = run_command([*line, "--json", "--prompt", prompt["text"]])
    one = json.loads(run.stdout)
    assert one["prompt_token_count"] == len(prompt["ids"])
    result = {
        "output": one["tokens"],
        "prefill": one["prefill_tokens_per_s"],
        "decode": one["decode_tokens_per_s"],
    }
    if batch:
        lines = "\n".join(json.dumps(prompt["text"]) for prompt in batch)
        (file := model.with_name("prompts.jsonl")).write_text(lines)
        done = subprocess.run([*line, "--prompts-file", file], capture_output=True, check=True)
        result["batch"] = float(re.search(rb"([\d.]+) tokens/s", done.stderr)[1])
    started = time.perf_counter()
    with subprocess.Popen([*line, "--n-predict", "1"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        result["start"] = time.perf_counter() - started
    return result, one["peak_memory_mb"]


def speed(args, work, models, tokenizer, documents):
    def cut(ids):
        text = tokenizer.decode(ids)
        return {"text": text, "ids": tokenizer.encode(text)}

    prompt = cut([id_ for ids in documents for id_ in ids][: args.prompt_tokens])
    batch = [cut(ids[40:72]) for ids in documents[1:]]
    batch = [item for item in batch if len(item["ids"]) == 32][:16] * (args.prompt_tokens < 256)
    runs, peaks, rates = {name: [] for name in models}, {}, []
    for _ in range(args.repeats):
        rates.append(bandwidth(args.threads))
        for name, model in models.items():
            if name.startswith("xpu-gen"):
                result, peak = time_ours(args, name.split()[1], model, prompt, batch)
            else:
                job = {"prompt": prompt, "batch": batch, "warm_up": cut(documents[-1][50:58])}
                result, peak = ask_rival(args, "speed", name, model=model, count=NEW_TOKENS, **job)
            runs[name].append(result)
            peaks[name] = max(peak, peaks.get(name, 0))

    # Each quantises in its own way, so the texts part ways: they are shown, and KL compares them.
    for name, (first, *_) in runs.items():
        output = first["output"]
        print(f"{name}: {output if isinstance(output, str) else tokenizer.decode(output)!r:.70}")
    ours = ConvertedFolder(work / "int4")
    size = ours.size + 2 * ours.inventory.cached_values * len(prompt["ids"])
    rate = statistics.median(rates)
    print(
        f"\n{rate / 1e9:.1f} GB/s and {size / 1e6:.0f} MB a token allow {rate / size:.0f} tokens/s"
    )
    keys = ["prefill", "decode", "batch"][: 3 if batch else 2]
    print(f"| | {' | '.join(keys)} | peak MB | first token, s |")
    for name, results in runs.items():
        cells = [f"{statistics.median(r[key] for r in results):.1f}" for key in keys]
        start = (
            f"{statistics.median(r['start'] for r in results):.1f}" if "start" in results[0] else ""
        )
        print(f"| {name} | {' | '.join(cells)} | {peaks[name]:.0f} | {start} |")
    for mine in (name for name in runs if name.startswith("xpu-gen")):
        for rival in (name for name in runs if not name.startswith("xpu-gen")):
            pairs = list(zip(runs[mine], runs[rival], strict=True))
            ratios = [[a[key] / b[key] for a, b in pairs] for key in keys]
            cells = [f"{statistics.median(r):.2f}x ({min(r):.2f}-{max(r):.2f})" for r in ratios]
            print(f"| {mine} / {rival} | {' | '.join(cells)} |")


def quality(args, work, models, documents):
    import torch
    from transformers import AutoModelForCausalLM

    texts = [ids[:512] for ids in documents if len(ids) >= 512][:6]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    with torch.inference_mode():
        np.save(work / "logits.npy", [model(torch.tensor([t])).logits[0].numpy() for t in texts])
    models |= {f"{name} 8 bits": work / "int8" for name in models if name.startswith("xpu-gen")}
    models.pop("ollama", None)  # it runs llama-cpp-python's file, and gives no logits
    print(f"| | KL over {len(texts)} x 512 tokens |")
    for name, path in models.items():
        engine = "native" if "native" in name else name if name == "ipex-llm" else "openvino"
        job = {"model": path, "engine": engine, "texts": texts, "reference": work / "logits.npy"}
        print(f"| {name} | {ask_rival(args, 'quality', name, **job)[0]:.4f} |", flush=True)
    (work / "logits.npy").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = "speed, quality, release, latent"
    parser.add_argument("steps", nargs="*", default=["speed", "quality"], help=steps)
    parser.add_argument("--release", type=Path, help="the bin folder of an earlier release")
    parser.add_argument("--layers", type=int, default=3, help="for latent")
    parser.add_argument("--depth", type=int, default=4000, help="for latent")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("EDGEWISE_DATA_DIR"))
    parser.add_argument("--work", type=Path, default=Path("build/bench-xpu-gen"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--ipex-python", help="such as .nox/ipex/bin/python")
    parser.add_argument("--ollama", help="the program")
    parser.add_argument("--optimum-cli", help="the program, which exports for OpenVINO GenAI")
    args = parser.parse_args()
    if args.data_dir is None:
        parser.error(f"--data-dir or EDGEWISE_DATA_DIR must name a folder with {WIKITEXT}")
    os.environ.update(NO_TELEMETRY)
    if {"release", "latent"} & {*args.steps} and args.release is None:
        parser.error("The steps release and latent need --release.")
    with (args.data_dir / WIKITEXT).open(encoding="utf-8") as lines:
        pages = [json.loads(line)["page"][:20000] for line in lines]

    def prompt_of(folder):
        tokenizer = load_tokenizer(folder)
        return tokenizer.decode(tokenizer.encode("".join(pages[:8]))[: args.prompt_tokens])

    if "release" in args.steps:
        xpu_gen_release.dense(args, prompt_of)
    if "latent" in args.steps:
        xpu_gen_release.latent(args)
    if not {"speed", "quality"} & {*args.steps}:
        return
    work, models = prepare(args)
    tokenizer = load_tokenizer(work / "int4")
    documents = list(map(tokenizer.encode, pages))
    if "speed" in args.steps:
        speed(args, work, models, tokenizer, documents)
    if "quality" in args.steps:
        quality(args, work, models, documents)


if __name__ == "__main__":
    main()
