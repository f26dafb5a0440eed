"""`Row`, which every reader of data files yields, and the mapping from a row's columns to a handler's payload."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from handrail.core.errors import BatchError, InputError, suggest
from handrail.core.json_values import MAX_DEPTH, Json
from handrail.core.prompt_template import INPUT
from handrail.core.validation import brief
from handrail.protocols.handler import PARAMETER_NAMES, is_batch

REPLY_KEYS = ("generated_text", "finish_reason", "generated_tokens", "input_length", "output_length")
OPTIONAL_KEYS = ("details", "replies")
ADAPTER = "adapter_id"
REPLY = "reply"  # the output's key for a custom reply that cannot be split into columns
_ASKED_BY = {"details": ("details", "decoder_input_details", "top_n_tokens"), "labels": ("candidate_labels",)}
# The keys of a JSON row that are read as parameters. `system_prompt` is not one, because it is as often just a
# dataset's column.
_BESIDE_PROMPT = (PARAMETER_NAMES - {"system_prompt", ADAPTER}) | {"function_to_apply"}
_PROMPT_NAMES = ("messages", "inputs", "prompt")
# Matches {name} in --template. Any other brace is text, so that a template can show JSON. {{name}} gives the text
# {name}.
_PLACE = re.compile(r"\{(\{\w[\w .-]*\})\}|\{ ?(\w[\w .-]*?) ?\}")


@dataclass(frozen=True, slots=True)
class Row:
    """One row of an input file, with the payload that it sends to the handler.

    `number` counts from 1 and skips blank rows, so that it does not depend on how the file was saved.
    """

    number: int
    own: Json  # the row's own columns, which are copied to the output
    payload: Json
    fault: str | None = None  # why the row cannot be answered
    images: tuple[object, ...] = ()  # the image cell's values, such as paths, until `ImageFiles.attach` reads them
    image_column: str = ""

    @property
    def adapter_id(self) -> str | None:
        inner = self.payload.get("parameters")
        name = self.payload.get(ADAPTER) or (inner.get(ADAPTER) if isinstance(inner, Mapping) else None)
        return name if name and isinstance(name, str) else None


def folded(name: str) -> str:
    """Return a column's name in a form that ignores case, and treats spaces, hyphens and underscores alike."""
    return "_".join(name.replace("-", " ").replace("_", " ").casefold().split())


@dataclass(frozen=True, slots=True)
class ColumnMapping:
    """Says which columns make a row's prompt.

    Without a column, a template or a fixed prompt, it looks for `messages`, `inputs` or `prompt`.
    """

    column: str | None = None
    template: str | None = None
    fields: tuple[str, ...] = ()  # the fields of `prompt_template`, each filled from the column of that name

    prompt: str | None = None  # the question that is asked about every row's images
    image_columns: tuple[str, ...] = ()  # a row's images are in the first of these columns that it fills
    # Folded names of columns that are only copied, even if the name is special.
    data_columns: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.prompt is not None and (self.column is not None or self.template is not None):
            raise BatchError("--prompt is the same for every row, so it cannot go with --column or --template.")
        if self.column is not None and self.template is not None:
            raise BatchError("--column and --template both say where the prompt is. Give one of them.")
        if self.template is not None and not self.names:
            raise BatchError(
                "--template names no column. Put a column's name in single braces: 'Summarise: {text}'. "
                "To ask the same about every image, give --prompt."
            )

    @property
    def names(self) -> tuple[str, ...]:
        if self.prompt is not None:
            return self.image_columns
        if self.template is not None:
            return tuple(place[2] for place in _PLACE.finditer(self.template) if place[2])
        return _PROMPT_NAMES if self.column is None else (self.column,)

    @property
    def _by_usual_names(self) -> bool:
        return self.column is None and self.template is None and self.prompt is None

    @property
    def _takes_fields(self) -> bool:
        return bool(self.fields) and self._by_usual_names

    def fits(self, names: Iterable[str]) -> bool:
        """Return whether a row with these column names has the columns that a prompt needs."""
        present = set(map(folded, names))
        if self._takes_fields and all(folded(name) in present for name in self.fields):
            return True
        return (any if self.template is None else all)(folded(name) in present for name in self.names)

    def misfit(self, names: Iterable[str]) -> str:
        """Return why a file with these columns has no prompts, worded to follow the file's name."""
        names = list(names)
        listed = f"It has {', '.join(map(brief, names[:20])) or 'none'}{' and more' if len(names) > 20 else ''}."
        if self._takes_fields and len(self.fields) > 1:
            return f"lacks some of the columns that prompt_template names ({', '.join(self.fields)}). {listed}"
        if self._by_usual_names:
            images = any(folded(name) in map(folded, self.image_columns) for name in names)
            flags = ("--prompt TEXT, " if images else "") + "--column NAME or --template TEXT"
            return f"has no column named inputs, messages or prompt. {listed} Give {flags}."
        if self.prompt is not None:
            return f"has no column {brief(self.names[0])} of images, for --prompt. {listed} Give --image-column NAME."
        missing = next((name for name in self.names if folded(name) not in map(folded, names)), None)
        if missing is None:
            return "has no row with all of the columns that --template names."
        return f"has no column {brief(missing)}. {listed}{suggest(missing, names)}"

    def row(self, number: int, fields: Json, tabular: bool, fault: str | None = None) -> Row:
        """Return the Row for one record's fields.

        A record that makes no valid payload gets a `fault`. In a table (`tabular`), a column such as `temperature` is
        only data. In JSON Lines it is a parameter, as for the handler, unless a flag says where the prompt is.
        """
        own = dict(fields)
        is_payload = not tabular and self._by_usual_names
        beside = {name: own.pop(name) for name in fields if is_payload and name in _BESIDE_PROMPT - {*self.fields}}
        if ADAPTER not in self.data_columns and (adapter := _adapter(own)):
            beside[ADAPTER] = adapter
        try:
            column, images = self._take_images(own)
            payload = beside | _take_parameters(own) | self._take_prompt(own, tabular)
            if self.prompt is not None and not images:
                raise InputError(self.image_columns[0], "is missing or empty in this row. Give it an image.")
            return Row(number, own, payload, fault, images, column)
        except InputError as error:
            return Row(number, own, {}, fault or str(error))

    def _take_images(self, own: Json) -> tuple[str, tuple[object, ...]]:
        """Return the name of the row's image column and the images in it.

        Where a dataset stores an image's bytes, `own` is changed to keep only its path.
        """
        for name in self.image_columns:
            if (key := find_key(own, name)) is None or not (cell := own[key]) or not str(cell).strip():
                continue
            listed = parse_value(cell, key) if isinstance(cell, str) and cell.lstrip().startswith('["') else cell
            images = tuple(listed) if isinstance(listed, list) else (listed,)
            if any(isinstance(each, dict) for each in images):
                names = [each.get("path") if isinstance(each, dict) else each for each in images]
                own[key] = names if isinstance(listed, list) else names[0]
            return next((field for field in self.fields if folded(field) == folded(key)), key), images
        return "", ()

    def _take_prompt(self, own: Json, tabular: bool) -> Json:
        """Return the part of the payload that holds the prompt, and remove the prompt's own column from `own`."""
        if self.prompt is not None:
            fields = {name: own[key] for name in self.fields if (key := find_key(own, name)) is not None}
            return fields | {"inputs": self.prompt}
        if self.template is not None:
            return {"inputs": _PLACE.sub(lambda place: place[1] or _as_text(own, place[2]), self.template)}
        payload: Json = {}
        field = self.column or "inputs"
        for name in self.names:
            # If the row also has `messages` or `inputs`, its `prompt` column is only data.
            if (key := find_key(own, name)) is None or (name == "prompt" and payload):
                continue
            if (value := own.pop(key)) in (None, ""):
                field = key
            elif folded(name) == "messages":
                payload["messages"] = _decoded(value, "messages") if tabular else value
            else:
                payload["inputs"] = value
        fields = {name: own[key] for name in self.fields if (key := find_key(own, name)) is not None}
        if fields and not payload and self._takes_fields:
            return {"inputs": fields}
        if not payload:
            raise InputError(field, "is missing or empty in this row. Give it a prompt.")
        fields.pop(INPUT, None)  # the prompt itself fills {input}
        return (fields if INPUT in self.fields or len(self.fields) > 1 else {}) | payload


