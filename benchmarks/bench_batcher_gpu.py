"""The batcher against transformers' `generate` on a GPU, with random models of real shapes.

    bench_batcher_gpu.py --models smol-135m qwen3-4b --loads equal mixed --dtype bfloat16
    bench_batcher_gpu.py --device cpu --models tiny --loads tiny

Ours has its default slots. `generate` gets length-sorted batches of each size in --batches, and is
shown at its best. Both are greedy, and first run once untimed. Outputs end at set lengths.
"""

import argparse
import random
import time

import torch
import transformers

from edgewise_batcher import hf
from measure import Run, compare


def _shapes(vocabulary, hidden, inner, layers, heads, kv_heads):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


MODELS = {
    "tiny": ("llama", _shapes(320, 64, 128, 2, 4, 2)),
    "smol-135m": ("llama", _shapes(49152, 576, 1536, 30, 9, 3)),
    "smol-1.7b": ("llama", _shapes(49152, 2048, 8192, 24, 32, 32)),
    "qwen3-4b": ("qwen3", _shapes(151936, 2560, 9728, 36, 32, 8)),
    "qwen3-30b-6-layers": ("qwen3_moe", _shapes(151936, 2048, 6144, 6, 32, 4)),
    "gpt2": ("gpt2", {}),
    "gptj-6b": ("gptj", {}),
    "t5-small": ("t5", {"decoder_start_token_id": 0}),
}
# Prompts, and the ranges of their tokens in and out.
LOADS = {
    "tiny": (6, (3, 20), (2, 9)),
    "equal": (64, (128, 128), (64, 64)),
    "mixed": (256, (16, 384), (8, 96)),
    "long": (32, (960, 960), (16, 16)),
}


def build(name, device, dtype):
    model_type, shapes = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **shapes)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(transformers, kind).from_config(config, dtype=dtype).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def workload(name, vocabulary):
    count, sizes, budgets = LOADS[name]
    rng = random.Random(0)
    prompts = [rng.choices(range(3, vocabulary), k=rng.randint(*sizes)) for _ in range(count)]
    return prompts, [rng.randint(*budgets) for _ in prompts]


def generate(model, prompts, budgets, batch):
    seq2seq, outputs = model.config.is_encoder_decoder, {}
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(order), batch):
        indices = order[start : start + batch]
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(prompts[index]) for index in indices],
            batch_first=True,
            padding_side="right" if seq2seq else "left",
        ).to(model.device)
        most = max(budgets[index] for index in indices)
        rows = model.generate(ids, attention_mask=ids.sign(), max_new_tokens=most, do_sample=False)
        outputs.update(zip(indices, rows[:, -most:].tolist(), strict=True))
    return [outputs[index][:budget] for index, budget in enumerate(budgets)]


def timed(function, *arguments):
    """Both sides end by reading their tokens from the device, so the host's clock will do."""
    cuda = torch.cuda.is_initialized()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    outputs = function(*arguments)
    seconds = time.perf_counter() - started
    peak = torch.cuda.max_memory_allocated() / 2**20 if cuda else 0
    return Run(seconds, peak, outputs, peak)


def shortfall(model, prompts, outputs):
    """How far the chosen logits lie below a plain pass's best, in standard deviations.

    Rounding turns a random model's many near ties, so tokens cannot be compared. A token drawn at
    random falls short by 3 or more.
    """
    gaps = []
    for prompt, output in list(zip(prompts, outputs, strict=True))[:: -(-len(prompts) // 4)]:
        inputs = {"input_ids": prompt + output[:-1]}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": prompt, "decoder_input_ids": [0, *output[:-1]]}
        with torch.inference_mode():
            tensors = {key: torch.tensor([ids], device=model.device) for key, ids in inputs.items()}
            logits = model(**tensors).logits[0, -len(output) :].float()
        gaps += ((logits.amax(1) - logits[range(len(output)), output]) / logits.std(1)).tolist()
    return sum(gaps) / len(gaps)


def bench(title, model, load, batches, repeats):
    prompts, budgets = workload(load, model.config.vocab_size)

    def ours():
        return [result.tokens for result in hf.generate(model, prompts, budgets)]

    def agree(*runs):
        mine, theirs = (shortfall(model, prompts, run.stdout) for run in runs)
        if list(map(len, runs[0].stdout)) != budgets or mine > 2 * theirs + 0.01:
            raise SystemExit(f"{title}: our tokens fall short by {mine}, generate's by {theirs}.")

    sizes = sorted({min(batch, len(prompts)) for batch in batches})
    first = timed(ours)
    trials = {size: timed(generate, model, prompts, budgets, size).seconds for size in sizes}
    if len(sizes) > 1:  # a first run also chooses kernels
        trials = {size: timed(generate, model, prompts, budgets, size).seconds for size in sizes}
    best = min(trials, key=trials.get)
    print(f"Untimed: ours {first.seconds:.2f} s;", *(f"[{n}] {s:.2f} s" for n, s in trials.items()))
    compare(
        f"{title}, {load} [{best}]",
        lambda: timed(ours),
        lambda: timed(generate, model, prompts, budgets, best),
        agree,
        repeats,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[1:])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS)[1:])
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in args.models:
        model = build(name, args.device, getattr(torch, args.dtype))
        for load in args.loads:
            bench(f"{name}, {args.dtype}", model, load, args.batches, args.repeats)


if __name__ == "__main__":
    main()
