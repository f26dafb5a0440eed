"""The handler's replies and inline errors, shaped by the settings `reply_format`, `reply_keys` and `error_format`."""

import json
from collections.abc import Mapping
from typing import Any, NotRequired

from typing_extensions import TypedDict

from handrail.core.errors import ClosedError, EngineError, InputError, OverloadedError
from handrail.core.json_values import Json, without_fence
from handrail.core.output import FinishReason, Label, RequestOutput
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols import tgi
from handrail.protocols.handler.inputs import is_batch
from handrail.protocols.handler.payload import wants_stream


class Reply(TypedDict):
    """The setting `reply_keys` may leave keys out, or rename them."""

    generated_text: str
    finish_reason: NotRequired[FinishReason | None]
    generated_tokens: NotRequired[int]
    input_length: NotRequired[int]
    output_length: NotRequired[int]
    labels: NotRequired[list[Label]]
    details: NotRequired[tgi.Details]


class ErrorReply(TypedDict):
    """With the setting `error_format`."""

    error: str
    generated_text: NotRequired[str]


def to_reply(params: SamplingParams, output: RequestOutput, settings: Settings) -> Any:
    """An object, or the model's own JSON."""
    if settings.reply_format == "json":
        return parse_json_reply(output)
    whole: Json = {
        "generated_text": output.echo + output.text,
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.tokens),
        "input_length": output.num_prompt_tokens,
        "output_length": len(output.tokens),
    }
    if output.labels:
        whole["labels"] = list(output.labels)
    reply = {name: whole[key] for key, name in settings.reply_names.items() if key in whole}
    if params.shows_tokens and not output.tokens_withheld:
        reply["details"] = {**tgi.to_details(output), "cached_tokens": output.num_cached_tokens}
    return reply


def parse_json_reply(output: RequestOutput) -> Any:
    text = without_fence(output.grammar_prefix + output.text)
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are no JSON
    except (ValueError, RecursionError) as error:
        if output.labels:
            why = 'it is a label. Set reply_format = "object", or build the JSON in postprocess.'
        elif output.finish_reason == "length":
            why = f"it was cut off at token {len(output.tokens):,}. Raise max_new_tokens, or set a grammar."
        else:
            why = f"{error}. Set a grammar, which makes sure of it."
        raise EngineError(f"The reply {brief(output.text)} is not the JSON that reply_format asks for: {why}") from None
    return value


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
    text_key = settings.reply_names.get("generated_text", "generated_text")
    reply = {
        "error": {"error": str(error)},
        "error_and_text": {"error": str(error), text_key: ""},
        "text": {text_key: f"Error: {error}"},
    }[settings.error_format]
    batch = is_batch(body.get("inputs"))
    replies = [dict(reply) for _ in range(min(len(body["inputs"]), settings.max_inputs) if batch else 1)]
    if settings.reply_format != "string":
        return shape_replies(replies, batch, settings)
    return (
        shape_replies([one[text_key] for one in replies], batch, settings)
        if settings.error_format == "text"
        else replies
    )


def shape_replies(replies: list[Any], batch: bool, settings: Settings) -> Any:
    return replies if batch or settings.reply_format == "objects" else replies[0]


def unlisted(reply: Any) -> Any:
    """The reply to one prompt needs no list around it."""
    return reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
