from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from handrail.core.settings.generation import GenerationSettings
from handrail.core.settings.group import Group
from handrail.core.validation import Number, brief, first_problem

ReplyKey = Literal["generated_text", "finish_reason", "generated_tokens", "input_length", "output_length"]
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_NUMBERS = tuple(name for name in GenerationSettings.model_fields if name not in ("do_sample", "stop"))


class HandlerSettings(Group):
    """Handler"""

    extend_host: bool = Field(False, description="Add Handrail's routes to the host's app that loads `handler.py`.")
    reply_format: Literal["objects", "string"] = Field(
        "objects", description="`string`: the text alone, or a list of texts for a list of prompts."
    )
    reply_keys: Annotated[tuple[ReplyKey, ...], _Listed] = Field(
        (), description="The only keys of a reply's object, apart from `details`. Unset: all."
    )
    strip_reply: bool = Field(True, description="Drop the whitespace around the handler's `generated_text`.")
    error_format: Literal["raise", "error", "error_and_text", "text"] = Field(
        "raise", description="Return errors as replies: under `error`, also with an empty text, or as the text."
    )
    ignore_unknown_parameters: bool = Field(
        False, description="The handler passes over parameters that it does not know or support."
    )
    clamp: dict[str, tuple[Number, Number]] = Field(
        {}, description='Moves a parameter into a range, as in `{"max_new_tokens": [1, 1024]}`.'
    )

    def clamped(self, name: str, value: Any) -> Any:
        """What is no number comes back as it is, for validation to refuse."""
        if name not in self.clamp or isinstance(value, bool):
            return value
        low, high = self.clamp[name]
        try:
            number = float(value) if isinstance(value, str) else value
            return low if number < low else high if number > high else value
        except (TypeError, ValueError):
            return value

    @field_validator("reply_keys")
    @classmethod
    def _keeps_the_text(cls, keys: tuple[ReplyKey, ...]) -> tuple[ReplyKey, ...]:
        if keys and "generated_text" not in keys:
            raise ValueError("should include generated_text")
        return keys

    @field_validator("clamp")
    @classmethod
    def _ranges_of_valid_values(cls, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        return {name: _range(name, *ends) for name, ends in ranges.items()}


def _range(name: str, low: float, high: float) -> tuple[float, float]:
    """The ends in the parameter's own type, so that a clamped count is an integer."""
    if name not in _NUMBERS:
        raise ValueError(f"names {brief(name)}, which is none of {', '.join(_NUMBERS)}")
    if low > high:
        raise ValueError(f"should give the lowest {name} first")
    try:
        ends = [getattr(GenerationSettings.model_validate({name: end}), name) for end in (low, high)]
    except ValidationError as error:
        raise ValueError(f"has a range for {name}, which {first_problem(error)[1].partition(';')[0]}") from None
    return ends[0], ends[1]
