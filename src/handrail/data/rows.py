"""`Row`, which is what a record of a data file asks of a model, and helpers for the names and values of columns."""

import base64
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import InputError
from handrail.core.json_values import MAX_DEPTH, Json
from handrail.core.validation import brief
from handrail.protocols.handler import is_batch

REPLY_KEYS = ("generated_text", "finish_reason", "generated_tokens", "input_length", "output_length")
OPTIONAL_KEYS = ("details", "replies")
ADAPTER = "adapter_id"
MODEL = "model"  # a column that may name an adapter too, and is otherwise data
REPLY = "reply"  # the output's key for a custom reply that cannot be split into columns
TOOL_CALLS = "tool_calls"  # the output's key for the calls of a row that has tools
EXPECTED_REPLY = "expected_reply"  # the output's key for an answer that was cut off a row's prompt
# The key that each of these parameters adds to a reply.
_ASKS_FOR = {
    "details": "details",
    "decoder_input_details": "details",
    "top_n_tokens": "details",
    "candidate_labels": "labels",
}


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
    used: tuple[str, ...] = ()  # the columns that went into the request
    answer: Any = None  # the answer that the row came with: the last turn of its chat, some text, or a cell
    answer_column: str | None = None  # None if the answer was cut off the prompt
    tool_options: Json | None = None  # `tools`, and any `tool_choice` and `parallel_tool_calls`
    is_formatted: bool = False  # `inputs` has its markup already, so it goes through no template
    url: str | None = None  # in an OpenAI Batch file, the route whose body `payload` is
    withheld: Collection[str] = ()  # further own columns that hooks may not see, such as those that `eval` expects
    wants_json: bool = False  # the reply will be parsed, so a thought is kept out of it
    instruction: str = ""  # the start of `inputs` that came from the column `instruction`, if an `input` follows it
    may_drop_details: bool = False  # the row's job was begun by a release that ignored `details` for a JSON reply
    # These three are for a captured request, and hold what a handler's payload cannot.
    caller_fields: Json | None = None  # the caller's own keys, which hooks get in place of the row's own columns
    request_options: Json | None = None  # fields of its `Request`
    chat_options: Json | None = None  # fields of its `Chat`

    @property
    def hook_fields(self) -> Json:
        """The row's own columns that hooks get in `fields`. Its answer is left out, as no caller would send that."""
        if self.caller_fields is not None:
            return self.caller_fields
        hidden = {EXPECTED_REPLY, self.answer_column, *(find_key(self.own, name) for name in self.withheld)}
        return {name: value for name, value in self.own.items() if name not in hidden}

    @property
    def adapter_id(self) -> str | None:
        inner = self.payload.get("parameters")
        name = self.payload.get(ADAPTER) or (inner.get(ADAPTER) if isinstance(inner, Mapping) else None)
        return name if name and isinstance(name, str) else None


def folded(name: str) -> str:
    """Return a column's name in a form that ignores case, and treats spaces, hyphens and underscores alike."""
    return "_".join(name.replace("-", " ").replace("_", " ").casefold().split())


def find_key(fields: Mapping[str, Any], name: str) -> str | None:
    """Return the key of `fields` that equals `name` exactly or once both are `folded`, or None."""
    if name in fields:
        return name
    wanted = folded(name)
    return next((key for key in fields if folded(key) == wanted), None)


def prompt_key(payload: Json) -> str:
    return "messages" if "messages" in payload else "inputs"


def optional_keys(payload: Json) -> set[str]:
    """Return the keys that this payload's reply may have beyond the usual ones: `replies`, `details` or `labels`."""
    inner = payload.get("parameters")
    places = (payload, inner) if isinstance(inner, Mapping) else (payload,)
    if is_batch(payload.get("inputs")) or any(place.get("num_return_sequences") not in (None, 1) for place in places):
        return {"replies"}
    return {key for place in places for name, key in _ASKS_FOR.items() if place.get(name)}


def parse_value(text: str, field: str) -> Any:
    """Parse a line or a cell of JSON, or raise an InputError that names `field`."""
    try:
        return plain(json.loads(text))
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
        if text.startswith("[{'"):
            problem = "is a list in Python's form, as to_csv writes it. Save the rows with to_json instead"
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
