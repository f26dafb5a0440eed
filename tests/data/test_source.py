import csv
import datetime
import decimal
import gzip
import io
import json
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.batch.formats import Csv, JsonLines
from handrail.core.errors import BatchError
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source

pytestmark = pytest.mark.once

CSV = 'id,prompt\n1,"Café, s\'il; vous"\n2,"Two\nlines, ""quoted"""\n'
JSONL = '{"id": "1", "inputs": "Café, s\'il; vous"}\n{"id": "2", "inputs": "Two\\nlines, \\"quoted\\""}\n'
ARRAY = json.dumps(list(map(json.loads, JSONL.splitlines())), indent=1, ensure_ascii=False)
CLEAN = [
    ({"id": "1"}, {"inputs": "Café, s'il; vous"}, None),
    ({"id": "2"}, {"inputs": 'Two\nlines, "quoted"'}, None),
]
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n\x1a".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "letter case": lambda text: text.replace("prompt", "PROMPT").replace("inputs", "Inputs").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")

    def read(data, name="in.csv", **mapping):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        source = Source.survey(folder / name, ColumnMapping(**mapping))
        rows = list(source.rows())
        assert [row.number for row in rows] == list(range(1, source.count + 1))
        for form in (Csv(source), JsonLines()):
            for row in rows:
                assert form.inspect(form.encode(row, {"error": "x"})) == (row.number, True)
        return [(row.own, row.payload, row.fault) for row in rows]

    return read


def delimited(rows, delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def parquet(**columns):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), data, row_group_size=1)
    return data.getvalue()


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.CSV", CSV), ("a.jsonl", JSONL), ("a.json", ARRAY), ("c", ARRAY), ("a.txt", CSV), ("b", JSONL)],
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text, way):
    assert read(SAVED[way](text), name) == CLEAN


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", [[], [["Prompt"]], [["Export, May; final"], []], [["Title", ""], ["", ""]]])
def test_delimiters_titles_blank_rows_and_repeated_headers(read, delimiter, above):
    header, first, second = csv.reader(io.StringIO(CSV))
    assert read(delimited([*above, header, first, ["", ""], header, second], delimiter)) == CLEAN


def test_one_column_keeps_its_commas(read):
    assert [payload["inputs"] for _, payload, _ in read('prompt\nHi, you; there\n"a ""b"""\nprompt\n')] == [
        "Hi, you; there",
        'a "b"',
        "prompt",
    ]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("id,prompt,note\n1,Say hello, then count,\n2,Hi,ok\n", [None, "Hi"]),
        ("id,prompt,note\n1,Say hello, then count,\n2,Hi, you,\n", [None, None]),
        ("id,prompt,note\n1,Add 1,000,\n", [None]),
        ("id,prompt,note,\n1,Say hello, then count,,\n2,Hi,,\n", [None, "Hi"]),
        ("id,prompt\n1,Dear Ann,\n2,Hi\n", [None, "Hi"]),
        ("id,prompt,note\n1,Hello,ok,\n2,Hi,,\n", ["Hello", "Hi"]),
        ("id,prompt,note\n1,Hello\n", ["Hello"]),
    ],
)
def test_a_stray_comma_never_cuts_a_prompt_short(read, text, prompts):
    rows = read(text)
    assert [None if fault else payload["inputs"] for _, payload, fault in rows] == prompts
    assert all("Put quotes around a cell that holds ','" in fault for _, _, fault in rows if fault)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("header", "row"), [("id,text", "7,{}"), ("Title\n\nid,text", "7,{}"), ("text", "{}")])
