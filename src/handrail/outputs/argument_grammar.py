"""The grammar of arguments that are not written as JSON, such as `<parameter=city>Oslo</parameter>` or `city='Oslo'`.

llguidance compiles a schema only to JSON, so this module writes Lark rules for strings, and for the lists and objects
around them.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from handrail.core.request import Grammar
from handrail.outputs.grammar import lark_literal, lark_rule
from handrail.outputs.schemas import for_llguidance, json_type, json_types

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_PYTHON = {"boolean": '"True" | "False"', "null": '"None"'}
# Keywords that only llguidance's JSON grammar can enforce, or refuse by name.
_FOR_JSON = frozenset({
    "allOf", "oneOf", "not", "if", "prefixItems", "contains", "uniqueItems", "unevaluatedItems", "patternProperties",
    "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
})  # fmt: skip
_BESIDE_UNION = frozenset({"properties", "required", "items", "enum", "const", "pattern", "minLength", "maxLength"})
_PLAIN_KEY = re.compile(r"[\w.$@-]+( [\w.$@-]+)*")
_ANY_TEXT = "/(?s:.*)/"
_ANCHORS = re.compile(r"^\^|(?<=\|)\^|(?<!\\)\$(?=\||$)")

_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"([1-9][0-9]{{3}}-{_DAY}|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_OCTET, _HEXTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", r"[0-9a-fA-F]{1,4}"
_HEXTETS = rf"({_HEXTET}(:{_HEXTET}){{0,2}})?"
_PERIOD = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_SCHEME = r"[a-z][a-z0-9+.-]{0,30}"
_URI_PART = r"([A-Za-z0-9._~!$&()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# A pattern for each JSON Schema `format`. Each matches only valid values, though not every unusual one.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P([0-9]+W|{_PERIOD}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_PERIOD})?)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEXTET}(:{_HEXTET}){{7}}|{_HEXTETS}::{_HEXTETS}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"{_SCHEME}:(//({_HOST}(:[0-9]+)?)?([/?]{_URI_PART})?|[A-Za-z0-9+]{_URI_PART})(#{_URI_PART})?",
}


class UnspellableError(Exception):
    """The model's call format cannot express a tool's schema, or no grammar here can enforce that schema in it."""


@dataclass(frozen=True, slots=True)
class PairSpelling:
    """The text that a model writes around a call's arguments, when those are key-value pairs and not JSON.

    After the tool's name come `first`, a key, `assign`, a value and `close`. Each later pair starts with `between` in
    place of `first`.
    """

    first: str
    assign: str
    quote: str  # around a string; if empty, strings are bare and other values are JSON
    close: str
    between: str
    empty: str  # what is written for a call without arguments
    tags: tuple[str, ...]  # the tags that end a call, which a bare string must not contain
    sorted: bool


class ArgumentRules:
    """The builder of the Lark rules for one tool's arguments.

    Each method that takes a schema returns a Lark expression, and adds the rules that the expression refers to.
    """

    def __init__(self, name: str, schema: Mapping[str, Any], spelling: PairSpelling) -> None:
        self._name = name
        self._root = schema
        self._spelling = spelling
        self._lines: list[str] = []
        self._references: dict[tuple[str, str], str] = {}

    def lines(self) -> str:
        for_llguidance(self._root, "tools")  # called only to refuse a schema that nothing satisfies
        spelling = self._spelling
        try:
            schema = self._target(self._root["$ref"]) if "$ref" in self._root else self._root
            if not _lists_its_keys(schema) or {"anyOf", "enum", "const", "$ref", *_FOR_JSON}.intersection(schema):
                raise UnspellableError
            pairs = self._pairs(schema, self._argument, spelling.empty)
        except (TypeError, LookupError, AttributeError, ValueError, RecursionError):
            raise UnspellableError from None  # the caller falls back to the JSON grammar, which names the fault
        return f"{self._name}: {pairs}\n{''.join(self._lines)}"

    def _pairs(self, schema: Mapping[str, Any], pair: Callable[[str, Any], tuple[str, str]], empty: str) -> str:
        """Return the expression for an object's properties in order, of which the optional ones may be left out.

        `pair` returns one property's expression in two forms: as the first pair, and as a later one. `empty` is the
        text for no pairs.
        """
        keys = sorted(schema["properties"], key=str.lower) if self._spelling.sorted else list(schema["properties"])
        whole, rest = lark_literal(empty), ""
        for key in reversed(keys):
            first, later = pair(key, schema["properties"][key])
            if key in schema.get("required", ()):
                whole, rest = f"{first} {rest}", self._rule(f"{later} {rest}")
            else:
                whole, rest = self._rule(f"{first} {rest} | {whole}"), self._rule(f"({later})? {rest}")
        return whole

    def _argument(self, key: str, schema: Any) -> tuple[str, str]:
        spelling = self._spelling
        value = self._rule(self._value(schema, spelling.close))
        first, later = (lark_literal(lead + key + spelling.assign) for lead in (spelling.first, spelling.between))
        return f"{first} {value}", f"{later} {value}"

    def _member(self, key: str, schema: Any) -> tuple[str, str]:
        quoted = f'"\'{key}\'" | "\\"{key}\\""' if self._is_python else lark_literal(key)
        pair = self._rule(f"({quoted}) /: ?/ ({self._value(schema, '')})")
        return pair, f"/, ?/ {pair}"

    @property
    def _is_python(self) -> bool:
        return self._spelling.quote in ("'", '"')

    def _value(self, schema: Any, close: str) -> str:
        """Return the expression for a value followed by `close`. Only `close` shows where a bare string ends."""
        schema = {} if schema is True else schema
        union = {"$ref", "anyOf"}.intersection(schema)
        if _FOR_JSON.intersection(schema) or (union and len(union | _BESIDE_UNION.intersection(schema)) > 1):
            types = json_types({**self._root, "properties": {"": schema}}, "")
            if not self._spelling.quote and (not types or "string" in types):
                raise UnspellableError  # JSON's quotes would become part of the string
            return f"{self._json(schema)} {lark_literal(close)}"
        if "$ref" in schema:
            return self._reference(schema["$ref"], close)
        if "anyOf" in schema:
            return " | ".join(self._value(option, close) for option in schema["anyOf"])
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return " | ".join(self._constant(value, close) for value in values)
        declared = schema.get("type", _TYPES)
        declared = [declared] if isinstance(declared, str) else declared
        return " | ".join(self._typed({**schema, "type": type}, close) for type in declared)

    def _reference(self, reference: str, close: str) -> str:
        if (reference, close) not in self._references:
            name = self._references[reference, close] = f"{self._name}_ref_{len(self._references)}"
            expression = self._value(self._target(reference), close)
            self._lines.append(f"{name}: {expression}\n")
        return self._references[reference, close]

    def _target(self, reference: str) -> Any:
        target: Any = {"#": self._root}
        for step in reference.split("/"):
            target = target[step]
        return target

    def _constant(self, value: Any, close: str) -> str:
        quote = self._spelling.quote
        if not isinstance(value, str):
            return f"{self._json({'const': value, 'type': json_type(value)})} {lark_literal(close)}"
        if any(mark in value for mark in self._forbidden()):
            if not quote:
                raise UnspellableError
            return lark_literal(json.dumps(value, ensure_ascii=False) + close)
        return lark_literal(quote + value + quote + close)

    def _typed(self, schema: Mapping[str, Any], close: str) -> str:
        type, quoted = schema["type"], bool(self._spelling.quote)
        if type == "string":
            return self._string(schema, close)
        if type == "array" and quoted and schema.get("maxItems") != 0:
            item, least = self._rule(self._value(schema.get("items", {}), "")), int(schema.get("minItems", 0))
            counts = f"{max(least - 1, 0)},{int(schema['maxItems']) - 1 if 'maxItems' in schema else ''}"
            value = f'"[" ({item} (/, ?/ {item}){{{counts}}}){"" if least else "?"} "]"'
        elif type == "object" and quoted and _lists_its_keys(schema):
            value = f'"{{" {self._pairs(schema, self._member, "")} "}}"'
        elif type in _PYTHON:
            value = f"({self._json(schema)} | {_PYTHON[type]})"
        else:
            value = self._json(schema)
        return f"{value} {lark_literal(close)}"

    def _string(self, schema: Mapping[str, Any], close: str) -> str:
        quote = lark_literal(self._spelling.quote)
        marks = " | ".join(map(lark_literal, self._forbidden()))
        conditions = [_ANY_TEXT, f"~({_ANY_TEXT} ({marks}) {_ANY_TEXT})"]
        if "minLength" in schema or "maxLength" in schema:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
        if (pattern := schema.get("pattern")) is not None:
            if "(?!" in pattern or "(?=" in pattern:
                raise UnspellableError
            before, after = "" if pattern.startswith("^") else _ANY_TEXT, "" if pattern.endswith("$") else _ANY_TEXT
            conditions.append(f"({before} /({regex_to_lark(_ANCHORS.sub('', pattern), 'dw')})/ {after})")
        if schema.get("format") in _FORMATS:
            conditions.append(f"/{regex_to_lark(_FORMATS[schema['format']], '')}/")
        if self._is_python and len(conditions) == 2:
            # Templates leave an apostrophe unescaped, and before a letter it cannot be taken for the string's end.
            conditions = [rf"""/([^{self._spelling.quote}\\]|\\['"\\nrt]|'[A-Za-z])*/"""]
        # One terminal, as llguidance's lexer would not give back what it had read of `close`.
        string = self._rule(f"{quote} ({' & '.join(conditions)}) {quote} {lark_literal(close)}", terminal=True)
        return f"{string} | {self._json(schema)}" if self._spelling.quote == "'" and not close else string

    def _forbidden(self) -> tuple[str, ...]:
        """Return the texts that a string must not contain, because they would end it or start an escape."""
        spelling = self._spelling
        if spelling.quote:
            return (spelling.quote, "\\") if self._is_python else (spelling.quote,)
        return (spelling.close.strip() or spelling.close, *spelling.tags)

    def _json(self, schema: Mapping[str, Any]) -> str:
        text = json.dumps(schema)
        if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', text):
            raise UnspellableError  # the $ref points into the root schema, which is not compiled with this part
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root and '"$ref"' in text}
        name = f"{self._name}_{len(self._lines)}"
        self._lines.append(lark_rule(name, Grammar("json_schema", {**schema, **shared}, "tools")))
        return name

    def _rule(self, expression: str, terminal: bool = False) -> str:
        name = f"{self._name}_{len(self._lines)}"
        name = name.upper() if terminal else name
        self._lines.append(f"{name}: {expression}\n")
        return name


def _lists_its_keys(schema: Mapping[str, Any]) -> bool:
    listed = schema.get("properties", {})
    return bool(listed) and set(schema.get("required", ())) <= set(listed) and all(map(_PLAIN_KEY.fullmatch, listed))
