"""Continuous batching on the host. Importing any part of this package loads no torch."""

from edgewise_batcher import hf
from edgewise_batcher.fixed import batch_inference, batch_inference_causal
from edgewise_batcher.request import Job, Request, Result
from edgewise_batcher.scheduler import Step, run, stream
from edgewise_core.generation.sampling import Sampling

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
