"""Continuous batching on the host. `edgewise_batcher.hf` drives transformers models."""

from edgewise_batcher.request import Job, Request, Result
from edgewise_batcher.scheduler import Step, run, stream
from edgewise_core.sampling import Sampling

__all__ = ["Job", "Request", "Result", "Sampling", "Step", "run", "stream"]
