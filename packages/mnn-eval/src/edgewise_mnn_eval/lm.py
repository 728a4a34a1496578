"""The model class for lm-eval's Python API."""

import os
from collections.abc import Mapping
from typing import Any

from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_mnn_eval.backend import MnnBackend


class MNNLM(EdgewiseLM):
    """`path`, `exact` and `settings` are mnn-eval's -m, --exact and --set."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        exact: bool = False,
        settings: Mapping[str, Any] | None = None,
        share: bool = True,
        **options: Any,
    ) -> None:
        backend = MnnBackend(path, exact=exact, settings=settings, share=share)
        super().__init__(backend, share=share, **options)
