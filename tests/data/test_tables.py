"""Workbooks as openpyxl writes them, and the plain CSV of Excel on Windows."""

import datetime

import pytest

from handrail.core.errors import BatchError
from handrail.data.dataset import open_dataset
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from tests.data.writers import write_sheets

pytestmark = pytest.mark.once


def read(data):
    source = Source.survey(open_dataset(data, ColumnMapping()), ColumnMapping())
    return [row.own | row.payload for row in source.rows()]


def test_a_sheet_with_a_title_and_gaps_reads_as_its_csv_would(tmp_path):
    rows = [["Questions"], [], [None, "ID", " Prompt ", "Day"], [None, 1.0, "a\nb", datetime.date(2024, 2, 1)], []]
    book = write_sheets(tmp_path / "a.xlsx", Notes=[["Read me"]], May=[*rows, [None, 0.1 + 0.2, 12, True]])
    assert read(book) == [
        {"ID": "1", "inputs": "a\nb", "Day": "2024-02-01"},
        {"ID": "0.3", "inputs": "12", "Day": "TRUE"},
    ]


def test_one_of_several_sheets_must_be_named(tmp_path):
    book = write_sheets(tmp_path / "a.xlsx", May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])
    assert read(f"{book}:June") == [{"inputs": "b"}]
    with pytest.raises(BatchError, match="has the sheets 'May', 'June'. Name one after a colon"):
        read(book)
    with pytest.raises(BatchError, match=r"has no sheet 'Jun'\. It has 'May', 'June'"):
        read(f"{book}:Jun")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est la gare? Ça coûte 5 € – très cher, n’est-ce pas?"),
        ("cp1250", "Gdzie jest najbliższy dworzec? Proszę o szybką odpowiedź."),
        ("cp1251", "Где находится ближайший вокзал? Пожалуйста, ответьте быстро."),
        ("cp932", "最寄りの駅はどこですか。早めに教えてください。"),
    ],
)
def test_excels_plain_csv_is_read_in_its_code_page_which_is_named(tmp_path, caplog, encoding, text):
    (path := tmp_path / "a.csv").write_text(f"id;prompt\n1;{text}\n", encoding, newline="\r\n")
    assert read(path) == [{"id": "1", "inputs": text}] and "is not UTF-8, and is read as" in caplog.text
