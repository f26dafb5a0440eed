"""Generates the OpenAPI document from the table of routes."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from handrail.core.json_values import Json
from handrail.core.version import VERSION
from handrail.server.routes import INVOCATION_PROTOCOLS, INVOCATIONS, APIRoute, union

_DESCRIPTION = (
    "Requests are described in their standard form. The server forgives more: numbers and booleans sent as strings, "
    "ShareGPT's messages, and other libraries' names for a parameter. It refuses, by name, a field that it does not "
    "know, a prompt that is too long, and a grammar that does not compile."
)
_POST_FAILURES = (400, 404, 408, 413, 422, 424, 429, 500, 504)
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


def openapi_document(routes: Sequence[APIRoute], keyed: bool) -> Json:
    """Return the OpenAPI document for the routes. `keyed` says whether callers need an API key."""
    types = {
        model
        for route in routes
        for model in (route.request_model, route.response_model, route.event_model, _error_model(route))
        if model is not None
    }
    found, definitions = TypeAdapter.json_schemas(
        [(model, "validation", TypeAdapter(model)) for model in types], ref_template="#/components/schemas/{model}"
    )
    schemas = {model: schema for (model, _), schema in found.items()}
    paths: dict[str, Json] = {}
    for route in routes:
        _, path, parameters = compile_path(route.path)
        operation = paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas, keyed)
        if parameters:
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters
            ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Handrail", "version": VERSION, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": _standard_bounds(definitions["$defs"]),
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _operation(route: APIRoute, schemas: Mapping[Any, Json], keyed: bool) -> Json:
    error, guarded = schemas[_error_model(route)], route.access == "admin" or (keyed and route.access == "caller")
    content = {route.media_type: {"schema": schemas[route.response_model]}} if route.response_model else {}
    if route.event_model:
        data = {"contentMediaType": "application/json", "contentSchema": {"anyOf": [schemas[route.event_model], error]}}
        event = {"data": {"anyOf": [{"type": "string", **data}, {"const": "[DONE]"}]}}
        content["text/event-stream"] = {"schema": {"description": "Each event of the stream.", "properties": event}}
    responses = {"200": {"description": "OK"} | ({"content": content} if content else {})}
    failures = {503, 401} if guarded else {503}
    failures |= {403} if route.request_model else {404} if "{" in route.path else set()
    failures |= {403} if route.access == "admin" else set()
    if route.request_model:
        renamed = {} if route.request_model is INVOCATIONS.request_model else route.errors.statuses
        failures |= {renamed.get(status, status) for status in _POST_FAILURES}
    for status in sorted(failures):
        failure = {"application/json": {"schema": error}}
        responses[str(status)] = {"description": HTTPStatus(status).phrase, "content": failure}
    if keyed and route.media_type == "text/html":
        responses["401"] = {"description": "The same page, which asks for the key", "content": content}
    operation: Json = {"summary": route.summary, "responses": responses}
    if route.request_model:
        body = {"application/json": {"schema": schemas[route.request_model]}}
        operation["requestBody"] = {"required": True, "content": body}
    if guarded:
        operation["security"] = [{"key": []}, {"x-api-key": []}]
    return operation


def _error_model(route: APIRoute) -> Any:
    if route.request_model is INVOCATIONS.request_model:
        return union(*(protocol.errors.response_model for protocol in INVOCATION_PROTOCOLS))
    return route.errors.response_model


def _standard_bounds(schema: Any) -> Any:
    """Return the schema with pydantic's names for bounds, such as `ge`, replaced by JSON Schema's, such as `minimum`.

    pydantic leaves its own name in a schema when a validator stands between the bound and the type.
    """
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): _standard_bounds(value) for key, value in schema.items()}
    return [_standard_bounds(item) for item in schema] if isinstance(schema, list) else schema
