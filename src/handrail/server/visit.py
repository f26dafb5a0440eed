"""One request, as the function that answers it sees it."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from starlette.datastructures import Headers, QueryParams
from starlette.types import Message, Scope, Send

from handrail.core.output import RequestOutput
from handrail.protocols.exchange import Context, Json
from handrail.server.failures import Dialect, GoneError
from handrail.server.gateway import LARGE_BODY, Gateway

T = TypeVar("T")

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class Visit:
    def __init__(self, gateway: Gateway, scope: Scope, send: Send, dialect: Dialect) -> None:
        self.gateway = gateway
        self.dialect = dialect
        self.headers = Headers(scope=scope)
        self.query = QueryParams(scope.get("query_string", b""))
        given = self.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        self.began = time.perf_counter()
        self.size = 0  # of the body, in bytes
        self.body: Json = {}
        self.status: int | None = None  # set once the reply has begun
        self.streaming = False
        self.completions: list[RequestOutput] = []
        self._send = send

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    @property
    def context(self) -> Context:
        service = self.gateway.service

        def spell(ids: Sequence[int]) -> str:
            return b"".join(service.vocabulary.token(id).utf8 for id in ids).decode(errors="replace")

        return Context(self.gateway.settings, service.name, secrets.token_hex(12), int(time.time()), spell)

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await self.gateway.off_loop("large" if self.size > LARGE_BODY else "small", work)

    async def reply(self, body: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        kind = {"content-type": "application/json"} if body else {}
        await self._start(status, {**kind, "content-length": str(len(body)), **(headers or {})})
        await self.write(body, last=True)

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        await self._start(200, {**_STREAM_HEADERS, **headers})
        self.streaming = True

    async def write(self, body: bytes, last: bool = False) -> None:
        await self._deliver({"type": "http.response.body", "body": body, "more_body": not last})
        self.streaming &= not last

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        raw = [(name.encode(), value.encode()) for name, value in {**headers, "x-request-id": self.id}.items()]
        await self._deliver({"type": "http.response.start", "status": status, "headers": raw})

    async def _deliver(self, message: Message) -> None:
        """Sending waits only while the connection's buffers are full, which is how a caller who stops reading shows."""
        try:
            async with asyncio.timeout(self.gateway.settings.client_timeout):
                await self._send(message)
        except OSError:  # TimeoutError is one, and so is what newer ASGI servers raise on a closed connection
            raise GoneError from None
