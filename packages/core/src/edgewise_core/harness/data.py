"""Where tasks get their data sets."""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks._factory as factory
import pyarrow

from edgewise_core.errors import EdgewiseError, Notify, UsageError, reason
from edgewise_core.harness import task_file
from edgewise_core.harness.catalogue import files_of, is_users
from edgewise_core.harness.needs import refuse_code
from edgewise_core.harness.user_task import Origin, UserTask
from edgewise_core.system.hub import refusal
from edgewise_core.system.patching import patched
from edgewise_core.system.rows import read_rows, typed

_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_PACKED = (".zst", ".zip", ".lz4", ".tar")


@contextlib.contextmanager
def data_from(data_dir: Path | None, notify: Notify, read: list[Path]) -> Iterator[None]:
    """While tasks load: find their data, read local files afresh, and check users' own tasks.
    The files that this reads are added to `read`."""
    loader = _Loader(data_dir, notify, read)
    build, stock_task = factory.TaskFactory.build, factory.ConfigurableTask

    def build_from_file(self: Any, entry: Any, **options: Any) -> Any:
        outer = loader.task_files
        loader.task_files = [*filter(None, [entry.yaml_path]), *outer]
        if entry.yaml_path and is_users(entry.yaml_path):
            read.extend(files_of(entry.yaml_path))
        if (entry.cfg or {}).get("unsafe_code"):  # before its module fetches a metric to run it
            raise refuse_code(entry.name)
        try:
            return build(self, entry, **options)
        finally:
            loader.task_files = outer

    def make_task(config: dict[str, Any]) -> Any:
        loader.origin = Origin()
        if loader.task_files and is_users(loader.task_files[0]):
            loader.origin.columns = task_file.columns(config)
            return UserTask(config, loader.task_files[0], loader.origin)
        return stock_task(config=config)

    with (
        patched(datasets, load_dataset=loader.load),
        patched(factory, ConfigurableTask=make_task),
        patched(factory.TaskFactory, build=build_from_file),
    ):
        yield


