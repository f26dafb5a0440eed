"""From a request's body to its reply, whole or streamed."""

from collections import defaultdict
from collections.abc import Sequence

from handrail.core.output import RequestOutput, join_outputs
from handrail.core.request import Request
from handrail.protocols.exchange import Exchange, Json, Parser, Stream
from handrail.server.inbox import Inbox
from handrail.server.visit import Visit
from handrail.server.wire import encode, encode_events

# A reply of more tokens than this, counting the alternatives to each, is worded off the event loop.
_LONG_REPLY = 1024


async def generate(visit: Visit, parse: Parser) -> None:
    """Every refusal comes before the first byte of the reply, so a stream too gets an honest status."""
    service, context = visit.gateway.service, visit.context

    def check() -> tuple[Exchange, list[Request]]:
        exchange = parse(visit.body, context)
        return exchange, service.prepare(exchange.queries)

    exchange, prepared = await visit.off_loop(check)
    validation = visit.elapsed
    headers = {
        "x-compute-type": service.engine.capabilities.name,
        "x-compute-characters": str(sum(len(one.prompt_text) for one in prepared)),
    }
    inbox = Inbox(visit.gateway.bell)
    cancel = service.submit(prepared, inbox)
    try:
        if exchange.stream:
            await visit.start_stream(headers)
        completions = await _follow(visit, inbox, exchange.stream, len(prepared))
    finally:
        cancel()
    for one, completion in zip(prepared, completions, strict=True):
        visit.gateway.metrics.count_reply(completion, one.params.max_new_tokens, validation)
    if exchange.stream:
        await visit.write(b"", last=True)
        return

    def word() -> bytes:
        return encode(exchange.whole(completions))

    body = await visit.gateway.off_loop("small", word) if _weight(completions) > _LONG_REPLY else word()
    await visit.reply(body, headers=headers | _timing_headers(completions, validation, visit.elapsed))


async def _follow(visit: Visit, inbox: Inbox, stream: Stream | None, count: int) -> list[RequestOutput]:
    finished: dict[int, RequestOutput] = {}
    parts: dict[int, list[RequestOutput]] = defaultdict(list)
    while len(finished) < count:
        events, error = await inbox.take(), None
        data: list[Json | str] = []
        for output in events:
            if error := output.error:
                break
            parts[output.index].append(output)
            if output.finished:
                finished[output.index] = join_outputs(parts.pop(output.index))
                visit.completions.append(finished[output.index])
            data += stream(output, finished.get(output.index)) if stream else ()
        if stream and (data or not events):
            await visit.write(encode_events(data) or b": keep-alive\n\n")
        if error:
            raise error
    return [finished[index] for index in range(count)]


def _weight(completions: Sequence[RequestOutput]) -> int:
    return sum(
        len(one.prefill) + len(one.tokens) * (1 + len(one.tokens[0].top) if one.tokens else 0) + _weight(one.runners_up)
        for one in completions
    )


def _timing_headers(completions: Sequence[RequestOutput], validation: float, total: float) -> dict[str, str]:
    queue = min(one.timing.started for one in completions)
    inference = max(one.timing.finished for one in completions) - queue
    generated = sum(len(one.tokens) for one in completions)
    milliseconds = {
        "x-total-time": total,
        "x-validation-time": validation,
        "x-queue-time": queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / max(1, generated),
    }
    return {
        "x-compute-time": f"{total:.3f}",
        "x-prompt-tokens": str(sum(one.num_prompt_tokens for one in completions)),
        "x-generated-tokens": str(generated),
        **{name: str(round(seconds * 1000)) for name, seconds in milliseconds.items()},
    }
