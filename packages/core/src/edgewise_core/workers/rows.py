"""What is kept of a row of logits, and how it travels from a worker."""

import io
from collections.abc import Callable, Iterable

import numpy as np

from edgewise_core.engine import Logits
from edgewise_core.logits import log_normaliser
from edgewise_core.scoring.plan import Ids
from edgewise_core.scoring.sketch import SKETCH, sketch, sketched_kl

ROW = [("token", "<i4"), ("logprob", "<f8"), ("best", "<i4")]
"""What is kept of each scored token: its log-probability, and the token that the model favours."""


def scored_rows(
    logits: Iterable[tuple[Logits, list[int]]],
    targets: Ids,
    as_reference: bool,
    sketches: np.ndarray | None,
    alive: Callable[[], None],
) -> np.ndarray:
    """A ROW for each target: with its `sketch` if `as_reference`, or its `kl` from `sketches`.

    Each row of `logits` comes with the places of the targets that it predicts.
    """
    extra = [("sketch", SKETCH)] if as_reference else [] if sketches is None else [("kl", "<f4")]
    rows = np.zeros(len(targets), [*ROW, *extra])
    rows["token"] = targets
    alive()
    for row, places in logits:
        normaliser, rows["best"][places] = log_normaliser(row)
        rows["logprob"][places] = row[targets[places]].astype(np.float64) - normaliser
        if as_reference:
            rows["sketch"][places] = sketch(row, normaliser)
        elif sketches is not None:
            # Prompts that are the same for the model may not have been for the source.
            distinct = {sketches[place].tobytes(): sketches[place] for place in places}
            kl = {key: sketched_kl(one, row, normaliser) for key, one in distinct.items()}
            rows["kl"][places] = [kl[sketches[place].tobytes()] for place in places]
        alive()
    return rows


def packed(rows: np.ndarray) -> bytes:
    payload = io.BytesIO()
    np.save(payload, rows, allow_pickle=False)
    return payload.getvalue()


def read_rows(stream: io.BytesIO) -> np.ndarray:
    rows: np.ndarray = np.load(stream, allow_pickle=False)
    return rows
