"""Export and check a random checkpoint with Qwen3-4B's shapes, within a limit of memory.

Usage: real_size.py FOLDER [--layers 36] [--limit-gb 8] [--exporters mnn et xpu]

The checkpoint (8 GB) is kept in FOLDER, and an export needs 23 GB more while it runs. Linux only.
A command is killed once its processes' private memory, sampled 20 times a second, passes the limit.
Mapped files do not count, since the kernel can drop their pages. The commands are told the limit.
To have the kernel enforce it too, start this in a cgroup:

    systemd-run --user --scope -p MemoryMax=8G -p MemorySwapMax=0 python real_size.py FOLDER

No gate is switched off. The logits have a standard deviation of 2, so a file that computed another
model would have a KL near 4, and be refused. The KL says nothing of a trained model's.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil

from edgewise_core.source.checkpoint import Checkpoint
from measure import BIN

WIDTH, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY = 2560, 9728, 32, 8, 128, 151_936
GB = 10**9
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTERS = {
    "mnn": ("mnn-export", "mnn"),
    "et": ("et-export", "et/model.pte"),
    "xpu": ("xpu-convert", "xpu"),
}


def copy_tokenizer(donor, folder):
    """With made-up words up to the model's vocabulary, or the two would not belong together."""
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((donor / "tokenizer.json").read_text(encoding="utf-8"))
    words = tokenizer["model"]["vocab"]
    words |= {f"word{token}": token for token in range(len(words), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def make(folder, layers):
    """A layer at a time. config.json is last, so it marks a whole checkpoint."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    draws, places = torch.Generator().manual_seed(0), {}

    def normal(rows, columns, deviation=0.02):
        values = torch.empty(rows, columns, dtype=torch.bfloat16)
        for part in values.split(4096):
            part.copy_(torch.randn(part.shape, generator=draws) * deviation)
        return values

    def ones(size):
        return torch.ones(size, dtype=torch.bfloat16)

    def save(shard, prefix, weights):
        name = f"model-{shard}.safetensors"
        tensors = {f"{prefix}.{key}.weight": value for key, value in weights.items()}
        save_file(tensors, folder / name, {"format": "pt"})
        places.update(dict.fromkeys(tensors, name))

    small = 0.02 / (2 * layers) ** 0.5  # as GPT-2 starts, so that depth does not amplify errors
    for index in range(layers):
        weights = {
            "input_layernorm": ones(WIDTH),
            "self_attn.q_proj": normal(HEADS * HEAD, WIDTH),
            "self_attn.k_proj": normal(KV_HEADS * HEAD, WIDTH),
            "self_attn.v_proj": normal(KV_HEADS * HEAD, WIDTH),
            "self_attn.o_proj": normal(WIDTH, HEADS * HEAD, small),
            "self_attn.q_norm": ones(HEAD),
            "self_attn.k_norm": ones(HEAD),
            "post_attention_layernorm": ones(WIDTH),
            "mlp.gate_proj": normal(INNER, WIDTH),
            "mlp.up_proj": normal(INNER, WIDTH),
            "mlp.down_proj": normal(WIDTH, INNER, small),
        }
        save(index, f"model.layers.{index}", weights)
    table = normal(VOCABULARY, WIDTH, 2 / WIDTH**0.5)
    save("rest", "model", {"embed_tokens": table, "norm": ones(WIDTH)})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    donor = Checkpoint.find(TOKENIZER)
    copy_tokenizer(donor.folder, folder)
    config = {key: donor.config[key] for key in ("bos_token_id", "eos_token_id")} | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def limited(command, limit):
    """What became of it, its seconds, and the peak of its private bytes.

    `measure.held_mb` walks the page tables, which at this size is too slow to catch a brief peak.
    """
    started, peak = time.perf_counter(), 0
    told = os.environ | {"EDGEWISE_MEMORY_GB": str(limit / GB)}
    process = subprocess.Popen([BIN / command[0], *command[1:]], env=told)
    family, listed = [], 0
    while process.poll() is None:
        private = 0
        if time.perf_counter() > listed + 1:  # a new process is small for longer than this
            listed = time.perf_counter()
            with contextlib.suppress(psutil.Error):
                family = [first := psutil.Process(process.pid), *first.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.Error):
                memory = member.memory_info()
                private += memory.rss - memory.shared
        if (peak := max(peak, private)) > limit:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
        time.sleep(0.05)
    outcome = f"exit {process.returncode}" if process.returncode else "done"
    return "over the limit" if peak > limit else outcome, time.perf_counter() - started, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--limit-gb", type=float, default=8)
    parser.add_argument("--exporters", nargs="*", choices=EXPORTERS, default=["mnn"])
    args = parser.parse_args()
    source, exports = args.folder / f"random-{args.layers}", args.folder / f"exports-{args.layers}"
    if not (source / "config.json").exists():
        make(source, args.layers)
    rows = []
    for exporter, name in map(EXPORTERS.get, args.exporters):
        shutil.rmtree(exports / Path(name).parts[0], ignore_errors=True)
        (output := exports / name).parent.mkdir(parents=True, exist_ok=True)
        for command in [exporter, source, "-o", output], ["edgewise", "check", output]:
            title = exporter if command[0] == exporter else f"edgewise check {name}"
            rows.append((title, *limited(command, args.limit_gb * GB)))
            if rows[-1][1] != "done":
                break
    print("| Command | Outcome | Seconds | Private GB |\n|---|---|---|---|")
    for title, outcome, seconds, peak in rows:
        print(f"| {title} | {outcome} | {seconds:.0f} | {peak / GB:.1f} |")
    raise SystemExit(any(outcome != "done" for _, outcome, *_ in rows))


if __name__ == "__main__":
    main()
