"""lm-eval's part of a run: loading tasks, building their requests, and turning answers into scores.

`lm_eval.evaluate` does all of it in one call. We take the requests out between the steps, to check
them all before the long run, and to score two models on the very same ones.
"""

import difflib
import fnmatch
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import Notify, UsageError
from edgewise_core.harness.catalogue import Catalogue
from edgewise_core.harness.confinement import Confinement
from edgewise_core.harness.data import data_from
from edgewise_core.harness.examples import keep_question_out
from edgewise_core.harness.needs import refuse_code, rehearse
from edgewise_core.harness.options import TaskOptions
from edgewise_core.harness.task_file import check_sampling
from edgewise_core.harness.user_task import UserTask
from edgewise_core.harness.visuals import settle_pictures

# Only perplexity, F1, BLEU and the like are bootstrapped; lm-eval's 100,000 draws take minutes.
BOOTSTRAP_DRAWS = 1000


class Tasks:
    def __init__(self, options: TaskOptions, notify: Notify) -> None:
        self._options, self._notify = options, notify
        self.files: list[Path] = []
        """Every local file that the tasks read. `build` adds their pictures."""
        self._step = Confinement(*options.seed[:2]).step
        manager = TaskManager(include_defaults=False)
        manager._index = catalogue = Catalogue(options.include_path, notify)
        notices: list[str] = []  # kept until lm-eval is done, as stderr is shut meanwhile
        names = [name for asked in options.tasks for name in _resolve(asked, catalogue)]
        with (
            self._step("load", ", ".join(options.tasks)),
            data_from(options.data_dir, notices.append, self.files),
        ):
            self._loaded = manager.load(list(dict.fromkeys(names)))
        generates = False
        for name, task in self._loaded["tasks"].items():
            with self._step("load", name):
                self._set_up(name, task, notices.append)
            # With a random state of its own, so that the run's draws stay lm-eval's.
            with Confinement(0, 0).step("load", name):
                if isinstance(task, UserTask):
                    task.check_rows(notices.append)
                rehearse(name, task)
            generates |= task.get_config("output_type") == "generate_until"
        if not generates:
            check_sampling(options.gen_kwargs, None, "--gen-kwargs")
        for notice in notices:
            notify(notice)

    def _set_up(self, name: str, task: Any, notify: Notify) -> None:
        options = self._options
        if getattr(task, "UNSAFE_CODE", False):
            raise refuse_code(name)
        if options.gen_kwargs and task.get_config("output_type") == "generate_until":
            task.set_config("generation_kwargs", dict(options.gen_kwargs), update=True)
            whole = task.get_config("generation_kwargs")
            check_sampling(options.gen_kwargs, whole, f"--gen-kwargs, for {name}")
        own = task.get_config("num_fewshot")
        if own == 0 and options.num_fewshot:
            notify(f"{name} is defined as zero-shot, so --num-fewshot does not apply to it.")
        elif options.num_fewshot is not None or own is None:
            task.set_config("num_fewshot", options.num_fewshot or 0)
        task.set_fewshot_seed(options.seed[3])
        keep_question_out(task, options.seed[3])

    def build(self, chat: ChatTemplate | None) -> dict[str, list[Any]]:
        """Each task's instances, with repeats written out."""
        self._instances = {}
        for name, task in self._loaded["tasks"].items():
            with self._step("build the prompts of", name):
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

        with self._step("compute the scores of", ", ".join(self._options.tasks)):
            results: dict[str, Any] = evaluate(
                lm=Replay(),
                task_dict=self._loaded,
                limit=self._options.limit,
                bootstrap_iters=BOOTSTRAP_DRAWS,
            )
        for name, scores in results["results"].items():
            for key in (key for key, value in scores.items() if value == math.inf):
                self._notify(f"{name}: {key.partition(',')[0]} is too large for a number.")
        return results


def _resolve(asked: str, catalogue: Catalogue) -> list[str]:
    # A name wins over a file of that name, but looking one up reads all of lm-eval's files.
    if Path(asked).is_file() and (asked.endswith((".yaml", ".yml")) or asked not in catalogue):
        return [catalogue.add_file(Path(asked))]
    if asked in catalogue:
        return [asked]
    if matches := fnmatch.filter(catalogue.names(), asked):
        return matches
    nearest = difflib.get_close_matches(asked.lower(), catalogue.names(), 3)
    hint = f"Did you mean {', '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
    raise UsageError(f"There is no task {asked!r}. {hint} Your own need --include-path.")
