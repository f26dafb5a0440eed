"""Reads and parses a request's body.

The JSON parser and pydantic hold the GIL while they work, so the body's size and shape are limited first.
"""

import asyncio
import json
import re
from itertools import accumulate, repeat
from typing import Any

from starlette.requests import Request

from handrail.core.errors import InputError
from handrail.core.json_values import MAX_DEPTH, Json
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.images import is_image_file

MAX_CONTAINERS = 50_000
MAX_VALUES = 300_000
MAX_ITEMS = 10_000  # the most items in one list or object, except in a prompt of token ids

_FORM = re.compile(rb"--[^\r\n]{1,70}\r\ncontent-", re.IGNORECASE)
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


class BadJsonError(InputError):
    """The body cannot be read."""


class TooLargeError(InputError):
    """The body is over a limit."""


class SlowBodyError(InputError):
    """The caller stopped sending."""


async def read_body(request: Request, settings: Settings) -> bytes:
    """Return a request's body. Refuse a body that is compressed, is too large, or stalls for `client_timeout`."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise BadJsonError("body", "has a Content-Encoding, which is not supported. Send plain JSON.")
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0, settings)
    body = bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout) as stall:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), settings)
                stall.reschedule(asyncio.get_running_loop().time() + settings.client_timeout)
    except TimeoutError:
        problem = f"stopped arriving for {settings.client_timeout:g} s (client_timeout). Send all of it."
        raise SlowBodyError("body", problem) from None
    return bytes(body)


def parse_json(body: bytes) -> Json:
    """Parse a body into a JSON object.

    A body that is an image file becomes a payload with that image as `inputs`, as in Inference Endpoints' default
    container.
    """
    if is_image_file(body):
        return {"inputs": body}
    if _FORM.match(body):
        raise BadJsonError(
            "body", "is a multipart form. Send JSON, with any image as base64, or an image's file alone."
        )
    if not body.strip():
        raise BadJsonError("body", "is empty. Send a JSON object.")
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadJsonError("body", f"is not UTF-8, from byte {error.start:,}. Encode the JSON as UTF-8.") from None
    commas = _check_shape(body)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadJsonError("body", f"is not valid JSON. {error}.") from None
    except ValueError:
        raise BadJsonError("body", "has a JSON number with thousands of digits. Shorten it.") from None
    if not isinstance(value, dict):
        raise BadJsonError("body", f"should be a JSON object; got {brief(value)}.")
    if commas >= MAX_ITEMS:
        _check_items({name: item for name, item in value.items() if name != "prompt"})
    return value


def _check_size(size: int, settings: Settings) -> None:
    most = settings.max_body_bytes
    if settings.images and "max_body_bytes" not in settings.model_fields_set:
        most += settings.max_image_bytes * 7 // 5  # room for one image as base64 with line breaks
    if size > most:
        limit = f"the limit (max_body_bytes) is {most:,} bytes"
        raise TooLargeError("body", f"is too large: {limit}. Shorten it, or split the call.")


def _check_shape(body: bytes) -> int:
    """Refuse JSON with too many values or too much nesting, without parsing it.

    Return the number of commas outside strings, which is about the number of values.
    """
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Splitting at quotes and keeping every other piece removes the strings. A value and its key have four quotes at
    # most, so a body that needs more splits than this is over the limit anyway.
    structure = b"".join(unescaped.split(b'"', 4 * MAX_VALUES)[::2])
    if (commas := structure.count(b",")) >= MAX_VALUES:
        raise TooLargeError("body", f"is over the limit of {MAX_VALUES:,} JSON values. Split the call.")
    brackets = structure.translate(None, _NOT_BRACKETS)
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise TooLargeError("body", f"is over the limit of {MAX_CONTAINERS:,} lists and objects. Split the call.")
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise BadJsonError("body", f"has JSON nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
    return commas


def _check_items(value: Json | list[Any], field: str = "body") -> None:
    if len(value) > MAX_ITEMS:
        raise TooLargeError(field[:60], f"has {len(value):,} items, and the limit is {MAX_ITEMS:,}. Shorten it.")
    for name, item in value.items() if isinstance(value, dict) else zip(repeat(field), value):
        if isinstance(item, dict | list):
            _check_items(item, name)
