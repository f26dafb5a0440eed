"""Turns a row into the service's requests, with the settings of the version that the row names."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from handrail.bulk import openai_batch
from handrail.core.errors import HandrailError, InputError
from handrail.core.prompt import Chat, RawText, Text
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.data.rows import Row
from handrail.protocols.handler import HandlerRequest
from handrail.protocols.handler.replies import check_details_fit
from handrail.protocols.tools import ToolOptions
from handrail.service.call import Call

if TYPE_CHECKING:
    from handrail.service.interface import Service


def requests_for(service: "Service", row: Row) -> list[Request]:
    """Return a request for each of a row's prompts. Raise InputError if the row is refused."""
    adjust = partial(_with_rest_of_row, service.settings, row)
    if row.url:
        return openai_batch.parse(service, row, adjust)[1]
    return Call(service, row.payload, stream=False, adjust=adjust).parse()


def parse_row(settings: Settings, row: Row) -> list[Request]:
    """Return a row's requests as a model with these settings and no hooks would read them, without that model."""
    protocol = openai_batch.find_protocol(row)[1] if row.url else HandlerRequest
    requests = protocol.parse(row.payload, settings).to_requests(settings)
    return [_with_rest_of_row(settings, row, request) for request in requests]


def prompt_token_ids(service: "Service", row: Row) -> tuple[int, ...] | None:
    """Return the tokens of a row's first prompt, or None if it is refused or a handler's `__call__` makes it."""
    if row.fault or service.custom:
        return None
    try:
        return service.prepare(requests_for(service, row))[0].prompt_token_ids
    except HandrailError:
        return None


def _with_rest_of_row(settings: Settings, row: Row, request: Request) -> Request:
    """Return the request with what the row holds outside its payload: its tools, its form and its own columns."""
    if row.request_options:
        request = replace(request, **row.request_options)
    if row.chat_options and isinstance(request.prompt, Chat):
        request = replace(request, prompt=replace(request.prompt, **row.chat_options))
    prompt, version = request.prompt, request.version
    # A row that is not answered in JSON gets all of its reply's keys, whatever `reply_format` is.
    if version and version.settings.reply_format == "json" and not (row.url or row.may_drop_details):
        check_details_fit(request.params, version.settings)
    if row.tool_options:
        if not isinstance(prompt, Chat):
            raise InputError("tools", "go with one question or one chat. Give each its own row, under messages.")
        tool_use = ToolOptions.parse(row.tool_options, settings).to_tool_use()
        request = replace(request, prompt=replace(prompt, tool_use=tool_use))
    elif row.is_formatted and isinstance(prompt, Text):
        request = replace(request, prompt=RawText(prompt.text, prompt.images))
    elif row.instruction and isinstance(prompt, Text) and row.instruction in _prompt_template(request, settings):
        request = replace(request, prompt=replace(prompt, text=prompt.text.removeprefix(row.instruction)))
    if row.wants_json:
        request = replace(request, split_reasoning=True)
    if inputs := request.hook_inputs:
        request = replace(request, hook_inputs=replace(inputs, own_fields={**row.hook_fields, **inputs.own_fields}))
    return replace(request, is_row=True)


def _prompt_template(request: Request, settings: Settings) -> str:
    """Return the template of the request's version, into which `bundle --data` may have put the rows' instruction."""
    return (request.version.settings if request.version else settings).prompt_template or ""
