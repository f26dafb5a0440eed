"""TGI's responses, stream events and errors."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NotRequired

from typing_extensions import TypedDict

from handrail.core.json_values import Json
from handrail.core.output import FinishReason, RequestOutput, Token
from handrail.protocols.base import (
    ErrorFormat,
    ErrorInfo,
    encode_event,
)


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class GeneratedToken(PrefillToken):
    special: bool


class FinishDetails(TypedDict):
    finish_reason: FinishReason | None
    generated_tokens: int
    seed: int | None


class Details(FinishDetails):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[list[list[GeneratedToken]]]
    best_of_sequences: NotRequired[list[Json]]  # the details and `generated_text` of each runner-up
    cached_tokens: NotRequired[int]  # only in the handler's replies


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(FinishDetails):
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: GeneratedToken
    top_tokens: NotRequired[list[GeneratedToken]]
    generated_text: str | None
    details: StreamDetails | None


class SimpleToken(TypedDict):
    """A token of a prompt. `start` and `stop` are its offsets in the text, in bytes."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(TypedDict):
    tokenize_response: list[SimpleToken]
    templated_text: str
    input_length: int
    placeholder: NotRequired[str]  # marks hidden text in `templated_text`, in which case no tokens are listed


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    max_client_batch_size: int
    validation_workers: int
    router: str
    version: str
    sha: None
    docker_label: None
    plan: Json
    has_chat_template: bool


class TgiError(TypedDict):
    error: str
    error_type: str


class TgiErrorFormat(ErrorFormat):
    response_model = TgiError
    statuses: ClassVar[Mapping[int, int]] = {404: 422}  # an unknown adapter is a bad parameter here

    def to_response(self, error: ErrorInfo) -> TgiError:
        return {"error": error.message, "error_type": error.error_type}


ERRORS = TgiErrorFormat()


class TokenStream:
    """A stream encoder that sends an event for each token. The last event also has the whole text.

    A token's `text` is what the token adds to the reply, so in any client the texts join up to `final_text(whole)`.
    """

    def __init__(self, details: bool, final_text: Callable[[RequestOutput], str]) -> None:
        self._details = details
        self._final_text = final_text
        self._num_events = 0
        self._num_characters = 0
        self._token = Token(0)  # the latest token, which is repeated for text that a hook adds between tokens

    def __call__(self, output: RequestOutput, whole: RequestOutput | None) -> bytes:
        if not (output.tokens or output.text or (whole and whole.tokens)):
            return b""
        self._token = output.tokens[-1] if output.tokens else self._token
        if whole is None:
            return encode_event(self._event(self._token, output.text))
        text = self._final_text(whole)
        event = self._event(self._token, text[self._num_characters :])
        event["generated_text"] = whole.echo + text
        if self._details:
            event["details"] = {
                "finish_reason": whole.finish_reason,
                "generated_tokens": len(whole.tokens),
                "seed": whole.seed,
                "input_length": whole.num_prompt_tokens,
            }
        return encode_event(event)

    def _event(self, token: Token, text: str) -> StreamResponse:
        self._num_events += 1
        self._num_characters += len(text)
        # Clients skip special tokens, so an end token that releases held text must not be marked as special.
        shown: GeneratedToken = {**_token(token), "text": text, "special": token.special and not text}
        event: StreamResponse = {"index": self._num_events, "token": shown, "generated_text": None, "details": None}
        if token.top:
            event["top_tokens"] = [_token(other) for other in token.top]
        return event


def to_details(output: RequestOutput) -> Details:
    details: Details = {
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.tokens),
        "seed": output.seed,
        "prefill": [{"id": token.id, "text": token.text, "logprob": token.logprob} for token in output.prefill],
        "tokens": [_token(token) for token in output.tokens],
    }
    if any(token.top for token in output.tokens):
        details["top_tokens"] = [[_token(other) for other in token.top] for token in output.tokens]
    if others := output.runners_up:
        details["best_of_sequences"] = [{"generated_text": other.text, **to_details(other)} for other in others]
    return details


def _token(token: Token) -> GeneratedToken:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
