"""All that surrounds an answer: the key, the limits, the deadline, disconnects, errors and the log.

It is plain ASGI inside each route, not middleware, so it comes along when the routes are mounted in another app.
"""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from handrail.protocols.openai.envelope import END_OF_STREAM
from handrail.server.failures import DeadlineError, Dialect, Failure, GoneError, UnauthorizedError, describe
from handrail.server.gateway import LARGE_BODY, Gateway, Interrupt
from handrail.server.visit import Visit
from handrail.server.wire import decode, encode, encode_events, read_body

Answer = Callable[[Visit], Awaitable[None]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Operation:
    """`request` and `reply` name schemas of the OpenAPI document. One with a `request` takes a JSON body."""

    method: str
    path: str
    answer: Answer
    summary: str
    request: str | None = None
    reply: Mapping[str, str] | None = None  # by media type
    dialect: Dialect = "tgi"
    guarded: bool = True


@dataclass(frozen=True, slots=True)
class Endpoint:
    gateway: Gateway
    operation: Operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit(self.gateway, scope, send, self.operation.dialect)
        failure = None
        try:
            if self.operation.guarded:
                check_key(visit)
            await (self._supervise(visit, receive) if self.operation.request else self.operation.answer(visit))
        except Exception as error:
            failure = describe(error, visit.dialect)
            if failure.kind == "internal":
                logger.exception("Request %s failed.", visit.id)
            if not isinstance(error, GoneError):
                with contextlib.suppress(GoneError):
                    await report(visit, failure)
        if self.operation.request:
            self.gateway.metrics.count_request(failure.kind if failure else None, visit.elapsed)
            _log(visit, self.operation, failure)

    async def _supervise(self, visit: Visit, receive: Receive) -> None:
        """The deadline, a disconnect and a shutdown all end the answer by cancelling it where it waits."""
        seconds = self.gateway.settings.request_timeout
        reason: Exception = DeadlineError(
            f"The request took over {seconds:g} s (request_timeout). Ask for fewer tokens, or raise the setting."
        )
        deadline = asyncio.timeout(seconds)

        def interrupt(error: Exception) -> None:
            nonlocal reason
            if not deadline.expired():
                reason = error
                deadline.reschedule(0)

        try:
            async with deadline:
                await self._answer(visit, receive, interrupt)
        except TimeoutError:
            if deadline.expired():
                raise reason from None
            raise

    async def _answer(self, visit: Visit, receive: Receive, interrupt: Interrupt) -> None:
        body = await read_body(receive, visit.headers, self.gateway.settings)
        visit.size = len(body)
        with self.gateway.admit(interrupt):
            watcher = asyncio.create_task(_watch(receive, visit, interrupt))
            try:
                visit.body = await visit.off_loop(lambda: decode(body)) if visit.size > LARGE_BODY else decode(body)
                await self.operation.answer(visit)
            finally:
                watcher.cancel()


def check_key(visit: Visit) -> None:
    if (key := visit.gateway.settings.api_key) is None:
        return
    scheme, _, given = visit.headers.get("authorization", "").partition(" ")
    wanted = key.get_secret_value().strip().encode()
    if not (scheme.lower() == "bearer" and wanted and hmac.compare_digest(given.strip().encode("latin-1"), wanted)):
        raise UnauthorizedError("The API key is missing or wrong. Send the header `Authorization: Bearer KEY`.")


async def report(visit: Visit, failure: Failure) -> None:
    body = failure.body(visit.dialect)
    if visit.status is None:
        await visit.reply(encode(body), failure.status, failure.headers)
    elif visit.streaming:
        await visit.write(encode_events([body, END_OF_STREAM] if visit.dialect == "openai" else [body]), last=True)


async def _watch(receive: Receive, visit: Visit, interrupt: Interrupt) -> None:
    """Waits, where `Request.is_disconnected` polls: a poll sees nothing through BaseHTTPMiddleware."""
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)
    if visit.status is None or visit.streaming:  # a finished reply is reported as a disconnect too
        interrupt(GoneError())


def _log(visit: Visit, operation: Operation, failure: Failure | None) -> None:
    """An error's message may quote the caller, so only its kind is logged."""
    words = [f"id={visit.id}", f"status={failure.status if failure else visit.status}"]
    if failure:
        words.append(f"error={failure.kind}")
    if done := visit.completions:
        words += [
            f"prompt_tokens={sum(one.num_prompt_tokens for one in done)}",
            f"cached_tokens={sum(one.num_cached_tokens for one in done)}",
            f"generated_tokens={sum(len(one.tokens) for one in done)}",
            f"queue_ms={min(one.timing.started for one in done) * 1000:.0f}",
            f"first_token_ms={min(one.timing.first_token for one in done) * 1000:.0f}",
        ]
    logger.info("%s %s %s total_ms=%.0f", operation.method, operation.path, " ".join(words), visit.elapsed * 1000)
