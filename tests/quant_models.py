"""The runtimes' grids, and a file's arithmetic simulated in transformers."""

import contextlib

import torch
from transformers import AutoModelForCausalLM

from edgewise_core.source.checkpoint import Checkpoint
from edgewise_quant import BRIDGE, HEAD, TABLE, Grid, Target
from edgewise_quant.gptq import round_inputs
from edgewise_quant.run import Job, quantising

FOUR, EIGHT = Grid(4, 64, "float16", zero=True), Grid(8, 64, "float16", zero=True)
MNN = Target(
    grids=lambda matrix: [FOUR, EIGHT],
    usual=lambda matrix: Grid(4, 64, zero=True),
    activations=64,
    tied="bridge",
)
XNNPACK = Target(
    grids=lambda matrix: [Grid(8, 0) if matrix.name == TABLE else Grid(4, 32, "bfloat16")],
    activations=0,
    tied="untie",
)


@contextlib.contextmanager
def quantised(folder, scratch, target, level="quick", max_mb=None, samples=(), notify=print):
    job = Job(Checkpoint.find(folder), target, level, max_mb, samples, 1, notify)
    with quantising(job, scratch) as result:
        yield result


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def content(result):
    matrices = {name: result.matrix(name).values().tobytes() for name in result.grids}
    return matrices, result.record, {p.name: p.read_bytes() for p in result.folder.iterdir()}


def uneven(folder):
    """Random models start with even norms and no biases, which would hide a wrong transform.
    Their channels are also all alike, which leaves calibration nothing to find."""
    model = load(folder)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight)
    table = model.get_input_embeddings().weight
    table += table[5].clone()
    table[:, :3] *= 5
    model.save_pretrained(folder)
    return model


def simulated(result, activations=None, rounded=True):
    """The model that an exporter would write; or, if not `rounded`, with only its bridge so."""
    model = load(result.folder)
    modules = dict(model.named_modules())
    if BRIDGE in result.grids:
        width = model.config.hidden_size
        modules[BRIDGE] = torch.nn.Linear(width, width, bias=False).requires_grad_(False)
        model.lm_head = torch.nn.Sequential(modules[BRIDGE], modules[HEAD])
    for name in result.grids if rounded else {BRIDGE} & set(result.grids):
        modules[name].weight.data = torch.from_numpy(result.matrix(name).values())
        if name != TABLE:
            modules[name].register_forward_pre_hook(lambda _, x: round_inputs(x[0], activations))
    return model


@torch.no_grad()
def kl(source, model, ids):
    p, q = (m(ids).logits.log_softmax(-1) for m in (source, model))
    return float((p.exp() * (p - q)).sum(-1).mean())
