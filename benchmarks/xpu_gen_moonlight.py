"""Memory and speed on a random checkpoint with Moonlight's real shapes.

`prepare` writes and converts it; all 27 layers take 42 GB of disk. `time` generates from it.
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from edgewise_core.system.hub import TEXT_FILES, model_folder
from edgewise_xpu_gen.model.architectures import Inventory
from edgewise_xpu_gen.model.config import parse_config
from edgewise_xpu_gen.weights.folder import ConvertedFolder, stored_bytes, usual_bits
from measure import run_command
from xpu_gen_rivals import bandwidth

CONFIG = {
    "model_type": "deepseek_v3",
    "vocab_size": 163840,
    "max_position_embeddings": 8192,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_theta": 50000,
    "rms_norm_eps": 1e-5,
}
SCRIPTS = Path(sys.executable).parent


def write_checkpoint(folder, layers, sizes=None, words=None):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | {"num_hidden_layers": layers} | (sizes or {})
    (folder / "config.json").write_text(json.dumps(config))
    words = words or model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", TEXT_FILES)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(words / name, folder / name)
    # Tensors are overlapping cuts of one pool, because drawing 16 billion numbers takes minutes.
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(2**24 + 1, np.float32)).astype(ml_dtypes.bfloat16)
    pool = np.tile(pool, 3 + config["vocab_size"] * config["hidden_size"] // 2**24)
    shard, count = {}, 0
    for weight in Inventory(parse_config(config)).weights.values():
        for name, rows in weight.parts.items():
            start, size = random.integers(2**24), rows * (weight.columns or 1)
            tensor = pool[start : start + size]
            shard[name] = tensor.reshape(rows, -1) if weight.columns else tensor + ("norm" in name)
        if sum(tensor.nbytes for tensor in shard.values()) > 2**29:
            save_file(shard, folder / f"{count:03}.safetensors")
            shard, count = {}, count + 1
    save_file(shard, folder / f"{count:03}.safetensors")


def prepare(args):
    source, target = args.folder / "source", args.folder / "converted"
    write_checkpoint(source, args.layers)
    run = run_command(
        [
            SCRIPTS / "xpu-convert",
            source,
            "-o",
            target,
            "--effort",
            "none",
            "--threads",
            args.threads,
        ]
    )
    sizes = [sum(f.stat().st_size for f in folder.iterdir()) / 1e9 for folder in (source, target)]
    print(f"{args.layers} layers: {sizes[0]:.1f} GB to {sizes[1]:.1f} GB", end=" ")
    print(f"in {run.seconds:.0f} s, peak {run.peak_mb:.0f} MB")
    shutil.rmtree(source)


def time_it(args):
    model = ConvertedFolder(args.folder / "converted")
    share = CONFIG["num_experts_per_tok"] / CONFIG["n_routed_experts"]
    per_token = sum(
        stored_bytes(weight, usual_bits(weight, model.bits)) * (share if ".experts." in name else 1)
        for name, weight in model.inventory.weights.items()
        if "embed" not in name
    )
    speed = bandwidth(int(args.threads))
    print(f"{speed / 1e9:.1f} GB/s, {per_token / 1e9:.2f} GB a token: {speed / per_token:.1f}/s")
    line = [SCRIPTS / "xpu-gen", "-m", model.path, "--json", "--ignore-eos", "--device", "cpu"]
    line += ["--threads", args.threads, "--engine", args.engine, "--raw"]
    line += ["--prompt", " ".join(map(str, range(100, 132)))]
    ratios = []
    for _ in range(args.repeats):
        ours = json.loads(run_command(line).stdout)
        print({key: round(value, 1) for key, value in ours.items() if type(value) in (int, float)})
        if args.ipex_python:
            rivals = Path(__file__).with_name("xpu_gen_rivals.py")
            layers = str(len(model.config.layers))
            theirs = float(
                run_command([args.ipex_python, rivals, "linears", layers, args.threads]).stdout
            )
            ratios.append(ours["decode_tokens_per_s"] / theirs)
            print(f"ipex-llm's linear layers alone: {theirs:.1f} tokens/s")
    if ratios:
        print(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["prepare", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--engine", default="native")
    parser.add_argument("--ipex-python", help="the Python of an environment with ipex-llm")
    arguments = parser.parse_args()
    (prepare if arguments.step == "prepare" else time_it)(arguments)
