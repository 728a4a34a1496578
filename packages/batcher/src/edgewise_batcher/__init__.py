"""Continuous batching on the host. Importing any part of this package loads no torch."""

from edgewise_batcher import hf
from edgewise_batcher.fixed import batch_inference, batch_inference_causal
from edgewise_core.generation.sampling import Sampling
from edgewise_core.generation.scheduler import Step, run, stream
from edgewise_core.generation.sequence import Job, Request, Result

__all__ = [
    "Job",
    "Request",
    "Result",
    "Sampling",
    "Step",
    "batch_inference",
    "batch_inference_causal",
    "hf",
    "run",
    "stream",
]
