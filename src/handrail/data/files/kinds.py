"""Tells a file's kind from its first bytes and its name, and hands the file to that kind's reader."""

from dataclasses import replace
from pathlib import Path, PurePath

from handrail.core.errors import BatchError
from handrail.data.files.arrow_files import read_arrow
from handrail.data.files.base import DataFile, Kind, OnJoined, Records, WantedColumns
from handrail.data.files.csv_files import read_csv
from handrail.data.files.json_files import read_json, read_json_lines
from handrail.data.files.text import code_page, open_bytes, open_text, unicode_encoding
from handrail.data.files.workbooks import read_sheet

_SUFFIXES: dict[str, Kind] = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
}
_SIGNATURES: dict[tuple[bytes, ...], Kind] = {
    (b"PAR1",): "parquet",
    (b"ARROW1", b"\xff\xff\xff\xff"): "arrow",
    (b"PK\x03\x04",): "xlsx",
}
_UNREADABLE = {
    (b"\xd0\xcf\x11\xe0",): "is an old or a locked workbook. Save it as .xlsx, without a password.",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "is compressed, and not by gzip alone. Unpack it.",
    (b"version https://git-lfs",): "is a Git LFS pointer, and not the data. Run `git lfs pull`.",
}


def kind_by_name(name: str) -> Kind | None:
    return _SUFFIXES.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def open_file(name: str, path: Path, max_bytes: int | None = None) -> DataFile:
    """Find a file's kind and encoding. `max_bytes` limits how far a CSV file is searched for signs of its encoding."""
    file = DataFile(name, path.absolute(), "csv")
    file = replace(file, is_gzip=_first_bytes(file).startswith(b"\x1f\x8b"))
    start = _first_bytes(file)
    for signatures, problem in _UNREADABLE.items():
        if start.startswith(signatures):
            raise BatchError(f"{file} {problem}")
    kind = next((kind for signatures, kind in _SIGNATURES.items() if start.startswith(signatures)), None)
    kind = kind or kind_by_name(path.name)
    if kind in ("parquet", "arrow", "xlsx"):
        if file.is_gzip:
            raise BatchError(f"{file} is compressed, which only JSON and CSV may be. Unpack it.")
        return replace(file, kind=kind)
    file = replace(file, encoding=unicode_encoding(file))
    if kind != "csv":
        with open_text(file) as stream:
            line = stream.read(4096).lstrip().partition("\n")[0].replace(" ", "").strip()
        if line in ("[", "{", "[]") or line.startswith("[{"):
            return replace(file, kind="json")
        if kind or line.startswith("{"):
            return replace(file, kind="jsonl")
    return replace(file, encoding=code_page(file, max_bytes) or "utf-8") if file.encoding == "utf-8" else file


def read_records(file: DataFile, wanted: WantedColumns, on_joined: OnJoined = lambda _: None) -> Records:
    match file.kind:
        case "jsonl":
            return read_json_lines(file)
        case "json":
            return read_json(file)
        case "csv":
            return read_csv(file, wanted, on_joined)
        case "xlsx":
            return read_sheet(file, wanted)
        case "parquet" | "arrow":
            return read_arrow(file)


def _first_bytes(file: DataFile) -> bytes:
    with open_bytes(file) as stream:
        return stream.read(32)
