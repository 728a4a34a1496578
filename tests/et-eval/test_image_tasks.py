"""et-eval on a vision-language file, against one plain transformers pass for each request."""

import json

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from drawings import drawing, write_tasks
from edgewise_core.errors import EdgewiseError
from edgewise_et_eval import ExecuTorchLM
from tiny_vision_models import Transformers


def test_the_command(models, et_eval, tmp_path):
    write_tasks(tmp_path / "my tasks", 3)
    words = ["--pte", models.llava, "--tasks", "see_choose,see_write,choose", "--workers", 1]
    results = et_eval(*words, "--apply-chat-template", "--reference").results
    theirs = Transformers(models.llava_source)
    for task, samples in results["samples"].items():
        for sample in samples:
            images = [drawing(sample["doc_id"])[0]] * task.startswith("see")
            for (text, second, *_), (answer,) in zip(
                sample["arguments"], sample["resps"], strict=True
            ):
                assert text == theirs.chat(text[6:-11].removeprefix("<image>"), images)
                assert len(text) > 20
                if task == "see_write":
                    tokens = theirs.greedy(text, images, 6)
                    expected = theirs.processor.decode(tokens, skip_special_tokens=True)
                    assert answer == expected.partition("\n")[0]
                else:
                    expected = theirs.loglikelihood(text, second, images)
                    assert answer[0] == pytest.approx(expected, abs=2e-3)
    ours = results["edgewise"]
    assert ours["pictures"] == {"requested": 15, "encoded": 3}
    assert ours["reference"]["see_choose"]["kl"] < 1e-5
    assert ours["checks"] == []


def test_from_python(models, tmp_path):
    theirs = Transformers(models.llava_source)
    long = "One two three four five six seven eight nine ten. "
    answers = [f" {word} {long * 2}" for word in "abcdefgh"]  # too many for a unit: a stem is held

    def ask(model, text, images):
        requests = [
            Instance("loglikelihood", {}, (text, answer, {"visual": images}), 0)
            for answer in answers
        ]
        expected = [theirs.loglikelihood(text, answer, images) for answer in answers]
        got = [value for value, _ in model.loglikelihood(requests)]
        assert got == pytest.approx(expected, abs=5e-3)

    one, two = drawing(0)[0], drawing(1)[0]
    with ExecuTorchLM(models.llava, workers=1) as model:
        # Each call numbers its pictures from 0, so the held stem has the same ids.
        ask(model, "Is it <image> or <image>?", [one, two])
        ask(model, "Is it <image> or <image>?", [two, one])
        ask(model, "<image><image>", [one, one])
        assert model._remote.totals.pictures_encoded == 2

        for text, images, message in [
            ("<image>" * 8, [one] * 8, "tokens and the window is 128"),
            ("What?", [one], "0 <image> marks for 1 pictures"),
            ("<image>", [str(tmp_path / "none.png")], "There is no picture"),
        ]:
            with pytest.raises(EdgewiseError, match=message):
                model.loglikelihood(
                    [Instance("loglikelihood", {}, (text, " a", {"visual": images}), 0)]
                )

        folder = write_tasks(tmp_path / "tasks", 2)
        data = folder / "drawings.jsonl"
        data.write_text(data.read_text().replace("pictures/", f"{folder}/pictures/"))
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        results = lm_eval.simple_evaluate(model, tasks=["see_choose"], task_manager=manager)
    sample = results["samples"]["see_choose"][1]
    expected = theirs.loglikelihood(*sample["arguments"][0][:2], [two])
    assert sample["resps"][0][0][0] == pytest.approx(expected, abs=2e-3)


def test_an_image_column_without_sharing_and_from_the_journal(models, et_eval, tmp_path):
    import datasets

    folder = write_tasks(tmp_path / "tasks", 2)
    rows = [json.loads(line) for line in (folder / "drawings.jsonl").read_text().splitlines()]

    def score(seeds, *words):
        images = [drawing(seed)[0] for seed in seeds]
        data = [{**row, "picture": image} for row, image in zip(rows, images, strict=True)]
        datasets.Dataset.from_list(data).to_parquet(folder / "drawings.parquet")
        task = json.loads((folder / "see_choose.yaml").read_text())
        files = {"data_files": {"test": str(folder / "drawings.parquet")}}
        task |= {"dataset_path": "parquet", "dataset_kwargs": files}
        (folder / "see_choose.yaml").write_text(json.dumps(task))
        model = ["--pte", models.smolvlm, "--workers", 1, "--threads", 1]
        results = et_eval(*model, "--tasks", "see_choose", *words, fresh=False).results
        return results["edgewise"], [one["resps"] for one in results["samples"]["see_choose"]]

    first, scores = score([0, 1], "--no-share")
    assert first["pictures"] == {"requested": 8, "encoded": 8}
    again, same = score([0, 1], "--no-share")
    assert (again["pictures"]["encoded"], same) == (0, scores)
    assert again["fingerprints"] == first["fingerprints"]
    other, changed = score([0, 5], "--no-share")
    assert (other["pictures"]["encoded"], changed[0]) == (4, scores[0])
    assert changed[1] != scores[1]
    assert other["fingerprints"] != first["fingerprints"]


def test_pictures_for_a_text_only_file(models, et_eval, tmp_path):
    write_tasks(tmp_path / "tasks", 1)
    result = et_eval("--pte", models.ours, "--tasks", "see_choose", "--workers", 1)
    assert result.exit_code == 2
    assert "see_choose has pictures, and this model takes text only" in result.stderr
