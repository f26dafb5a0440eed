"""Images as callers send them: parts of a message, keys of a payload, and TGI's Markdown. None is decoded here."""

import base64
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Image, Message
from handrail.core.prompt_template import field_names
from handrail.core.settings import Settings
from handrail.protocols.base import RequestModel

PART_TYPES = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "images", "image_url", "image_urls", "image_base64", "image_b64", "image_data", "img")

_SOURCE_KEYS = ("image_url", "image", "source", "url", "base64", "b64", "data", "bytes")
_NOT_READ = {
    "path": "names a local file, which a request never reads. Send the image as base64.",
    "file_id": "names a stored file, and nothing is stored. Send the image as base64.",
}
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
# A data URL, or the base64 of a JPEG, PNG, GIF, WebP, TIFF, BMP, AVIF or HEIF file.
_ENCODED = re.compile(
    r"\s*(data:image/[^,\s]{1,256},|[/_]9j[/_]|iVBORw0KGg|R0lGOD[dl]h|UklGR.{6}XRUJQ|SUkqA|TU0AK|Qk.{6}AAAA"
    r"|AAAA..Z0eXB[ho])[\w+/=%\r\n-]{16,}+\s*",
    re.ASCII,
)
_MARKDOWN = re.compile(r"!\[\]\((data:image/[^()]*+|https?://[^()\s]*+)\)")
_MARKDOWN_DATA = re.compile(r"!\[\]\((data:image/[^()]*+)\)")


class ImagePart(RequestModel):
    """OpenAI's, Anthropic's or transformers'. One without an image marks the place of one in `images`."""

    type: Literal["image", "image_url", "input_image"]
    image_url: Any = Field(None, description='`{"url": URL}` or the URL: a data URL, or one on a listed host.')
    source: Any = Field(None, description='`{"type": "base64", "data": BASE64}` or `{"type": "url", "url": URL}`.')
    detail: Any = Field(None, description="A hint. The model's own processor decides the size.")

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if name := next((name for name in _SIZE_KEYS if name in given), None):
            raise InputError(name, "is not supported: the model's own processor decides an image's size. Remove it.")
        return {"type": given.get("type"), "source": _source(given)}


def _source(value: Any, field: str = "") -> Any:
    """What is inside the objects that APIs wrap an image in."""
    while isinstance(value, Mapping):
        inner = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
        if inner is None and (key := next((key for key in _NOT_READ if value.get(key)), None)):
            raise InputError(f"{field}.{key}".lstrip("."), _NOT_READ[key])
        value = inner
    return value


def is_image(value: object) -> bool:
    """Whether it can be nothing else, whatever its name. A Pillow image exists only once Pillow is imported."""
    if isinstance(value, str):
        return bool(_ENCODED.fullmatch(value))
    pillow = getattr(sys.modules.get("PIL.Image"), "Image", Image)
    return isinstance(value, (Image, pillow, bytes, bytearray, memoryview))


def is_image_file(data: bytes) -> bool:
    return is_image(base64.b64encode(data[:48]).decode())


def holds_images(name: object, value: object, settings: Settings) -> bool:
    """To a model that takes none, a field named `image` is text like any other."""
    items = value if isinstance(value, list | tuple) else [value]
    return (settings.images and name in IMAGE_KEYS) or (bool(items) and all(map(is_image, items)))


def has_images(fields: Mapping[str, Any], settings: Settings) -> bool:
    return any(holds_images(name, value, settings) for name, value in fields.items())


def to_images(value: object, field: str) -> list[Image]:
    """Of one, or of a list. A form's empty box holds none."""
    if isinstance(value, list | tuple):
        return [_to_image(item, f"{field}[{index}]") for index, item in enumerate(value)]
    return [] if value is None or (isinstance(value, str) and not value) else [_to_image(value, field)]


def _to_image(value: object, field: str) -> Image:
    return value if isinstance(value, Image) else Image(_source(value, field), field)


def take_images(fields: Mapping[str, Any], prefix: str, settings: Settings) -> tuple[Json, list[Image]]:
    """The images that `prompt_template` has no field for, apart from the other fields, in which the rest stay."""
    kept, images, names = dict(fields), [], field_names(settings.prompt_template)
    for name, value in fields.items():
        if value is None or not holds_images(name, value, settings):
            continue
        found = to_images(value, f"{prefix}{name!s:.60}")
        if name in names:
            kept[name] = found[0] if len(found) == 1 else found or None
        else:
            del kept[name]
            images += found
    return kept, images


def with_images(message: Message, images: Sequence[Image]) -> Message:
    changed = message | {"images": list(images)}
    if not images:
        del changed["images"]
    return changed


def attach(messages: Sequence[Message], images: Sequence[Image]) -> tuple[Message, ...]:
    """Images that were sent apart go to the places marked for them, or else open the last user turn."""
    if not images:
        return tuple(messages)
    places = sum(image.source is None for message in messages for image in message.get("images", ()))
    if not places:
        last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=len(messages) - 1)
        turn = with_images(messages[last], [*images, *messages[last].get("images", ())])
        return (*messages[:last], turn, *messages[last + 1 :])
    if places != len(images):
        problem = f'has {len(images)} images for {places} parts that are only {{"type": "image"}}. Send one for each.'
        raise InputError(images[0].name.removesuffix("[0]"), problem)
    unplaced = iter(images)

    def filled(image: Image) -> Image:
        return replace(next(unplaced), offset=image.offset) if image.source is None else image

    return tuple(with_images(message, list(map(filled, message.get("images", ())))) for message in messages)


def split_markdown(text: str, field: str, settings: Settings, addresses: bool) -> tuple[str, tuple[Image, ...]]:
    """The text without TGI's `![](URL)`, and those images. To a model that takes none, it is all text."""
    pieces = (_MARKDOWN if addresses else _MARKDOWN_DATA).split(text) if settings.images else [text]
    images, offset = [], 0
    for number, (before, source) in enumerate(zip(pieces[::2], pieces[1::2], strict=False), 1):
        offset += len(before)
        images.append(Image(source, f"{field} (image {number})", offset))
    return "".join(pieces[::2]), tuple(images)
