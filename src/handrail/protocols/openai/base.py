"""The parts that OpenAI's APIs share: errors, common request fields, the format of logprobs and a model's card."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import Token
from handrail.core.prompt import Prompt
from handrail.core.request import Grammar, Request
from handrail.core.sampling import MAX_TOP_TOKENS, SamplingParams
from handrail.core.validation import Integer
from handrail.protocols.api import APIRequest
from handrail.protocols.base import ErrorFormat, ErrorInfo, StrictModel

MAX_TEMPERATURE = 2
DONE = b"data: [DONE]\n\n"

TopCount = Annotated[Integer, Field(ge=0, le=MAX_TOP_TOKENS)]


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ErrorObject(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: ErrorObject
    error_type: str  # huggingface_hub's client picks its exception by this


class OpenAIErrorFormat(ErrorFormat):
    response_model = OpenAIError
    statuses: ClassVar[Mapping[int, int]] = {422: 400, 424: 500}

    def to_response(self, error: ErrorInfo) -> OpenAIError:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
        return {
            "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code},
            "error_type": error.error_type,
        }

    def to_event(self, error: ErrorInfo) -> bytes:
        return super().to_event(error) + DONE


ERRORS = OpenAIErrorFormat()


class PromptCacheOptions(StrictModel):
    """OpenAI's options for prompt caching, of which only `prewarm` has an effect.

    The prefix cache needs no breakpoints, and keeps a prompt for as long as it has room.
    """

    prewarm: bool = Field(False, description="Put the prompt in the prefix cache, and generate nothing.")
    mode: Any = None
    ttl: Any = None
    comparison_response_id: Any = None


class OpenAIRequest(APIRequest):
    """The base class of the request bodies of OpenAI's APIs."""

    errors = ERRORS

    prompt_cache_options: PromptCacheOptions | None = None

    # These hints cannot change a reply, so they are accepted and ignored.
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        super().extend_schema(schema)
        schema["properties"]["temperature"]["maximum"] = MAX_TEMPERATURE

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if (temperature := self.params.temperature) > MAX_TEMPERATURE:
            raise InputError("temperature", f"should be from 0 to {MAX_TEMPERATURE}; got {temperature}.")
        return self

    def _request(self, prompt: Prompt, params: SamplingParams, grammar: Grammar | None, **options: Any) -> Request:
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            params = params.replace(max_new_tokens=0)
        return super()._request(prompt, params, grammar, **options)


def token_logprobs(tokens: Sequence[Token]) -> list[TokenLogprob]:
    def scored(token: Token) -> TopLogprob:
        return {"token": token_name(token), "logprob": token.logprob, "bytes": list(token.utf8)}

    return [{**scored(token), "top_logprobs": list(map(scored, token.top))} for token in tokens if not token.special]


def token_name(token: Token) -> str:
    """Return a token's text, or its bytes as escapes if they are only part of a character.

    Decoding such tokens would give U+FFFD for all of them, and callers could not tell them apart.
    """
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
