"""Evaluation with lm-eval. It needs the extra `eval`."""

from edgewise_core.system.hub import own_environment


def register(name: str, target: str) -> None:
    """Make "module:Class" an lm-eval model, without the second that importing it would take."""
    with own_environment():  # importing lm-eval sets variables
        # First, because lm-eval lists its own models only while its registry is empty.
        import lm_eval.models  # noqa: F401
        from lm_eval.api.registry import model_registry

    model_registry.register(name, target=target)
