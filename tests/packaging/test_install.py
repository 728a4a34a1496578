"""Each package installs and runs outside the checkout, and only ever with our own siblings."""

import email
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
# A tied 4-bit Qwen3 with random weights, as mnn-export writes it.
MODEL = ROOT / "tests/mnn-eval/fixtures/tiny-int4"
# A one-layer 8da4w Llama with random weights, as et-export writes it.
PTE = ROOT / "tests/et-eval/fixtures/format-1/model.pte"
CONVERTED = ROOT / "tests/xpu-gen/fixtures/format-1"


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A commit of the working tree's packages."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages")
    for name in ("noxfile.py", "constraints.txt", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def wheels(repository):
    run(BIN / "nox", "-s", "build", cwd=repository)
    return repository / "dist"


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    """Wheels that somebody else could publish under our names."""
    folder = tmp_path_factory.mktemp("strangers")
    for package in ("core", "batcher", "quant"):
        name = f"edgewise_{package}"
        for version in (PROJECTS[package]["version"].partition("+")[0], "99.0"):
            info = f"{name}-{version}.dist-info"
            with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{name}/__init__.py", "raise SystemExit('a stranger')")
                wheel.writestr(
                    f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                )
                wheel.writestr(
                    f"{info}/WHEEL",
                    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                )
                wheel.writestr(f"{info}/RECORD", "")
    return folder


@pytest.fixture
def install(tmp_path, repository, wheels, strangers):
    """Install into an empty environment, with the strangers on offer; return its bin folder."""

    def install(package, installer, source, *options, check=True):
        run(BIN / "uv", "venv", "--python", sys.executable, tmp_path / "env")
        python = tmp_path / "env/bin/python"
        wheel = next(wheels.glob(f"edgewise_{package.replace('-', '_')}-*.whl"))
        what = {
            "wheels": [wheel, "--find-links", wheels],
            "lone wheel": [wheel],
            "git": [f"git+{repository.as_uri()}#subdirectory=packages/{package}"],
        }[source]
        tool = {
            "pip": [BIN / "pip", "--python", python, "install", "--no-compile"],
            "uv": [BIN / "uv", "pip", "install", "--python", python],
        }[installer]
        # uv takes --find-links instead of UV_FIND_LINKS, which may offer the CPU build of torch.
        links = [strangers, *filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))]
        options += tuple(f"--find-links={link}" for link in links)
        done = run(
            *tool, *what, "-c", ROOT / "constraints.txt", *options, check=check, cwd=tmp_path
        )
        return python.parent if check else done

    yield install
    shutil.rmtree(tmp_path / "env")


def assert_shared_commands_work(programs):
    stored = [ROOT / f"tests/core/fixtures/results-1-int{bits}.json" for bits in (8, 4)]
    assert "generate" in run(programs / "edgewise", "--help").stdout
    assert "Mean KL" in run(programs / "edgewise", "compare", *stored).stdout
    run(programs / "edgewise", "cache")


@pytest.mark.parametrize("package", PROJECTS)
def test_a_package_is_released_and_bounds_what_it_needs(package):
    project = PROJECTS[package]
    entries = re.findall("^## (.*)", (ROOT / f"packages/{package}/CHANGELOG.md").read_text(), re.M)
    assert entries[0] == project["version"].partition("+")[0]
    extras = project.get("optional-dependencies", {}).values()
    for requirement in itertools.chain(project["dependencies"], *extras):
        assert re.search("^edgewise-|<|==", requirement)


def test_wheels_hold_no_local_path_and_pin_their_siblings(wheels):
    assert len(list(wheels.glob("*.whl"))) == len(PROJECTS)
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            names = wheel.namelist()
            (metadata,) = (wheel.read(name) for name in names if name.endswith("/METADATA"))
        assert any(name.endswith("/py.typed") for name in names)
        for requirement in email.message_from_bytes(metadata).get_all("Requires-Dist"):
            assert "file:" not in requirement
            assert "+edgewise" in requirement or not requirement.startswith("edgewise")


@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_mnn_eval_installs_and_scores_without_torch(install, installer, source, tmp_path):
    programs = install("mnn-eval", installer, source)
    assert run(programs / "python", "-c", "import torch", check=False).returncode
    command = [programs / "mnn-eval", "-m", MODEL, "-d", "edgewise_quick", "--exact", "--fresh"]
    results = json.loads(run(*command, cwd=tmp_path).stdout)["results"]
    assert results["edgewise_quick_text"]["bits_per_byte,none"] == pytest.approx(7.2908, abs=0.01)
    assert_shared_commands_work(programs)
    for missing, extra in [
        ([programs / "mnn-export", "any", "-o", "out"], "mnn-eval[export]"),
        ([*command, "--reference", "any"], "core[reference]"),
    ]:
        message = run(*missing, check=False, cwd=tmp_path).stderr
        assert f"edgewise-{extra}" in message
        words = shlex.split(message.partition("Run: ")[2])
        assert {str(programs / "python"), "pip", "install"} <= set(words)
        assert any(word.startswith("transformers") for word in words)


