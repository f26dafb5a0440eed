"""Reads Parquet, and the Arrow files that `save_to_disk` of Hugging Face's datasets writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from handrail.core.errors import BatchError
from handrail.data.files.base import DataFile, Records
from handrail.data.rows import plain

_BATCH_ROWS = 64  # few, because a row may hold images


def read_arrow(file: DataFile, start: int = 0) -> Records:
    """Yield the rows of a Parquet or Arrow file from the row `start` on, which must be one of its `block_starts`."""
    with _errors_named(file) as pyarrow:
        for batch in _parquet_batches(file, start) if file.kind == "parquet" else _arrow_batches(file, start):
            names, columns = batch.schema.names, [_values(pyarrow, column, file) for column in batch.columns]
            for cells in zip(*columns, strict=True):
                yield plain(dict(zip(names, cells, strict=True))), None


def block_starts(file: DataFile) -> list[int]:
    """Return the rows at which reading can start cheaply, counted from 0, and then the number of all rows."""
    with _errors_named(file) as pyarrow:
        if file.kind == "parquet":
            return _group_starts(pyarrow.parquet.read_metadata(file.path))
        return [0, *accumulate(batch.num_rows for batch in _saved_batches(file))]


def read_features(file: DataFile) -> Any:
    """Return the description of the columns that Hugging Face's datasets has stored in the file, or None."""
    with _errors_named(file) as pyarrow:
        if file.kind == "parquet":
            return features_in(pyarrow.parquet.read_schema(file.path))
        return next((features_in(batch.schema) for batch in _saved_batches(file)), None)


def features_in(schema: Any) -> Any:
    """Return the description of the columns that Hugging Face's datasets has put in an Arrow schema, or None."""
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


@contextmanager
def _errors_named(file: DataFile) -> Iterator[Any]:
    """Yield the module pyarrow, and turn its errors into a BatchError."""
    kind = file.kind.title()
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BatchError(f"{file} is {kind}, which needs pyarrow: pip install 'handrail[parquet]'.") from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise BatchError(f"{file} cannot be read as {kind} ({str(error).strip()[:200]!r}). Save it again.") from None


def _group_starts(metadata: Any) -> list[int]:
    return [0, *accumulate(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))]


def _parquet_batches(file: DataFile, start: int) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
        groups = [index for index, first in enumerate(_group_starts(parquet.metadata)[:-1]) if first >= start]
        yield from parquet.iter_batches(_BATCH_ROWS, groups, use_threads=False)


def _arrow_batches(file: DataFile, start: int) -> Iterator[Any]:
    first = 0
    for batch in _saved_batches(file):
        if first >= start:
            batch.validate(full=True)  # the format holds raw offsets, which a damaged file could point anywhere
            yield from (batch.slice(offset, _BATCH_ROWS) for offset in range(0, batch.num_rows, _BATCH_ROWS))
        first += batch.num_rows


def _saved_batches(file: DataFile) -> Iterator[Any]:
    """Yield an Arrow file's record batches, whether it has the streaming format or the one that Feather uses."""
    import pyarrow.ipc

    with pyarrow.OSFile(str(file.path)) as stream:
        is_feather = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_feather:
            reader = pyarrow.ipc.open_file(stream)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(stream)


def _values(pyarrow: Any, column: Any, file: DataFile) -> list[Any]:
    # Times are cast to strings, because their Python type depends on whether pandas is installed.
    values: list[Any] = (column.cast("string") if pyarrow.types.is_temporal(column.type) else column).to_pylist()
    if file.decodes_json and "arrow.json" in str(column.type):
        return [_with_json_parsed(value, column.type) for value in values]
    return values


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Parse the parts of a value that have Arrow's JSON type, in which datasets keeps objects whose keys vary."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _with_json_parsed(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value
