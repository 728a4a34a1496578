"""A few hundred bytes that stand for a row of reference logits when KL is computed later.

The likeliest tokens are kept exactly, and so is the total of the rest. How the two models differ
within that tail is estimated from a sample of it.
"""

import math
import zlib

import numpy as np

from edgewise_core.engine import Logits

TOP, SAMPLED = 32, 16
SKETCH = np.dtype([("ids", "<i4", TOP + SAMPLED), ("logp", "<f4", TOP + SAMPLED), ("tail", "<f4")])
_TINY = 1e-38


def sketch(row: Logits, normaliser: float) -> np.ndarray:
    """`normaliser` is the row's log(sum(exp))."""
    logp = row - np.float32(normaliser)
    top = np.argpartition(logp, -TOP)[-TOP:]
    rest = np.exp(logp)
    rest[top] = 0
    bounds = rest.cumsum(dtype=np.float64)
    # Evenly spaced draws, from an offset that the row itself fixes, so that runs repeat.
    offset = (zlib.crc32(np.sort(logp[top]).tobytes()) + 0.5) / 2**32
    draws = np.searchsorted(bounds, (np.arange(SAMPLED) + offset) / SAMPLED * bounds[-1])
    ids = np.concatenate([top, draws])
    return np.array((ids, logp[ids], bounds[-1]), SKETCH)


def sketched_kl(reference: np.void | np.ndarray, row: Logits, normaliser: float) -> float:
    """KL(reference || row), in nats."""
    ids, logp, tail = reference["ids"], reference["logp"], float(reference["tail"])
    logq = row - np.float32(normaliser)
    if (missing := int(ids.max()) + 1 - len(logq)) > 0:
        # The source's vocabulary is padded further. Any weight that it puts there counts as lost.
        logq = np.pad(logq, (0, missing), constant_values=logq.min() - 10)
    log_ratio = logq[ids].astype(np.float64) - logp
    rest = np.exp(logq)
    rest[ids[:TOP]] = 0
    between = tail * math.log(max(tail, _TINY) / max(float(rest.sum()), _TINY))
    # log E[r] - E[log r] is never negative, and a sample makes it too small by about 1/SAMPLED.
    centred = log_ratio[TOP:] - log_ratio[TOP:].max()
    within = (math.log(np.exp(centred).mean()) - centred.mean()) * SAMPLED / (SAMPLED - 1)
    return max(0.0, float(between + tail * within - np.exp(logp[:TOP]) @ log_ratio[:TOP]))
