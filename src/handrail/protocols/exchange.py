"""What a dialect makes of one HTTP request: the queries to run, and how to word their results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.core.validation import brief, first_problem

Json = dict[str, Any]
# Gives the server-sent events for an output, and with the last, for the whole reply. A string is sent as it is.
Stream = Callable[[RequestOutput, RequestOutput | None], Sequence[Json | str]]

_FLAG = TypeAdapter(bool)


@dataclass(frozen=True, slots=True)
class Context:
    """What a dialect may know of the server and of the moment."""

    settings: Settings
    model: str
    id: str
    created: int
    spell: Callable[[Sequence[int]], str]  # token ids as text


@dataclass(frozen=True, slots=True)
class Exchange:
    queries: tuple[Request, ...]
    whole: Callable[[Sequence[RequestOutput]], Any]
    stream: Stream | None = None  # set if the caller asked for one


Parser = Callable[[Mapping[str, Any], Context], Exchange]


def parse_value(kind: TypeAdapter[Any], value: object, field: str) -> Any:
    try:
        return None if value is None else kind.validate_python(value)
    except ValidationError as error:
        raise InputError(field, first_problem(error)[1]) from None


def parse_flag(value: object, field: str) -> bool:
    return bool(parse_value(_FLAG, value, field))


def parse_object(value: object, field: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise InputError(field, f"should be an object; got {brief(value)}.")
    return value or {}