def _adapter(own: Json) -> object:
    """Return the adapter that a row names.

    An integer becomes text, as a table may hold 7 for "7". The column stays in `own`, so that the output says which
    adapter answered.
    """
    name = own.get(find_key(own, ADAPTER) or ADAPTER)
    return str(name).strip() if type(name) in (str, int) else name


def _take_parameters(own: Json) -> Json:
    if (key := find_key(own, "parameters")) is not None:
        return {"parameters": _decoded(own.pop(key), "parameters")}
    for name, value in own.items():
        if isinstance(value, dict) and SequenceMatcher(None, folded(name[:60]), "parameters").ratio() > 0.74:
            raise InputError(name[:60], "is not a part of the payload. Did you mean parameters?")
    return {}


def find_key(fields: Mapping[str, Any], name: str) -> str | None:
    """Return the key of `fields` that equals `name` exactly or once both are `folded`, or None."""
    if name in fields:
        return name
    wanted = folded(name)
    return next((key for key in fields if folded(key) == wanted), None)


def _as_text(fields: Mapping[str, Any], name: str) -> str:
    if (key := find_key(fields, name)) is None or (value := fields[key]) is None:
        raise InputError(name, "is missing in this row, and --template needs it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _decoded(value: object, field: str) -> object:
    """Parse a cell that holds JSON text.

    A blank cell gives None, and a value that is not a string is returned as it is.
    """
    if not isinstance(value, str):
        return value
    return parse_value(value, field) if value.strip() else None


def optional_keys(payload: Json) -> set[str]:
    """Return the keys that this payload's reply may have beyond the usual ones: `replies`, `details` or `labels`."""
    if is_batch(payload.get("inputs")):
        return {"replies"}
    inner = payload.get("parameters")
    places = (payload, inner) if isinstance(inner, Mapping) else (payload,)
    return {key for key, names in _ASKED_BY.items() if any(place.get(name) for place in places for name in names)}


def parse_value(text: str, field: str) -> Any:
    """Parse a line or a cell of JSON, or raise an InputError that names `field`."""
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
    """Convert a value to JSON's types.

    Dates and decimals become text. Bytes become text too, in base64 unless they are UTF-8. NaN, which tables use for a
    missing value, becomes None. With `finite`, so does infinity, which JSON cannot hold. Otherwise infinity stays, so
    that it is refused if it is a parameter.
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
