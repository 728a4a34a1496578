"""The batcher against a per-slot loop, transformers and CTranslate2.

    bench_batcher.py host
    bench_batcher.py t5 --prompts 500 --repeats 1 --sides ours:64 generate:64 ct2:64
    bench_batcher.py smol --questions gsm8k/main/test.jsonl --prompts 256 --new-tokens 128

A side is NAME:BATCH, and `ours` alone has its default slots. Name a side several times to find its
best batch. Every side runs greedy in float32 on all cores, in turn in one process, after a warm-up.
Loading is not timed.
"""

import argparse
import functools
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from batcher_workload import BUDGETS, MODELS, make_prompts
from edgewise_batcher import batch_inference, hf

# Each side's best batch of those tried, for up to 64 prompts and for more.
SIDES = {
    "t5": ("ours generate:48 ct2:48", "ours generate:96 ct2:96"),
    "smol": (
        "ours generate:48 generate_batch:48 ct2:24",
        "ours generate:48 generate_batch:48 ct2:48",
    ),
}


def report(title, sides, repeats, unit="s", scale=1):
    """Time `sides` in turn and print a row for each, with its ratio to the first."""
    seconds, outputs = {name: [] for name in sides}, {}
    for _, (name, side) in itertools.product(range(repeats), sides.items()):
        gc.collect()
        started = time.perf_counter()
        outputs[name] = side()
        seconds[name].append(time.perf_counter() - started)
    first = next(iter(sides))
    for name in sides:
        same = sum(list(a) == list(b) for a, b in zip(outputs[first], outputs[name], strict=True))
        # Rounding may turn a near tie, but not one output in fifty.
        if same < 0.98 * len(outputs[first]):
            raise SystemExit(f"{name} agrees with {first} on only {same} outputs.")
        ratios = [theirs / ours for ours, theirs in zip(seconds[first], seconds[name], strict=True)]
        print(
            f"| {title} | {name} | {statistics.median(seconds[name]) * scale:.2f} {unit} "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) "
            f"| {same} of {len(outputs[first])} the same | {repeats} runs |",
            flush=True,
        )
    return outputs[first]


def per_slot_loop(dataset, model, width, eos, micro_batch_size):
    """The plain way to keep fixed buffers filled: torch indexing, a slot at a time."""
    source, target = torch.zeros(2, micro_batch_size, width, dtype=torch.long)
    source_mask, target_mask = torch.zeros(2, micro_batch_size, width, dtype=torch.half)
    lens = torch.ones(micro_batch_size, dtype=torch.long)
    waiting, owners, outputs = enumerate(dataset), {}, [None] * len(dataset)
    while True:
        for slot in range(micro_batch_size):
            if slot not in owners and (entry := next(waiting, None)):
                owners[slot], (source[slot], source_mask[slot]) = entry
                target[slot], target_mask[slot], lens[slot] = 0, 0, 1
                target_mask[slot, 0] = 1
        if not owners:
            return outputs
        tokens = model(source, source_mask, target, target_mask, lens)
        for slot in list(owners):
            size = int(lens[slot])
            target[slot, size], target_mask[slot, size], lens[slot] = tokens[slot], 1, size + 1
            if tokens[slot] == eos:
                outputs[owners.pop(slot)] = target[slot, 1 : size + 1].clone()


def bench_host(slots, repeats):
    """A model that only replays recorded answers; outputs are 2 to 126 tokens long."""
    sizes = torch.randint(2, 127, (max(400, 8 * slots),), generator=torch.manual_seed(0))
    dataset = [(size.repeat(128), torch.ones(128, dtype=torch.long)) for size in sizes]
    answers = []

    def record(source, source_mask, target, target_mask, lens):
        answers.append(torch.where(lens == source[:, 0], 1, 7))
        return answers[-1]

    def replay(function):
        script = iter(answers)
        return function(dataset, lambda *_: next(script), 128, 1, micro_batch_size=slots)

    batch_inference(dataset, record, 128, 1, micro_batch_size=slots)
    sides = {"ours": lambda: replay(batch_inference), "loop": lambda: replay(per_slot_loop)}
    report(f"host, {slots} slots", sides, repeats, "us a step", 1e6 / len(answers))


