import time

import pytest

from edgewise_core.errors import EdgewiseError
from edgewise_core.system import hub


def test_only_a_download_that_takes_time_draws_a_bar(monkeypatch, capsys, tmp_path):
    def download(name, tqdm_class, **_):
        with tqdm_class(total=1, desc="Fetching") as bar:
            bar.refresh()
            time.sleep(1.1 if name == "org/slow" else 0)
            bar.update()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert hub.model_folder("org/cached") == tmp_path
    assert capsys.readouterr().err == ""
    hub.model_folder("org/slow")
    assert "Fetching" in capsys.readouterr().err


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    class GatedRepoError(OSError):
        pass

    def download(name, **_):
        raise GatedRepoError("401 Client Error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(EdgewiseError, match=r"accept its terms .* `hf auth login`"):
        hub.model_folder("org/gated")
