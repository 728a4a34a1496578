"""Finding a Hugging Face model's files."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgewise_core.errors import EdgewiseError, reason

# No pickles and no code.
TEXT_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
MODEL_FILES = (*TEXT_FILES, "*.safetensors")


def no_telemetry() -> None:
    """Call before importing a Hugging Face library: they read these once."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


def model_folder(
    name: str | os.PathLike[str], files: Sequence[str] = MODEL_FILES, revision: str | None = None
) -> Path:
    """The folder `name`, or else the download of the top-level `files` of that Hub id."""
    if Path(name).is_dir() and not revision:
        return Path(name).resolve()
    no_telemetry()
    from huggingface_hub import snapshot_download

    try:
        wanted: dict[str, Any] = {"allow_patterns": list(files), "ignore_patterns": "*/*"}
        return Path(
            snapshot_download(str(name), revision=revision, **wanted, tqdm_class=_late_bar())
        )
    except Exception as error:  # the Hub client's errors share no base across its versions
        at = f" at revision {revision}" if revision else ""
        raise EdgewiseError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face Hub{at} "
            f"({reason(error)}). Check the name, or download the model and give its folder."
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


def model_files(folder: Path) -> list[Path]:
    """The files that `model_folder` would download, in a fixed order."""
    return sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern)})


def source_name(name: str | os.PathLike[str]) -> str:
    """What to record so that `model_folder` finds the model again from any working directory."""
    return str(Path(name).resolve() if Path(name).is_dir() else name)
