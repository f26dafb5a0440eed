"""The functions that answer the routes. The middleware has already read the body, and formats any error raised here."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from starlette.requests import Request as HTTPRequest
from starlette.responses import HTMLResponse, Response

from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, join_outputs
from handrail.core.request import Request
from handrail.prompts.images import images_in
from handrail.prompts.privacy import PLACEHOLDER, WOULD_REVEAL, VisiblePrompt
from handrail.protocols import handler, openai, tgi
from handrail.protocols.api import APIRequest
from handrail.protocols.base import ErrorFormat, GenerationRequest, KeepsAlive, StreamEncoder
from handrail.server.auth import credential
from handrail.server.capture import begin_generating
from handrail.server.context import RequestContext, get_context
from handrail.server.errors import RouteOffError
from handrail.server.metrics import MEDIA_TYPE
from handrail.server.playground import render_page
from handrail.server.responses import EventStreamResponse, JSONResponse
from handrail.service.call import Call
from handrail.service.interface import CustomCall, Preprocessed
from handrail.service.prepared import PreparedRequest

# Proxies close a stream that stays silent, as one does while it is queued or in prefill.
KEEP_ALIVE_SECONDS = 15.0
_KEEP_ALIVE = b": keep-alive\n\n"
# A response of more tokens than this, counting the alternatives to each, is built off the event loop.
_LONG_RESPONSE = 1024
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
}


async def generate(protocol: type[GenerationRequest], request: HTTPRequest) -> Response:
    """Answer a request of the given protocol, with a whole response or a stream.

    Every check runs before the first byte of the response, so a refused stream gets an error status too.
    """
    context = get_context(request)
    context.errors = protocol.errors
    return await _answer(Call(context.state.service, context.body, protocol), protocol.errors, context)


async def _answer(call: Call, errors: ErrorFormat, context: RequestContext) -> Response:
    service = context.state.service

    def prepare() -> tuple[list[PreparedRequest], StreamEncoder | None]:
        prepared = preprocessed.prepare()
        return prepared, call.body.stream_encoder(prepared) if prepared[0].request.stream else None

    begin_generating(context)
    context.requests = await context.run_in_thread(call.parse)
    preprocessed = await _preprocess(context, context.requests)
    has_images = service.info.takes_images and any(images_in(each.prompt) for each in preprocessed.requests)
    run = partial(context.state.run_in_thread, "images") if has_images else context.run_in_thread
    prepared, encoder = await run(prepare)
    headers = {
        "x-compute-type": service.info.runner,
        "x-compute-characters": str(sum(len(one.prompt_text) for one in prepared)),
    }
    generation = _Generation(context, prepared)
    if encoder:
        context.errors = encoder if isinstance(encoder, ErrorFormat) else errors
        return EventStreamResponse(generation.stream(encoder), headers=_STREAM_HEADERS | headers)
    outputs = await generation.wait()

    def respond() -> Response:
        return JSONResponse(call.respond(prepared, outputs), headers=headers)

    is_long = _num_tokens(outputs) > _LONG_RESPONSE
    response = await context.state.run_in_thread("small", respond) if is_long else respond()
    response.headers.update(_timing_headers(outputs, generation.validation_time, context.elapsed))
    return response


async def _preprocess(context: RequestContext, requests: Sequence[Request]) -> Preprocessed:
    """Wait for the handler's `preprocess` hook, if there is one, without holding a thread."""
    service = context.state.service
    if started := service.start_preprocess(requests):
        return await asyncio.wrap_future(started)
    return Preprocessed(requests, partial(service.prepare, requests), partial(service.tokenize, requests[0]))


