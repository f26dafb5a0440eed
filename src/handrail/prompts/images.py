"""Carries a prompt's images through a chat template.

Each image is replaced by a mark, which is a secret string of digits in its message's text. Repairs and templates then
move the image with that text. Once the prompt is rendered, each mark is replaced by the tokens that the model's
processor writes for the image. On the generic route it is replaced by the placeholder, and the processor is then given
the whole prompt.
"""

import io
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from handrail.core.engine_request import ImageInputs
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Image, Message, Prompt, RawText, Text, TokenIds
from handrail.core.prompt_template import example, field_names, text_field

# Marks are made of digits, which a template's filters leave alone, and no caller ever sees them.
_SECRET = f"{secrets.randbelow(10**20):020}"
MARK = re.compile(f"({_SECRET}[0-9]{{7}})")
IMAGE_FIELDS = ("image", "images")


@dataclass(frozen=True, slots=True)
class LoadedImage:
    """An image that has been read, and whose tokens in the prompt are known."""

    name: str
    digest: str  # a hash of its content, the processor's options and the caller's salt
    text: str = field(repr=False)  # the image tokens that stand for it in a prompt, as text
    data: Any = field(repr=False)  # its file's bytes, or a Pillow image


@dataclass(frozen=True, slots=True)
class ImageFormat:
    """The tokens and the templates with which a model's prompts represent images."""

    placeholder: str  # the token that a template writes for an image, and that the processor expands
    opening: str  # `opening` and `closing` are what a template writes before and after the placeholder
    closing: str
    controls: Mapping[str, int]  # the ids, by their text, of the image tokens that are escaped in a caller's text
    templates: tuple[str, ...]  # the chat templates that the processor may have been saved with, likeliest first
    # The prompt, with one placeholder, that the processor writes for an image without text. It is empty unless the
    # processor leaves that wording out as soon as it is given any text.
    own_prompt: str = ""


# Returns a text's token ids. The second argument says whether the tokenizer's BOS is added.
Encode = Callable[[str, bool], Sequence[int]]


class ImageReader(Protocol):
    @property
    def format(self) -> ImageFormat: ...

    def read(self, image: Image) -> LoadedImage:
        """Fetch and check an image, and work out its tokens. Raise InputError if it cannot be used."""

    def process(self, text: str, images: Sequence[LoadedImage], encode: Encode, field: str) -> ImageInputs | None:
        """Run the model's processor on a whole prompt, with `encode` in place of its tokenizer.

        Return None if the family needs no such step, because `read` gives all of an image's tokens.
        """


def images_in(prompt: Prompt) -> list[Image]:
    if isinstance(prompt, TokenIds):
        return []
    fields = [image for value in getattr(prompt, "fields", {}).values() for image in _field_images(value)]
    if isinstance(prompt, Chat):
        return [*(image for message in prompt.messages for image in message.get("images", ())), *fields]
    return [*prompt.images, *fields]


def _field_images(value: object) -> list[Image]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Image)]


def with_image_field(chat: Chat, template: str | None) -> Chat:
    """Return the chat with the last user turn's images moved to the field `{image}` or `{images}` of `template`.

    The chat is unchanged if the template has no such field, or if the caller has filled it.
    """
    unfilled = [name for name in field_names(template) if name in IMAGE_FIELDS and chat.fields.get(name) is None]
    messages = list(chat.messages)
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not (unfilled and asked and "images" in messages[asked[-1]]):
        return chat
    messages[asked[-1]] = question = messages[asked[-1]].copy()
    return replace(chat, messages=tuple(messages), fields={**chat.fields, unfilled[0]: question.pop("images")})


def check_template_inputs(chat: Chat, template: str, format: ImageFormat, field: str) -> None:
    """Refuse a prompt without its image or its question, if `prompt_template` has the model's own placeholder."""
    if format.placeholder not in template:
        return
    question = next((message["content"] for message in reversed(chat.messages) if message["role"] == "user"), "")
    lacking = [] if images_in(chat) else ["image"]
    if (place := text_field(template, chat.fields)) and not question:
        lacking.append(place)
    if lacking:
        problem = f"has no {', '.join(lacking)}, which prompt_template needs."
        raise InputError(field, f"{problem} Send {example(('image', *field_names(template)))}.")


