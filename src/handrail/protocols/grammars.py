"""Grammars, in the shapes that OpenAI's, TGI's and huggingface_hub's clients send.

This module checks only the shape. The content of a schema or a pattern is checked when the grammar is compiled.
"""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from handrail.core.errors import InputError, SettingsError, suggest
from handrail.core.json_values import MAX_DEPTH, Json
from handrail.core.request import Grammar
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.base import RequestModel, input_error

MAX_GRAMMAR_BYTES = 262_144
_TYPES = ("json_schema", "json_object", "json", "regex", "choice", "text")


class ResponseFormat(RequestModel):
    """A constraint on the reply's format, sent as TGI's `grammar` or OpenAI's `response_format`."""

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
        """Reduce each client's spelling to a `type` and a `value`, where the type is "text" or a kind of `Grammar`."""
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
    """Return the grammar of the `grammar` setting, if any. Raise SettingsError if that setting cannot be used."""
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
    # OpenAI and TGI wrap the schema in an object with a name. JSON Schema has no keyword `schema`, so a bare schema
    # cannot be mistaken for that wrapper.
    if isinstance(schema, Mapping) and "schema" in schema:
        schema = _decoded(schema["schema"], f"{key}.schema")
    if not isinstance(schema, Mapping):
        raise InputError(key, f"should hold a JSON Schema, which is an object; got {brief(schema)}.")
    return schema


def _decoded(value: object, field: str) -> Any:
    """Parse `value` as JSON if it is a string, and otherwise return it unchanged."""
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
