"""Tool definitions and `tool_choice`, in the shapes that OpenAI's, TGI's and huggingface_hub's clients send."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.prompt import Tool, ToolUse
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.base import RequestModel, String, expect
from handrail.protocols.grammars import bounded_copy

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r'[^\s"\\\x00-\x1f\x7f\ud800-\udfff]{1,128}')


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
    SkipValidation[str | Json | None],  # `to_tool_use` checks it against the tools' names
    Field(description="auto, none, required, a tool's name, or an object of type `function` or `allowed_tools`."),
]


class FunctionDefinition(RequestModel):
    name: ToolName
    description: String | None = None
    parameters: ObjectSchema | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return {"parameters": given.get("arguments"), **given}  # TGI calls the parameters `arguments`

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
    """The fields with which a chat request offers tools to the model."""

    tools: Annotated[list[ToolDefinition], BOUNDED_TOOLS] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: Annotated[bool, expect(bool, "true or false")] | None = None

    def to_tool_use(self) -> ToolUse | None:
        tools = [tool.function.to_tool() for tool in self.tools or ()]
        return to_tool_use(tools, self.tool_choice, self.parallel_tool_calls is not False)


def to_tool_use(tools: Sequence[Tool], choice: object, parallel: bool) -> ToolUse | None:
    """Check the tools and the choice among them, and combine the two. Return None if no tool is on offer.

    `choice` is a `tool_choice` as TGI or either of OpenAI's APIs spells it.
    """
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
    """Return the mode of an `allowed_tools` choice, and the names of the tools that may be called."""
    mode, tools = (options.get("mode") or "auto", options.get("tools")) if isinstance(options, Mapping) else ("", None)
    if mode not in ("auto", "required") or not isinstance(tools, list) or (mode == "required" and not tools):
        problem = "should allow a list of tools, with the mode auto or required"
        raise InputError("tool_choice", f"{problem}; got {brief(options)}.")
    return mode, {_chosen(tool, names) for tool in tools}


def _chosen(choice: object, names: list[str]) -> str:
    """Return the name of the tool that `choice` picks, and refuse a name that is not in `names`."""
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    if not isinstance(name, str) or name not in names:
        hint = suggest(name, [*names, "auto", "none", "required"]) if isinstance(name, str) else ""
        raise InputError(
            "tool_choice", f"should be auto, none, required or one of the tools; got {brief(choice)}.{hint}"
        )
    return name
