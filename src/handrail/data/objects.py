"""Reads rows that Python code holds, such as a list, a DataFrame or a Dataset, as the records that a file would give.

It imports none of those libraries, and knows their objects by their methods.
"""

import io
import os
import sys
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sized
from itertools import count, islice
from typing import Any

from handrail.core.errors import InputError
from handrail.core.json_values import MAX_DEPTH
from handrail.core.validation import brief
from handrail.data.chats import is_turn
from handrail.data.files.arrow_files import features_in
from handrail.data.files.base import Record, Records
from handrail.data.rows import plain

_ROWS = "a list, a generator, a Series, a DataFrame or a Dataset"
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class ObjectRows:
    """The records of an iterable, which is read only once and only as far as it is needed.

    Iterating keeps the records, so that they can be looked at again. `consume` keeps none. An item that is a prompt,
    and not a row of columns, gets the column `prompt_column`. Only the first `limit` items are read.
    """

    def __init__(self, rows: object, prompt_column: str, limit: int | None = None) -> None:
        _check_is_rows(rows)
        self.name = f"the {type(rows).__name__}"
        self.count = len(rows) if isinstance(rows, Sized) else None
        self.features = _features(rows)
        items, self.is_table = _items(rows)
        self._unread = (_record(item, prompt_column) for item in islice(items, limit))
        self._kept: list[Record] = []

    def __iter__(self) -> Records:
        for index in count():
            if index == len(self._kept):
                if (record := next(self._unread, None)) is None:
                    return
                self._kept.append(record)
            yield self._kept[index]

    def consume(self) -> Records:
        """Yield all the records for the last time."""
        kept, self._kept = deque(self._kept), []
        while kept:
            yield kept.popleft()
        yield from self._unread


def _check_is_rows(rows: object) -> None:
    """Refuse what is not an iterable of rows, above all if iterating would give its letters or its keys."""
    if isinstance(rows, str | bytes | os.PathLike):
        fix = "For one prompt, put it in a list. For a file, read its rows first, or run `handrail batch`."
        raise InputError("rows", f"should be {_ROWS}; got {brief(rows)}. {fix}")
    if isinstance(rows, Mapping):
        fix = "Put one row in a list, pick one split of a DatasetDict, or make a DataFrame of a dict of columns."
        raise InputError("rows", f"should be {_ROWS}; got a mapping with the keys {brief(list(rows))}. {fix}")
    if not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        fix = " Collect its items in a list first." if hasattr(rows, "__aiter__") else ""
        raise InputError("rows", f"should be {_ROWS}; got an object of type {type(rows).__name__}.{fix}")
    if isinstance(rows, list) and rows and all(map(is_turn, rows)):
        raise InputError("rows", "is one chat, and should be a list of chats. Put it in a list.")


def _features(rows: Any) -> Any:
    """Return the description of the columns of a Dataset or of its Arrow table, or None."""
    if hasattr(rows, "to_batches"):
        return features_in(getattr(rows, "schema", None))
    features: Any = getattr(rows, "features", None) if hasattr(rows, "with_format") else None
    return features.to_dict() if hasattr(features, "to_dict") else None


def _items(rows: Any) -> tuple[Iterable[Any], bool]:
    """Return the rows one by one, and whether they come from a table, in which all have the same columns."""
    if hasattr(rows, "itertuples"):  # pandas
        names = list(map(str, rows.columns))
        if twice := [name for name, times in Counter(names).items() if times > 1]:
            raise InputError("rows", f"has two columns named {brief(twice[0])}. Rename or drop one.")
        return (dict(zip(names, cells, strict=True)) for cells in rows.itertuples(index=False, name=None)), True
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True), True
    if hasattr(rows, "to_batches"):  # Arrow
        return (row for batch in rows.to_batches(64) for row in batch.to_pylist()), True
    if hasattr(rows, "with_format"):  # datasets, whose formats would make a tensor or a table of each row
        has_transform = getattr(rows, "format", {}).get("type") == "custom"
        return rows if has_transform else rows.with_format(None), True
    return rows, False


def _record(item: object, prompt_column: str) -> Record:
    try:
        value = _builtin(item, 0)
        if isinstance(value, dict):
            return plain(value), None
        if isinstance(value, str | list) or plain(value) is None:
            return {prompt_column: plain(value)}, None
        problem = f"should be a string, a chat or a dict of columns; got {brief(item)}."
    except RecursionError:
        problem = f"is nested deeper than the limit of {MAX_DEPTH} levels."
    except OSError as error:
        problem = f"has an image that cannot be read: {error}."
    return {prompt_column: None}, f"row: {problem}"


def _builtin(value: Any, depth: int) -> Any:
    """Replace the arrays, scalars, missing values and images of other libraries with Python's own types."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: _builtin(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_builtin(item, depth + 1) for item in value]
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        file = io.BytesIO()
        (value if value.mode in _PNG_MODES else value.convert("RGB")).save(file, "PNG", compress_level=1)
        return {"bytes": file.getvalue(), "path": None}  # as a Dataset stores an image
    if convert := getattr(value, "tolist", None) or getattr(value, "as_py", None):
        return _builtin(convert(), depth + 1)
    return value
