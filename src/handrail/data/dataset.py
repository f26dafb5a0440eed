"""Finds the files behind the name of a data set: a file, a folder or a Hub id, with `:SPLIT` if it has several.

In captures, the name of a model takes the place of a split's.
"""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from handrail.core.errors import BatchError
from handrail.core.validation import brief
from handrail.data.capture_files import find_captures, is_capture, join_captures
from handrail.data.files.arrow_files import read_features
from handrail.data.files.base import DataFile, OnJoined, Record, WantedColumns
from handrail.data.files.kinds import kind_by_name, open_file, read_records
from handrail.data.files.workbooks import find_sheets
from handrail.data.images import IMAGE_COLUMNS, list_folder
from handrail.data.objects import ObjectRows
from handrail.data.splits import choose_split
from handrail.repo.locate import ID_AND_REVISION

_STATE, _DICT = "state.json", "dataset_dict.json"
_SAMPLE_BYTES = 1 << 28

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class DataSet:
    """The files that hold a data set's rows, or else a folder's images, each of which is a row, or Python's objects."""

    name: str  # as the user gave it
    folder: Path  # where the relative paths of images start
    files: tuple[DataFile, ...] = ()
    images: tuple[str, ...] = ()
    objects: ObjectRows | None = None

    def __str__(self) -> str:
        return self.name

    def is_table(self, file: DataFile | None) -> bool:
        """Return whether all the records that `records` yields with this file have the same columns."""
        return file.is_table if file else self.objects is None or self.objects.is_table

    def label_names(self) -> dict[str, list[str]]:
        """Return the names of the classes in each column that datasets stores as numbers, with the type ClassLabel."""
        stored = (read_features(file) for file in self.files if file.kind in ("parquet", "arrow"))
        features = self.objects.features if self.objects else next(stored, None)
        found = {}
        for column, feature in features.items() if isinstance(features, dict) else ():
            match feature:
                case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                    found[column] = list(map(str, names))
        return found

    def records(
        self, wanted: WantedColumns, on_joined: OnJoined = lambda _: None
    ) -> Iterator[tuple[DataFile | None, Record]]:
        """Yield each record with the file that it is in. Images in subfolders get `folder`, which is often a label."""
        for file in self.files:
            for record in read_records(file, wanted, on_joined):
                yield file, record
        for record in self.objects or ():
            yield None, record
        nested = any("/" in name for name in self.images)
        for name in self.images:
            fields = {IMAGE_COLUMNS[0]: name} | ({"folder": PurePosixPath(name).parent.name} if nested else {})
            yield None, (fields, None)


def open_dataset(data: str | Path, wanted: WantedColumns, for_sample: bool = False) -> DataSet:
    """Find the files that `data` names. Raise BatchError if there are none, or if it is unclear which are meant.

    `for_sample` is for a quick look at training data. The split `train` is then the default, only the first file of a
    Hub data set is downloaded, and no file is read to its end.
    """
    name = str(data)
    base, split = name, None
    if not os.path.lexists(name) and ":" in name:
        base, _, split = name.rpartition(":")
    path, default = Path(base), "train" if for_sample else None
    try:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            path = _saved_split(base, path, split, default) if (path / _DICT).is_file() else path
            if not (paths := _saved_files(path)):
                if captures := find_captures(path):
                    return DataSet(name, path.absolute(), (join_captures(base, captures, split),))
                images = _folder_of_images(base, path)
                _check_no_split(base, split)
                return images
            split = split if path == Path(base) else None
        elif os.path.isfile(path):  # noqa: PTH113
            path, paths = path.parent, {base: path}
        elif repo := _hub_id(base):
            from handrail.data.hub import download_split  # imported here, so that a file needs no HTTP client

            fetched = download_split(*repo, split, default, 1 if for_sample else None)
            split, paths = None, {f"{base}/{file}": cached for file, cached in fetched.items()}
            path = next(iter(paths.values())).parent
        else:
            why = "is not a plain file or a folder" if os.path.exists(path) else "does not exist"  # noqa: PTH110
            raise BatchError(f"The input {name} {why}.")
    except OSError as error:
        raise BatchError(f"The input {name} cannot be read: {error.strerror}.") from None
    files = [open_file(*each, _SAMPLE_BYTES if for_sample else None) for each in paths.items()]
    if is_capture(files[0]):
        return DataSet(name, path.absolute(), (join_captures(base, files, split),))
    if files[0].kind != "xlsx":
        _check_no_split(base, split)
    files = [_with_sheet(file, wanted, split, default) if file.kind == "xlsx" else file for file in files]
    return DataSet(name, path.absolute(), tuple(files))


def _check_no_split(name: str, split: str | None) -> None:
    if split is not None:
        raise BatchError(f"{name} has no splits or sheets, so :{split} names nothing. Leave that out.")


def _hub_id(name: str) -> tuple[str, str | None] | None:
    """Return the repo and the revision in a name such as owner/name@v2, unless it looks like a mistyped path."""
    parts = ID_AND_REVISION.fullmatch(name)
    if not parts or kind_by_name(name) or name.endswith(".txt") or Path(name.partition("/")[0]).exists():
        return None
    return parts[1], parts[2]


def _saved_split(name: str, folder: Path, split: str | None, default: str | None) -> Path:
    """Return the subfolder for one split of a DatasetDict that `save_to_disk` wrote."""
    if not (splits := sorted(state.parent.name for state in folder.glob(f"*/{_STATE}"))):
        raise BatchError(f"{name} has {_DICT} and no folder of a split. Copy the whole folder, or save it again.")
    return folder / choose_split(name, splits, split, default)


def _saved_files(folder: Path) -> dict[str, Path] | None:
    """Return the files of a Dataset that `save_to_disk` wrote, or None if the folder is not one."""
    try:
        names = [each["filename"] for each in json.loads((folder / _STATE).read_bytes())["_data_files"]]
        paths = {str(folder / name): folder / name for name in names}
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return None
    if missing := [name for name in names if Path(name).name != name or not os.path.isfile(folder / name)]:  # noqa: PTH113
        raise BatchError(f"{folder / _STATE} lists {brief(missing[0])}, which is not in its folder. Save it again.")
    return paths


def _folder_of_images(name: str, folder: Path) -> DataSet:
    images, others = list_folder(folder)
    if not images:
        fix = next((f"one of its files, such as {brief(file)}" for file in others if kind_by_name(file)), "a file")
        raise BatchError(f"The input {name} is a folder with no images, and no saved data set. Give {fix}.")
    if others:
        shown = ", ".join(map(brief, others[:3])) + (" and more" if len(others) > 3 else "")
        logger.info("%s: %d images. Passed over, as they are none: %s.", name, len(images), shown)
    return DataSet(name, folder.absolute(), images=tuple(images))


def _with_sheet(file: DataFile, wanted: WantedColumns, given: str | None, default: str | None) -> DataFile:
    """Return the workbook with the sheet that was given, or else with the only one that has the wanted columns."""
    if not (sheets := find_sheets(file, wanted)):
        raise BatchError(f"{file} has no sheet with rows in it.")
    names = list(sheets) if given is not None else [name for name in sheets if sheets[name]] or list(sheets)[:1]
    return replace(file, sheet=choose_split(file.name, names, given, default, "sheet"))
