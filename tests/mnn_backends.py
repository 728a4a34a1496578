"""Workers import these, so they cannot live in a test module."""

from edgewise_mnn_eval import backend
from edgewise_mnn_eval.backend import MnnBackend


class Large(MnnBackend):
    def _copy_bytes(self):
        return backend.SMALL_COPY + 1
