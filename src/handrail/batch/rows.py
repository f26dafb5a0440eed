"""A row as every reader gives it: its values, and how its fields become a payload of the handler."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from handrail.core.errors import BatchError, InputError, suggest
from handrail.core.prompt_template import INPUT
from handrail.core.validation import brief
from handrail.protocols.handler import PARAMETER_NAMES, is_batch

Json = dict[str, Any]

MAX_DEPTH = 64
REPLY_KEYS = ("generated_text", "finish_reason", "generated_tokens", "input_length", "output_length")
OPTIONAL_KEYS = ("details", "replies")
REPLY = "reply"  # holds a reply of the user's own shape, where that cannot be spread over the row
_ASKED_BY = {"details": ("details", "decoder_input_details", "top_n_tokens"), "labels": ("candidate_labels",)}
# Beside a prompt, `system_prompt` is a dataset's column as often as it is a parameter.
_BESIDE_PROMPT = (PARAMETER_NAMES - {"system_prompt"}) | {"function_to_apply"}
_PROMPT_NAMES = ("messages", "inputs", "prompt")
# Any other brace is text, so that a template can show JSON. `{{name}}` is the text `{name}`.
_PLACE = re.compile(r"\{(\{\w[\w .-]*\})\}|\{ ?(\w[\w .-]*?) ?\}")


@dataclass(frozen=True, slots=True)
class Row:
    """`number` counts from 1 and passes over blank rows, so it does not depend on how the file was saved."""

    number: int
    own: Json  # copied to the output
    payload: Json
    fault: str | None = None


def folded(name: str) -> str:
    return "_".join(name.replace("-", " ").replace("_", " ").casefold().split())


@dataclass(frozen=True, slots=True)
class Recipe:
    """Where a row's prompt is. With neither a column nor a template, under one of the usual names."""

    column: str | None = None
    template: str | None = None
    fields: tuple[str, ...] = ()  # those of `prompt_template`, which come from the columns of their names

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise BatchError("--column and --template both say where the prompt is. Give one of them.")
        if self.template is not None and not self.names:
            raise BatchError("--template names no column. Put a column's name in single braces: 'Summarise: {text}'.")

    @property
    def names(self) -> tuple[str, ...]:
        if self.template is not None:
            return tuple(place[2] for place in _PLACE.finditer(self.template) if place[2])
        return _PROMPT_NAMES if self.column is None else (self.column,)

    @property
    def _takes_fields(self) -> bool:
        return bool(self.fields) and self.column is None and self.template is None

    def fits(self, names: Iterable[str]) -> bool:
        present = set(map(folded, names))
        if self._takes_fields and all(folded(name) in present for name in self.fields):
            return True
        return (any if self.template is None else all)(folded(name) in present for name in self.names)

    def misfit(self, names: Iterable[str]) -> str:
        """Why a file with these columns has no prompts."""
        names = list(names)
        listed = f"It has {', '.join(map(brief, names[:20])) or 'none'}{' and more' * (len(names) > 20)}."
        if self._takes_fields and len(self.fields) > 1:
            return f"lacks some of the columns that prompt_template names ({', '.join(self.fields)}). {listed}"
        if self.column is None and self.template is None:
            return f"has no column named inputs, messages or prompt. {listed} Give --column NAME or --template TEXT."
        missing = next((name for name in self.names if folded(name) not in map(folded, names)), None)
        if missing is None:
            return "has no row with all of the columns that --template names."
        return f"has no column {brief(missing)}. {listed}{suggest(missing, names)}"

    def row(self, number: int, fields: Json, tabular: bool, fault: str | None = None) -> Row:
        """In a table a column such as `temperature` is data. In a payload it is a parameter, as for the handler."""
        own = dict(fields)
        is_payload = not tabular and self.column is None and self.template is None
        beside = {name: own.pop(name) for name in fields if is_payload and name in _BESIDE_PROMPT - {*self.fields}}
        try:
            return Row(number, own, beside | _take_parameters(own) | self._take_prompt(own, tabular), fault)
        except InputError as error:
            return Row(number, own, {}, fault or str(error))

    def _take_prompt(self, own: Json, tabular: bool) -> Json:
        if self.template is not None:
            return {"inputs": _PLACE.sub(lambda place: place[1] or _as_text(own, place[2]), self.template)}
        payload: Json = {}
        field = self.column or "inputs"
        for name in self.names:
            # Beside a prompt under a name of ours, `prompt` is the row's own field.
            if (key := _find(own, name)) is None or (name == "prompt" and payload):
                continue
            if (value := own.pop(key)) in (None, ""):
                field = key
            elif folded(name) == "messages":
                payload["messages"] = _decoded(value, "messages") if tabular else value
            else:
                payload["inputs"] = value
        fields = {name: own[key] for name in self.fields if (key := _find(own, name)) is not None}
        if fields and not payload and self._takes_fields:
            return {"inputs": fields}
        if not payload:
            raise InputError(field, "is missing or empty in this row. Give it a prompt.")
        fields.pop(INPUT, None)  # the prompt is that
        return (fields if INPUT in self.fields or len(self.fields) > 1 else {}) | payload


def _take_parameters(own: Json) -> Json:
    if (key := _find(own, "parameters")) is not None:
        return {"parameters": _decoded(own.pop(key), "parameters")}
    for name, value in own.items():
        if isinstance(value, dict) and SequenceMatcher(None, folded(name[:60]), "parameters").ratio() > 0.74:
            raise InputError(name[:60], "is not a part of the payload. Did you mean parameters?")
    return {}


def _find(fields: Mapping[str, Any], name: str) -> str | None:
    if name in fields:
        return name
    wanted = folded(name)
    return next((key for key in fields if folded(key) == wanted), None)


def _as_text(fields: Mapping[str, Any], name: str) -> str:
    if (key := _find(fields, name)) is None or (value := fields[key]) is None:
        raise InputError(name, "is missing in this row, and --template needs it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _decoded(value: object, field: str) -> object:
    """A cell holds a structure as JSON text."""
    if not isinstance(value, str):
        return value
    return parse_value(value, field) if value.strip() else None


def optional_keys(payload: Json) -> set[str]:
    """The keys that the reply to this payload may have, and others lack."""
    if is_batch(payload.get("inputs")):
        return {"replies"}
    inner = payload.get("parameters")
    places = (payload, inner) if isinstance(inner, Mapping) else (payload,)
    return {key for key, names in _ASKED_BY.items() if any(place.get(name) for place in places for name in names)}


def parse_value(text: str, field: str) -> Any:
    """A line or a cell of standard JSON."""
    try:
        return plain(json.loads(text))
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except RecursionError:
        problem = f"is nested deeper than the limit of {MAX_DEPTH} levels"
    except ValueError:
        problem = "has a number with thousands of digits"
    raise InputError(field, f"{problem}; got {brief(text)}.")


def plain(value: Any, finite: bool = False, depth: int = 0) -> Any:
    """Dates and decimals become text, and bytes too, in base64 unless UTF-8. NaN is how tables say "missing": null.

    With `finite` so is infinity, which JSON cannot hold. Until then it stays, to be refused where it is a parameter.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    match value:
        case None | str() | int():
            return value
        case float():
            return None if math.isnan(value) or (finite and math.isinf(value)) else value
        case dict():
            return {str(name): plain(item, finite, depth + 1) for name, item in value.items()}
        case list() | tuple():
            return [plain(item, finite, depth + 1) for item in value]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    return str(value)