class _Loader:
    def __init__(self, data_dir: Path | None, notify: Notify, read: list[Path]) -> None:
        self.load_dataset = datasets.load_dataset
        self.task_files: list[Path] = []
        """The file of the task that is loading, and then those of the groups around it."""
        self.origin = Origin()
        self._data_dir = data_dir
        self._notify = notify
        self._files_read = read

    def load(self, path: str, name: str | None = None, **options: Any) -> Any:
        if path in _FILE_FORMATS:
            return self._load_files(path, name, options)
        what = f"the data set {path}" + (f" ({name})" if name else "")
        folders = [self._data_dir] if self._data_dir else []
        for folder in *folders, *self._folders():
            if (folder / path).exists():
                self.origin.folders.append(folder / path)
                return self._load_folder(what, folder / path, name, options)
        if self._data_dir is not None:
            raise EdgewiseError(
                f"{self._data_dir / path} is missing. Put {what} there, or leave out --data-dir "
                "and EDGEWISE_DATA_DIR to fetch it from the Hugging Face Hub."
            )
        with _explained(what, "Check the network, or use --data-dir."):
            return self.load_dataset(path, name, **options)

    def _folders(self) -> list[Path]:
        """Where a relative path may start."""
        return [Path.cwd(), *(file.absolute().parent for file in self.task_files if is_users(file))]

    def _find(self, pattern: str) -> list[Path]:
        folders, found = list(dict.fromkeys(self._folders())), []
        for folder in folders:
            path = folder / Path(pattern).expanduser()
            matches = glob.iglob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
            paths = [path] if path.is_file() else sorted(folder / match for match in matches)
            if (
                files := [file.parent.resolve() / file.name for file in paths if file.is_file()]
            ) and files not in found:
                found.append(files)
        if not found:
            raise UsageError(
                f"Cannot read the data: there is no file {pattern}"
                + ("" if Path(pattern).is_absolute() else f" in {' or '.join(map(str, folders))}")
                + ". Correct data_files in the task's file."
            )
        if len(found) > 1:
            self._notify(f"Reading {found[0][0]}, not {found[1][0]}: {pattern} could mean either.")
        return found[0]

    def _load_files(self, kind: str, name: str | None, options: dict[str, Any]) -> Any:
        given = options.get("data_files") or {}
        what = f"the data in {given or options.get('data_dir')}"
        patterns = {
            split: list(map(str, some if isinstance(some, list | tuple) else [some]))
            for split, some in (given if isinstance(given, Mapping) else {"train": given}).items()
        }
        if patterns and "://" not in str(patterns) and "data_dir" not in options:
            files = {
                split: [file for pattern in some for file in self._find(pattern)]
                for split, some in patterns.items()
            }
            folders = {file.parent: None for some in files.values() for file in some}
            self.origin.folders += folders
            self._files_read += [file for some in files.values() for file in some]
            if (loaded := self._read(kind, files, options)) is not None:
                return loaded
            options["data_files"] = {
                split: [glob.escape(str(file)) for file in some] for split, some in files.items()
            }
        if kind != "csv":
            return self._load_afresh(what, kind, name, options)
        # Otherwise answers such as "None" and "NA" are read as missing, and 007 as 7.
        options = {"keep_default_na": False, "na_values": [""], **options}
        if "features" in options:
            return self._load_afresh(what, kind, name, options)
        heads = self._load_afresh(what, kind, name, options | {"nrows": 1})
        names = next(iter(heads.values())).column_names
        texts = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
        loaded = self._load_afresh(what, kind, name, options | {"features": texts})
        for split, rows in loaded.items():
            columns = {key: typed(cells) for key, cells in rows.to_dict().items()}
            loaded[split] = datasets.Dataset.from_dict(columns)
        return loaded

    def _read(self, kind: str, files: dict[str, list[Path]], options: dict[str, Any]) -> Any:
        """None where the files or the options are of a kind that only `datasets` reads."""
        separator = options.get("delimiter") or options.get("sep")
        if (
            kind not in ("json", "csv")
            or options.keys() - {"data_files", "delimiter", "sep", "field"}
            or len(separator or ",") > 1
            or any(file.suffix.lower() in _PACKED for some in files.values() for file in some)
        ):
            return None
        tables = {}
        for split, some in files.items():
            tables[split], self.origin.places[split] = read_rows(
                kind, some, separator, self.origin.columns, options.get("field")
            )
        # A column that is empty throughout one split may be absent from its JSON.
        names = dict.fromkeys(name for columns in tables.values() for name in columns)
        loaded = datasets.DatasetDict()
        for split, columns in tables.items():
            nothing = [None] * len(self.origin.places[split])
            whole = {name: columns.get(name, nothing) for name in names}
            try:
                loaded[split] = datasets.Dataset(pyarrow.table(whole), split=split)
            except (pyarrow.ArrowException, OverflowError):  # values of several shapes in a column
                with _explained(f"the data in {files[split][0]}", "Give each column one shape."):
                    loaded[split] = datasets.Dataset.from_dict(
                        whole, split=split, on_mixed_types="use_json"
                    )
        return loaded

    def _load_folder(self, what: str, folder: Path, name: str | None, options: Any) -> Any:
        if not glob.has_magic(str(folder)):
            return self._load_afresh(what, str(folder), name, options)
        with tempfile.TemporaryDirectory() as scratch:  # datasets takes brackets for a pattern
            view = Path(scratch) / "data"
            shutil.copytree(folder.absolute(), view, copy_function=_link)
            self._files_read += filter(Path.is_file, folder.rglob("*"))
            return self._load_afresh(what, str(view), name, options)

    def _load_afresh(self, what: str, path: str, name: str | None, options: Any) -> Any:
        find_builder = datasets.load.load_dataset_builder

        def noting_files(*arguments: Any, **settings: Any) -> Any:
            builder = find_builder(*arguments, **settings)
            splits = (builder.config.data_files or {}).values()
            self._files_read += [Path(file) for files in splits for file in files]
            return builder

        # datasets keys a folder's cache by its name and README, and not by its content.
        with (
            _explained(what, "Check the files."),
            tempfile.TemporaryDirectory() as cache,
            patched(datasets.load, load_dataset_builder=noting_files),
        ):
            return self.load_dataset(
                path, name, **options | {"cache_dir": cache, "keep_in_memory": True}
            )


def _link(source: str, target: str) -> None:
    try:
        Path(target).symlink_to(source)
    except OSError:  # Windows allows it only to administrators and in developer mode
        shutil.copyfile(source, target)


@contextlib.contextmanager
def _explained(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format and each Hub client has its own errors
        cause = reason(error.__cause__ or error) if str(error.__cause__ or error) else "it is empty"
        raise EdgewiseError(f"Cannot read {what}: {cause}. {refusal(error) or cure}") from error
