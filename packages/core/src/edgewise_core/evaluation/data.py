"""Where tasks get their data sets."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from edgewise_core.errors import EdgewiseError

_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")


@contextlib.contextmanager
def data_from(data_dir: Path | None) -> Iterator[None]:
    """While tasks load, read data sets from `data_dir`, and local files never from a cache."""
    load_dataset = datasets.load_dataset

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        what = f"the data set {path}" + (f" ({name})" if name else "")
        local = path in _FILE_FORMATS or Path(path).exists()
        if path in _FILE_FORMATS:
            what = f"the data in {options.get('data_files')}"
        elif data_dir is not None and (data_dir / path).is_dir():
            path, local = str(data_dir / path), True
        elif data_dir is not None and not local:
            raise EdgewiseError(
                f"{data_dir / path} is missing. Put {what} there, or leave out --data-dir and "
                "EDGEWISE_DATA_DIR to fetch it from the Hugging Face Hub."
            )
        cure = "Check the files." if local else "Check the network, or use --data-dir."
        if path == "csv":
            # Otherwise answers such as "None" and "NA" are read as missing.
            options = {"keep_default_na": False, "na_values": [""], **options}
            cure = "Start with the header row, and name any other separator in dataset_kwargs.sep."
        try:
            if not local:
                return load_dataset(path, name, **options)
            # datasets keys a folder's cache by its name and README, and not by its content.
            with tempfile.TemporaryDirectory() as cache:
                fresh = {**options, "cache_dir": cache, "keep_in_memory": True}
                loaded = load_dataset(path, name, **fresh)
        except Exception as error:  # each file format and each Hub client has its own errors
            reason = " ".join(str(error.__cause__ or error).split())[:400] or "it is empty"
            raise EdgewiseError(f"Cannot read {what}: {reason.rstrip('.')}. {cure}") from error
        if path == "csv":
            _refuse_empty_rows(loaded, what)
        return loaded

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.load_dataset = load
    try:
        yield
    finally:
        datasets.load_dataset = load_dataset


def _refuse_empty_rows(splits: Any, what: str) -> None:
    """Spreadsheets save them as bare commas, and each would be scored as the question "None"."""
    for rows in splits.values():
        for number, row in enumerate(rows, 1):
            if all(value is None for value in row.values()):
                raise EdgewiseError(f"Row {number} below the header of {what} is empty. Delete it.")
