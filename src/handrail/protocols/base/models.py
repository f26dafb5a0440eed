"""The pydantic base classes of the objects in a request."""

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols.base.fields import AdapterId, CacheSalt, input_error, unknown_field
from handrail.protocols.hints import field_hint

# Maps each known but unimplemented field to its neutral values, which are accepted, and to advice for any other value.
Unsupported = Mapping[str, tuple[tuple[object, ...], str]]


class RequestModel(BaseModel):
    """The base class of every JSON object in a request. A field that is null counts as absent."""

    model_config = ConfigDict(frozen=True, json_schema_extra=lambda schema, model: model.extend_schema(schema))

    expected: ClassVar[str] = "an object"  # ends the error message "should be ..."
    example: ClassVar[Json | None] = None

    @classmethod
    def parse(cls, value: object, settings: Settings) -> Self:
        """Validate a caller's JSON, and raise an InputError for the first problem."""
        try:
            return cls.model_validate(value, context=settings)
        except ValidationError as error:
            raise input_error(error) from None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        """Return the object in the form that the fields declare, whichever client's spelling it came in.

        `given` is a copy without nulls, so an override may change it in place.
        """
        return given

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        """Add to the generated JSON Schema, in place, whatever the declared fields do not show."""
        if cls.example:
            schema["examples"] = [cls.example]

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: object, info: ValidationInfo) -> Json:
        if not isinstance(value, Mapping):
            raise ValueError(f"should be {cls.expected}")
        settings: Any = info.context
        given = cls.normalize({name: item for name, item in value.items() if item is not None}, settings)
        # A missing field is set to None so that it fails its own check, which says more than "Field required".
        return dict.fromkeys(cls._required_names()) | given

    @classmethod
    @cache
    def _required_names(cls) -> tuple[str, ...]:
        return tuple(name for name, declared in cls.model_fields.items() if declared.is_required())


class StrictModel(RequestModel):
    """A request object that refuses, by name, any field that it does not implement."""

    unsupported: ClassVar[Unsupported] = {}
    member: ClassVar[str] = "a field of this object"  # ends the error message "NAME is not ..."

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
        """Refuse an undeclared field, unless `unsupported` lists it and its value asks for nothing."""
        if name not in cls.unsupported:
            raise unknown_field(name, f"is not {cls.member}.{cls._hint(name)}")
        neutral, advice = cls.unsupported[name]
        if _from_string(value) not in neutral:
            raise InputError(name, f"{brief(value)} is not supported. {advice or 'Remove it.'}")

    @classmethod
    def _hint(cls, name: object) -> str:
        """Return the sentence of advice that follows the refusal of an unknown field."""
        return suggest(str(name), cls.known_names()) or " Remove it."


class SamplingModel(StrictModel):
    """A request object whose fields include sampling params, which are gathered into `params`."""

    sampling_names: ClassVar[Mapping[str, str]]  # maps a caller's name for a param to the field of SamplingParams
    allows_no_tokens: ClassVar[bool] = False  # whether a token limit of 0 may ask to only score or cache the prompt

    params: SkipJsonSchema[SamplingParams]  # gathered by `normalize`
    cache_salt: CacheSalt | None = Field(None, description="Only requests with the same salt share the prefix cache.")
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
            # The schema shows no default, because the real defaults come from the settings and the model.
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
    """Return the number or boolean that a string spells. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return {"true": True, "false": False}.get(value.lower(), value)
