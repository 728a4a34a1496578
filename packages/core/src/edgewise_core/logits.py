"""Arithmetic on rows of logits."""

import numpy as np
from numpy.typing import NDArray

from edgewise_core.engine import Logits
from edgewise_core.errors import ModelError

# Healthy models stay within a few hundred; cut weight files give 1e13.
_LARGEST_LOGIT = 1e5


def check_row(row: Logits) -> int:
    """Return the index of a row's largest logit, unless the row cannot come from a sound model."""
    best = int(row.argmax())  # the first NaN, if there is one
    high, low = row[best], row.min()
    if not (low > -np.inf and abs(high) < _LARGEST_LOGIT):
        fault = "NaN, infinite or absurdly large logits"
    elif high == low:
        fault = "the same logit for every token"
    else:
        return best
    raise ModelError(
        f"The model gave {fault}. Its weights are damaged or its arithmetic overflows: "
        "export it again, or run it at a higher precision."
    )


def log_normaliser(row: Logits) -> tuple[float, int]:
    """Return log(sum(exp(row))) and the index of the largest logit."""
    # One row at a time stays in the processor's cache, which beats whole blocks.
    best = check_row(row)
    shifted = row - row[best]
    np.exp(shifted, out=shifted)
    return float(row[best]) + float(np.log(shifted.sum())), best


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    """[rows, vocab] log-probabilities."""
    normalisers = np.array([log_normaliser(row)[0] for row in logits])
    result: NDArray[np.float64] = logits - normalisers[:, None]
    return result


def kl_divergence(reference: Logits, other: Logits) -> NDArray[np.float64]:
    """KL(reference || other) of each row, in nats."""
    result = np.empty(len(reference))
    for index, pair in enumerate(zip(reference, other, strict=True)):
        p, q = log_softmax(np.stack(pair))
        result[index] = max(0.0, np.exp(p) @ (p - q))
    return result