def test_a_row_that_has_the_columns_name_is_no_header(read, header, row, place):
    prompts = ["Name a colour", "Say hello"]
    prompts.insert(place, "Formats: image | text | audio")
    rows = read("\n".join([header, *map(row.format, prompts)]), column="text")
    assert [payload["inputs"] for _, payload, _ in rows] == prompts


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("id,prompt\n1,    return x", "    return x"),
        ("prompt\n    return x", "    return x"),
        ('"id, old"\tprompt\n1\t  x', "  x"),
        ('"id, old",prompt\n1,  x', "  x"),
        ("id, prompt\n1, x", "x"),
        ('"id", "prompt"\n1, "  x, y"', "  x, y"),
    ],
)
def test_leading_spaces_are_kept_unless_the_header_has_them_too(read, text, prompt):
    assert [(payload, fault) for _, payload, fault in read(text)] == [({"inputs": prompt}, None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", 'Title\nid\tprompt\n1\t"Open\n2\tb\n3\tA pipe of 5"\n4\td\n'),
        ("a.csv", 'Title\nid,prompt\n1,"Open\n2,b\n3,A pipe of 5"\n4,d\n'),
        ("a.tsv", 'Title\nprompt\n"Open\nb\nA pipe of 5"\nd\n'),
    ],
)
def test_rows_that_a_quote_joins_are_pointed_out_once(read, caplog, name, text):
    assert read(CSV) == CLEAN and not caplog.messages
    assert len(read(text, name)) == 2
    [warning] = caplog.messages
    assert name in warning and "lines 3 to 5 into one row" in warning


