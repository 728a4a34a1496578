"""What a task needs and may lack, found out before any model runs."""

import re
from typing import Any

from edgewise_core.errors import EdgewiseError, UsageError, install_command, reason

# By the module that is missing. lm-eval names no extra in most of its errors.
_EXTRAS = {
    **dict.fromkeys(("langdetect", "immutabledict", "nltk"), "ifeval"),
    **dict.fromkeys(("antlr4", "math_verify", "sympy"), "math"),
}
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow", "cv2": "opencv-python-headless"}
HUB_METRIC = (
    "would be downloaded from the Hugging Face Hub as code. If you trust it, set "
    "HF_EVALUATE_OFFLINE=0."
)


def refuse_code(name: str) -> UsageError:
    return UsageError(
        f"{name} executes code that the model writes. Run it in a sandbox, through "
        "lm_eval.simple_evaluate with confirm_run_unsafe_code=True."
    )


def lack(name: str, error: BaseException) -> EdgewiseError | None:
    """Our error, if this one means that the task `name` lacks a package, a metric or data."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    text = " ".join(map(str, chain))
    missing = [one.name for one in chain if isinstance(one, ImportError) and one.name]
    module = missing[-1].partition(".")[0] if missing else None
    if extra := "math" if "lm-eval[math]" in text else _EXTRAS.get(module or ""):
        apart = " ExecuTorch needs another antlr4, so keep an environment for it." * (
            extra == "math"
        )
        return EdgewiseError(
            f"{name} needs edgewise-core[{extra}].{apart} Run: {install_command('core', extra)}"
        )
    if module and any(isinstance(one, ModuleNotFoundError) for one in chain):
        theirs = re.search(r"""lm[-_]eval\[["']?(\w+)""", text)
        wanted = f'"lm-eval[{theirs[1]}]"' if theirs else _DISTRIBUTIONS.get(module)
        cure = f"Run: pip install {wanted}" if wanted else "Install the package that provides it."
        return EdgewiseError(f"{name} needs the module {module}. {cure}")
    if isinstance(error, ImportError):
        return EdgewiseError(f"{name} lacks a package: {reason(error)}.")
    if isinstance(error, LookupError) and (data := re.search(r"nltk\.download\('(\w+)'", text)):
        return EdgewiseError(
            f"{name} needs NLTK's data {data[1]}. With a network, run: python -m nltk.downloader "
            f"{data[1]}. Without one, copy an nltk_data folder here and name it in NLTK_DATA."
        )
    if metric := re.search(r"Couldn't find a module script at .*Module '(.+?)'", text):
        return EdgewiseError(f"The metric {metric[1]} of {name} {HUB_METRIC}")
    return None


def rehearse(name: str, task: Any) -> None:
    """Score a made-up answer to one question, since many metrics import what they need only then.

    Any other failure may be due to that answer, and is left to the real run.
    """
    if "ifeval" in getattr(task.config.process_results, "__module__", ""):
        import nltk

        nltk.data.find("tokenizers/punkt_tab")  # only some of its questions use this
    if task.config.process_results is None:
        for metric, function in getattr(task, "_metric_fn_list", {}).items():
            if function is None and task.OUTPUT_TYPE == "generate_until" and _scores_plainly(task):
                raise EdgewiseError(f"The metric {metric} of {name} {HUB_METRIC}")
    try:
        doc = (getattr(task, "task_docs", None) or task.eval_docs)[0]
        requests = task.construct_requests(doc=doc, ctx="", metadata=(name, 0, 1))
        made_up = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0}
        requests = requests if isinstance(requests, list) else [requests]
        answers = [made_up.get(one.request_type, "1") for one in requests]
        for metric, value in task.process_results(doc, answers).items():
            if aggregate := task.aggregation().get(metric):
                aggregate([value])
    except Exception as error:  # tasks run their own Python functions
        if found := lack(name, error):
            raise found from error


def _scores_plainly(task: Any) -> bool:
    """Whether it computes its metrics as lm-eval's own class does."""
    return bool(type(task).process_results.__module__ == "lm_eval.api.task")
