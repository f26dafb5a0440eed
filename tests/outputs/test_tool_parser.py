"""Tool calls in the text of a model that is free to make them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.output import RequestOutput, join_outputs
from handrail.core.prompt import Tool, ToolUse
from handrail.outputs.tool_parser import ToolCallParser

pytestmark = pytest.mark.once

USE = ToolUse((Tool("f"), Tool("g")))
ARGUMENTS = {"a": 'x}"\\ </tool_call> é', "b": {"c": [1]}}
F, G = json.dumps({"name": "f", "arguments": ARGUMENTS}), '{"name": "g"}'
BOTH = [("f", ARGUMENTS), ("g", {})]


def read(chunks):
    parser = ToolCallParser(USE, None)
    parts = [*(part for chunk in chunks for part in parser.push(chunk)), parser.flush()]
    calls = join_outputs([RequestOutput(tool_calls=[part for part in parts if not isinstance(part, str)])]).tool_calls
    assert len({call.id for call in calls}) == len(calls)
    return "".join(part for part in parts if isinstance(part, str)), [(c.name, json.loads(c.arguments)) for c in calls]


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", "", BOTH),
        (f"One.<tool_call>{F}</tool_call> Two.<tool_call>{G}</tool_call> <b>", "One. Two. <b>", BOTH),
        (f"<tool_call>{F}", "", BOTH[:1]),
        (f"<tool_call>{F}\n</tool_", "", BOTH[:1]),
        (f"[TOOL_CALLS] [{F}, {G}] Done.", " Done.", BOTH),
        (f"[TOOL_CALLS][{F}]", "", BOTH[:1]),
        (F.replace("arguments", "parameters"), "", BOTH[:1]),
        (f"<|python_tag|>{F}; {G}", "", BOTH),
        (' {"arguments": "{\\"a\\": 1}", "name": "f"}', "", [("f", {"a": 1})]),
        (f"<tool_call>{G}</tool_call><tool_call>{{bad}}</tool_call>", "<tool_call>{bad}</tool_call>", BOTH[1:]),
    ],
)
def test_calls_are_found_however_the_text_is_split(reply, text, calls):
    assert read([reply]) == read(reply) == (text, calls)


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "age": 36}',
        f"Like this: {F}",
        '<tool_call>{"name": "unknown"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "cut',
        "<tool_call> is a tag",
        "[TOOL_CALLS] []",
        "<tool_",
    ],
)
def test_what_is_no_call_comes_back_unchanged(reply):
    assert read([reply]) == read(reply) == (reply, [])


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "[",
    "]",
    ",",
    ";",
    "{",
    "}",
    '"',
    " ",
    "a",
    "<",
]


@given(st.lists(st.sampled_from([*PIECES, G, F]), max_size=12))
def test_any_reply_reads_the_same_streamed_and_loses_no_text(chunks):
    reply = "".join(chunks)
    text, calls = read([reply])
    assert read(chunks) == read(reply) == (text, calls)
    assert calls or text == reply
