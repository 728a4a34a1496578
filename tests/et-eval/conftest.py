import json

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from et_models import Models

    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def et_eval(tmp_path, monkeypatch):
    """Runs the command in an empty folder that holds the tasks `choose`, `read` and `write`."""
    from click.testing import CliRunner

    from edgewise_et_eval.cli import et_eval

    questions = ["What is the capital of France?", "The water in the river is", "One two three"]
    rows = [{"q": q, "choices": ["Paris", "colder than air", "colder"], "a": 0} for q in questions]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    kinds = {
        "choose": {"doc_to_choice": "choices", "doc_to_target": "a"},
        "read": {"doc_to_text": "", "doc_to_target": "q"},
        "write": {"doc_to_target": "q", "generation_kwargs": {"until": ["z"], "max_gen_toks": 6}},
    }
    outputs = ("multiple_choice", "loglikelihood_rolling", "generate_until")
    for (name, settings), output in zip(kinds.items(), outputs, strict=True):
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
            "test_split": "test",
            "output_type": output,
            "doc_to_text": "q",
            **settings,
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    monkeypatch.chdir(tmp_path)

    def run(*words, fresh=True):
        common = ["--include-path", ".", "--log-samples", "--output", "out.json"]
        common += ["--fresh"] * fresh
        result = CliRunner().invoke(et_eval, [*common, *map(str, words)], catch_exceptions=False)
        if result.exit_code == 0:
            result.results = json.loads((tmp_path / "out.json").read_text())
        return result

    return run
