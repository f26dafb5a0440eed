"""Decides which requests are captured, hands their replies to the writer, and takes feedback on them."""

import json
import random
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from handrail.capture.feedback import Feedback
from handrail.core.json_values import Json
from handrail.server.context import RequestContext, get_context
from handrail.server.errors import RouteOffError
from handrail.server.responses import JSONResponse

_BOOLEAN = TypeAdapter(bool)
_chance = random.Random()  # its own, as a handler's code may seed the global one


class FeedbackReceipt(TypedDict):
    id: str
    queued: bool  # false if the writer is too far behind, so that the feedback is dropped


def begin_generating(context: RequestContext) -> None:
    """Mark a request as one that makes replies, and decide whether it is captured. A shadow follows its request."""
    context.generates = True
    if context.state.capture and not context.is_shadow:
        context.is_captured = _chance.random() < context.state.settings.capture_rate and not _opts_out(context.body)


def honour_query(context: RequestContext, query: bytes) -> None:
    """Keep a request out of the captures if its URL has `store=false`, even where its body's parameters count."""
    context.is_captured = context.is_captured and not _opts_out(dict(QueryParams(query)))


def capture_replies(context: RequestContext, route: str) -> None:
    """Queue the records of a request that has been answered, if it is captured."""
    writer = context.state.capture
    if not (writer and context.is_captured):
        return
    if context.custom_payload is None:
        outputs = sorted(context.outputs, key=lambda output: output.index)
        writer.add_replies(
            context.id, route, context.requests, outputs, body_size=context.body_size, shadow=context.is_shadow
        )
    else:
        identity, reply = (context.choice.identities or context.state.service.list_models())[0], context.custom_reply
        size = context.body_size + len(reply)
        writer.add_custom(
            context.id, route, identity, context.custom_payload, json.loads(reply), size=size, shadow=context.is_shadow
        )


async def feedback(request: Request) -> Response:
    context = get_context(request)
    if (writer := context.state.capture) is None:
        raise RouteOffError("This route is off, as the server captures nothing. The operator sets capture_dir.")
    body = await context.run_in_thread(lambda: Feedback.parse(context.body, context.state.settings))
    return JSONResponse(FeedbackReceipt(id=body.id, queued=writer.add_feedback(body, body_size=context.body_size)))


def _opts_out(body: Json) -> bool:
    """Return whether `store` is false in any place where a protocol takes its options."""
    instances = body.get("instances")
    for payload in (body, *(instances if isinstance(instances, list) else ())):
        places = (payload, payload.get("parameters"), payload.get("inputs")) if isinstance(payload, Mapping) else ()
        for place in places:
            if isinstance(place, Mapping) and place.get("store") is not None:
                with suppress(ValidationError):  # a template's field or a hook's own key may have that name
                    if not _BOOLEAN.validate_python(place["store"]):
                        return True
    return False
