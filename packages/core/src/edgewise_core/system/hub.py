"""Finding a Hugging Face model's files."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgewise_core.errors import EdgewiseError, reason

# No pickles and no code.
TEXT_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
MODEL_FILES = (*TEXT_FILES, "*.safetensors")
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


def no_telemetry() -> None:
    """For a process of our own. In a caller's, use `own_environment`."""
    os.environ.update(NO_TELEMETRY)
    # These read the environment once, when they are imported.
    if hub := sys.modules.get("huggingface_hub.constants"):
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True
    if datasets := sys.modules.get("datasets.config"):
        vars(datasets)["HF_UPDATE_DOWNLOAD_COUNTS"] = False


@contextlib.contextmanager
def own_environment() -> Iterator[None]:
    """Telemetry is off inside, and what the block puts into the environment is undone after it."""
    before = dict(os.environ)
    no_telemetry()
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def refusal(error: BaseException) -> str | None:
    """The cure, if the Hub wants a login or a permission."""
    chain = [error, error.__cause__, error.__context__]
    text = " ".join(f"{type(one).__name__} {one}" for one in chain if one)
    login = "log in with `hf auth login`, or set HF_TOKEN."
    if re.search(r"GatedRepoError|is a gated", text):
        return f"It is gated: accept its terms on its page at huggingface.co, and then {login}"
    if re.search(r"RepositoryNotFoundError|DatasetNotFoundError|\b40[13] Client", text):
        return f"Check the name. If it is private, {login}"
    return None


def model_folder(
    name: str | os.PathLike[str], files: Sequence[str] = MODEL_FILES, revision: str | None = None
) -> Path:
    """The folder `name`, or else the download of the top-level `files` of that Hub id."""
    if Path(name).is_dir() and not revision:
        return Path(name).resolve()
    try:
        with own_environment():
            from huggingface_hub import snapshot_download

            wanted: dict[str, Any] = {"allow_patterns": list(files), "ignore_patterns": "*/*"}
            bar = _late_bar()
            return Path(snapshot_download(str(name), revision=revision, **wanted, tqdm_class=bar))
    except Exception as error:  # the Hub client's errors share no base across its versions
        at = f" at revision {revision}" if revision else ""
        cure = refusal(error) or "Check the name, or download the model and give its folder."
        raise EdgewiseError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub{at} "
            f"({reason(error)}). {cure}"
        ) from error


def _late_bar() -> Any:
    """A progress bar that shows only after a second, so that cached files draw none."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=1)  # type: ignore[no-untyped-call]

        def refresh(self, *args: Any, **options: Any) -> None:
            # The Hub client calls this itself, which passes by tqdm's own delay.
            if not self.disable and time.time() >= self.start_t + self.delay:
                super().refresh(*args, **options)

    return Bar
