"""The handler's replies, in the shape that the settings give them."""

from collections.abc import Mapping, Sequence
from typing import Any

from handrail.core.errors import ClosedError, EngineError, InputError, OverloadedError
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.protocols.details import details_json
from handrail.protocols.handler import Call, is_batch, wants_stream


def whole_reply(call: Call, completions: Sequence[RequestOutput], settings: Settings) -> Any:
    replies = [reply_json(*pair, settings) for pair in zip(call.queries, completions, strict=True)]
    return _shaped(replies, call.batch, settings)


def reply_json(query: Request, completion: RequestOutput, settings: Settings) -> dict[str, Any]:
    reply: dict[str, Any] = {
        "generated_text": completion.echo + completion.text,
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "input_length": completion.num_prompt_tokens,
        "output_length": len(completion.tokens),
    }
    if settings.reply_keys:
        reply = {key: reply[key] for key in settings.reply_keys}
    asked = query.params
    if asked.details or asked.decoder_input_details or asked.top_n_tokens:
        reply["details"] = details_json(completion) | {"cached_tokens": completion.num_cached_tokens}
    return reply


def inline_error(error: Exception, payload: object, settings: Settings) -> Any | None:
    """The reply that stands for `error`, or None if it is to be raised.

    Overload and shutdown are always raised, as only a status makes a caller or a balancer try again. So is whatever
    ends a request to stream: its client would read nothing from a JSON reply.
    """
    if not isinstance(error, InputError | EngineError) or isinstance(error, OverloadedError | ClosedError):
        return None
    body = payload if isinstance(payload, Mapping) else {}
    if settings.error_format == "raise" or wants_stream(body):
        return None
    reply = {
        "error": {"error": str(error)},
        "error_and_text": {"error": str(error), "generated_text": ""},
        "text": {"generated_text": f"Error: {error}"},
    }[settings.error_format]
    batch = is_batch(body.get("inputs"))
    replies = [dict(reply) for _ in range(min(len(body["inputs"]), settings.max_inputs) if batch else 1)]
    return _shaped(replies, batch, settings) if settings.error_format == "text" else replies


def _shaped(replies: list[dict[str, Any]], batch: bool, settings: Settings) -> Any:
    if settings.reply_format == "objects":
        return replies
    texts = [reply["generated_text"] for reply in replies]
    return texts if batch else texts[0]
