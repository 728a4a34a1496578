"""What is published, and when a stronger method is tried. The files here are stand-ins."""

import dataclasses
import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from edgewise_core.errors import ModelError, QualityError, UsageError
from edgewise_core.system.files import staged
from edgewise_quant import Effort, publish
from edgewise_quant.options import export_options
from noisy_backend import NoisyBackend
from quant_models import MNN
from tiny_models import save_tiny_model

GOOD, BROKEN, UNLOADABLE = 0.3, 5, -1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"))


class Exporter:
    """Each attempt writes its matrices' bytes and `overhead` more, with the next of `noises`."""

    def __init__(self, source, folder):
        self.source, self.output = source, folder / "out"
        self.efforts, self.notices, self.overhead = [], [], 0

    def run(self, *noises, target=MNN, reference=NoisyBackend, **effort):
        def write(path, quantised):
            self.efforts.append(quantised and quantised.record["effort"])
            size = self.overhead
            for name, grid in quantised.grids.items() if quantised else []:
                size += grid.size(*quantised.matrix(name).codes.shape)
            path.mkdir()
            (path / f"attempt-{len(self.efforts)}").write_bytes(bytes(size))
            return NoisyBackend(noises[min(len(self.efforts), len(noises)) - 1])

        options = {"reference": reference, "threads": 1, "notify": self.notices.append}
        return publish(self.source, self.output, write, target, Effort(**effort), **options)

    def left(self):
        return sorted(path.name for path in self.output.parent.rglob("*"))


@pytest.fixture
def exporter(source, tmp_path):
    return Exporter(source, tmp_path)


def test_a_broken_quick_export_is_done_again_in_full(exporter):
    outcome = exporter.run(BROKEN, GOOD)
    assert exporter.efforts == ["quick", "full"]
    assert exporter.left() == ["attempt-2", "out"]
    assert (outcome.effort, outcome.record["effort"]) == ("full", "full")
    assert outcome.kl == pytest.approx(GOOD**2 / 2, rel=0.3)
    assert outcome.size == (exporter.output / "attempt-2").stat().st_size
    assert f"MB, KL {outcome.kl:.3g}" in exporter.notices[-1]


def test_what_is_still_broken_is_not_published(exporter):
    with pytest.raises(QualityError, match=r"nothing was written.*--max-mb.*--effort none"):
        exporter.run(BROKEN, target=dataclasses.replace(MNN, streams=True))
    assert exporter.efforts == [None, "full"]
    assert exporter.left() == []


@pytest.mark.parametrize(("noise", "words"), [(BROKEN, "BROKEN"), (UNLOADABLE, "NOT checked")])
def test_effort_none_always_writes(exporter, noise, words):
    exporter.run(noise, level="none")
    assert exporter.left() == ["attempt-1", "out"]
    assert words in exporter.notices[-1]


def test_a_file_that_does_not_run_is_not_published(exporter):
    with pytest.raises(ModelError, match=r"could not be checked.*does not load"):
        exporter.run(UNLOADABLE, target=None)
    assert exporter.left() == []


def test_a_source_that_does_not_fit_is_said_to_be_unchecked(exporter):
    assert exporter.run(GOOD, target=None, reference=lambda: None).kl is None
    assert "NOT checked" in exporter.notices[-1]


def test_a_budget_that_cannot_be_met_names_one_that_can(exporter):
    exporter.overhead = 5000
    target = dataclasses.replace(MNN, other_bytes=5000)
    with pytest.raises(UsageError, match="smallest") as refusal:
        exporter.run(GOOD, target=target, max_mb=0.01)
    assert exporter.notices == exporter.left() == []
    least = float(str(refusal.value).split()[-3])
    assert 0 <= least * 1e6 - exporter.run(GOOD, target=target, max_mb=least).size < 1000


def test_max_mb_holds_though_the_exporter_guessed_too_little(exporter):
    exporter.overhead = 15_000
    assert 70_000 < exporter.run(GOOD, max_mb=0.08).size <= 80_000
    assert len(exporter.efforts) > 1


@pytest.mark.parametrize(
    "effort",
    [
        {"level": "some"},
        {"max_mb": 0},
        {"max_mb": float("nan")},
        {"level": "none", "max_mb": 5},
        {"level": "none", "calibration": __file__},
        {"calibration": "missing.txt"},
    ],
)
def test_options_that_make_no_sense(effort):
    with pytest.raises(UsageError):
        Effort(**effort)


def test_options_that_need_quantised_weights(exporter):
    for effort in {"level": "full"}, {"max_mb": 5}:
        with pytest.raises(UsageError, match="not quantised"):
            exporter.run(GOOD, target=None, **effort)


def test_the_commands_options():
    @click.command()
    @export_options
    def command(effort, max_mb, calibration):
        click.echo(Effort(effort, max_mb, calibration))

    assert CliRunner().invoke(command).output == f"{Effort()}\n"
    given = CliRunner().invoke(command, ["--effort", "FULL", "--max-mb", "84.5"])
    assert given.output == f"{Effort('full', 84.5)}\n"


def test_the_options_are_light_and_the_search_needs_no_torch():
    code = (
        "import sys, edgewise_quant.options\n"
        "assert not {'numpy', 'numba'} & set(sys.modules)\n"
        "from edgewise_quant import *\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_export_clears_away_a_killed_one_and_spares_a_running_one(exporter, tmp_path):
    code = (
        "import os, pathlib, sys\n"
        "from edgewise_core.system.files import staged\n"
        "with staged(pathlib.Path(sys.argv[1]), large=True) as path:\n"
        "    path.touch()\n"
        "    os._exit(0)"
    )
    with staged(tmp_path / "running", large=True) as running:
        running.touch()
        subprocess.run([sys.executable, "-c", code, tmp_path / "killed"], check=True)
        for lock in tmp_path.glob("*/.edgewise-lock"):
            os.utime(lock, (0, 0))
        assert "killed" in exporter.left()
        exporter.run(GOOD, level="none")
    assert exporter.left() == ["attempt-1", "out", "running"]
