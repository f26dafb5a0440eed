"""The reply of `/v1/responses`, and the events that stream it."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, Token
from handrail.protocols.base import ErrorInfo
from handrail.protocols.content_blocks import ContentBlock, ContentBlockStream, to_content_blocks
from handrail.protocols.messages import parse_arguments
from handrail.protocols.openai.base import OpenAIErrorFormat, TokenLogprob, token_logprobs
from handrail.protocols.openai.responses_tools import CallType, OfferedTool

ItemStatus = Literal["in_progress", "completed", "incomplete"]

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# Maps an item's type to the prefix in the names of the events that stream its text.
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Json]]
    logprobs: NotRequired[list[TokenLogprob]]


class OutputItem(TypedDict):
    type: Literal["reasoning", "message"] | CallType
    id: str
    status: ItemStatus
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[OutputPart]]  # only in a message or a thought
    summary: NotRequired[list[Json]]  # always empty
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str | Json]  # JSON text for a function, and an object for a tool search
    execution: NotRequired[Literal["client"]]  # only in a tool search
    input: NotRequired[str]  # only in a call of a custom tool


class ResponsesUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponsesResponse(TypedDict):
    """The response of `/v1/responses`. Besides these keys, it repeats the request's options."""

    object: Literal["response"]
    id: str
    created_at: int
    completed_at: int | None
    model: str
    status: ItemStatus | Literal["failed"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: ResponsesUsage | None


class ResponsesEvent(TypedDict):
    """An event of a stream. Its `type` is also the event's name, and decides which other keys it has."""

    type: str
    sequence_number: int
    response: NotRequired[ResponsesResponse]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputPart]
    delta: NotRequired[str]


class ResponseWriter:
    """A builder of one response and its output items, for a whole reply or for a stream."""

    def __init__(self, model: str, options: Any, tools: Iterable[OfferedTool], scored: bool) -> None:
        self._tools: Mapping[str, OfferedTool] = {tool.function.name: tool for tool in tools}
        self._scored = scored
        self._key = secrets.token_hex(12)
        self.begun: ResponsesResponse = {
            "object": "response",
            "id": f"resp_{self._key}",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self.begun.update(options)

    def whole(self, output: RequestOutput) -> ResponsesResponse:
        """Return the response for a reply that was not streamed."""
        items = [self.item(index, block, "completed") for index, block in enumerate(to_content_blocks(output))]
        if items and output.finish_reason == "length":
            items[-1]["status"] = "incomplete"
        return self.finished(items, output)

    def finished(self, items: list[OutputItem], output: RequestOutput) -> ResponsesResponse:
        """Return the final response, with these items and with the usage and status of `output`."""
        usage: ResponsesUsage = {
            "input_tokens": output.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(output.tokens),
            "output_tokens_details": {"reasoning_tokens": output.num_reasoning_tokens},
            "total_tokens": output.num_prompt_tokens + len(output.tokens),
        }
        response: ResponsesResponse = {**self.begun, "output": items, "usage": usage}
        if output.finish_reason == "length" and output.tokens:  # a prewarm asks for no tokens, so it is complete
            return {**response, "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**response, "status": "completed", "completed_at": int(time.time())}

    def item(self, index: int, block: ContentBlock, status: ItemStatus) -> OutputItem:
        """Convert a content block into the output item at position `index`."""

        def head(kind: Any) -> OutputItem:
            return {"type": kind, "id": f"{_ID_PREFIXES[kind]}_{self._key}{index:02x}", "status": status}

        if block.kind == "reasoning":
            return {**head("reasoning"), "summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        if block.kind == "text":
            logprobs = self.logprobs(block.tokens)
            part: OutputPart = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
            return {**head("message"), "role": "assistant", "content": [part]}
        tool = self._tools[block.name]
        item: OutputItem = {**head(tool.call_type), "call_id": block.call_id}
        if tool.call_type == "tool_search_call":
            return {**item, "execution": "client", "arguments": parse_arguments(block.text)}
        if tool.call_type == "custom_tool_call":
            item["input"] = _custom_input(block.text)
        else:
            item["arguments"] = block.text
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        return item

    def logprobs(self, tokens: Sequence[Token]) -> list[TokenLogprob]:
        return token_logprobs(tokens) if self._scored else []


def _custom_input(arguments: str) -> str:
    """Return a custom tool's text from a call's arguments, or the raw arguments if they have no string `input`."""
    text = parse_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments


class ResponseStream(ContentBlockStream, OpenAIErrorFormat):
    """The stream encoder for `/v1/responses`.

    It also formats errors, because every event needs a sequence number and the last event must hold the response.
    """

    def __init__(self, writer: ResponseWriter) -> None:
        super().__init__()
        self._writer = writer
        self._items: list[OutputItem] = []
        self._numbers = itertools.count()

    def to_event(self, error: ErrorInfo) -> bytes:
        """Return the two events that report a failure.

        OpenAI's SDK raises at an event with the key `error`, while Codex waits for `response.failed`.
        """
        cause = self.to_response(error)["error"]
        failure = {"code": "server_error", "message": error.message}
        response = {**self._writer.begun, "status": "failed", "error": failure}
        events: list[Json] = [
            {**cause, "type": "error", "error": cause},
            {"type": "response.failed", "response": response},
        ]
        # Encoding an empty output sends the opening events, if no token has sent them yet.
        return self(RequestOutput(), None) + self._encode(events)

    def _encode(self, events: Iterable[Json]) -> bytes:
        return super()._encode({**event, "sequence_number": next(self._numbers)} for event in events)

    def _start(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._writer.begun}
        yield self._heartbeat()

    def _heartbeat(self) -> Json:
        return {"type": "response.in_progress", "response": self._writer.begun}

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        index = len(self._items)
        self._items.append(item := self._writer.item(index, block, "in_progress"))
        empty = {**item, "content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        for part in item.get("content", ()):
            yield self._within("response.content_part.added", part=part)

    def _delta(self, piece: ContentBlock) -> Iterator[Json]:
        kind = self._items[-1]["type"]
        scores = {"logprobs": self._writer.logprobs(piece.tokens)} if kind == "message" else {}
        if kind not in ("custom_tool_call", "tool_search_call"):  # these two need parsing, so `_close` sends them
            yield self._within(f"{_TEXT_EVENTS[kind]}.delta", delta=piece.text, **scores)

    def _close(self, block: ContentBlock, cut: bool) -> Iterator[Json]:
        index = len(self._items) - 1
        item = self._items[index] = self._writer.item(index, block, "incomplete" if cut else "completed")
        events = _TEXT_EVENTS.get(item["type"])
        if "content" in item:
            [part] = item["content"]
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._within(f"{events}.done", text=part["text"], **scores)
            yield self._within("response.content_part.done", part=part)
        elif "input" in item:
            yield self._within(f"{events}.delta", delta=item["input"])
            yield self._within(f"{events}.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._within(f"{events}.done", name=item["name"], arguments=item["arguments"])
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _finish(self, whole: RequestOutput) -> Iterator[Json]:
        response = self._writer.finished(self._items, whole)
        yield {"type": f"response.{response['status']}", "response": response}

    def _within(self, kind: str, **fields: Any) -> Json:
        """Return an event about the content of the latest item, with the keys that locate that item."""
        item = self._items[-1]
        place = {"content_index": 0} if "content" in item else {}
        return {"type": kind, "item_id": item["id"], "output_index": len(self._items) - 1, **place, **fields}
