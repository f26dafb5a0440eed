"""Finds the places of a chat's images: `<image>` marks in its text, and parts that name a file."""

from collections.abc import Sequence
from typing import Any

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.data.images import is_path
from handrail.protocols.images import PART_TYPES

MARK = "<image>"
_SOURCE_KEYS = ("image_url", "image", "url", "bytes", "base64", "source", "b64", "data", "path")


def place_images(chat: list[Any], cells: Sequence[object], column: str) -> tuple[list[Any], tuple[object, ...]]:
    """Return the chat with an empty image part at each place, and the images that fill those parts, in order.

    `cells` are the images in the row's `column`. Without any, `<image>` is only text.
    """
    images: list[object] = []
    places = 0

    def placed(part: Any) -> Any:
        nonlocal places
        if not (isinstance(part, dict) and part.get("type") in PART_TYPES):
            return part
        if (source := _source(part)) is None:
            images.extend(cells[places : places + 1])
            places += 1
        elif is_path(source):
            images.append(source.removeprefix("file://"))
        else:
            return part
        return {"type": "image"}

    turns = []
    for turn in chat:
        key = "value" if isinstance(turn, dict) and turn.get("content") is None else "content"
        content = turn.get(key) if isinstance(turn, dict) else None
        if cells and isinstance(content, str) and MARK in content:
            content = _split_at_marks(content)
        turns.append(turn | {key: list(map(placed, content))} if isinstance(content, list) else turn)
    if cells and (places or images) and places != len(cells):
        problem = f"has {len(cells)} images, and the chat has {places} places for them, such as {MARK}."
        raise InputError(column, f"{problem} Give one image for each place.")
    return turns, tuple(images or cells)


def _source(value: Any) -> Any:
    while isinstance(value, dict):
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
    return value


def _split_at_marks(text: str) -> list[Json]:
    parts: list[Json] = []
    for index, piece in enumerate(text.split(MARK)):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": piece}] if piece else []
    return parts
