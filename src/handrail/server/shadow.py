"""Repeats an answered request for a candidate in shadow mode, whose reply is compared and recorded but never sent."""

import logging
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import StreamingResponse

from handrail.core.credential import CREDENTIAL, REQUEST_ID
from handrail.core.identity import Identity
from handrail.protocols.base import ErrorFormat
from handrail.server.body import parse_json
from handrail.server.capture import capture_replies
from handrail.server.context import SCOPE_KEY, Endpoint, RequestContext
from handrail.server.idle_queue import IdleJob
from handrail.server.logs import log_request
from handrail.server.state import ServerState
from handrail.server.version_metrics import ShadowOutcome
from handrail.service.routing import VERSION_CHOICE


@dataclass(frozen=True, slots=True)
class _Shadow:
    """What is kept of an answered request until the server has the time to repeat it."""

    state: ServerState
    candidate: Identity
    endpoint: Endpoint
    route: str
    errors: ErrorFormat
    id: str
    credential: str
    query: bytes
    body: bytes
    is_captured: bool
    replies_hash: int  # of what the caller got

    async def run(self) -> None:
        if self.candidate not in _candidates(self.state).values():  # it was promoted or dropped in the meantime
            return self.count("skipped")
        context = RequestContext(self.state, self.id, self.errors, is_shadow=True)
        context.body_size, context.is_captured = len(self.body), self.is_captured
        CREDENTIAL.set(self.credential)
        REQUEST_ID.set(f"shadow:{self.id}")
        VERSION_CHOICE.set(context.choice)
        try:
            await self._answer(context)
        except Exception as error:
            context.fail(error)
        finally:
            context.choice.release()
        if context.error is None and self.candidate not in context.choice.identities:
            return self.count("skipped")
        is_same = _replies_hash(context) == self.replies_hash
        outcome: ShadowOutcome = "failed" if context.error else "same" if is_same else "different"
        if context.error is None:
            capture_replies(context, self.route)
        fields = {"id": self.id, "shadow": outcome, "digest": self.candidate.digest[:12]}
        fields |= {"error": context.error.error_type} if context.error else {}
        log_request(logging.INFO, self.candidate.name, "SHADOW", self.route, fields)
        return self.count(outcome)

    def count(self, outcome: ShadowOutcome) -> None:
        self.state.metrics.versions.count_shadow(self.candidate, outcome)

    async def _answer(self, context: RequestContext) -> None:
        async with context.deadline():
            with context.cleanup:
                context.body = await context.run_in_thread(partial(parse_json, self.body))
                scope = {"type": "http", "query_string": self.query, SCOPE_KEY: context}
                response = await self.endpoint(Request(scope))
                if isinstance(response, StreamingResponse):
                    async for _ in response.body_iterator:
                        pass


def queue_shadow(context: RequestContext, route: str, query: bytes) -> None:
    """Queue a request that has been answered, if that was under a name whose candidate is in shadow mode."""
    assert context.endpoint
    state, candidates = context.state, _candidates(context.state)
    answered = (each for each in context.choice.identities if candidates.get(each.name, each) != each)
    if live := next(answered, None):
        shadow = _Shadow(
            state,
            candidates[live.name],
            context.endpoint,
            route,
            context.errors,
            context.id,
            context.credential,
            query,
            context.raw_body,
            context.is_captured,
            _replies_hash(context),
        )
        state.shadows.add(IdleJob(shadow.run, partial(shadow.count, "skipped"), len(shadow.body)), state.is_idle)


def _candidates(state: ServerState) -> dict[str, Identity]:
    """Return the candidates that are in shadow mode, by name."""
    return {it.name: it.candidate.identity for it in state.service.list_rollouts() if it.shadow and it.candidate}


def _replies_hash(context: RequestContext) -> int:
    """Return a number that is equal for requests whose replies have the same texts and the same calls of tools."""
    replies = [
        (output.index, output.text, tuple((call.name, call.arguments) for call in output.tool_calls))
        for output in context.outputs
    ]
    return hash((context.custom_reply, *sorted(replies)))
