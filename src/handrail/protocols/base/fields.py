"""Types and validators for the fields of a request, with errors that name the field and the fix."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    ValidationError,
    WithJsonSchema,
)

from handrail.core.errors import InputError
from handrail.core.validation import brief, check_unicode, first_problem

MAX_SALT_LENGTH = 1024


def expect(kind: Any, description: str) -> BeforeValidator:
    """Return a validator that refuses a value of any type but `kind`, with the message "should be `description`"."""

    def check(value: object) -> object:
        if not isinstance(value, kind):
            raise ValueError(f"should be {description}")
        return value

    return BeforeValidator(check)


def json_type(value: object) -> str | None:
    """Return the union tag for a string, an array or an object, or None for any other value.

    Tags are in angle brackets, so that `input_error` can tell them from field names in an error's path.
    """
    if isinstance(value, str):
        return "<string>"
    if isinstance(value, list | tuple):
        return "<array>"
    return "<object>" if isinstance(value, Mapping) else None


def one_of(description: str, tag_of: Callable[[Any], str | None] = json_type) -> Discriminator:
    """Return a discriminator that picks a union's member by `tag_of` before the value is validated.

    An error is then about the member that the caller meant, and not about every member.
    """
    return Discriminator(tag_of, custom_error_type="one_of", custom_error_message=f"should be {description}")


def type_tag(default: str | None = None) -> Discriminator:
    """Return a discriminator that picks a union's member by the object's `type`, which `of_type` must check first."""
    return Discriminator(lambda value: f"<{value.get('type') or default}>")


def of_type(*kinds: str | None, advice: str) -> BeforeValidator:
    """Return a validator that refuses an object whose `type` is not in `kinds`. None there allows a missing `type`."""

    def check(value: object) -> object:
        if not isinstance(value, Mapping):
            raise ValueError("should be an object")
        if (kind := value.get("type")) not in kinds:
            raise InputError("type", "is missing." if kind is None else f"{brief(kind)} is not supported. {advice}")
        return value

    return BeforeValidator(check)


def parse_text(value: object, field: str = "") -> str:
    """Return `value` if it is a string of valid Unicode, and otherwise raise an InputError that names `field`."""
    if not isinstance(value, str):
        raise InputError(field, f"should be a string; got {brief(value)}.")
    try:
        return check_unicode(value)
    except ValueError as error:
        raise InputError(field, f"{error}.") from None


def _check_salt_length(salt: str) -> str:
    if not 1 <= len(salt) <= MAX_SALT_LENGTH:
        raise InputError("", f"should have 1 to {MAX_SALT_LENGTH:,} characters, and has {len(salt):,}.")
    return salt


String = Annotated[str, BeforeValidator(lambda value: parse_text(value))]
CacheSalt = Annotated[
    String,
    AfterValidator(_check_salt_length),
    WithJsonSchema({"type": "string", "minLength": 1, "maxLength": MAX_SALT_LENGTH}),
]
AdapterId = Annotated[
    String | None, AfterValidator(lambda name: name or None), Field(description="The name of the adapter that answers.")
]
EndUser = Annotated[Any, Field(description="Names the end user. Different users share no prompts in the prefix cache.")]


def end_user(*names: object) -> str:
    """Return one short name for all the ways in which a request names its end user, or "" if it names none."""
    given = [name for name in names if name not in (None, "")]
    return hashlib.sha256(ascii(given).encode()).hexdigest() if given else ""


def unknown_field(name: object, problem: str) -> InputError:
    """Return the error for an unknown field, with the field's name made safe to show.

    The caller chose the name, so it may be very long or invalid Unicode.
    """
    return InputError(str(name)[:60].encode(errors="backslashreplace").decode() or '""', problem)


def input_error(error: ValidationError, root: str = "") -> InputError:
    """Convert the first problem that pydantic found into an InputError with a path such as `messages[0].role`.

    If a validator raised ValueError, the refused value is added to the message. If it raised InputError, the message is
    kept as it is, and that error's field is appended to the path.
    """
    first = error.errors()[0]
    steps = [root, *(step for step in first["loc"] if not str(step).startswith("<"))]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        steps.append(cause.field)
        problem = cause.problem
    else:
        problem = first_problem(error)[1]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps if step != "")
    # The path leaves out `parameters`, because the caller may have sent the parameter beside `inputs`.
    return InputError(path.replace(".parameters.", ".").removeprefix(".") or "payload", problem)
