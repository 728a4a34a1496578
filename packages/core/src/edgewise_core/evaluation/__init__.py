"""Evaluation with lm-eval. It needs the extra `eval`."""


def register(name: str, target: str) -> None:
    """Make "module:Class" an lm-eval model, without the second that importing it would take."""
    # First, because lm-eval lists its own models only while its registry is empty.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.registry import model_registry

    model_registry.register(name, target=target)
