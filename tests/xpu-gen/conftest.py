import functools
import shutil

import pytest
from click.testing import CliRunner

from edgewise_xpu_gen import cli, load
from xpu_models import save_variant, write


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a variant's name to its folder and its transformers model."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_variant(folder, name)

    return make


@pytest.fixture(scope="session")
def converted(checkpoint, tmp_path_factory):
    @functools.cache
    def make(name, bits):
        return write(checkpoint(name)[0], tmp_path_factory.mktemp(name) / str(bits), bits=bits)

    return make


@pytest.fixture(scope="session", params=["native", "openvino"])
def engine_name(request):
    return request.param


@pytest.fixture(scope="session")
def loaded(converted, engine_name):
    @functools.cache
    def make(name, bits):
        return load(converted(name, bits), engine=engine_name, device="cpu")

    return make


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name)[0], tmp_path / name)


@pytest.fixture
def xpu_gen():
    def run(model, *arguments, code=0, **options):
        line = ["--converted-model-path", str(model), *map(str, arguments)]
        result = CliRunner().invoke(cli.xpu_gen, line, catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    return run
