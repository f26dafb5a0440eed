"""The body of a request that rates or corrects an earlier reply."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import Integer
from handrail.protocols.base import StrictModel, String
from handrail.protocols.messages import parse_messages

_BODY_ID = re.compile(r"(chatcmpl-|cmpl-|resp_|msg_)[0-9a-f]{24}")


def _request_id(id: str) -> str:
    if not 1 <= len(id) <= 128 or _BODY_ID.fullmatch(id):
        raise ValueError("should be the reply's header x-request-id, which is not the id in its body")
    return id


def is_turn(correction: object) -> bool:
    """Return whether a correction is an assistant's message, and not the JSON that the model should have written."""
    if not isinstance(correction, dict) or correction.get("role") != "assistant":
        return False
    return "content" in correction or "tool_calls" in correction


def _correction(value: Any) -> Any:
    if is_turn(value):
        [message] = parse_messages([value], "")
        if "images" in message:
            raise InputError("", "has an image, which no reply can. Remove it.")
        return message
    if isinstance(value, str) and not value.strip():
        raise InputError("", 'is empty. Send the reply that was right, or only the rating "bad".')
    return value


class Feedback(StrictModel):
    """A rating of an earlier reply, the reply that it should have been, or both."""

    member = "a field of feedback"
    example: ClassVar[Json] = {"id": "5f0c6d1e9a7b4c32", "correction": "billing"}

    id: Annotated[String, AfterValidator(_request_id)] = Field(description="The reply's header `x-request-id`.")
    index: Integer = Field(0, ge=0, description="Which of the request's replies is meant, if it got several.")
    rating: Literal["good", "bad"] | None = None
    correction: Annotated[Any, AfterValidator(_correction)] = Field(
        None, description="The right reply: its text, its JSON, or an assistant's message with `tool_calls`."
    )

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.rating is None and self.correction is None:
            raise InputError("rating", 'is missing. Send the rating "good" or "bad", or a correction.')
        return self