class _Generation:
    """The replies of one HTTP request while the engine generates them.

    Creating it submits the prepared requests. They are cancelled when the HTTP request ends.
    """

    def __init__(self, context: RequestContext, prepared: Sequence[PreparedRequest]) -> None:
        self.validation_time = context.elapsed
        self._context = context
        self._prepared = prepared
        self._queue = context.state.output_queue()
        self._parts: dict[int, list[RequestOutput]] = defaultdict(list)
        self._finished: dict[int, RequestOutput] = {}
        context.cleanup.callback(context.state.service.submit(prepared, self._queue.put))
        context.num_submitted = len(prepared)
        context.identity = prepared[0].identity
        context.choice.note_answering(each.identity for each in prepared)

    async def wait(self) -> list[RequestOutput]:
        """Wait for all the replies to finish, and return them in the order of the prompts."""
        while len(self._finished) < len(self._prepared):
            for output in await self._queue.get_all(KEEP_ALIVE_SECONDS):
                self._add(output)
        return [self._finished[index] for index in range(len(self._prepared))]

    async def stream(self, encode: StreamEncoder) -> AsyncIterator[bytes]:
        """Yield the encoded events, in one write for all the outputs that have arrived since the last write.

        Some outputs, such as those of a hidden thought, encode to nothing. A keep-alive is sent after a long silence.
        """
        clock = asyncio.get_running_loop().time
        due = clock() + KEEP_ALIVE_SECONDS
        while len(self._finished) < len(self._prepared):
            outputs, events = await self._queue.get_all(due - clock()), []
            try:
                for output in outputs:
                    events.append(encode(output, self._add(output)))
            except Exception as error:  # the status has been sent, so only an event can report the error
                yield b"".join(events) + self._context.errors.to_event(self._context.fail(error))
                return
            data = b"".join(events)
            if not data and clock() >= due:
                data = encode.keep_alive() if isinstance(encode, KeepsAlive) else _KEEP_ALIVE
            if data:
                yield data
                due = clock() + KEEP_ALIVE_SECONDS

    def _add(self, output: RequestOutput) -> RequestOutput | None:
        """Record one part of a reply. Return the whole reply if this part is the last, and otherwise None."""
        if output.error:
            raise output.error
        self._parts[output.index].append(output)
        if not output.finished:
            return None
        whole = self._finished[output.index] = join_outputs(self._parts.pop(output.index))
        self._context.outputs.append(whole)
        if len(self._finished) == len(self._prepared) and not self._context.is_shadow:
            for index, finished in self._finished.items():
                allowed = self._prepared[index].params.max_new_tokens
                self._context.state.metrics.count_output(finished, allowed, self.validation_time)
        return whole


def _num_tokens(outputs: Sequence[RequestOutput]) -> int:
    """Estimate how many tokens a response lists, counting each token's alternatives and the runners-up."""
    runs = (tokens for output in outputs for tokens in (output.prefill, output.tokens) if tokens)
    own = sum(len(tokens) * (1 + len(tokens[-1].top)) for tokens in runs)
    return own + sum(_num_tokens(output.runners_up) for output in outputs)


def _timing_headers(outputs: Sequence[RequestOutput], validation: float, total: float) -> dict[str, str]:
    queue = min(output.timing.started for output in outputs)
    inference = max(output.timing.finished for output in outputs) - queue
    generated = sum(len(output.tokens) for output in outputs)
    milliseconds = {
        "x-total-time": total,
        "x-validation-time": validation,
        "x-queue-time": queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / max(1, generated),
    }
    return {
        "x-compute-time": f"{total:.3f}",
        "x-prompt-tokens": str(sum(output.num_prompt_tokens for output in outputs)),
        "x-generated-tokens": str(generated),
        **{name: str(round(seconds * 1000)) for name, seconds in milliseconds.items()},
    }


async def predict(request: HTTPRequest) -> Response:
    """Answer a handler's payload, through the handler's own `__call__` if it has one."""
    context = get_context(request)
    state = context.state
    if request.query_params and "parameters" not in context.body:  # as in Inference Endpoints' default container
        context.body["parameters"] = dict(request.query_params)
    if custom := state.service.custom:
        return await _answer_custom(context, partial(_call_custom, custom, context.body))
    if state.settings.tgi_compat:
        return await generate(tgi.CompatGenerateRequest, request)
    call, context.errors = Call(state.service, context.body), handler.HandlerRequest.errors
    try:
        return await _answer(call, context.errors, context)
    except HandrailError as error:
        if (reply := call.inline_error(error)) is None:
            raise
        context.fail(error)
        return JSONResponse(reply)


async def predict_instances(request: HTTPRequest) -> Response:
    """Answer a request in Vertex AI's format, with a prediction for each instance."""
    context = get_context(request)
    state = context.state
    if (custom := state.service.custom) is None:
        return await generate(handler.VertexRequest, request)
    context.errors = handler.VertexRequest.errors
    payloads = handler.instance_payloads(context.body, state.settings)
    return await _answer_custom(context, partial(_call_for_instances, custom, payloads))


async def _call_for_instances(custom: CustomCall, payloads: Sequence[Json]) -> Any:
    calls = [asyncio.create_task(_call_custom(custom, payload)) for payload in payloads]
    try:
        return handler.to_predictions(await asyncio.gather(*calls))
    finally:
        for call in calls:  # after one fails, nobody waits for the others
            call.cancel()


