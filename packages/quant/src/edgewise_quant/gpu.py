"""Calibrating on CUDA, which holds one part of the model at a time."""

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from edgewise_core.errors import EdgewiseError, Notify
from edgewise_quant.network import Network


def choose(network: Network, tokens: int, notify: Notify) -> str:
    if not torch.cuda.is_available():
        return "cpu"
    needed, free = needed_bytes(network, tokens), torch.cuda.mem_get_info()[0]
    if needed <= free:
        return "cuda"
    notify(
        f"Calibrating on the CPU: the GPU has {free / 1e9:.1f} GB free, and a layer of this model "
        f"needs {needed / 1e9:.1f}."
    )
    return "cpu"


def needed_bytes(network: Network, tokens: int) -> int:
    """For the largest layer with its activations and their moments, or for the head."""
    layer = max(sum(w.numel() for w in layer.parameters()) for layer in network.layers)
    widest = max(max(w.shape, default=0) for w in network.layers.parameters())
    rounding = 2 * layer + widest**2 + 10 * tokens * widest
    head = 1.5 * network.head.weight.numel() + tokens // 2 * network.head.out_features
    return int(4 * max(rounding, head) + 2**31)


def name(device: str) -> str:
    return str(torch.cuda.get_device_name()) if device == "cuda" else device


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """It also gives the GPU's memory back, for the check of the finished file."""
    if not torch.cuda.is_available():
        yield
        return
    try:
        # The other kernels' gradients differ from run to run, and autograd's own thread warns
        # that it has no CUDA context.
        with sdpa_kernel(SDPBackend.MATH), torch.autograd.set_multithreading_enabled(False):
            yield
    except torch.cuda.OutOfMemoryError:
        raise EdgewiseError(
            "The GPU ran out of memory. Close what else uses it, or set CUDA_VISIBLE_DEVICES to "
            "nothing, to calibrate on the CPU."
        ) from None
    finally:
        gc.collect()
        torch.cuda.empty_cache()
