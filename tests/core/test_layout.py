import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import edgewise_core

# A part of core imports only from its own line and those above it.
LAYERS = [
    "errors lazy engine logits attention cursor probes testing tokenizer chat",
    "system",
    "tokenizer_files",
    "vision",
    "scoring",
    "generation",
    "backend runtimes",
    "source",
    "workers",
    "results",
    "harness",
    "evaluation",
    "check",
    "bench",
    "cli",
    "__init__ __main__",
]
DOCUMENTED = {
    "backend": "Model Backend",
    "engine": "Facts Engine",
    "errors": "EdgewiseError UsageError ModelError",
    "logits": "kl_divergence",
    "probes": "rewind_is_exact",
    "testing": "check_engine all_logits",
    "tokenizer_files": "load_tokenizer tokenizer_files",
    "evaluation.options": "EvaluationCommand Options evaluation_options",
    "evaluation.run": "run",
}
ROOT = Path(edgewise_core.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("edgewise_"):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names if name.name.startswith("edgewise_"))


def test_core_imports_only_from_the_layers_above():
    rank = {part: number for number, line in enumerate(LAYERS) for part in line.split()}
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            package, part, *_ = name.split(".")
            assert package == "edgewise_core", f"{path} imports {name}"
            assert rank[part] <= rank[own], f"{path} imports {name}"


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_live_where_the_docs_say(module):
    home = importlib.import_module(f"edgewise_core.{module}")
    for name in DOCUMENTED[module].split():
        assert getattr(home, name).__module__ == home.__name__


def test_importing_core_loads_no_library():
    code = "import sys, edgewise_core; assert not {'numpy', 'click', 'jinja2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
