import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Models stay in the user's own download cache while XDG_CACHE_HOME is moved.
_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_cache / "huggingface"))
os.environ.setdefault("UV_CACHE_DIR", str(_cache / "uv"))
_DATA_DIR = os.environ.pop("EDGEWISE_DATA_DIR", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("data") and not _DATA_DIR:
        pytest.skip("EDGEWISE_DATA_DIR is not set")


@pytest.fixture(scope="session")
def data_dir():
    return Path(_DATA_DIR).resolve()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
