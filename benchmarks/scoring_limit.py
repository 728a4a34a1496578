"""How near scoring comes to its limit: the tokens that must run, at the runtime's best rate."""

import contextlib
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import edgewise_et_eval
import edgewise_mnn_eval
from edgewise_core.probes import probe_tokens
from edgewise_core.system.machine import cores
from edgewise_core.tokenizer_files import load_tokenizer
from edgewise_core.workers.process import Process
from edgewise_et_eval.backends import open_file
from edgewise_mnn_eval.backend import MnnBackend
from feature_inputs import LARGE

WORK = {
    "piqa, 100": ("piqa", {"limit": 100}),
    "mmlu, 5-shot, 60": ("mmlu_computer_security", {"limit": 60, "num_fewshot": 5}),
    "wikitext, 2": ("wikitext", {"limit": 2, "max_length": 1024}),
}


def best_rate(backend):
    """Tokens a second on one thread, at the best length of call, asking for no logits."""
    engine, rates = backend.load(1).engine, []
    for length in (32, 64, 128, 256) * 3:
        tokens = probe_tokens(engine.facts, length, seed=0)
        started = time.perf_counter()
        engine.forward(tokens, 0, 0)
        rates.append(length / (time.perf_counter() - started))
    return max(rates)


def tokens_needed(samples, tokenizer, window):
    """The size of the requests' prefix tree, or of the whole windows that lm-eval asks for."""
    requests = [texts for sample in samples for texts in sample["arguments"]]
    inputs = sorted(tokenizer.encode("".join(texts))[:-1] for texts in requests)
    if len(requests[0]) == 1:
        return sum(math.ceil((len(ids) + 1) / window) * window for ids in inputs)
    return sum(len(b) - len(os.path.commonprefix([a, b])) for a, b in pairwise([[], *inputs]))


def report(inputs):
    tokenizer = load_tokenizer(LARGE)
    mnn, et = inputs["mnn-360m"], inputs["et-360m"]
    print("\n| Work | Tokens needed | Run | Best rate | Limit, s | Scoring, s | Share |")
    for name, package, path, backend in (
        ("mnn-eval", edgewise_mnn_eval, mnn, MnnBackend(mnn)),
        ("et-eval", edgewise_et_eval, et, open_file(et)),
    ):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
            workers = [stack.enter_context(contextlib.closing(Process(1))) for _ in range(cores())]
            calls = [pool.submit(worker.call, best_rate, backend) for worker in workers]
            rate = sum(call.result() for call in calls)
        for label, (task, options) in WORK.items():
            results = package.evaluate(path, task, log_samples=True, fresh=True, **options)
            about = results["edgewise"]
            needed = tokens_needed(results["samples"][task], tokenizer, about["window"])
            limit, seconds = needed / rate, about["seconds"]["score"]
            print(
                f"| {name}, {label} | {needed:,} | {about['tokens']['run']:,} | {rate:.0f} "
                f"| {limit:.1f} | {seconds:.1f} | {limit / seconds:.0%} |",
                flush=True,
            )