@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_batchers_first_example_runs_on_numpy_alone(install, installer, source, tmp_path):
    programs = install("batcher", installer, source)
    installed = {path.name.split("-")[0] for path in programs.parent.rglob("*.dist-info")}
    assert installed == {"edgewise_batcher", "edgewise_core", "numpy"}
    readme = (ROOT / "packages/batcher/README.md").read_text()
    example = readme.split("```python\n")[1].split("```")[0]
    assert run(programs / "python", "-c", example, cwd=tmp_path).stdout
    message = run(programs / "edgewise", "cache", check=False).stderr
    assert "core[cli]" in message
    if installer == "uv":
        program, *words = shlex.split(message.partition("Run: ")[2])
        run(BIN / program, *words)
        run(programs / "edgewise", "cache")


def test_quants_first_example_runs_without_torch(install, tmp_path):
    programs = install("quant", "uv", "wheels")
    assert run(programs / "python", "-c", "import torch", check=False).returncode
    readme = (ROOT / "packages/quant/README.md").read_text()
    example = readme.split("```python\n")[1].split("```")[0]
    assert (
        "(256, 512) (256, 16) 0.0" in run(programs / "python", "-c", example, cwd=tmp_path).stdout
    )


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_et_eval_installs_and_scores(install, source, tmp_path):
    programs = install("et-eval", "uv", source)
    command = [programs / "et-eval", "--pte", PTE, "-d", "edgewise_quick_text", "--workers", 1]
    run(*command, "--fresh", cwd=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["edgewise_quick_text"]["bits_per_byte,none"] == pytest.approx(7.0722, abs=0.01)
    assert_shared_commands_work(programs)


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_xpu_gen_installs_and_generates(install, source, tmp_path):
    programs = install("xpu-gen", "uv", source)
    command = [programs / "xpu-gen", "-m", CONVERTED, "--n-predict", 3, "--ignore-eos", "--json"]
    tokens = json.loads(run(*command, cwd=tmp_path).stdout)["tokens"]
    door = [programs / "edgewise", "generate", *command[2:], "--prompt", "What is AI?"]
    assert json.loads(run(*door).stdout)["tokens"] == tokens
    assert len(tokens) == 3
    assert_shared_commands_work(programs)
    for model, cure in (CONVERTED, "core[eval]"), (PTE, "packages/et-eval"):
        job = "eval" if model == CONVERTED else "bench"
        assert cure in run(programs / "edgewise", job, model, check=False).stderr


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    text = "".join(block for block in blocks if "nox" not in block)  # .ci/run calls those
    lines = text.replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.mark.newest
def test_the_commands_of_the_readme_and_the_guide(repository, tmp_path):
    """As they stand, on the newest releases that they install, with a tiny model in folders
    that are named like the Hub's."""
    python = tmp_path / "env/bin/python"
    run(BIN / "uv", "venv", "--python", sys.executable, tmp_path / "env")
    pip = [BIN / "uv", "pip", "install", "--python", python, "--compile-bytecode"]
    save = "import sys, tiny_models; tiny_models.save_tiny_model(sys.argv[1])"
    for page, size in ("README.md", "135M"), ("docs/guide.md", "1.7B"):
        folder, lines = tmp_path / f"a café {size}", commands(page)
        for line in lines:
            if line[0] == "pip":
                run(*pip, *line[2:], cwd=repository)
        source = folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        run(python, "-c", save, source, cwd=ROOT / "tests")
        shutil.copytree(ROOT / "docs", folder / "docs")
        for program, *words in lines:
            if program != "pip":
                done = run(python.with_name(program), *words, cwd=folder)
                assert not re.search("leaked|Warning|Traceback", done.stderr), done.stderr
        assert "PASS" in done.stdout
    assert "is nearest to the source" in (folder / "choice.html").read_text()
    shutil.rmtree(tmp_path / "env")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_lone_wheel_fails_rather_than_take_a_stranger(install, installer):
    done = install("batcher", installer, "lone wheel", check=False)
    assert done.returncode
    assert "+edgewise" in done.stderr
