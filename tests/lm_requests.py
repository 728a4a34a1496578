"""lm-eval requests, made by hand."""

from lm_eval.api.instance import Instance


def ask(model, kind, *arguments):
    """The model's answers to requests of one kind, each given as a tuple."""
    requests = [Instance(kind, {}, tuple(args), index) for index, args in enumerate(arguments)]
    return getattr(model, kind)(requests, disable_tqdm=True)
