"""Starlette's responses, adapted to how the protocols encode JSON and how the middleware detects a disconnect."""

from typing import Any

from starlette import responses
from starlette.types import Receive, Scope, Send

from handrail.protocols.base import encode_json


class JSONResponse(responses.JSONResponse):
    """A JSON response that is encoded in the same way as the events of a stream."""

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class EventStreamResponse(responses.StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the stream without Starlette's listener for a disconnect, which would hide it from the middleware."""
        await self.stream_response(send)
