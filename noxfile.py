"""Every routine job. `nox` alone lints, checks types and runs all tests."""

import os
import tomllib
from pathlib import Path

import nox

nox.needs_version = ">=2026.12"
nox.options.default_venv_backend = "uv|venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "ipex", "packaging"]

PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text(encoding="utf-8"))
    for path in sorted(Path("packages").glob("*/pyproject.toml"))
}
# MNN has no wheel for a later one.
NEWEST_PYTHON = "3.14"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def install(session, *requirements, pinned=True):
    """Install at the tested versions, and never keep an earlier build of our own packages."""
    options = ["-c", "constraints.txt"] if pinned else []
    # Tests start many interpreters, and each would compile its imports again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    # Threads that spin while they wait make tests crawl on a busy machine.
    session.env["OMP_WAIT_POLICY"] = "PASSIVE"
    # uv does not read pip's settings, and this is where a CPU build of torch is offered.
    if links := os.environ.get("PIP_FIND_LINKS"):
        session.env["UV_FIND_LINKS"] = ",".join(links.split())
    if session.venv_backend == "uv":
        options += [f"--reinstall-package={p['project']['name']}" for p in PROJECTS.values()]
    session.install("--quiet", *options, *requirements)


def with_extras(package, but=()):
    names = PROJECTS[package]["project"].get("optional-dependencies", {})
    extras = ",".join(name for name in names if name not in but)
    return f"./packages/{package}[{extras}]" if extras else f"./packages/{package}"


def group(package, name):
    return PROJECTS[package].get("dependency-groups", {}).get(name, [])


def everything():
    """The maths tasks and ExecuTorch need different versions of antlr4."""
    return [with_extras(package, but=["math"]) for package in PROJECTS]


@nox.session(allow_parallel=True)
def demo(session):
    """Fetch a small model, export it to MNN at 4 bits, check it, and write a report."""
    install(session, "./packages/mnn-eval[export,reference]")
    model = Path("build/demo/int4")
    if not model.exists():
        session.run("mnn-export", DEMO_MODEL, "-o", model)
    outputs = ["-o", "build/demo/results.json", "--report", "build/demo/report.html"]
    session.run("edgewise", "check", model, "--explain", *outputs)


@nox.session(allow_parallel=True)
@nox.parametrize("package", list(PROJECTS), ids=list(PROJECTS))
def tests(session, package):
    """Test one package, installed alone."""
    install(session, with_extras(package), "pytest", "hypothesis", *group(package, "test"))
    usual = "not system and not large and not cuda"
    session.run("pytest", f"tests/{package}", "-m", usual, *session.posargs)


@nox.session(allow_parallel=True)
def system(session):
    """The tests that need more than Python: Chromium, `unshare`, `ip`, sshd, qemu-user and apt."""
    ours = with_extras("core"), "./packages/mnn-eval[export]"
    install(session, *ours, "pytest", "hypothesis", "uv", *group("core", "test"))
    session.run("pytest", "tests/core", "tests/system", "-m", "system", *session.posargs)


@nox.session
def large(session):
    """The tests on real models that take too long for CI."""
    install(session, *everything(), "pytest", "hypothesis", *group("et-eval", "test"))
    for package in "mnn-eval", "et-eval":
        session.run("pytest", f"tests/{package}", "-m", "large", *session.posargs)


@nox.session
def cuda(session):
    """Calibration and the batcher on a CUDA GPU."""
    ours = with_extras("quant"), with_extras("batcher")
    install(session, *ours, "pytest", "hypothesis", *group("batcher", "test"))
    session.run("pytest", "tests/quant", "-m", "cuda", *session.posargs)
    on_gpu = {"EDGEWISE_TEST_DEVICE": "cuda"}
    session.run("pytest", "tests/batcher/test_hf.py", *session.posargs, env=on_gpu)


@nox.session(allow_parallel=True)
def ipex(session):
    """Test xpu-gen's ipex-llm engine, among the old libraries that it needs."""
    requirements = ["-r", "tests/xpu-gen-ipex/requirements.txt", "./packages/xpu-gen[eval]"]
    install(session, *requirements, "pytest", "hypothesis", pinned=False)
    session.run("pytest", "tests/xpu-gen-ipex", *session.posargs)


@nox.session(allow_parallel=True)
def packaging(session):
    """Install the packages as users do: from wheels and from a git URL, with pip and with uv."""
    install(session, "pytest", "hypothesis", "nox", "pip", "uv")
    session.run("pytest", "tests/packaging", "-m", "not newest", *session.posargs)


@nox.session(python=NEWEST_PYTHON, allow_parallel=True)
def newest(session):
    """The README's commands on the newest releases. On Linux this fetches torch's CUDA build."""
    install(session, "pytest", "hypothesis", "uv")
    plain = {"UV_FIND_LINKS": None, "UV_TORCH_BACKEND": None}
    session.run("pytest", "tests/packaging", "-m", "newest", *session.posargs, env=plain)


@nox.session(allow_parallel=True)
def lint(session):
    install(session, "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(allow_parallel=True)
def types(session):
    install(session, "mypy", *everything())
    session.run("mypy", *(f"packages/{package}/src" for package in PROJECTS))


@nox.session
def build(session):
    """Build wheels that pin each other exactly, into dist/ or the folder given."""
    install(session, "hatchling")
    target = Path(session.posargs[0] if session.posargs else "dist").absolute()
    pins = {
        f"EDGEWISE_{package.upper().replace('-', '_')}_PIN": f"=={project['project']['version']}"
        for package, project in PROJECTS.items()
    }
    for package in PROJECTS:
        with session.chdir(f"packages/{package}"):
            session.run("hatchling", "build", "-t", "wheel", "-d", target, env=pins)


@nox.session
@nox.parametrize("package", BENCHED := [p for p in PROJECTS if group(p, "bench")], ids=BENCHED)
def bench(session, package):
    """Time one package against its rivals. Nothing else should be running."""
    run_benchmark(session, package, with_extras(package), *group(package, "bench"))


@nox.session
def timings(session):
    """Time every feature through every interface. Nothing else should be running."""
    run_benchmark(session, "features", *everything())


def run_benchmark(session, name, *requirements):
    install(session, "psutil", *requirements)
    del session.env["OMP_WAIT_POLICY"]
    session.run(
        "python", "-m", "compileall", "-qq", session.virtualenv.location, success_codes=[0, 1]
    )
    session.run("python", f"benchmarks/bench_{name.replace('-', '_')}.py", *session.posargs)
