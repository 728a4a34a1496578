"""lm-eval's part of a run: loading tasks, building their requests, and turning answers into scores.

`lm_eval.evaluate` does all of it in one call. We take the requests out between the steps, to check
them all before the long run, and to score two models on the very same ones.
"""

import contextlib
import difflib
import fnmatch
import functools
import io
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval.utils
import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.harness.catalogue import Catalogue
from edgewise_core.harness.data import data_from
from edgewise_core.harness.options import TaskOptions
from edgewise_core.harness.user_task import UserTask
from edgewise_core.harness.visuals import settle_pictures

# Only perplexity, F1, BLEU and the like are bootstrapped; lm-eval's 100,000 draws take minutes.
BOOTSTRAP_DRAWS = 1000


class Tasks:
    def __init__(self, options: TaskOptions, notify: Callable[[str], None]) -> None:
        self._options = options
        self.files: list[Path] = []
        """Every local file that the tasks read. `build` adds their pictures."""
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        os.environ["DISABLE_MULTIPROC"] = "1"
        random.seed(options.seed[0])
        np.random.seed(options.seed[1])
        manager = TaskManager(include_defaults=False)
        manager._index = catalogue = Catalogue(options.include_path, notify)
        notices: list[str] = []  # kept until lm-eval is done, as stderr is shut meanwhile
        names = [name for asked in options.tasks for name in _resolve(asked, catalogue)]
        with (
            _inside_lm_eval(f"load {', '.join(options.tasks)}"),
            data_from(options.data_dir, notices.append, self.files),
        ):
            self._loaded = manager.load(list(dict.fromkeys(names)))
        for notice in notices:
            notify(notice)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UsageError(
                    f"{name} executes code that the model writes. Run it in a sandbox, through "
                    "lm_eval.simple_evaluate with confirm_run_unsafe_code=True."
                )
            if options.gen_kwargs and task.get_config("output_type") == "generate_until":
                task.set_config("generation_kwargs", dict(options.gen_kwargs), update=True)
            own = task.get_config("num_fewshot")
            if own == 0 and options.num_fewshot:
                notify(f"{name} is defined as zero-shot, so --num-fewshot does not apply to it.")
            elif options.num_fewshot is not None or own is None:
                task.set_config("num_fewshot", options.num_fewshot or 0)
            task.set_fewshot_seed(options.seed[3])

    def build(self, chat: ChatTemplate | None) -> dict[str, list[Any]]:
        """Each task's instances, with repeats written out."""
        self._instances = {}
        for name, task in self._loaded["tasks"].items():
            with _inside_lm_eval(f"build the prompts of {name}"):
                task.build_all_requests(
                    limit=get_sample_size(task, self._options.limit),
                    system_instruction=self._options.system_instruction,
                    apply_chat_template=chat is not None,
                    fewshot_as_multiturn=True,
                    chat_template=chat.render_task if chat else None,
                )
            task.build_all_requests = lambda **_: None
            if getattr(task, "MULTIMODAL", False):
                folders = task.origin.folders if isinstance(task, UserTask) else []
                self.files += settle_pictures(name, task.instances, folders)
                # Or lm-eval would hash every picture again, by compressing it.
                task.MULTIMODAL = False
            self._instances[name] = [one for one in task.instances for _ in range(one.repeats)]
        return self._instances

    def score(self, answers: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """lm-eval's results, with samples, for one answer to each instance."""
        queues: dict[int, list[Any]] = {}
        for name, instances in self._instances.items():
            for instance, answer in zip(instances, answers[name], strict=True):
                instance.resps, instance.filtered_resps = [], {}
                queues.setdefault(id(instance), []).append(answer)

        class Replay(LM):  # type: ignore[misc]
            def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
                return [queues[id(request)].pop(0) for request in requests]

            loglikelihood_rolling = generate_until = loglikelihood

        with _inside_lm_eval("compute the scores"):
            results: dict[str, Any] = evaluate(
                lm=Replay(),
                task_dict=self._loaded,
                limit=self._options.limit,
                bootstrap_iters=BOOTSTRAP_DRAWS,
            )
        return results


def _resolve(asked: str, catalogue: Catalogue) -> list[str]:
    if asked in catalogue:
        return [asked]
    if Path(asked).is_file():
        return [catalogue.add_file(Path(asked))]
    if matches := fnmatch.filter(catalogue.names(), asked):
        return matches
    nearest = difflib.get_close_matches(asked.lower(), catalogue.names(), 3)
    hint = f"Did you mean {', '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
    raise UsageError(f"There is no task {asked!r}. {hint} Your own need --include-path.")


@contextlib.contextmanager
def _inside_lm_eval(job: str) -> Iterator[None]:
    """Keep lm-eval quick and quiet, and make a task's own fault one message."""
    environment = lm_eval.utils.env
    # lm-eval 0.4.13 compiles a task's templates again for every use, which is most of its time.
    environment.from_string = functools.cache(environment.from_string)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    except EdgewiseError:
        raise
    except Exception as error:  # tasks run their own templates and Python functions
        reason = " ".join(str(error).split())[:400] or "a key such as doc_to_text has no value"
        raise EdgewiseError(
            f"lm-eval could not {job}: {type(error).__name__}: {reason}. "
            "Check the task's file against the fields and splits of its data."
        ) from error
    finally:
        del environment.from_string
