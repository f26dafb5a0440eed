"""Field types that forgive numbers sent as strings, and plain wording for pydantic's errors."""

import re
import reprlib
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

MAX_LABELS, MAX_LABEL_LENGTH = 256, 1024
MAX_TOKEN_IDS = 256

_ENCODED = re.compile(r"data:[\w/+.;=-]{0,99},|(?=.{0,63}\d)(?=.{0,63}[A-Z])[\w+/=-]{64}", re.ASCII)


class _Brief(reprlib.Repr):
    """A short repr that replaces bytes and base64 with a placeholder, so that errors never quote a user's file."""

    def repr_str(self, text: str, level: int) -> str:
        return "<encoded data>" if _ENCODED.search(text[:256] + text[256:][-256:]) else super().repr_str(text, level)

    def repr_bytes(self, data: bytes, level: int) -> str:
        return f"<{len(data):,} bytes>"

    repr_bytearray = repr_bytes


_brief = _Brief()
_brief.maxstring = _brief.maxother = 60


def brief(value: object) -> str:
    """Return a short repr of a value of any size, for an error message."""
    try:
        return _brief.repr(value)
    except ValueError:  # an integer with more digits than Python will print
        return "a huge number"


def check_unicode(text: str) -> str:
    """Return the text, or raise ValueError if it has a lone surrogate, which JSON allows and no tokenizer does."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"is not valid Unicode: it has a lone surrogate at character {error.start}") from None
    return text


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _listed_id(value: object) -> object:
    return [value] if isinstance(value, int | str) else value


def _distinct_labels(labels: tuple[str, ...]) -> tuple[str, ...]:
    if len(labels) == 1 or len(labels) > MAX_LABELS:
        raise ValueError(f'should be a list of 2 to {MAX_LABELS} labels, such as ["yes", "no"]')
    if not all(label.strip() and len(label) <= MAX_LABEL_LENGTH for label in labels):
        raise ValueError(f"should hold no label that is blank or has over {MAX_LABEL_LENGTH:,} characters")
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"should hold {brief(twice)} only once")
    return labels


Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Strings = Annotated[
    tuple[Annotated[str, AfterValidator(check_unicode)], ...], Field(fail_fast=True), BeforeValidator(_listed)
]
Labels = Annotated[Strings, AfterValidator(_distinct_labels)]
TokenIdList = Annotated[
    tuple[Annotated[Integer, Field(ge=0)], ...],
    Field(fail_fast=True, max_length=MAX_TOKEN_IDS),
    BeforeValidator(_listed_id),
]


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Return the name of the first field that failed validation, and a sentence that says what is wrong with it."""
    found = error.errors()[0]
    field = ".".join(str(part)[:60] for part in found["loc"] if part != "[key]")
    problem = found["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("a valid tuple", "a list")
    return field, f"{problem}; got {brief(found['input'])}."
