"""The routes that generate or tokenise."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from handrail.core.errors import HandrailError, InputError
from handrail.protocols import hosted, openai, tgi
from handrail.protocols.exchange import Json, Parser, parse_flag
from handrail.protocols.handler_replies import inline_error
from handrail.server.endpoint import Answer
from handrail.server.generation import generate
from handrail.server.visit import Visit
from handrail.server.wire import encode

# People tokenise a prompt to learn how far over the context it is, so this may exceed the context.
MAX_TOKENIZED = 32_768


def generating(parse: Parser) -> Answer:
    return partial(generate, parse=parse)


async def handler(visit: Visit) -> None:
    if visit.query and "parameters" not in visit.body:  # as Inference Endpoints' default container has it
        visit.body["parameters"] = dict(visit.query)
    if custom := visit.gateway.custom:
        await visit.reply(encode(await _call(visit, custom, visit.body)))
    elif visit.gateway.settings.tgi_compat:
        await generate(visit, tgi.parse_compatible)
    else:
        try:
            await generate(visit, hosted.parse_payload)
        except HandrailError as error:
            if (reply := inline_error(error, visit.body, visit.gateway.settings)) is None:
                raise
            await visit.reply(encode(reply))
            raise  # for the log and the metrics; nothing more is sent once a reply is complete


async def instances(visit: Visit) -> None:
    visit.dialect = "tgi"
    if not (custom := visit.gateway.custom):
        await generate(visit, hosted.parse_instances)
        return
    payloads = hosted.instance_payloads(visit.body, visit.gateway.settings.max_inputs)
    calls = [asyncio.create_task(_call(visit, custom, payload)) for payload in payloads]
    try:
        replies = await asyncio.gather(*calls)
    finally:
        for call in calls:  # after one fails, nobody waits for the others
            call.cancel()
    await visit.reply(encode({"predictions": [hosted.prediction(reply) for reply in replies]}))


async def invocations(visit: Visit) -> None:
    """For hosts that forward a single route: the body shows which protocol is meant."""
    given = {name for name, value in visit.body.items() if value is not None}
    if "instances" in given:
        await instances(visit)
    elif given & {"messages", "prompt"} and not given & {"inputs", "parameters"}:
        visit.dialect = "openai"
        await generate(visit, openai.parse_chat if "messages" in given else openai.parse_completion)
    else:
        await handler(visit)


def instances_or(other: Answer) -> Answer:
    """Vertex AI's route may be one of ours, and its `rawPredict` forwards any body."""
    return lambda visit: instances(visit) if "instances" in visit.body else other(visit)


async def tokenize(visit: Visit) -> None:
    await visit.reply(await visit.off_loop(lambda: encode(_tokens(visit, tgi.parse_generate)["tokenize_response"])))


async def chat_tokenize(visit: Visit) -> None:
    await visit.reply(await visit.off_loop(lambda: encode(_tokens(visit, openai.parse_chat))))


def _tokens(visit: Visit, parse: Parser) -> Json:
    service = visit.gateway.service
    query, most = parse(visit.body, visit.context).queries[0], service.max_input_tokens
    truncate = query.params.truncate is not None or service.settings.overflow == "truncate"
    limit = min(most, query.params.truncate or most) if truncate else max(most, MAX_TOKENIZED)
    encoded = service.prompter.encode(query.prompt, limit, truncate, query.field)
    spans = service.prompter.token_offsets(encoded)
    return {"tokenize_response": [asdict(span) for span in spans], "templated_text": encoded.text}


async def _call(visit: Visit, custom: Callable[[Mapping[str, Any]], Any], payload: Json) -> Any:
    if parse_flag(payload.get("stream"), "stream"):
        raise InputError("stream", "is not available here, as this endpoint reworks whole replies. Remove it.")
    try:
        return await visit.gateway.off_loop("custom", partial(custom, payload))
    except HandrailError:
        raise
    except ValueError as error:  # how a handler says that the input is bad
        raise InputError("payload", str(error)) from None
