"""The OpenAPI document."""

from collections.abc import Iterable
from http import HTTPStatus

from handrail.core.settings import Settings
from handrail.core.version import VERSION
from handrail.protocols.exchange import Json
from handrail.server.endpoint import Operation
from handrail.server.schemas import ref, schemas

_DESCRIPTION = (
    "Requests are described in their standard form. The server forgives more: numbers and booleans sent as strings, "
    "ShareGPT's messages, and other libraries' names for a parameter. It refuses, by name, a field that it does not "
    "know, a prompt that is too long, and a grammar that does not compile."
)
_POST_FAILURES = (400, 408, 413, 422, 424, 429, 500, 504)


def document(operations: Iterable[Operation], settings: Settings) -> Json:
    keyed = settings.api_key is not None
    paths: dict[str, Json] = {}
    for operation in operations:
        paths.setdefault(operation.path.replace(":path", ""), {})[operation.method.lower()] = _entry(operation, keyed)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Handrail", "version": VERSION, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": schemas(), "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _entry(operation: Operation, keyed: bool) -> Json:
    dialect = "Any" if operation.request == "Invocation" else {"tgi": "Tgi", "openai": "OpenAi"}[operation.dialect]
    error = f"{dialect}Error"
    content = {kind: {"schema": _schema(kind, name, error)} for kind, name in (operation.reply or {}).items()}
    responses = {"200": {"description": "OK"} | ({"content": content} if content else {})}
    guarded = keyed and operation.guarded
    for status in sorted((*(_POST_FAILURES if operation.request else ()), *([401] if guarded else ()), 503)):
        if operation.dialect == "tgi" or dialect == "Any" or status not in (422, 424):
            failure = {"application/json": {"schema": ref(error)}}
            responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": failure}
    if keyed and "text/html" in content:
        responses["401"] = {"description": "The same page, which asks for the key", "content": content}
    entry: Json = {"summary": operation.summary, "responses": responses}
    if operation.request:
        entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": ref(operation.request)}}}
    if "{name" in operation.path:
        entry["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    return entry | ({"security": [{"key": []}]} if guarded else {})


def _schema(kind: str, name: str, error: str) -> Json:
    if kind != "text/event-stream":
        return ref(name)
    data = {"contentMediaType": "application/json", "contentSchema": {"anyOf": [ref(name), ref(error)]}}
    event = {"anyOf": [{"type": "string", **data}, {"const": "[DONE]"}]}
    return {"description": "Each event of the stream.", "properties": {"data": event}}
