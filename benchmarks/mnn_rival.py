"""The method of MNN's own script, repaired: lm-eval's HFLM, a reset, and one all-logits forward
pass for each request. Usage: mnn_rival.py MODEL SOURCE TASK LIMIT SHOTS THREADS OUTPUT [MEMORY]
"""

import json
import os
import sys
import time
from pathlib import Path

import lm_eval
import MNN.llm
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig, AutoTokenizer

spent = 0.0


class RepairedLM(HFLM):
    def __init__(self, folder, source, threads, memory="low"):
        self.llm = MNN.llm.create(f"{folder}/config.json")
        self.llm.set_config({"thread_num": threads, "sampler_type": "greedy", "reuse_kv": True})
        self.llm.set_config({"memory": memory})
        self.llm.load()
        # HFLM asks its model for these and nothing else.
        shell = torch.nn.Module()
        shell.config, shell.device = AutoConfig.from_pretrained(source), torch.device("cpu")
        shell.tie_weights = lambda: None
        tokenizer = AutoTokenizer.from_pretrained(source)
        super().__init__(shell, backend="causal", tokenizer=tokenizer, max_length=2048)

    def _forward(self, tokens):
        return torch.from_numpy(self.llm.forward(tokens).read().copy())

    def _start(self, all_logits):
        self.llm.set_config({"all_logits": all_logits})
        self.llm.reset()
        self.llm.generate_init()

    def _model_call(self, inps, **_):
        self._start(all_logits=True)
        return self._forward(inps[0].tolist())

    def _model_generate(self, context, max_length, stop, **_):
        self._start(all_logits=False)
        tokens, new = context[0].tolist(), []
        while len(tokens) + len(new) < max_length:
            new.append(int(self._forward(new[-1:] or tokens).argmax()))
            text = self.tokenizer.decode(new[-16:])
            if new[-1] == self.eot_token_id or any(word in text for word in stop):
                break
        return torch.tensor([tokens + new])


def timed(method):
    def run(*args, **kwargs):
        global spent
        started = time.perf_counter()
        answers = method(*args, **kwargs)
        spent += time.perf_counter() - started
        return answers

    return run


folder, source, task, limit, shots, threads, output, *memory = sys.argv[1:]
# MNN's threads spin between calls, so torch's would only fight them.
torch.set_num_threads(1)
model = RepairedLM(folder, source, int(threads), *memory)
for kind in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
    setattr(model, kind, timed(getattr(model, kind)))
results = lm_eval.simple_evaluate(
    model, tasks=[task], limit=int(limit), num_fewshot=int(shots), bootstrap_iters=1000
)
answers = {name: [one["resps"] for one in rows] for name, rows in results["samples"].items()}
Path(output).write_text(json.dumps({"answers": answers, "scoring": spent}))
os._exit(0)  # MNN crashes when the interpreter tears it down