@pytest.mark.parametrize(
    ("data", "name", "mapping", "cause"),
    [
        (CSV.encode() + CSV.encode("cp1252"), "a.csv", {}, "not UTF-8 text, from line 6"),
        ("Title\nid;question\n1;a, b, c", "a.csv", {}, "It has 'id', 'question'. Give --column"),
        (CSV, "a.csv", {"column": "promt"}, "Did you mean prompt"),
        (CSV, "a.csv", {"template": "{id} {topic}"}, "no column 'topic'"),
        (CSV, "a.csv", {"template": "{{prompt}}"}, "names no column"),
        (CSV, "a.csv", {"template": "{id}", "column": "id"}, "Give one of them"),
        ('id,prompt\n1,"open\n2,b\n', "a.csv", {}, "quote on line 2 that is not closed"),
        ("prompt,Prompt\na,b", "a.csv", {}, "several columns named 'prompt'"),
        ('[\n{"inputs": "a"},\n{"inputs": "b",}\n]', "a.json", {}, "not valid JSON after row 1 "),
        ('[{"inputs": "é"}]'.encode("cp1252"), "a.json", {}, "not UTF-8"),
        ('{"text": "a", "label": 1}', "a.jsonl", {}, "It has 'text', 'label'. Give --column"),
        ("id,kind,body\n1,query,Hi\n2,text,Ho", "a.csv", {}, "It has 'id', 'kind', 'body'"),
        ("id,conversation\n1,We spoke.", "a.csv", {}, "row 1: conversation: is not valid JSON.*--column"),
        (CSV, "a.jsonl", {}, "not valid JSON"),
        (b"PK\x03\x04", "a.csv", {}, "workbook"),
        (b"\x1f\x8b", "a.jsonl", {}, "damaged gzip"),
        (gzip.compress(JSONL.encode() * 50)[:-9], "a.jsonl.gz", {}, "damaged gzip"),
        (b"BZh9", "a.jsonl", {}, "compressed"),
        (b"PAR1 cut", "a.parquet", {}, "cannot be read as Parquet"),
    ],
)
def test_a_refusal_names_the_cause(read, data, name, mapping, cause):
    with pytest.raises(BatchError, match=cause):
        read(data, name, **mapping)


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.csv", b"3,one,two", "has 3 cells, and the header has 2"),
        ("a.csv", b'3,"Hi" he said', "stray quote"),
        ("a.csv", b"3,", "missing or empty"),
        ("a.jsonl", b'{"inputs": "cut', "not valid JSON"),
        ("a.jsonl", b'{"inputs": "caf\xe9"}', "not UTF-8"),
        ("a.jsonl", b"[" * 100_000, "nested deeper"),
        ("a.jsonl", b'{"id": %s}' % (b"9" * 5000), "thousands of digits"),
        ("a.jsonl", b'"text"', "should be an object"),
        ("a.jsonl", b'{"inputs": "a", "params": {"top_k": 1}}', "Did you mean parameters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_leaves_its_neighbours_alone(read, name, line, cause):
    text = (CSV if name == "a.csv" else JSONL).encode()
    rows = read(text + line + b"\n" + text, name)
    assert rows[:2] == rows[3:] == CLEAN
    assert cause in rows[2][2]


def test_a_template_fills_in_columns_once_and_keeps_other_braces(read):
    [(own, payload, _)] = read("ID,Full Text\n7,{id}", template='{full_text} as {"a": {"n": {id}}} {{id}}')
    assert (own, payload) == ({"ID": "7", "Full Text": "{id}"}, {"inputs": '{id} as {"a": {"n": 7}} {id}'})


def test_a_parameter_is_data_in_a_table_and_a_parameter_in_a_payload(read):
    chat = [{"role": "user", "content": "Hi"}]
    table = delimited([["messages", "temperature", "parameters"], [json.dumps(chat), "21", '{"top_k": 2}']], ",")
    assert read(table) == [({"temperature": "21"}, {"messages": chat, "parameters": {"top_k": 2}}, None)]
    assert read('{"inputs": "a", "temperature": 1, "n": NaN}', "a.jsonl") == [
        ({"n": None}, {"inputs": "a", "temperature": 1}, None)
    ]


def test_parameters_are_never_a_rows_own_nor_lost_for_being_infinite(read):
    no_prompt, infinite = read('{"top_k": 1, "parameters": {}}\n{"inputs": "a", "top_p": Infinity}', "a.jsonl")
    assert no_prompt[0] == {} and infinite[1]["top_p"] == float("inf")


def test_parquet_values_become_json(read):
    data = parquet(
        text=["a", None],
        when=pyarrow.array([1, None], pyarrow.timestamp("ns")),
        day=[datetime.date(2024, 1, 2)] * 2,
        price=[decimal.Decimal("1.10")] * 2,
        blob=[b"\xff", b"ok"],
        score=[float("nan"), 0.5],
        parameters=[{"top_k": 2}, None],
    )
    first, second = read(data, "any.name", column="text")
    own = {"when": "1970-01-01 00:00:00.000000001", "day": "2024-01-02", "price": "1.10", "blob": "/w==", "score": None}
    assert first == (own, {"inputs": "a", "parameters": {"top_k": 2}}, None)
    assert second[0]["blob"] == "ok"
    assert "missing or empty" in second[2]


cells = st.text(' ,;|\t"\n=aé\u2028', max_size=8).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(read, rows, delimiter, quote_all):
    text = delimited([("id", "prompt"), *rows], delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    assert [(own["id"], payload["inputs"]) for own, payload, _ in read(text)] == rows


PIECES = [b"prompt", b"messages", b"parameters", b'{"inputs":', b'"\\ud800"', b"1e999", b"\xff\xfe", b"\xef\xbb\xbf"]
SAMPLES = {
    "a.json": ARRAY.encode(),
    "a.csv": CSV.encode(),
    "a.jsonl": JSONL.encode(),
    "a.parquet": parquet(id=[1, 2], prompt=["a", "b"]),
}
edits = st.tuples(st.floats(0, 1), st.integers(0, 3), st.sampled_from([*PIECES, *map(str.encode, ',;"\n\r\0{}[] ')]))


@pytest.mark.parametrize("name", SAMPLES)
@given(st.lists(edits | st.tuples(st.floats(0, 1), st.just(1), st.binary(min_size=1, max_size=1)), max_size=6))
def test_a_damaged_file_is_read_or_refused(read, name, changes):
    data = SAMPLES[name]
    for share, cut, piece in changes:
        place = int(share * len(data))
        data = data[:place] + piece + data[place + cut :]
    with suppress(BatchError):
        assert all(payload or fault for _, payload, fault in read(data, name))


def test_a_misspelt_parameter_is_pointed_out(read, caplog):
    [(own, _, _)] = read('{"inputs": "Hi", "max_new_token": 3, "topic": "a", "speed": 1, "detail_id": 2}', "in.jsonl")
    assert len(own) == 4
    assert caplog.messages == ["max_new_token: copied as data. Did you mean the parameter max_new_tokens?"]
