"""Answers the rows of an OpenAI Batch file as the server's routes would answer their bodies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.validation import brief
from handrail.data.rows import Row
from handrail.protocols.api import APIRequest
from handrail.protocols.base import ErrorInfo
from handrail.service.call import Call
from handrail.service.prepared import PreparedRequest

if TYPE_CHECKING:
    from handrail.service.interface import Service


def _protocols() -> Mapping[str, type[APIRequest]]:
    from handrail.protocols import openai  # imported here, so that other jobs do not build its pydantic models

    return {
        "/v1/chat/completions": openai.ChatCompletionRequest,
        "/v1/completions": openai.CompletionRequest,
        "/v1/responses": openai.ResponsesRequest,
    }


def find_protocol(row: Row) -> tuple[str, type[APIRequest]]:
    """Return the route that a row names, and that route's protocol."""
    url = row.url or ""
    url = url if url.startswith("/v1/") else f"/v1{url}"  # Azure's files leave the version out
    if url not in (protocols := _protocols()):
        raise InputError("url", f"should be one of {', '.join(protocols)}; got {brief(row.url)}.")
    return url, protocols[url]


def parse(
    service: "Service", row: Row, adjust: Callable[[Request], Request] = lambda request: request
) -> tuple[Call, list[Request]]:
    """Return the call that a row's body makes to its route, and that call's requests. `adjust` is as for `Call`."""
    url, protocol = find_protocol(row)
    if service.custom and not any(fnmatchcase(url, pattern) for pattern in service.custom.open_routes):
        raise InputError("url", f"{url} would skip the handler's own __call__. List it in the class's open_routes.")
    call = Call(service, row.payload, protocol, adjust=adjust)
    if (requests := call.parse())[0].stream:
        raise InputError("stream", "is not available in a batch job. Remove it.")
    return call, requests


def to_reply(
    service: "Service", row: Row, prepared: Sequence[PreparedRequest], outputs: Sequence[RequestOutput]
) -> Json:
    """Return the status and the body of a row's response, or raise the error of any output that failed."""
    if error := next((output.error for output in outputs if output.error), None):
        raise error
    return {"status_code": 200, "body": parse(service, row)[0].respond(prepared, outputs)}


def to_error_reply(error: HandrailError) -> Json:
    """Return the status and the body with which the server would report this error."""
    from handrail.protocols import openai
    from handrail.server.errors import find_error_info  # imported here, so that other jobs need no web framework

    info = find_error_info(error) or ErrorInfo(500, "internal")
    status = openai.ERRORS.statuses.get(info.status, info.status)
    info = replace(info, status=status, message=str(error), param=getattr(error, "field", None))
    return {"status_code": status, "body": {"error": openai.ERRORS.to_response(info)["error"]}, "error": str(error)}
