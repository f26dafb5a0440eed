"""The parsing of a region's text into tool calls, with each argument converted to the type in its tool's schema."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from handrail.core.output_format import Region
from handrail.core.prompt import Tool
from handrail.outputs.literals import parse_call_list, parse_literal
from handrail.outputs.scanner import find
from handrail.outputs.schemas import json_type, json_types

Options = Mapping[str, Any]
_KEYS = frozenset({"name", "tool_name", "arguments", "parameters", "id", "tool_call_id", "type"})
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_NOT_TEXT = re.compile(r"</?[^<>=]*>|\W")  # the tags and punctuation that may stand between arguments


@dataclass(frozen=True, slots=True)
class _Bare:
    """A value written without quotes, so that only a schema can tell "8001" from 8001."""

    text: str
    guess: Any  # the value to use if the schema gives no type


def read_calls(region: Region, text: str, captures: Options, tools: Sequence[Tool]) -> list[tuple[str, str]]:
    """Return each call's name and its arguments as JSON. Return [] if any is malformed or names an unknown tool."""
    try:
        content = CONTENT_PARSERS[region.content](text, region.content_args)
        if region.transform_each:
            content = [_transform(region.transform, {**captures, **item}) for item in content]
        elif region.transform:
            content = _transform(region.transform, {**captures, "content": content})
        elif "name" in captures:
            content = {"name": captures["name"], "arguments": content}
        return [_checked(call, tools) for call in (content if isinstance(content, list) else [content])]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # the model may write any shape
        return []


def _json(text: str, options: Options) -> Any:
    try:
        if options.get("unquoted_keys") or options.get("string_delims"):
            return parse_literal(text, options.get("string_delims", ()))
        return json.loads(text, strict=False)
    except ValueError:
        if options.get("allow_non_json"):
            return text.strip()
        raise


def _xml_inline(text: str, options: Options) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    between, at = "", 0
    while (tag := find(options["tag_pattern"], text, at)) and tag[0]:
        between, at = between + text[at : tag.start()], tag.end()
        if by := options.get("value_parser_by"):  # the model says of each value how to read it
            value = _value(tag["value"], by["parsers"].get(tag[by["group"]], options.get("value_parser"))).guess
        else:
            value = _value(tag["value"], options.get("value_parser"))
        values.setdefault(tag["key"], []).append(value)
    if _NOT_TEXT.sub("", between + text[at:]):
        raise ValueError("text that is in no argument")
    if not options.get("merge_duplicates") and any(len(own) > 1 for own in values.values()):
        raise ValueError("an argument that is given twice")
    return {key: own if len(own) > 1 else own[0] for key, own in values.items()}


def _kv_lines(text: str, options: Options) -> dict[str, Any]:
    lines = filter(str.strip, text.split(options.get("line_sep", "\n")))
    pairs = (line.split(options.get("kv_sep", ":"), 1) for line in lines)
    return {key.strip(): _value(value.strip(), options.get("value_parser")) for key, value in pairs}


# The parser for each value that `content` may have in a `response_template`.
CONTENT_PARSERS: Mapping[str, Callable[[str, Options], Any]] = {
    "json": _json,
    "xml-inline": _xml_inline,
    "kv-lines": _kv_lines,
    "python-call-list": lambda text, options: parse_call_list(text),
}


def _value(text: str, parser: Options | None) -> _Bare:
    if parser is None:
        return _Bare(text, _literal_or_text(text))
    name, options = parser.get("name", "text"), parser.get("args", {})
    if name in CONTENT_PARSERS:
        value = CONTENT_PARSERS[name](text, options)
    else:
        value = _literal_or_text(text) if name != "text" else text.strip() if options.get("strip", True) else text
    return _Bare(value if isinstance(value, str) else text, value)


def _literal_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        value = parse_literal(text)
        json.dumps(value, allow_nan=False)
        return text if isinstance(value, str) else value
    return text


def _transform(shape: Any, scope: Options) -> Any:
    """Return `shape` with each placeholder, such as "{content.name}", replaced by its value in `scope`."""
    if isinstance(shape, dict):
        return {key: _transform(part, scope) for key, part in shape.items()}
    if isinstance(shape, list):
        return [_transform(part, scope) for part in shape]
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    value: Any = scope
    for key in path[1].split("."):
        value = value[key]
    return value


def _checked(call: Any, tools: Sequence[Tool]) -> tuple[str, str]:
    call = call.get("function", call)
    name, arguments = call.get("name", call.get("tool_name")), call.get("arguments", call.get("parameters"))
    schema = {tool.name: tool.parameters or {} for tool in tools}[name]
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not _KEYS.issuperset(call) or not isinstance(arguments, dict | None):
        raise ValueError("an object that is no call")
    typed = {key: _typed(value, json_types(schema, key)) for key, value in (arguments or {}).items()}
    text = json.dumps(typed, ensure_ascii=False, allow_nan=False, default=lambda bare: bare.guess)
    text.encode()  # raises on half a surrogate pair
    return name, text


def _typed(value: Any, types: frozenset[str]) -> Any:
    """Convert `value` to one of the JSON `types` if it can be read as one.

    Otherwise leave it for the caller to judge.
    """
    if isinstance(value, _Bare):
        read = _literal_or_text(value.text)
        return value.guess if not types else read if json_type(read) in types else value.text
    if json_type(value) in types:
        return value
    if isinstance(value, str) and json_type(read := _literal_or_text(value)) in types:
        return read
    return str(value) if type(value) is int and "string" in types else value
