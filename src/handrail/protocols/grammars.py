"""Grammars and tools, in the shapes that OpenAI's, TGI's and huggingface_hub's clients send."""

import json
import re
from collections.abc import Mapping
from typing import Any

from handrail.core.errors import InputError, suggest
from handrail.core.prompt import Tool, ToolUse
from handrail.core.request import Grammar
from handrail.core.validation import brief

MAX_GRAMMAR_BYTES = 262_144
MAX_DEPTH = 64
MAX_TOOLS = 128
_TYPES = ("json_schema", "json_object", "json", "regex", "choice", "text")
_TOOL_NAME = re.compile(r'[^\s"\\\x00-\x1f\x7f\ud800-\udfff]{1,128}')


def parse_grammar(value: object, field: str) -> Grammar | None:
    """Checks the shape. What is inside a schema or a pattern is checked when it is compiled."""
    if value is None:
        return None
    given = _decoded(value, field)
    if not isinstance(given, Mapping):
        example = '{"type": "json_schema", "value": {...}}'
        raise InputError(field, f"should be an object such as {example}; got {brief(value)}.")
    kind, body = given.get("type"), given.get("value")
    if kind not in _TYPES:
        hint = suggest(kind, _TYPES) if isinstance(kind, str) else ""
        if kind in ("object", "array") or "properties" in given:
            hint = ' Wrap a schema as {"type": "json_schema", "value": SCHEMA}.'
        raise InputError(f"{field}.type", f"should be one of {', '.join(_TYPES)}; got {brief(kind)}.{hint}")
    if kind == "regex":
        if not isinstance(body, str) or not body:
            raise InputError(f"{field}.value", f"should be a regular expression; got {brief(body)}.")
        return Grammar("regex", _plain(body, field), field)
    if kind == "choice":
        if not isinstance(body, list | tuple) or not body or not all(item and isinstance(item, str) for item in body):
            raise InputError(f"{field}.value", f"should be a list of strings, none empty; got {brief(body)}.")
        return Grammar("choice", tuple(_plain(body, field)), field)
    return None if kind == "text" else _json_grammar(given, field)


def parse_tools(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolUse | None:
    if not isinstance(tools, list | tuple | None):
        raise InputError("tools", f"should be a list; got {brief(tools)}.")
    if not isinstance(parallel_tool_calls, bool | None):
        raise InputError("parallel_tool_calls", f"should be true or false; got {brief(parallel_tool_calls)}.")
    if not tools:
        if tool_choice not in (None, "auto", "none"):
            raise InputError("tool_choice", f"is {brief(tool_choice)}, but there are no tools. Send `tools` too.")
        return None
    if len(tools) > MAX_TOOLS:
        raise InputError("tools", f"has {len(tools):,} tools, and the limit is {MAX_TOOLS}.")
    parsed = tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(_plain(tools, "tools")))
    names = [tool.name for tool in parsed]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError("tools", f"has two tools named {twice}. Give each its own name.")
    parallel = parallel_tool_calls is not False
    if tool_choice is None or tool_choice == "auto":
        return ToolUse(parsed, "auto", None, parallel)
    if tool_choice == "none":
        return ToolUse(parsed, "none", None, parallel)
    return ToolUse(parsed, "required", None if tool_choice == "required" else _chosen(tool_choice, names), parallel)


def _json_grammar(given: Mapping[str, Any], field: str) -> Grammar:
    key = next((key for key in ("json_schema", "value", "schema") if given.get(key) is not None), None)
    if key is None:
        if given["type"] == "json_object":
            return Grammar("json_object", None, field)
        raise InputError(field, 'has no schema. Add one, or send {"type": "json_object"} for any JSON object.')
    schema = _decoded(given[key], f"{field}.{key}")
    # OpenAI and TGI wrap the schema together with a name. `schema` is no keyword, so a bare schema cannot be mistaken.
    if isinstance(schema, Mapping) and "schema" in schema:
        schema = _decoded(schema["schema"], f"{field}.{key}.schema")
    if not isinstance(schema, Mapping):
        raise InputError(f"{field}.{key}", f"should hold a JSON Schema, which is an object; got {brief(schema)}.")
    return Grammar("json_schema", _plain(schema, field), field)


def _tool(tool: object, field: str) -> Tool:
    function = tool.get("function") if isinstance(tool, dict) and tool.get("type") in ("function", None) else None
    if not isinstance(function, dict):
        example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        raise InputError(field, f"should be {example}; got {brief(tool)}.")
    name, description = function.get("name"), function.get("description")
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        problem = "should be 1 to 128 characters, without spaces, quotes or backslashes"
        raise InputError(f"{field}.function.name", f"{problem}; got {brief(name)}.")
    if not isinstance(description, str | None):
        raise InputError(f"{field}.function.description", f"should be a string; got {brief(description)}.")
    schema = function.get("parameters", function.get("arguments"))
    if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
        raise InputError(f"{field}.function.parameters", f"should be the schema of an object; got {brief(schema)}.")
    return Tool(name, description, schema)


def _chosen(choice: object, names: list[str]) -> str:
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    if not isinstance(name, str) or name not in names:
        hint = suggest(name, [*names, "auto", "none", "required"]) if isinstance(name, str) else ""
        raise InputError(
            "tool_choice", f"should be auto, none, required or one of the tools; got {brief(choice)}.{hint}"
        )
    return name


def _decoded(value: object, field: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(field, f"should be an object, or JSON that holds one; got {brief(value)}.") from None


def _plain(value: object, field: str) -> Any:
    """A copy made of JSON's own types, within the limits that keep compiling it quick."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise InputError(field, f"is nested more than {MAX_DEPTH} deep. Flatten it with $ref.") from None
    except (TypeError, ValueError) as error:
        raise InputError(field, f"is not valid JSON: {str(error)[:200]}.") from None
    if len(text) > MAX_GRAMMAR_BYTES:
        raise InputError(field, f"is {len(text):,} bytes as JSON, and the limit is {MAX_GRAMMAR_BYTES:,}. Shorten it.")
    copy = json.loads(text)
    level = [copy]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in nested for item in items]
    if level:
        raise InputError(field, f"is nested more than {MAX_DEPTH} deep. Flatten it with $ref.")
    return copy