async def invocations(request: HTTPRequest) -> Response:
    """Answer in whichever protocol the body's keys indicate, for hosts that forward only one route."""
    given = {name for name, value in get_context(request).body.items() if value is not None}
    if "instances" in given:
        return await predict_instances(request)
    if given & {"messages", "prompt"} and not given & {"inputs", "parameters"}:
        check_open(request, "/invocations", "/v1/chat/completions" if "messages" in given else "/v1/completions")
        protocol = openai.ChatCompletionRequest if "messages" in given else openai.CompletionRequest
        return await generate(protocol, request)
    return await predict(request)


def check_open(request: HTTPRequest, *paths: str) -> None:
    """Refuse a request that would skip the handler's own `__call__`, unless `open_routes` allows one of `paths`."""
    custom = get_context(request).state.service.custom
    if custom and not any(fnmatchcase(path, pattern) for path in paths for pattern in custom.open_routes):
        raise RouteOffError(
            f"{paths[-1]} is closed, as it would skip this handler's own __call__. Post the handler's payload to / "
            "instead, or ask the handler's owner to list this route in its open_routes."
        )


async def _answer_custom(context: RequestContext, call: Callable[[], Awaitable[Any]]) -> Response:
    """Answer with what `call` gets from the handler's own `__call__`, which may change the body as it reads it."""
    begin_generating(context)
    context.custom_payload = deepcopy(context.body) if context.is_captured else None
    response = JSONResponse(await call())
    context.custom_reply = bytes(response.body)
    return response


async def _call_custom(custom: CustomCall, payload: Json) -> Any:
    if handler.wants_stream(payload):
        raise InputError("stream", "is not available here, as this endpoint reworks whole replies. Remove it.")
    return await asyncio.wrap_future(custom.start(payload))


async def tokenize(request: HTTPRequest) -> Response:
    context = get_context(request)
    prompt = await _visible_prompt(tgi.GenerateRequest, context)
    if not prompt.ids:
        raise InputError("inputs", f"cannot be tokenised here, as that {WOULD_REVEAL}")
    return await context.run_in_thread(lambda: JSONResponse(_tokens(prompt, context)))


async def chat_tokenize(request: HTTPRequest) -> Response:
    context = get_context(request)
    is_raw = "inputs" in context.body and "messages" not in context.body
    prompt = await _visible_prompt(tgi.GenerateRequest if is_raw else openai.ChatCompletionRequest, context)

    def respond() -> Response:
        shown = tgi.ChatTokenizeResponse(
            tokenize_response=_tokens(prompt, context), templated_text=prompt.text, input_length=prompt.num_tokens
        )
        return JSONResponse(shown if prompt.ids else shown | {"placeholder": PLACEHOLDER})

    return await context.run_in_thread(respond)


async def count_tokens(protocol: type[APIRequest], request: HTTPRequest) -> Response:
    prompt = await _visible_prompt(protocol, get_context(request))
    return JSONResponse(protocol.to_token_count(prompt.num_tokens))


def _tokens(prompt: VisiblePrompt, context: RequestContext) -> list[Any]:
    offsets = context.state.service.token_offsets(prompt.text, prompt.ids) if prompt.ids else ()
    return list(map(asdict, offsets))


async def _visible_prompt(protocol: type[GenerationRequest], context: RequestContext) -> VisiblePrompt:
    """Tokenise the body's prompt, and return as much of it as the caller may see."""
    sent = await context.run_in_thread(Call(context.state.service, context.body, protocol).parse)
    return await context.run_in_thread((await _preprocess(context, sent)).tokenize)


async def health(request: HTTPRequest) -> Response:
    get_context(request).state.check_health()
    return Response()


async def metrics(request: HTTPRequest) -> Response:
    state = get_context(request).state
    return Response(state.metrics.render(state.loaded, state.capture), media_type=MEDIA_TYPE)


async def playground(request: HTTPRequest) -> Response:
    """Serve the playground's page, with the status 401 if the key is missing or wrong.

    A browser cannot send a key when it follows a link. So the page, which holds no secret, loads anyway and asks for
    the key.
    """
    page = render_page()
    if credential(request.headers, get_context(request).state.settings.api_key) is not None:
        return HTMLResponse(page, headers=_PAGE_HEADERS)
    return HTMLResponse(page, 401, _PAGE_HEADERS | {"www-authenticate": "Bearer"})
