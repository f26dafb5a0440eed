"""Finds images in the parts of a message, the keys of a payload and TGI's Markdown, without decoding them."""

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
    """An image in a message, as OpenAI, Anthropic or transformers writes it.

    A part that holds no image marks the place for an image that is sent separately in `images`.
    """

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
    """Return an image's data or URL from inside the objects that APIs wrap it in. Refuse a path or a file id."""
    while isinstance(value, Mapping):
        inner = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
        if inner is None and (key := next((key for key in _NOT_READ if value.get(key)), None)):
            raise InputError(f"{field}.{key}".lstrip("."), _NOT_READ[key])
        value = inner
    return value


def is_image(value: object) -> bool:
    """Return whether a value can only be an image, whichever field it came in.

    This does not import Pillow, because no Pillow image can exist until something else has imported it.
    """
    if isinstance(value, str):
        return bool(_ENCODED.fullmatch(value))
    pillow = getattr(sys.modules.get("PIL.Image"), "Image", Image)
    return isinstance(value, (Image, pillow, bytes, bytearray, memoryview))


def is_image_file(data: bytes) -> bool:
    """Return whether the bytes start as a file of a known image format does."""
    return is_image(base64.b64encode(data[:48]).decode())


def holds_images(name: object, value: object, settings: Settings) -> bool:
    """Return whether a field holds images, judging by its name and its value.

    The name counts only if the model takes images. For any other model, a field named `image` may hold plain text.
    """
    items = value if isinstance(value, list | tuple) else [value]
    return (settings.images and name in IMAGE_KEYS) or (bool(items) and all(map(is_image, items)))


def has_images(fields: Mapping[str, Any], settings: Settings) -> bool:
    return any(holds_images(name, value, settings) for name, value in fields.items())


def to_images(value: object, field: str) -> list[Image]:
    """Return the images in a value that is one image or a list. None and "", as an empty form sends, give none."""
    if isinstance(value, list | tuple):
        return [_to_image(item, f"{field}[{index}]") for index, item in enumerate(value)]
    return [] if value is None or (isinstance(value, str) and not value) else [_to_image(value, field)]


def _to_image(value: object, field: str) -> Image:
    return value if isinstance(value, Image) else Image(_source(value, field), field)


def take_images(fields: Mapping[str, Any], prefix: str, settings: Settings) -> tuple[Json, list[Image]]:
    """Separate the images from the other fields, and return the remaining fields and the images.

    An image stays among the fields if `prompt_template` has a field of that name.
    """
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
    """Return a copy of the message with exactly these images, and without the key `images` if there are none."""
    changed = message | {"images": list(images)}
    if not images:
        del changed["images"]
    return changed


def attach(messages: Sequence[Message], images: Sequence[Image]) -> tuple[Message, ...]:
    """Return the messages with the images that were sent separately put into them.

    The images fill the places that are marked for them. If no place is marked, they start the last user message.
    """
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
    """Return the text without its images in TGI's form `![](URL)`, and those images.

    An http or https URL counts as an image only if `addresses` is true. If the model takes no images, the text is
    returned whole.
    """
    pieces = (_MARKDOWN if addresses else _MARKDOWN_DATA).split(text) if settings.images else [text]
    images, offset = [], 0
    for number, (before, source) in enumerate(zip(pieces[::2], pieces[1::2], strict=False), 1):
        offset += len(before)
        images.append(Image(source, f"{field} (image {number})", offset))
    return "".join(pieces[::2]), tuple(images)
