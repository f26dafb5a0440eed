"""Reads the events of a streamed chat or text completion into a reply, with the time at which each piece came."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from handrail.client.connection import BAD_RESPONSE, RequestError
from handrail.core.json_values import Json

_DONE = b"[DONE]"


@dataclass(slots=True)
class Reply:
    """What has arrived of a reply. If the request failed, `error` says why."""

    pieces: list[str] = field(default_factory=list)  # the text, without a thought that the server has set apart
    calls: dict[int, list[str]] = field(default_factory=dict)  # each call's name, and then the pieces of its arguments
    times: list[float] = field(default_factory=list)  # when each event with text, a thought or a call arrived
    ended: float = 0.0  # when the stream ended or failed. All times are of `perf_counter`.
    finish_reason: str | None = None
    fingerprint: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    error: RequestError | None = None

    @property
    def tokens(self) -> int:
        """The server's count of the reply's tokens, or else the number of its events."""
        return len(self.times) if self.completion_tokens is None else self.completion_tokens


def read_stream(pieces: Iterable[bytes], reply: Reply, error_message: Callable[[object], str]) -> None:
    """Fill in `reply` from a response's bytes. Raise RequestError if the stream reports an error or stops early."""
    events = 0
    for events, data in enumerate(_events(pieces), 1):  # noqa: B007
        if data == _DONE:
            return
        now = time.perf_counter()
        try:
            chunk = json.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise RequestError("error in the stream", error_message(chunk))
            if _add(chunk, reply):
                reply.times.append(now)
        except (ValueError, RecursionError, AttributeError, TypeError):
            raise RequestError(BAD_RESPONSE, "An event is not a chunk of OpenAI's protocol.") from None
    if reply.finish_reason is None:
        raise RequestError(BAD_RESPONSE, "The stream stopped early." if events else "It is not a stream of events.")


def _events(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the data of each server-sent event, as soon as the empty line that ends it has come."""
    pending, data = bytearray(), list[bytes]()
    for piece in chain(pieces, [b"\n\n"]):
        pending += piece
        if b"\n" not in piece:
            continue
        *lines, pending = pending.split(b"\n")
        for line in map(bytes, lines):
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif not line.strip():
                if event := b"\n".join(data):
                    yield event
                data = []


def _add(chunk: Json, reply: Reply) -> bool:
    """Add a chunk to the reply, and return whether it held any of the model's output."""
    reply.fingerprint = _typed(chunk.get("system_fingerprint"), str) or reply.fingerprint
    if usage := chunk.get("usage"):
        reply.prompt_tokens = _typed(usage.get("prompt_tokens"), int)
        reply.completion_tokens = _typed(usage.get("completion_tokens"), int)
        reply.cached_tokens = _typed((usage.get("prompt_tokens_details") or {}).get("cached_tokens"), int)
    has_output = False
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        reply.finish_reason = _typed(choice.get("finish_reason"), str) or reply.finish_reason
        if text := _typed(delta.get("content") or choice.get("text"), str):
            reply.pieces.append(text)
        for place, call in enumerate(calls := delta.get("tool_calls") or ()):
            function = call.get("function") or {}
            parts = reply.calls.setdefault(call.get("index", place), [""])
            parts[0] = _typed(function.get("name"), str) or parts[0]
            parts.append(_typed(function.get("arguments"), str) or "")
        has_output |= bool(text or calls or delta.get("reasoning_content") or delta.get("reasoning"))
    return has_output


def _typed(value: object, kind: type) -> Any:
    if not (value is None or isinstance(value, kind)):
        raise TypeError
    return value
