"""Grammars and tools, in the shapes that OpenAI's, TGI's and huggingface_hub's clients send.

Only the shape is checked here. What is inside a schema or a pattern is checked when it is compiled.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation, ValidationError, model_validator

from handrail.core.errors import InputError, SettingsError, suggest
from handrail.core.json_values import MAX_DEPTH, Json
from handrail.core.prompt import Tool, ToolUse
from handrail.core.request import Grammar
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.base import RequestModel, String, expect, input_error

MAX_GRAMMAR_BYTES = 262_144
MAX_TOOLS = 128
_TYPES = ("json_schema", "json_object", "json", "regex", "choice", "text")
_TOOL_NAME = re.compile(r'[^\s"\\\x00-\x1f\x7f\ud800-\udfff]{1,128}')


class ResponseFormat(RequestModel):
    """TGI's `grammar`, and OpenAI's `response_format`."""

    expected = 'an object such as {"type": "json_schema", "value": {...}}'

    type: Literal["json_schema", "json_object", "json", "regex", "choice", "text"]
    value: Json | str | list[str] | None = Field(None, description="A JSON Schema, a pattern, or the choices.")
    json_schema: Json | None = Field(None, description='OpenAI\'s way to give a schema: `{"name", "schema"}`.')

    @model_validator(mode="before")
    @classmethod
    def _from_json_text(cls, value: object) -> Any:
        return _decoded(value, "")

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        """Leaves a type that `Grammar` has, or "text", and its value."""
        kind, value = given.get("type"), given.get("value")
        if kind not in _TYPES:
            hint = suggest(kind, _TYPES) if isinstance(kind, str) else ""
            if kind in ("object", "array") or "properties" in given:
                hint = ' Wrap a schema as {"type": "json_schema", "value": SCHEMA}.'
            raise InputError("type", f"should be one of {', '.join(_TYPES)}; got {brief(kind)}.{hint}")
        if kind == "text":
            return {"type": kind}
        if kind == "regex":
            if not isinstance(value, str) or not value:
                raise InputError("value", f"should be a regular expression; got {brief(value)}.")
        elif kind == "choice":
            if not (isinstance(value, list | tuple) and value and all(one and isinstance(one, str) for one in value)):
                raise InputError("value", f"should be a list of strings, none empty; got {brief(value)}.")
        elif (value := _find_schema(given)) is not None:
            kind = "json_schema"
        elif kind != "json_object":
            raise InputError("", 'has no schema. Add one, or send {"type": "json_object"} for any JSON object.')
        return {"type": kind, "value": bounded_copy(value)}

    def to_grammar(self, field: str) -> Grammar | None:
        if self.type == "text":
            return None
        kind = "json_schema" if self.type == "json" else self.type
        return Grammar(kind, tuple(self.value) if isinstance(self.value, list) else self.value, field)


def default_grammar(settings: Settings) -> Grammar | None:
    if settings.grammar is None:
        return None
    try:
        grammar = ResponseFormat.model_validate(settings.grammar).to_grammar("grammar")
    except ValidationError as error:
        raise SettingsError(f"Setting {input_error(error, 'grammar')}") from None
    if grammar and settings.candidate_labels:
        raise SettingsError("The settings grammar and candidate_labels both decide the reply. Remove one of them.")
    return grammar


def _find_schema(given: Json) -> Mapping[str, Any] | None:
    key = next((key for key in ("json_schema", "value", "schema") if key in given), None)
    if key is None:
        return None
    schema = _decoded(given[key], key)
    # OpenAI and TGI wrap the schema together with a name. `schema` is no keyword, so a bare schema cannot be mistaken.
    if isinstance(schema, Mapping) and "schema" in schema:
        schema = _decoded(schema["schema"], f"{key}.schema")
    if not isinstance(schema, Mapping):
        raise InputError(key, f"should hold a JSON Schema, which is an object; got {brief(schema)}.")
    return schema


def _decoded(value: object, field: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(field, f"should be an object, or JSON that holds one; got {brief(value)}.") from None


def bounded_copy(value: object, field: str = "") -> Any:
    """Return a copy in JSON's own types. Refuse a value that is too large or too deep to compile quickly."""
    too_deep = InputError(field, f"is nested more than {MAX_DEPTH} deep. Flatten it with $ref.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise too_deep from None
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
        raise too_deep
    return copy


def _tool_name(name: object) -> str:
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise ValueError("should be 1 to 128 characters, without spaces, quotes or backslashes")
    return name


def _object_schema(schema: object) -> Json:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError("should be the schema of an object")
    return schema


def _check_count(tools: Sequence[object], field: str = "tools") -> None:
    if len(tools) > MAX_TOOLS:
        raise InputError(field, f"has {len(tools):,} tools, and the limit is {MAX_TOOLS}.")


def _bounded_tools(tools: object) -> Any:
    if not isinstance(tools, list | tuple):
        raise ValueError("should be a list")
    _check_count(tools, "")
    return bounded_copy(tools)


BOUNDED_TOOLS = BeforeValidator(_bounded_tools)
ToolName = Annotated[str, BeforeValidator(_tool_name)]
ObjectSchema = Annotated[Json, BeforeValidator(_object_schema)]
ToolChoice = Annotated[
    SkipValidation[str | Json | None],  # checked against the tools' names
    Field(description="auto, none, required, a tool's name, or an object of type `function` or `allowed_tools`."),
]


class FunctionDefinition(RequestModel):
    name: ToolName
    description: String | None = None
    parameters: ObjectSchema | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return {"parameters": given.get("arguments"), **given}  # TGI's name for it

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class ToolDefinition(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition

    @model_validator(mode="before")
    @classmethod
    def _has_function(cls, tool: object) -> Json:
        if isinstance(tool, dict) and tool.get("type") in ("function", None) and isinstance(tool.get("function"), dict):
            return tool
        raise ValueError('should be {"type": "function", "function": {"name": ..., "parameters": ...}}')


class ToolOptions(RequestModel):
    """The fields of a chat that offer tools."""

    tools: Annotated[list[ToolDefinition], BOUNDED_TOOLS] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: Annotated[bool, expect(bool, "true or false")] | None = None

    def to_tool_use(self) -> ToolUse | None:
        tools = [tool.function.to_tool() for tool in self.tools or ()]
        return to_tool_use(tools, self.tool_choice, self.parallel_tool_calls is not False)


def to_tool_use(tools: Sequence[Tool], choice: object, parallel: bool) -> ToolUse | None:
    """`choice` is a `tool_choice` of either of OpenAI's APIs, or TGI's."""
    _check_count(tools)
    names = [tool.name for tool in tools]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError("tools", f"has two tools named {twice}. Give each its own name.")
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        choice, allowed = _allowed(choice.get("allowed_tools", choice), names)
        tools = [tool for tool in tools if tool.name in allowed]
    if not tools:
        if choice not in (None, "auto", "none"):
            raise InputError("tool_choice", f"is {brief(choice)}, but there are no tools. Send `tools` too.")
        return None
    if choice is None or choice == "auto":
        return ToolUse(tuple(tools), "auto", None, parallel)
    if choice == "none":
        return ToolUse(tuple(tools), "none", None, parallel)
    return ToolUse(tuple(tools), "required", None if choice == "required" else _chosen(choice, names), parallel)


def _allowed(options: object, names: list[str]) -> tuple[str, set[str]]:
    """The mode, and the names of the tools that may be called."""
    mode, tools = (options.get("mode") or "auto", options.get("tools")) if isinstance(options, Mapping) else ("", None)
    if mode not in ("auto", "required") or not isinstance(tools, list) or (mode == "required" and not tools):
        problem = "should allow a list of tools, with the mode auto or required"
        raise InputError("tool_choice", f"{problem}; got {brief(options)}.")
    return mode, {_chosen(tool, names) for tool in tools}


def _chosen(choice: object, names: list[str]) -> str:
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    if not isinstance(name, str) or name not in names:
        hint = suggest(name, [*names, "auto", "none", "required"]) if isinstance(name, str) else ""
        raise InputError(
            "tool_choice", f"should be auto, none, required or one of the tools; got {brief(choice)}.{hint}"
        )
    return name