def image_alone(prompt: Text | RawText | Chat) -> Text | None:
    """Return the prompt as a `Text` if it is one image with no text, tools or other turns. Otherwise return None."""
    if len(images := images_in(prompt)) != 1:
        return None
    if not isinstance(prompt, Chat):
        text, has_more = prompt.text, isinstance(prompt, Text) and bool(prompt.fields)
    else:
        *earlier, last = prompt.messages
        text = "".join(message["content"] for message in prompt.messages) + prompt.system_suffix
        has_turns = last["role"] != "user" or any(message["role"] != "system" for message in earlier)
        has_tools = prompt.tool_use is not None and prompt.tool_use.choice != "none"
        has_more = has_turns or has_tools or bool(prompt.fields) or not prompt.add_generation_prompt
    return None if has_more or text.strip() else Text("", images=(replace(images[0], offset=0),))


def sample_images(template: str | None, format: ImageFormat) -> tuple[Image, ...]:
    """Return a blank image for each of the model's placeholders in `prompt_template`, for a trial prompt."""
    import PIL.Image

    PIL.Image.new("RGB", (64, 64), "white").save(file := io.BytesIO(), "PNG")
    return (Image(file.getvalue()),) * (template or "").count(format.placeholder)


def without_images(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with an empty string in place of each value that holds images."""
    return {name: "" if _field_images(value) else value for name, value in fields.items()}


class PromptImages:
    """The images of one prompt, by their marks. Each is read once, however often truncation renders the prompt."""

    def __init__(self, reader: ImageReader) -> None:
        self.format = reader.format
        self.reader = reader
        self._images: dict[str, Image] = {}
        self._loaded: dict[str, LoadedImage] = {}

    def marked_text(self, text: str, images: Sequence[Image]) -> str:
        """Register the images, and return the text with a new mark at each image's offset."""
        pieces, at = [], 0
        for image in images:
            self._images[mark := f"{_SECRET}{len(self._images):07}"] = image
            pieces += [text[at : image.offset], mark]
            at = max(at, image.offset)
        return "".join(pieces) + text[at:]

    def marked_chat(self, chat: Chat) -> Chat:
        fields = {
            name: self.marked_text("", images) if (images := _field_images(value)) else value
            for name, value in chat.fields.items()
        }
        return replace(chat, messages=tuple(map(self._marked_message, chat.messages)), fields=fields)

    def placed(self, text: str) -> str:
        """Return a whole prompt with its marks in their final places, when no chat template has placed them.

        If the text has placeholders, the marks replace them in order. Otherwise each mark stays where it is, between
        the model's opening and closing tokens.
        """
        if self.format.placeholder in text:
            return at_placeholders(MARK.sub("", text), self.format, MARK.findall(text))
        return MARK.sub(lambda found: self.format.opening + found[0] + self.format.closing, text)

    def expanded(self, text: str) -> tuple[str, tuple[LoadedImage, ...]]:
        """Return the text with each mark replaced by its image's tokens, and those images in order."""
        marks = MARK.findall(text)
        for mark in marks:
            if mark not in self._loaded:
                self._loaded[mark] = self.reader.read(self._images[mark])
        return MARK.sub(lambda found: self._loaded[found[0]].text, text), tuple(map(self._loaded.__getitem__, marks))

    def unseen(self) -> Image | None:
        """Return an image whose mark was in no text given to `expanded`, or None if all were."""
        return next((image for mark, image in self._images.items() if mark not in self._loaded), None)

    def _marked_message(self, message: Message) -> Message:
        message = message.copy()
        message["content"] = self.marked_text(message["content"], message.pop("images", ()))
        return message


def at_placeholders(text: str, format: ImageFormat, marks: Sequence[str]) -> str:
    """Return the text with each placeholder replaced by the next mark. Raise ValueError if their counts differ."""
    first, *rest = text.split(format.placeholder)
    if len(rest) != len(marks):
        raise ValueError(f"the prompt has {format.placeholder} {len(rest)} time(s), for {len(marks)} image(s)")
    return first + "".join(mark + piece for mark, piece in zip(marks, rest, strict=True))


def content_parts(content: str) -> Iterator[dict[str, str]]:
    """Split a marked text into the text parts and image parts that a processor's chat template takes."""
    for piece in filter(None, MARK.split(content)):
        yield {"type": "image"} if MARK.fullmatch(piece) else {"type": "text", "text": piece}


def with_last_characters(content: str, count: int) -> str:
    """Return the last `count` characters of a marked text, together with all of its images' marks."""
    kept = []
    for piece in reversed(MARK.split(content)):
        if not MARK.fullmatch(piece):
            piece = piece[max(0, len(piece) - count) :]
            count -= len(piece)
        kept.append(piece)
    return "".join(reversed(kept))
