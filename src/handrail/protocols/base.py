"""What a protocol is made of.

A request is a pydantic model. A response is a TypedDict, which costs a stream nothing to build. The OpenAPI document
is generated from both.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Protocol, Self, runtime_checkable

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from handrail.core.errors import InputError, suggest
from handrail.core.identity import Identity
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import brief, check_unicode, first_problem
from handrail.protocols.hints import field_hint

# Gives the server-sent events for what one token adds. With a request's last token comes its whole output.
StreamEncoder = Callable[[RequestOutput, RequestOutput | None], bytes]
# Fields that we know of and do not implement: the values that ask for nothing, and what to do instead.
Unsupported = Mapping[str, tuple[tuple[object, ...], str]]

MAX_SALT_LENGTH = 1024

_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode_json(value: Any) -> bytes:
    """ASCII only: huggingface_hub splits a stream at U+2028 and U+0085."""
    try:
        return _JSON_ENCODER.encode(value).encode()
    except ValueError:  # a logprob of minus infinity, which JSON cannot hold
        return _JSON_ENCODER.encode(json.loads(json.dumps(value), parse_constant=lambda _: None)).encode()


def encode_event(value: Any) -> bytes:
    return b"data: %s\n\n" % encode_json(value)


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """A failure in no protocol's shape."""

    status: int
    error_type: str  # TGI's, by which its clients pick an exception
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    message: str = ""
    param: str | None = None


class ErrorFormat(ABC):
    """How a protocol words a failure."""

    response_model: ClassVar[Any]
    statuses: ClassVar[Mapping[int, int]] = {}  # those that differ from the server's own
    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)  # where its clients look for the request's id

    @abstractmethod
    def to_response(self, error: ErrorInfo) -> Any: ...

    def to_event(self, error: ErrorInfo) -> bytes:
        """The end of a stream that has begun."""
        return encode_event(self.to_response(error))


def expect(kind: Any, description: str) -> BeforeValidator:
    """Refuse other types, in words that say what belongs here."""

    def check(value: object) -> object:
        if not isinstance(value, kind):
            raise ValueError(f"should be {description}")
        return value

    return BeforeValidator(check)


def json_type(value: object) -> str | None:
    """Tags are in angle brackets, by which `input_error` tells them from fields."""
    if isinstance(value, str):
        return "<string>"
    if isinstance(value, list | tuple):
        return "<array>"
    return "<object>" if isinstance(value, Mapping) else None


def one_of(description: str, tag_of: Callable[[Any], str | None] = json_type) -> Discriminator:
    """Picks a union's member before validating it, so that an error is about the member that the caller meant."""
    return Discriminator(tag_of, custom_error_type="one_of", custom_error_message=f"should be {description}")


def type_tag(default: str | None = None) -> Discriminator:
    """Picks a union's member by the object's `type`, which `of_type` has checked."""
    return Discriminator(lambda value: f"<{value.get('type') or default}>")


def of_type(*kinds: str | None, advice: str) -> BeforeValidator:
    """Refuse an object of any other `type`. None stands for one that leaves it out."""

    def check(value: object) -> object:
        if not isinstance(value, Mapping):
            raise ValueError("should be an object")
        if (kind := value.get("type")) not in kinds:
            raise InputError("type", "is missing." if kind is None else f"{brief(kind)} is not supported. {advice}")
        return value

    return BeforeValidator(check)


def parse_text(value: object, field: str = "") -> str:
    if not isinstance(value, str):
        raise InputError(field, f"should be a string; got {brief(value)}.")
    try:
        return check_unicode(value)
    except ValueError as error:
        raise InputError(field, f"{error}.") from None


String = Annotated[str, BeforeValidator(lambda value: parse_text(value))]
AdapterId = Annotated[
    String | None, AfterValidator(lambda name: name or None), Field(description="The name of the adapter that answers.")
]


EndUser = Annotated[Any, Field(description="Names the end user. Different users share no prompts in the prefix cache.")]


def end_user(*names: object) -> str:
    """Return one short name for all the ways in which a request names its end user, or "" if it names none."""
    given = [name for name in names if name not in (None, "")]
    return hashlib.sha256(ascii(given).encode()).hexdigest() if given else ""


def unknown_field(name: object, problem: str) -> InputError:
    """The name is the caller's own, so it may be of any length, and may not be valid Unicode."""
    return InputError(str(name)[:60].encode(errors="backslashreplace").decode() or '""', problem)


def input_error(error: ValidationError, root: str = "") -> InputError:
    """The first problem, under a path such as `messages[0].role`.

    A validator's ValueError gets the value added. Its InputError is worded in full, and names a field within the value.
    """
    first = error.errors()[0]
    steps = [root, *(step for step in first["loc"] if not str(step).startswith("<"))]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        steps.append(cause.field)
        problem = cause.problem
    else:
        problem = first_problem(error)[1]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps if step != "")
    # A parameter goes by its own name, since it may have been sent beside `inputs`.
    return InputError(path.replace(".parameters.", ".").removeprefix(".") or "payload", problem)


