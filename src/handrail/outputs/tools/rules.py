"""The grammar that makes a model call a tool."""

import json

from handrail.core.prompt import Tool, ToolUse
from handrail.core.request import Grammar, ToolCallFormat
from handrail.outputs.grammar.lark import literal, rule

# A schema with none of these asks for no arguments.
_ASKING = (
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "enum",
    "const",
)


def call_rules(use: ToolUse, format: ToolCallFormat) -> str:
    """Lines that define the rule `calls`. A tool chosen by name is called once."""
    tools = [tool for tool in use.tools if use.only in (None, tool.name)]
    more = f"({literal(format.link)} call)*" if use.parallel and use.only is None else ""
    options = (f'{literal(_head(tool, format))} arguments_{at} "}}"' for at, tool in enumerate(tools))
    lines = f"calls: {literal(format.start)} call {more} {literal(format.end)}\ncall: {' | '.join(options)}\n"
    # Each schema is compiled on its own, so that its $refs keep their meaning.
    return lines + "".join(_arguments(f"arguments_{at}", tool) for at, tool in enumerate(tools))


def _head(tool: Tool, format: ToolCallFormat) -> str:
    return f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{format.arguments_key}": '


def _arguments(name: str, tool: Tool) -> str:
    schema = {**(tool.parameters or {}), "type": "object"}
    if not any(schema.get(keyword) not in (None, False, [], {}) for keyword in _ASKING):
        return f'{name}: "{{}}"\n'
    return rule(name, Grammar("json_schema", schema, "tools"))
