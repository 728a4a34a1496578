import json
import shutil
from importlib.metadata import version

import lm_eval
import pytest
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.options import Options
from edgewise_core.harness.catalogue import Catalogue
from edgewise_core.harness.tasks import Tasks
from tiny_models import CHAT_TEMPLATE

CHAT = ChatTemplate(CHAT_TEMPLATE)


def arguments(*tasks, notify=print, **options):
    built = Tasks(Options(tasks=tasks, **options), notify).build(None)
    return [instance.args for instances in built.values() for instance in instances]


@pytest.fixture(scope="module")
def full_index():
    return TaskManager()


def test_the_catalogue_finds_what_the_full_index_finds(full_index):
    catalogue = Catalogue([], print)
    index = full_index.task_index
    tags = ["ai2_arc", "mmlu_stem_tasks", "multiple_choice", "math_word_problems"]
    names = [*full_index.all_groups[::20], *full_index.all_subtasks[::100], "boolq", *tags]
    assert {*full_index.all_groups, *full_index.all_subtasks} <= set(catalogue.names())
    for name in names:
        assert catalogue[name] == index[name]


class Hashing(LM):
    def loglikelihood(self, requests):
        return [(-(sum("".join(r.args).encode()) % 97) / 9, False) for r in requests]

    def loglikelihood_rolling(self, requests):
        return [-len(r.args[0]) / 2 for r in requests]

    def generate_until(self, requests):
        return [f"#### {len(r.args[0]) % 20}" for r in requests]

    def apply_chat_template(self, messages, add_generation_prompt=True):
        return CHAT.render(messages, add_generation_prompt=add_generation_prompt)

    tokenizer_name = "none"


@pytest.mark.data
@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["arc_challenge", "wikitext", "gsm8k", "ceval-valid"], {}),
        (["ai2_arc", "mmlu_anatomy"], {"num_fewshot": 3}),
        (["piqa"], {"num_fewshot": 2, "apply_chat_template": True, "system_instruction": "Hi."}),
    ],
)
def test_prompts_and_scores_are_those_of_simple_evaluate(
    names, options, data_dir, full_index, monkeypatch, tmp_path
):
    tasks = Tasks(Options(tasks=names, limit=4, data_dir=data_dir, **options), print)
    built = tasks.build(CHAT if "apply_chat_template" in options else None)
    ours = tasks.score(
        {name: getattr(Hashing(), rs[0].request_type)(rs) for name, rs in built.items()}
    )
    monkeypatch.chdir(data_dir)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    theirs = lm_eval.simple_evaluate(
        Hashing(), tasks=names, limit=4, task_manager=full_index, **options
    )
    for key in ("results", "n-shot", "n-samples", "versions", "higher_is_better", "samples"):
        assert ours[key] == theirs[key]
    assert "from_string" not in vars(lm_eval.utils.env)


@pytest.mark.data
def test_edited_data_is_read_again(tmp_path, data_dir):
    tmp_path /= "données [2]"
    shutil.copytree(data_dir / "baber", tmp_path / "baber", copy_function=shutil.copyfile)
    rows = tmp_path / "baber/piqa/default/validation.jsonl"
    first = json.loads(rows.read_text().splitlines()[0])
    for goal in ("old goal", "new goal"):
        rows.write_text(json.dumps({**first, "goal": goal}))
        assert goal in arguments("piqa", data_dir=tmp_path)[0][0]


def test_an_unknown_task_suggests_the_nearest():
    with pytest.raises(UsageError, match="Did you mean arc_challenge"):
        arguments("ARC_chalenge")


def test_missing_data_names_its_place(tmp_path):
    with pytest.raises(EdgewiseError, match="allenai/ai2_arc is missing"):
        arguments("arc_easy", data_dir=tmp_path)


@pytest.mark.parametrize("name", ["humaneval", "mbpp"])
def test_a_task_that_runs_code_is_refused_before_it_fetches_anything(name, tmp_path):
    with pytest.raises(UsageError, match="executes code"):
        arguments(name, data_dir=tmp_path)


def data_set(folder, name, config, **splits):
    (folder := folder / name).mkdir(parents=True)
    for split, row in splits.items():
        (folder / f"{split}.jsonl").write_text(json.dumps(row))
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    header = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{header}\n---\n")


@pytest.mark.parametrize("links", [True, False])
def test_a_folder_with_brackets_is_read_where_links_are_forbidden(tmp_path, monkeypatch, links):
    def forbidden(*_, **__):
        raise OSError("A required privilege is not held by the client")

    if not links:
        monkeypatch.setattr("os.symlink", forbidden)
    row = {"goal": "Boil water.", "sol1": "Heat it.", "sol2": "Cool it.", "label": 0}
    data_set(tmp_path / "[2]", "baber/piqa", "default", train=row, validation=row)
    tasks = Tasks(Options(tasks=["piqa"], data_dir=tmp_path / "[2]"), print)
    assert [one.args[1] for one in tasks.build(None)["piqa"]] == [" Heat it.", " Cool it."]
    assert tmp_path / "[2]/baber/piqa/validation.jsonl" in tasks.files


def scores_of(name, folder, *texts):
    tasks = Tasks(Options(tasks=[name], data_dir=folder), print)
    tasks.build(None)
    return [tasks.score({name: [text]})["results"][name] for text in texts]


def test_ifeval_runs_once_it_has_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.download", lambda _: False)
    monkeypatch.setattr("nltk.data.path", [str(tmp_path)])
    row = {"key": 1, "prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"]}
    data_set(tmp_path, "google/IFEval", "default", train=row | {"kwargs": [{"n": None}]})
    with pytest.raises(EdgewiseError, match=r"-m nltk.downloader punkt_tab"):
        scores_of("ifeval", tmp_path)
    (tmp_path / "tokenizers/punkt_tab").mkdir(parents=True)
    scores = scores_of("ifeval", tmp_path, "Yes sir", "Yes, sir")
    assert [one["prompt_level_strict_acc,none"] for one in scores] == [1, 0]


def test_the_maths_tasks_run_from_their_extra_or_name_it(tmp_path):
    row = {"problem": "Half of 1?", "solution": r"It is $\boxed{\frac{1}{2}}$.", "level": "1"}
    data_set(tmp_path, "EleutherAI/hendrycks_math", "algebra", train=row, test=row)
    texts = [f"Final Answer: The final answer is ${x}$. I hope it is correct." for x in ("1/2", 2)]
    if version("antlr4-python3-runtime").startswith("4.11"):
        scores = scores_of("minerva_math_algebra", tmp_path, *texts)
        assert [one["math_verify,none"] for one in scores] == [1, 0]
    else:  # beside ExecuTorch
        with pytest.raises(EdgewiseError, match=r"core\[math\].* Run: .*antlr4"):
            scores_of("minerva_math_algebra", tmp_path)


def test_a_metric_from_the_hub_is_named_before_the_run(tmp_path):
    row = {"id": "1", "title": "T", "context": "C", "question": "Q?"}
    row["answers"] = {"text": ["C"], "answer_start": [0]}
    data_set(tmp_path, "lighteval/squad_v2", "default", train=row, validation=row)
    with pytest.raises(EdgewiseError, match=r"squad_v2 of squadv2 .* HF_EVALUATE_OFFLINE=0"):
        Tasks(Options(tasks=["squadv2"], data_dir=tmp_path), print)