class RequestModel(BaseModel):
    """An object in a request. Null means absent."""

    model_config = ConfigDict(frozen=True, json_schema_extra=lambda schema, model: model.extend_schema(schema))

    expected: ClassVar[str] = "an object"  # completes "should be"
    example: ClassVar[Json | None] = None

    @classmethod
    def parse(cls, value: object, settings: Settings) -> Self:
        try:
            return cls.model_validate(value, context=settings)
        except ValidationError as error:
            raise input_error(error) from None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        """Bring other clients' spellings into the form that the fields declare. `given` is a copy, without nulls."""
        return given

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        """Add to the generated JSON Schema what the fields do not show."""
        if cls.example:
            schema["examples"] = [cls.example]

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: object, info: ValidationInfo) -> Json:
        if not isinstance(value, Mapping):
            raise ValueError(f"should be {cls.expected}")
        settings: Any = info.context
        given = cls.normalize({name: item for name, item in value.items() if item is not None}, settings)
        # A missing field fails its own check, which says more than pydantic's "Field required".
        return {name: None for name, declared in cls.model_fields.items() if declared.is_required()} | given


class StrictModel(RequestModel):
    """An object in which each name is honoured, or refused by name."""

    unsupported: ClassVar[Unsupported] = {}
    member: ClassVar[str] = "a field of this object"  # completes "is not"

    @classmethod
    def known_names(cls) -> frozenset[str]:
        return frozenset(cls.model_fields)

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        known = cls.known_names()
        for name, value in given.items():
            if name not in known:
                cls._check_neutral(name, value)
        return given

    @classmethod
    def _check_neutral(cls, name: str, value: object) -> None:
        if name not in cls.unsupported:
            raise unknown_field(name, f"is not {cls.member}.{cls._hint(name)}")
        neutral, advice = cls.unsupported[name]
        if _from_string(value) not in neutral:
            raise InputError(name, f"{brief(value)} is not supported. {advice or 'Remove it.'}")

    @classmethod
    def _hint(cls, name: object) -> str:
        return suggest(str(name), cls.known_names()) or " Remove it."


class SamplingModel(StrictModel):
    """An object with sampling params among its fields."""

    sampling_names: ClassVar[Mapping[str, str]]  # by the caller's name, that in SamplingParams
    allows_no_tokens: ClassVar[bool] = False  # a limit of 0 has the prompt read, to score it or to cache it

    params: SkipJsonSchema[SamplingParams]  # gathered by `normalize`
    cache_salt: Annotated[String, Field(min_length=1, max_length=MAX_SALT_LENGTH)] | None = Field(
        None, description="Only requests with the same salt share the prefix cache."
    )
    adapter_id: AdapterId = None

    @classmethod
    def known_names(cls) -> frozenset[str]:
        return frozenset({*cls.sampling_names, *cls.model_fields} - {"params"})

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return super().normalize(given, settings) | {"params": cls._sampling_params(given)}

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        super().extend_schema(schema)
        declared = SamplingParams.model_json_schema()["properties"]
        for alias, name in cls.sampling_names.items():
            # The defaults that count are the settings' and the model's.
            own = {key: value for key, value in declared[name].items() if key not in ("title", "default")}
            if name == "max_new_tokens" and cls.allows_no_tokens:
                own = {"type": "integer", "minimum": 0, "description": "Most tokens to generate, or 0 for none."}
            others = ("string", "null") if name == "stop" else ("null",)
            schema["properties"][alias] = {"anyOf": [own, *({"type": other} for other in others)]}

    @classmethod
    def _hint(cls, name: object) -> str:
        return field_hint(name, cls.known_names())

    @classmethod
    def _sampling_params(cls, given: Json) -> SamplingParams:
        values: Json = {}
        aliases: dict[str, str] = {}
        for alias, name in cls.sampling_names.items():
            if alias not in given:
                continue
            if values.get(name, []) == []:  # clients send an empty `stop` beside `stop_sequences`
                values[name], aliases[name] = given[alias], alias
            elif given[alias] not in ([], values[name]):
                raise InputError(alias, f"means the same as {aliases[name]}, but has another value. Send one of them.")
        if cls.allows_no_tokens and (most := values.get("max_new_tokens")) in (0, "0") and most is not False:
            return SamplingParams.parse(values | {"max_new_tokens": None}, aliases).replace(max_new_tokens=0)
        return SamplingParams.parse(values, aliases)


def _from_string(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return {"true": True, "false": False}.get(value.lower(), value)


@runtime_checkable
class KeepsAlive(Protocol):
    """A stream encoder whose clients time events and ignore comments."""

    def keep_alive(self) -> bytes:
        """Return the events to send while the model is silent."""


class PreparedPrompt(Protocol):
    """What a stream may know of a prepared request before its first token."""

    @property
    def identity(self) -> Identity: ...

    @property
    def prompt_token_ids(self) -> tuple[int, ...]: ...

    @property
    def echo(self) -> str: ...


class GenerationRequest(RequestModel):
    """The body of a route that generates. A subclass and a line in the table of routes make a new protocol."""

    errors: ClassVar[ErrorFormat]
    response_model: ClassVar[Any] = None
    event_model: ClassVar[Any] = None

    @abstractmethod
    def to_requests(self, settings: Settings) -> list[Request]:
        """Their `stream` decides which of the next two is used."""

    @abstractmethod
    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any: ...

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        """If it is also an `ErrorFormat`, it words what fails from then on."""
        raise NotImplementedError
