"""Each trainer's layout becomes the same request, in every kind of file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import BatchError
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from tests.data.writers import WRITERS, assistant, system, user
from tests.support.batch import write_jsonl

pytestmark = pytest.mark.once

ASKED = [system("S"), user("Q")]
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds."}}
CALL = {"name": "f", "arguments": {"x": 1}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "R"}
WITH_SYSTEM = {"inputs": "Q\nI", "parameters": {"system_prompt": "S"}}


def read(path, **mapping):
    source = Source.survey(path, ColumnMapping(**mapping))
    return source, list(source.rows_as_written())


def row_of(fields, /, **mapping):
    return ColumnMapping(**mapping).row(1, fields, tabular=False)


@pytest.mark.parametrize(
    ("layout", "row", "payload", "answer"),
    [
        ("messages", {"messages": [*ASKED, assistant("A")]}, {"messages": ASKED}, assistant("A")),
        ("messages", {"messages": ASKED[1:], "system": "S"}, {"messages": ASKED}, None),
        ("prompt and completion", {"prompt": "Q", "completion": "A"}, {"inputs": "Q"}, "A"),
        ("preference pairs", {"prompt": ASKED, "chosen": "A", "rejected": "B"}, {"inputs": ASKED}, "A"),
        ("preference pairs", {"chosen": "Q is A", "rejected": "Q is B"}, {"inputs": "Q is"}, " A"),
        ("Alpaca", {"Instruction": "Q", "Input": "I", "Output": "A", "System": "S"}, WITH_SYSTEM, "A"),
        ("query and response", {"query": "Q\nI", "response": "A", "system": "S"}, WITH_SYSTEM, "A"),
        (
            "ShareGPT",
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {"messages": [{"from": "human", "value": "Q"}]},
            {"from": "gpt", "value": "A"},
        ),
    ],
)
@pytest.mark.parametrize("name", WRITERS)
def test_a_layout_reads_the_same_in_every_kind_of_file(tmp_path, name, layout, row, payload, answer):
    source, rows = read(WRITERS[name](tmp_path / name, [{"id": "x"} | row] * 3))
    assert [(each.payload, each.answer, each.fault) for each in rows] == [(payload, answer, None)] * 3
    assert f"3 rows in the layout {layout!r}." in source.describe() and "Copied as data: 'id'" in source.describe()
    assert all(repr(column) in source.describe() for column in row)


def test_a_chats_answer_is_continued_only_if_asked_for():
    fields = {"messages": [user("Q"), assistant("A")]}
    assert row_of(fields).own == {"expected_reply": "A"}
    assert row_of(fields, continue_final_message=True).payload == row_of(fields, classifies=True).payload == fields


@pytest.mark.parametrize(
    ("turns", "tools"),
    [
        ([CALLING, RESULT], [TOOL]),
        ([{"from": "function_call", "value": json.dumps(CALL)}, RESULT], json.dumps([TOOL["function"]])),
        ([{"role": "tool_call", "content": json.dumps(CALL)}, RESULT | {"role": "tool_response"}], [json.dumps(TOOL)]),
    ],
    ids=["OpenAI", "LLaMA-Factory", "ms-swift"],
)
def test_tools_and_calls(turns, tools):
    row = row_of({"messages": [user("Q"), *turns], "tools": tools})
    assert row.payload == {"messages": [user("Q"), CALLING, RESULT]} and row.tool_options["tools"] == [TOOL]


def test_a_column_that_only_shares_a_name_stays_data():
    row = row_of({"review": "Q", "system": "Linux", "tools": "a hammer"}, column="review")
    assert (row.payload, row.own) == ({"inputs": "Q"}, {"system": "Linux", "tools": "a hammer"})


def test_alpacas_columns_fill_the_template_that_names_them_and_are_joined_for_one_that_does_not():
    fields = {"instruction": "Q", "input": "I", "output": "A"}
    assert row_of(fields, fields=("instruction", "input")).payload == {"inputs": {"instruction": "Q", "input": "I"}}
    assert row_of(fields, fields=("input",)).payload == {"inputs": "Q\nI"}


def test_images_go_to_their_marks_and_must_match_them_in_number():
    image, options = {"type": "image"}, {"image_columns": ("images",)}
    row = row_of({"messages": [user("a<image>b<image>")], "images": ["1.png", "2.png"]}, **options)
    parts = [{"type": "text", "text": "a"}, image, {"type": "text", "text": "b"}, image]
    assert (row.payload, row.images) == ({"messages": [user(parts)]}, ("1.png", "2.png"))
    assert row_of({"messages": [user([image | {"path": "1.png"}])]}, **options).images == ("1.png",)
    assert "2 places" in row_of({"messages": [user("<image><image>")], "images": ["1.png"]}, **options).fault


def test_a_text_column_is_cut_where_its_replies_start(tmp_path):
    texts = [f"<|user|>\nQ{n}\n<|assistant|>\nA{n}</s>" for n in range(20)]
    source, rows = read(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, "Plain"]]))
    assert (rows[3].payload, rows[3].answer) == ({"inputs": "<|user|>\nQ3\n<|assistant|>\n"}, "A3")
    assert rows[3].is_formatted and "Replies start after" in source.describe() and "lacks the markup" in rows[20].fault
    with pytest.raises(BatchError, match="It has 'text', 'label'. Give --column"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"text": f"Good {n}", "label": 1} for n in range(3)]))


COLUMNS = "messages prompt chosen rejected conversations instruction input history query text system tools images"
KEYS = st.sampled_from(["role", "content", "from", "value", "type", "path", "tool_calls", "function", "messages"])
WORDS = st.sampled_from(["user", "assistant", "function_call", "system", "image", "<image>", "", "{", "[]", 1, None])
VALUES = st.recursive(WORDS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
TURNS = st.lists(st.fixed_dictionaries({"role": WORDS, "content": VALUES}, optional={"tool_calls": VALUES}), max_size=3)


@given(st.dictionaries(st.sampled_from(COLUMNS.split()), VALUES | TURNS, max_size=4), st.booleans())
def test_any_row_has_a_prompt_or_a_fault_and_loses_no_column(fields, tabular):
    row = ColumnMapping(image_columns=("images",)).row(1, fields, tabular)
    assert row.fault or row.payload.keys() & {"inputs", "messages"}
    assert fields.keys() <= {*row.own, *row.used}
