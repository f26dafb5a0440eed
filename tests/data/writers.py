"""Writes the same rows as each kind of file, with the libraries that users' files come from."""

import csv
import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet

from tests.support.batch import write_jsonl


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def as_cells(rows):
    names = list({name: None for row in rows for name in row})
    values = ([row.get(name) for name in names] for row in rows)
    return [names, *([json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in values)]


def as_table(rows):
    return pyarrow.Table.from_struct_array(pyarrow.array(rows))


def write_json(path, rows):
    path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8")
    return path


def write_gzip(path, rows):
    path.write_bytes(gzip.compress(write_jsonl(path, rows).read_bytes()))
    return path


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(as_cells(rows))
    return path


def write_sheets(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_parquet(path, rows, group=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(as_table(rows), path, row_group_size=group)
    return path


def write_saved(folder, rows, shards=2):
    """Lay the rows out as `save_to_disk` of Hugging Face's datasets does."""
    folder.mkdir(parents=True, exist_ok=True)
    table, size = as_table(rows), -(-len(rows) // shards)
    names = [f"data-{index:05}-of-{shards:05}.arrow" for index in range(shards)]
    for index, name in enumerate(names):
        with pyarrow.ipc.new_stream(str(folder / name), table.schema) as stream:
            stream.write_table(table.slice(index * size, size), 1000)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    return folder


WRITERS = {
    "a.jsonl": write_jsonl,
    "a.json": write_json,
    "a.jsonl.gz": write_gzip,
    "a.csv": write_csv,
    "a.xlsx": lambda path, rows: write_sheets(path, Rows=as_cells(rows)),
    "a.parquet": write_parquet,
    "saved": write_saved,
}
