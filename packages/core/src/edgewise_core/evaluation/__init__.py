"""Evaluation with lm-eval. It needs the extra `eval`."""

import importlib.util

from edgewise_core.system.hub import own_environment


def register(name: str, target: str) -> None:
    """Make "module:Class" an lm-eval model, without the second that importing it would take."""
    if importlib.util.find_spec("lm_eval") is None:  # as on a board
        return
    with own_environment():  # importing lm-eval sets variables
        # First, because lm-eval lists its own models only while its registry is empty.
        import lm_eval.models  # noqa: F401
        from lm_eval.api.registry import model_registry

    model_registry.register(name, target=target)
