import json

import pytest

from handrail.core.errors import InputError
from handrail.core.prompt import Tool, ToolUse
from handrail.core.request import Grammar
from handrail.core.settings import Settings
from handrail.protocols.openai import CompletionRequest
from handrail.protocols.tools import ToolOptions
from tests.support.requests import parse_payload

pytestmark = pytest.mark.once

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]


def parse_grammar(value):
    return parse_payload({"inputs": "Hi", "grammar": value}, Settings())[0].grammar


def parse_tools(tools, choice, parallel):
    given = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    return ToolOptions.parse(given, Settings()).to_tool_use()


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    "value",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_schema", "value": SCHEMA},
        {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}},
        json.dumps({"type": "json", "value": SCHEMA}),
    ],
)
def test_every_clients_schema(value):
    assert parse_grammar(value) == Grammar("json_schema", SCHEMA, "grammar")
    [request] = CompletionRequest.parse({"prompt": "a", "response_format": value}, Settings()).to_requests(Settings())
    assert request.grammar == Grammar("json_schema", SCHEMA, "response_format")


def test_the_other_kinds():
    assert parse_grammar(None) is parse_grammar({"type": "text"}) is None
    assert parse_grammar({"type": "json_object"}) == Grammar("json_object")
    assert parse_grammar({"type": "regex", "value": "a+"}) == Grammar("regex", "a+")
    assert parse_grammar({"type": "choice", "value": ["a", "b"]}) == Grammar("choice", ("a", "b"))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (3, "should be an object"),
        (SCHEMA, "Wrap a schema"),
        ({"type": "regexp"}, "Did you mean regex"),
        ({"type": ["json"]}, "type"),
        ({"type": "json_schema"}, "no schema"),
        ({"type": "json", "value": "{"}, "JSON"),
        ({"type": "json", "value": [1]}, "JSON Schema"),
        ({"type": "json", "value": {"const": float("nan")}}, "not valid JSON"),
        ({"type": "json", "value": nested(70)}, "nested"),
        ({"type": "json", "value": nested(5000)}, "nested"),
        ({"type": "regex", "value": ""}, "regular expression"),
        ({"type": "regex", "value": "\ud83d"}, "surrogate"),
        ({"type": "regex", "value": "a" * 300_000}, "262,144"),
        ({"type": "choice", "value": []}, "list of strings"),
        ({"type": "choice", "value": ["a", 1]}, "list of strings"),
    ],
)
def test_bad_grammars(value, cause):
    with pytest.raises(InputError, match=f"^grammar.*{cause}"):
        parse_grammar(value)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", None)),
        ("none", ("none", None)),
        ("required", ("required", None)),
        ("find", ("required", "find")),
        ({"type": "function", "function": {"name": "find"}}, ("required", "find")),
    ],
)
def test_tool_choice(choice, expected):
    assert parse_tools(TOOLS, choice, False) == ToolUse((Tool("find", "Finds.", SCHEMA),), *expected, False)


def test_no_tools_and_tgis_name_for_parameters():
    assert parse_tools([], "auto", None) is None
    assert parse_tools([{"function": {"name": "f", "arguments": SCHEMA}}], None, None).tools[0].parameters == SCHEMA


@pytest.mark.parametrize(
    ("tools", "choice", "parallel", "cause"),
    [
        ("find", None, None, "tools: should be a list"),
        ([{"type": "function"}], None, None, r"tools\[0\]"),
        ([{"function": {"name": "a b"}}], None, None, "function.name"),
        ([{"function": {"name": "f", "parameters": {"type": "array"}}}], None, None, "function.parameters"),
        (TOOLS * 2, None, None, "two tools named find"),
        (TOOLS * 129, None, None, "limit is 128"),
        (None, "required", None, "no tools"),
        (TOOLS, "fnd", None, "Did you mean find"),
        (TOOLS, None, "yes", "parallel_tool_calls"),
    ],
)
def test_bad_tools(tools, choice, parallel, cause):
    with pytest.raises(InputError, match=cause):
        parse_tools(tools, choice, parallel)
