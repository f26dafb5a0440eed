"""Reads a data set for a server, whose model's files are out of reach, and makes each row a body in OpenAI's form."""

import base64
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.bulk.row_requests import parse_row
from handrail.capture.records import plain_copy, stored_request
from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, RawText, Text
from handrail.core.request import Request
from handrail.core.sampling import wants_sampling
from handrail.core.settings import Settings
from handrail.data.dataset import DataSet, open_dataset
from handrail.data.images import IMAGE_COLUMNS, ImageFiles
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import Row
from handrail.data.source import Source
from handrail.prompts.turns import as_chat, with_system
from handrail.repo.folder import some

_SETTINGS = Settings()
_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_SAMPLING = ("do_sample", "temperature")
_CHAT_KEYS = ("messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "continue_final_message")


def open_source(
    data: str | DataSet, mapping: ColumnMapping, image_column: str | None = None, image_root: Path | None = None
) -> Source:
    """Check a whole input. An empty `image_column` says that no column holds images."""
    if image_root and not image_root.is_dir():
        raise BatchError(f"--image-root {image_root} is not a folder.")
    columns = IMAGE_COLUMNS if image_column is None else (image_column,) if image_column else ()
    mapping = replace(mapping, image_columns=columns)
    dataset = data if isinstance(data, DataSet) else open_dataset(data, mapping)
    roots = tuple(each.resolve() for each in (dataset.folder, image_root) if each)
    return Source.survey(dataset, mapping, ImageFiles(roots, _SETTINGS.max_image_bytes) if columns else None)


def to_body(row: Row, defaults: Mapping[str, Any]) -> Json:
    """Return the body of a chat completion for a row, or of a text completion if its prompt has its markup already.

    `defaults` are a handler's parameters, for a row that lacks its own. Raise InputError if the row cannot be sent.
    """
    if row.fault:
        raise InputError(*row.fault.partition(": ")[::2])
    if row.url:  # the row of an OpenAI Batch file is a body already
        if not row.url.endswith("/completions"):
            raise InputError("url", "should be /v1/chat/completions or /v1/completions, to be sent to a server.")
        return _parameters(dict(defaults)) | row.payload
    request = _request(row, defaults)
    stored = plain_copy(stored_request(request))
    body = _parameters(stored.get("parameters", {}))
    body |= {"prompt": stored["inputs"]} if "inputs" in stored else {k: stored[k] for k in _CHAT_KEYS if k in stored}
    for message in body.get("messages", ()):
        _respell(message)
    others = {"model": request.adapter_id or request.model, "user": row.payload.get("user")}
    # A captured caller's own keys are for the server's hooks.
    return (row.caller_fields or {}) | body | {name: str(value) for name, value in others.items() if value}


def _request(row: Row, defaults: Mapping[str, Any]) -> Request:
    """Parse a row as the handler would, and return its request with a chat or a raw text as its prompt."""
    request, *others = parse_row(_SETTINGS, row)
    if defaults:
        own = stored_request(request).get("parameters", {})
        taken = {*own, *(row.tool_options or ()), *(() if wants_sampling(own, "handler") is None else _SAMPLING)}
        added = {name: value for name, value in defaults.items() if name not in taken}
        request, *others = parse_row(_SETTINGS, replace(row, payload=added | row.payload))
    if others or request.n > 1:
        raise InputError("inputs", "asks for several replies. Give each its own row.")
    prompt = request.prompt
    if not isinstance(prompt, Text | Chat):
        if isinstance(prompt, RawText) and prompt.images:
            raise InputError("inputs", "has its markup already, and a text completion takes no images.")
        return request
    text = prompt.text if isinstance(prompt, Text) else None  # beside an image, the text is a field too
    if fields := [name for name, value in prompt.fields.items() if value != text]:
        fix = "OpenAI's protocol has no place for them. Give --column NAME or --template TEXT."
        raise InputError("inputs", f"has the fields {some(fields)}, and {fix}")
    chat = prompt if isinstance(prompt, Chat) else as_chat(prompt)
    return replace(request, prompt=replace(with_system(chat, chat.system_prompt), system_prompt=None))


def _parameters(given: Json) -> Json:
    """Return a handler's parameters as the fields of a body. Those that OpenAI lacks keep their names."""
    if given.pop("candidate_labels", None):
        raise InputError("candidate_labels", "has no place in OpenAI's protocol. Give a grammar of the type choice.")
    if (samples := wants_sampling(given, "handler")) is not None:
        given["temperature"] = given.get("temperature", 1) if samples else 0
    given.pop("do_sample", None)
    match grammar := given.pop("grammar", None):
        case {"type": "json_schema", "value": schema}:
            given["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        case dict():
            given["response_format"] = {name: value for name, value in grammar.items() if value is not None}
    return {_OPENAI_NAMES.get(name, name): value for name, value in given.items()}


def _respell(message: Json) -> None:
    """Turn a stored message's arguments into JSON text, and its images into URLs, in place."""
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    for part in message["content"] if isinstance(message["content"], list) else ():
        if (image := part.get("image_url")) and ":" not in image["url"][:6]:
            image["url"] = f"data:{_media_type(image['url'])};base64,{image['url']}"


def _media_type(encoded: str) -> str:
    import PIL.Image

    with suppress(ValueError, OSError, PIL.Image.DecompressionBombError):
        formats = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
        return f"image/{str(PIL.Image.open(io.BytesIO(base64.b64decode(encoded)), formats=formats).format).lower()}"
    return "image/jpeg"  # the server will say what is wrong with it