class Sides:
    """Each public method maps prompts and a batch size to new tokens."""

    def __init__(self, name, with_ct2):
        self.seq2seq, self.budget = name == "t5", BUDGETS[name]
        kind = "AutoModelForSeq2SeqLM" if self.seq2seq else "AutoModelForCausalLM"
        self.model = getattr(transformers, kind).from_pretrained(MODELS[name], dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
        self.eos = self.model.generation_config.eos_token_id
        if with_ct2:
            import ctranslate2

            engine = ctranslate2.Translator if self.seq2seq else ctranslate2.Generator
            with tempfile.TemporaryDirectory() as folder:
                converter = ctranslate2.converters.TransformersConverter(MODELS[name])
                converter.convert(folder, quantization="float32", force=True)
                self.engine = engine(
                    folder, compute_type="float32", intra_threads=torch.get_num_threads()
                )

    def ours(self, prompts, batch):
        return [result.tokens for result in hf.generate(self.model, prompts, self.budget, batch)]

    def generate(self, prompts, batch):
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        outputs = [None] * len(prompts)
        for start in range(0, len(order), batch):
            indices = order[start : start + batch]
            inputs = self.tokenizer.pad(
                {"input_ids": [prompts[index] for index in indices]},
                padding_side="right" if self.seq2seq else "left",
                return_tensors="pt",
            )
            rows = self.model.generate(**inputs, max_new_tokens=self.budget, do_sample=False)
            rows = rows[:, 1 if self.seq2seq else inputs["input_ids"].shape[1] :].tolist()
            for index, row in zip(indices, rows, strict=True):
                outputs[index] = row[: row.index(self.eos) + 1] if self.eos in row else row
        return outputs

    def generate_batch(self, prompts, batch):
        results = self.model.generate_batch(
            prompts,
            generation_config=transformers.GenerationConfig(
                max_new_tokens=self.budget, do_sample=False, eos_token_id=self.eos
            ),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=batch + 16, max_batch_tokens=256, max_requests_per_batch=batch
            ),
            progress_bar=False,
        )
        found = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
        return [found[tuple(prompt)] for prompt in prompts]

    def ct2(self, prompts, batch):
        pieces = list(map(self.tokenizer.convert_ids_to_tokens, prompts))
        options = {"max_batch_size": batch, "beam_size": 1, "return_end_token": True}
        if self.seq2seq:
            results = self.engine.translate_batch(
                pieces, max_decoding_length=self.budget, min_decoding_length=0, **options
            )
            return [self.tokenizer.convert_tokens_to_ids(r.hypotheses[0]) for r in results]
        shared = len(
            list(
                itertools.takewhile(
                    lambda column: len(set(column)) == 1, zip(*prompts, strict=False)
                )
            )
        )
        results = self.engine.generate_batch(
            [piece[shared:] for piece in pieces],
            static_prompt=pieces[0][:shared],
            max_length=self.budget,
            include_prompt_in_result=False,
            end_token=[self.eos],
            **options,
        )
        return [result.sequences_ids[0] for result in results]


def bench_model(name, count, wanted, args):
    sides = Sides(name, any(side.startswith("ct2") for side in wanted))
    methods = {}
    for side in wanted:
        method, _, batch = side.partition(":")
        methods[side] = getattr(sides, method), int(batch) if batch else None
    for method in {method for method, _ in methods.values()}:
        sides.budget = 3
        method(make_prompts(sides.tokenizer, 12), 12)
    sides.budget = args.new_tokens or BUDGETS[name]
    prompts = make_prompts(sides.tokenizer, count, args.questions)
    calls = {
        side: functools.partial(method, prompts, batch) for side, (method, batch) in methods.items()
    }
    outputs = report(f"{name}, {count} prompts", calls, args.repeats)
    for label, rows in ("in", prompts), ("out", outputs):
        sizes = list(map(len, rows))
        print(f"Tokens {label}: {min(sizes)} to {max(sizes)}, {sum(sizes)} in all")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=["host", *MODELS], help="default: all")
    parser.add_argument("--prompts", type=int, nargs="+", default=[48, 500])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sides", nargs="+")
    parser.add_argument("--questions", type=Path, help="JSON Lines with the key `question`")
    parser.add_argument("--new-tokens", type=int, help="default: 48, and 64 for T5")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for part in [args.part] if args.part else ["host", *MODELS]:
        if part == "host":
            for slots in 8, 64, 512:
                bench_host(slots, args.repeats)
        else:
            for count in args.prompts:
                wanted = args.sides or SIDES[part][count > 64].split()
                bench_model(part, count, wanted, args)


if __name__ == "__main__":
    main()
