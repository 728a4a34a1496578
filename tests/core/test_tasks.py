import json
import shutil

import lm_eval
import pytest
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from edgewise_core.chat import ChatTemplate
from edgewise_core.errors import EdgewiseError, UsageError
from edgewise_core.evaluation.catalogue import Catalogue
from edgewise_core.evaluation.options import Options
from edgewise_core.evaluation.tasks import Tasks
from tiny_models import CHAT_TEMPLATE

TASK = """task: mine
dataset_path: {kind}
dataset_kwargs:
  data_files:
    test: {data}
test_split: test
output_type: loglikelihood
doc_to_text: "{{{{q}}}}"
doc_to_target: " {{{{a}}}}"
metric_list:
  - metric: acc
"""
DATA = {
    "json": '{"q": "Où?", "a": "ici"}\n{"q": "Who?", "a": "me"}\n',
    "csv": "q,a\nOù?,ici\nWho?,me\n",
}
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


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda t: "\ufeff" + t,
        lambda t: t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\n\n"),
    ],
    ids=["clean", "BOM", "CRLF", "blank lines"],
)
def test_own_tasks_as_people_save_them(tmp_path, kind, save):
    folder = tmp_path / "mes tâches"
    folder.mkdir()
    data = folder / f"data.{kind}"
    data.write_bytes(save(DATA[kind]).encode())
    (folder / "mine.yaml").write_bytes(save(TASK.format(kind=kind, data=data)).encode())
    expected = [("Où?", " ici"), ("Who?", " me")]
    assert arguments("mine", include_path=[folder]) == expected
    assert arguments(str(folder / "mine.yaml")) == expected


@pytest.mark.data
def test_edited_data_is_read_again(tmp_path, data_dir):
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


def test_faults_in_own_tasks_are_named(tmp_path):
    task, data, notices = tmp_path / "mine.yaml", tmp_path / "data.json", []
    task.write_text("task: mine\n  bad: [")
    with pytest.raises(UsageError, match="no task 'mine'"):
        arguments("mine", include_path=[tmp_path], notify=notices.append)
    assert "mine.yaml" in notices[0]
    assert "line 2" in notices[0]
    task.write_text(TASK.format(kind="json", data=data))
    with pytest.raises(EdgewiseError, match=r"Cannot read .*data\.json"):
        arguments(str(task))
    data.write_text('{"question": "a", "a": "b"}')
    with pytest.raises(EdgewiseError, match="'q' is undefined"):
        arguments(str(task))


def test_csv_words_stay_words_and_empty_rows_are_no_questions(tmp_path):
    task, data = tmp_path / "mine.yaml", tmp_path / "data.csv"
    task.write_text(TASK.format(kind="csv", data=data))
    data.write_text("q,a\nSodium?,NA\nNothing?,null\n")
    assert arguments(str(task)) == [("Sodium?", " NA"), ("Nothing?", " null")]
    data.write_text("q,a\nWho?,me\n,\n")
    with pytest.raises(EdgewiseError, match=r"Row 2 below the header .* is empty"):
        arguments(str(task))
