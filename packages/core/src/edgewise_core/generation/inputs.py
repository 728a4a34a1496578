"""Numbers and ids, in the forms that callers and their models hand over."""

import operator
from typing import Any

import numpy as np

from edgewise_core.errors import UsageError


def whole_number(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} is {value!r}; it must be a whole number, {least} or more.")
    return operator.index(value)


def as_array(values: Any) -> Any:
    """A NumPy view of a list, an array, or a tensor on any device."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    try:
        return values.numpy()
    except (TypeError, RuntimeError):  # on a device, in a graph, or in bfloat16
        return (values.float() if values.is_floating_point() else values).numpy(force=True)


def token_ids(answer: Any, count: int) -> Any:
    """A model's answer, an array, as [count] ids."""
    if answer.shape == (count, 1):
        answer = answer[:, 0]
    if answer.shape != (count,) or answer.dtype.kind not in "iu":
        raise UsageError(
            f"The model returned {answer.dtype} of shape {list(answer.shape)} for {count} "
            "sequences. Return one whole-number token id for each."
        )
    return answer


def id_row(values: Any, kind: str, index: int) -> Any:
    """One input's ids, [n] or [1, n], as an [n] array."""
    row = as_array(values)
    if row.ndim == 2 and len(row) == 1:
        row = row[0]
    if row.ndim != 1 or not len(row) or row.dtype.kind not in "iu":
        fault = f"{type(values).__name__} of shape {list(row.shape)}" if row.size else "empty"
        raise UsageError(
            f"{kind} {index} is {fault}; it must be a sequence of one or more whole-number "
            "token ids."
        )
    return row


def id_set(name: str, ids: Any) -> frozenset[int]:
    """One id, several or None, as a set."""
    if ids is None:
        return frozenset()
    values = as_array(list(ids) if isinstance(ids, set | frozenset) else ids)
    return frozenset(whole_number(name, token, 0) for token in values.reshape(-1).tolist())
