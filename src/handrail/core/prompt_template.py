"""The `prompt_template` setting: text with fields in braces."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from handrail.core.errors import InputError
from handrail.core.validation import brief

INPUT = "input"
# Matches a field such as {name}. Any other brace is plain text, so that a template can show JSON. {{name}} is plain
# text too, except that {{input}} is the field {input} inside braces.
_FIELD = re.compile(r"\{\{(?!input\})\w+\}\}|\{([^\W\d]\w*)\}")


def field_names(template: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, _FIELD.findall(template or ""))))


def fill(template: str, values: Mapping[str, str]) -> str:
    """Return the template with its fields replaced by `values`.

    A field without a value stays as it is. All are replaced in one pass, so that braces inside a value stay text.
    """
    return _FIELD.sub(lambda found: values.get(found[1], found[0]), template)


def text_field(template: str, fields: Mapping[str, Any]) -> str | None:
    """Return the name of the field that takes the caller's text, or None if there is no such field.

    That is `input` if `fields` leaves it unfilled, and otherwise the only field that `fields` leaves unfilled.
    Beside an unfilled `instruction`, `input` is Alpaca's second field, and takes no text by itself.
    """
    unfilled = [name for name in field_names(template) if fields.get(name) is None]
    if INPUT in unfilled and "instruction" in unfilled:
        return None
    return INPUT if INPUT in unfilled else unfilled[0] if len(unfilled) == 1 else None


def field_values(template: str, text: str, fields: Mapping[str, Any], field: str) -> dict[str, str]:
    """Return the text for each of the template's fields, in the template's order.

    `text` fills the field that `text_field` names. If there is none, `text` must be a JSON object of fields, which is
    how a chat sends them. A missing field raises InputError, in which the prompt is called `field`.
    """
    names, place = field_names(template), text_field(template, fields)
    if place and (text or not fields):
        if place == INPUT and all(fields.get(name) is None for name in names):
            return {INPUT: text}  # any other name in braces then stays in the prompt as text
        fields = {**fields, place: text}
    elif text:
        fields = {**fields, **_json_fields(text, names, field)}
    if missing := [name for name in names if fields.get(name) is None]:
        problem = f"has no {', '.join(missing)}, which prompt_template needs."
        raise InputError(field, f"{problem} Send {example(names)}.")
    return {name: _as_text(fields[name], f"{field}.{name}") for name in names}


def example(names: tuple[str, ...]) -> str:
    """Return a sample JSON object with these fields, for an error message."""
    return json.dumps(dict.fromkeys(names, "..."), ensure_ascii=False)


def _json_fields(text: str, names: tuple[str, ...], field: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    problem = f"is plain text, and prompt_template takes the fields {', '.join(names)}."
    raise InputError(field, f"{problem} Send only {example(names)}, as an object or as JSON text.")


def _as_text(value: object, field: str) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise InputError(field, f"should be text or another value of JSON; got {brief(value)}.") from None
