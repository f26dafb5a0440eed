"""Parquet, a few rows at a time."""

from pathlib import Path

from handrail.batch.rows import BatchError
from handrail.batch.text_files import Fields
from handrail.batch.values import plain


def parquet_rows(path: Path) -> Fields:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BatchError(f"{path} is Parquet, which needs pyarrow: pip install 'handrail[parquet]'.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                # As Python objects, times differ by whether pandas is installed.
                columns = [
                    (column.cast("string") if pyarrow.types.is_temporal(column.type) else column).to_pylist()
                    for column in batch.columns
                ]
                names = batch.schema.names
                for cells in zip(*columns, strict=True):
                    yield plain(dict(zip(names, cells, strict=True))), None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise BatchError(f"{path} cannot be read as Parquet ({str(error).strip()[:200]}). Save it again.") from None
