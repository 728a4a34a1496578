"""MNN on aarch64 under qemu, reached through ssh as a board would be."""

import contextlib
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import edgewise_core
from boards import HOST, Arm, Board
from edgewise_core.backend import Opening
from edgewise_core.check.run import Request, check
from edgewise_core.cli.main import edgewise
from edgewise_core.errors import EdgewiseError, ModelError, silent
from edgewise_core.results import compare
from edgewise_core.runtimes import open_model
from edgewise_core.workers.remote import RemoteModel
from edgewise_mnn_eval.export.write import export
from tiny_models import save_tiny_model, tiny_model

pytestmark = pytest.mark.system
PLAIN, HALF = "cortex-a53", "cortex-a76"
FIXTURE = Path(__file__).parents[1] / "mnn-eval/fixtures/tiny-int4"
TASK = "edgewise_quick_choice"


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """From a processor's name to the board. It has what the message says to install, no more."""
    system, board = Arm(tmp_path_factory.mktemp("arm")), Board(tmp_path_factory.mktemp("board"))
    with contextlib.ExitStack() as stack:
        stack.callback(board.stop)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", f"{board.bin}:{os.environ['PATH']}")
        board.python(system.command(PLAIN))
        with pytest.raises(EdgewiseError, match="has no MNN") as lack:
            RemoteModel(open_model(FIXTURE), on=HOST, notify=silent)
        system.install(shlex.split(str(lack.value).partition("pip install")[2]))
        assert not {"torch", "lm_eval", "scipy"} & {path.name for path in system.site.iterdir()}
        yield lambda cpu: board.python(system.command(cpu))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return save_tiny_model(folder, "qwen3", tie_word_embeddings=True, head_dim=16)


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    """As mnn-export writes it by default."""
    export(source, folder := tmp_path_factory.mktemp("int4"), threads=1)
    return folder


def evaluated(model, **options):
    asked = {"limit": 10, "log_samples": True, "workers": 1, "threads": 1, **options}
    results = edgewise_core.evaluate(model, TASK, **asked)
    scores = [one[0][0] for sample in results["samples"][TASK] for one in sample["resps"]]
    return np.array(scores), results["edgewise"]


@pytest.mark.parametrize(("cpu", "arithmetic"), [(PLAIN, "float32"), (HALF, "float16")])
def test_a_new_export_is_as_good_as_on_x86_and_shares_by_trees(arm, exported, cpu, arithmetic):
    arm(cpu)
    here, there = (evaluated(exported, reference=True, on=on)[1] for on in (None, HOST))
    ran = there["model"]
    assert (ran["settings"]["arithmetic"], ran["sharing"]) == (arithmetic, "tree")
    (features,) = map(str.split, ran["hardware"])
    assert (features[0], "ASIMDDP" in features) == ("aarch64", cpu == HALF)
    assert there["resumed_units"] == 0
    assert there["reference"][TASK]["kl"] == pytest.approx(here["reference"][TASK]["kl"], rel=0.05)


# Float16 has 11 bits, and an answer is some twenty tokens of about 7 nats each.
@pytest.mark.parametrize(("cpu", "nats"), [(PLAIN, 0.002), (HALF, 0.15)])
def test_scores_by_trees_are_those_of_separate_runs_on_x86(arm, cpu, nats):
    arm(cpu)
    exact = {"settings": {"memory": "normal"}}
    want, _ = evaluated(FIXTURE, share=False, **exact)
    got, about = evaluated(FIXTURE, on=HOST, **exact)
    assert about["model"]["sharing"] == "tree"
    np.testing.assert_allclose(got, want, atol=nats, rtol=0)


def test_a_model_that_overflows_float16_is_an_error_that_says_so(arm, tmp_path):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data[5] *= 3e4
    model.save_pretrained(save_tiny_model(tmp_path / "source"))
    export(tmp_path / "source", tmp_path / "model", bits=8, effort="none", threads=1)

    def load(**settings):
        backend = open_model(tmp_path / "model", Opening(settings=settings, scoring=False))
        with contextlib.closing(RemoteModel(backend, workers=1, on=HOST, notify=silent)) as remote:
            return remote.description.settings["arithmetic"]

    arm(HALF)
    with pytest.raises(ModelError, match=r"overflows float16.*layer 1.*precision=high"):
        load()
    assert load(precision="high") == "float32"


def test_check_and_bench_there_join_into_one_run(arm, exported, tmp_path):
    arm(HALF)
    files = [tmp_path / "int4-check.json", tmp_path / "int4-bench.json"]
    short = ["--prompt-tokens", "16", "--new-tokens", "4", "--repeats", "3"]
    for words, file in zip((["check"], ["bench", *short]), files, strict=True):
        line = [*words, str(exported), "--on", HOST, "--threads", "1", "-o", str(file)]
        done = CliRunner().invoke(edgewise, line, catch_exceptions=False)
        assert done.exit_code == 0, done.output
    about = compare.load(files)["int4"].edgewise
    here = check(Request(model=str(exported), threads=1)).edgewise.check
    assert about.check.kl == pytest.approx(here.kl, rel=0.05)
    assert (about.bench[0].loop, about.bench[0].new_tokens) == ("MNN's own loop", 4)
    for ran in about.model, about.bench_model:
        assert (ran.processor, ran.settings["arithmetic"]) == ("Cortex-A76 (qemu)", "float16")
