"""Anthropic's reply, the events that stream it, and its errors."""

import base64
import secrets
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, NotRequired

from typing_extensions import TypedDict

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.protocols.base import ErrorFormat, ErrorInfo
from handrail.protocols.content_blocks import ContentBlock, ContentBlockStream, encode_named_event, to_content_blocks
from handrail.protocols.messages import parse_arguments

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]

# Clients send a thought back only if it has a signature. Handrail's signature proves nothing. It is this prefix,
# followed by the encoded thought if the reply omits the thought's text.
_SIGNATURE = base64.b64encode(b"handrail:").decode()
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


ResponseBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessagesUsage(TypedDict):
    """The token counts of a request. The prompt's length is the sum of the three counts of input tokens."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class MessagesResponse(TypedDict):
    type: Literal["message"]
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ResponseBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessagesUsage


class MessagesEvent(TypedDict):
    """An event of a stream. Its `type` is also the event's name, and decides which other keys it has."""

    type: str
    message: NotRequired[MessagesResponse]
    index: NotRequired[int]
    content_block: NotRequired[ResponseBlock]
    delta: NotRequired[Json]
    usage: NotRequired[MessagesUsage]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class AnthropicErrorFormat(ErrorFormat):
    response_model = AnthropicError
    statuses: ClassVar[Mapping[int, int]] = {422: 400, 424: 500}
    id_headers = ("x-request-id", "request-id")

    def to_response(self, error: ErrorInfo) -> AnthropicError:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        # Anthropic's errors have no code, so an agent looks for these words to know that it must shorten its history.
        lead = "prompt is too long. " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": lead + error.message}}

    def to_event(self, error: ErrorInfo) -> bytes:
        return encode_named_event(dict(self.to_response(error)))


ERRORS = AnthropicErrorFormat()


def thought_in(signature: str) -> str:
    """Return the thought that one of Handrail's signatures carries, or "" for another server's signature.

    A damaged signature of Handrail's raises ValueError.
    """
    return base64.b64decode(signature.removeprefix(_SIGNATURE)).decode() if signature.startswith(_SIGNATURE) else ""


def to_response(output: RequestOutput, model: str, omit_thinking: bool) -> MessagesResponse:
    return {
        "type": "message",
        "id": f"msg_{secrets.token_hex(12)}",
        "role": "assistant",
        "model": model,
        "content": [_response_block(block, omit_thinking) for block in to_content_blocks(output)],
        "stop_reason": _stop_reason(output),
        "stop_sequence": output.stop_string or None,
        "usage": _usage(output),
    }


def _response_block(block: ContentBlock, omit_thinking: bool) -> ResponseBlock:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_arguments(block.text)}
    shown = "" if omit_thinking else block.text
    return {"type": "thinking", "thinking": shown, "signature": _signature(block.text, omit_thinking)}


def _signature(thought: str, omitted: bool) -> str:
    return _SIGNATURE + base64.b64encode(thought.encode()).decode() if omitted else _SIGNATURE


def _stop_reason(output: RequestOutput) -> StopReason | None:
    if not output.finished:
        return None
    if output.finish_reason == "length":
        return "max_tokens"
    if output.tool_calls:
        return "tool_use"
    return "stop_sequence" if output.finish_reason == "stop_sequence" else "end_turn"


def _usage(output: RequestOutput) -> MessagesUsage:
    return {
        "input_tokens": output.num_prompt_tokens - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.tokens),
        "output_tokens_details": {"thinking_tokens": output.num_reasoning_tokens},
    }


class MessageStream(ContentBlockStream):
    """The stream encoder for `/v1/messages`.

    The first event counts the whole prompt as input. The event `message_delta` later says how much of it was cached.
    """

    def __init__(self, model: str, num_prompt_tokens: int, omit_thinking: bool) -> None:
        super().__init__()
        self._begun = to_response(RequestOutput(num_prompt_tokens=num_prompt_tokens), model, omit_thinking)
        self._omit_thinking = omit_thinking

    def _start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._begun}

    def _heartbeat(self) -> Json:
        return {"type": "ping"}

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        unsigned = {"signature": ""} if block.kind == "reasoning" else {}
        yield self._block_event("content_block_start", content_block={**_response_block(block, False), **unsigned})

    def _delta(self, piece: ContentBlock) -> Iterator[Json]:
        kind, key = _DELTAS[piece.kind]
        if not (piece.kind == "reasoning" and self._omit_thinking):
            yield self._block_event("content_block_delta", delta={"type": kind, key: piece.text})

    def _close(self, block: ContentBlock, cut: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = _signature(block.text, self._omit_thinking)
            yield self._block_event("content_block_delta", delta={"type": "signature_delta", "signature": signature})
        yield self._block_event("content_block_stop")

    def _finish(self, whole: RequestOutput) -> Iterator[Json]:
        ending = {"stop_reason": _stop_reason(whole), "stop_sequence": whole.stop_string or None}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(whole)}
        yield {"type": "message_stop"}

    def _block_event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "index": len(self._blocks) - 1, **fields}
