"""The handler's replies and inline errors, shaped by the settings `reply_format`, `reply_keys` and `error_format`."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired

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


class CalledFunction(TypedDict):
    name: str
    arguments: str  # a JSON object, as text


class ReplyToolCall(TypedDict):
    """A call of a tool, in OpenAI's form, so that it can be sent back in an assistant's message."""

    id: str
    type: Literal["function"]
    function: CalledFunction


class Reply(TypedDict):
    """The handler's reply to one prompt. The setting `reply_keys` may leave keys out or rename them."""

    generated_text: str
    finish_reason: NotRequired[FinishReason | None]
    generated_tokens: NotRequired[int]
    input_length: NotRequired[int]
    output_length: NotRequired[int]
    labels: NotRequired[list[Label]]
    tool_calls: NotRequired[list[ReplyToolCall]]
    reasoning: NotRequired[str]  # only if tools were offered, as the thought is otherwise part of the text
    details: NotRequired[tgi.Details]


class ErrorReply(TypedDict):
    """An error that is returned in place of a reply, if the setting `error_format` asks for that."""

    error: str
    generated_text: NotRequired[str]


def to_reply(params: SamplingParams, output: RequestOutput, settings: Settings) -> Any:
    """Return the reply for one output: a `Reply`, or the model's own JSON if `reply_format` is "json"."""
    if settings.reply_format == "json":
        return parse_json_reply(params, output, settings)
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
    if output.tool_calls:
        reply["tool_calls"] = [
            ReplyToolCall(id=call.id, type="function", function={"name": call.name, "arguments": call.arguments})
            for call in output.tool_calls
        ]
    if output.reasoning:
        reply["reasoning"] = output.reasoning
    if params.shows_tokens and not output.tokens_withheld:
        reply["details"] = {**tgi.to_details(output), "cached_tokens": output.num_cached_tokens}
    return reply


def check_details_fit(params: SamplingParams, settings: Settings) -> None:
    """Refuse a request for `details` if the reply is a bare string or the model's own JSON."""
    if params.shows_tokens and settings.reply_format in ("string", "json"):
        field = next(name for name in ("details", "decoder_input_details", "top_n_tokens") if getattr(params, name))
        problem = f"cannot be used here, as reply_format is {settings.reply_format}, which has no place for tokens."
        raise InputError(field, f"{problem} Remove it, or ask /v1/chat/completions for logprobs.")


def parse_json_reply(params: SamplingParams, output: RequestOutput, settings: Settings) -> Any:
    """Parse the model's text as JSON. If it is not JSON, raise an EngineError that gives the likely cause."""
    text = without_fence(output.grammar_prefix + output.text)
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python accepts NaN and Infinity, which JSON does not allow
    except (ValueError, RecursionError) as error:
        if output.labels:
            why = 'it is a label. Set reply_format = "object", or build the JSON in postprocess.'
        elif output.finish_reason == "length":
            why = f"it was cut off at token {len(output.tokens):,}. {_advice_on_limit(params, output, settings)}"
        else:
            why = f"{error}. Set a grammar, which makes sure of it."
        raise EngineError(f"The reply {brief(output.text)} is not the JSON that reply_format asks for: {why}") from None
    return value


def _advice_on_limit(params: SamplingParams, output: RequestOutput, settings: Settings) -> str:
    """Return what to do about the limit that has cut a reply off."""
    count, most = (
        len(output.tokens),
        params.resolve(settings.sampling_defaults, settings.clamp, "handler").max_new_tokens,
    )
    if params.max_length == output.num_prompt_tokens + count:
        return "Raise max_length."
    if params.max_time is not None and (count < most or params.limits_total_length):
        return "Raise max_time."
    if "max_new_tokens" in settings.fixed:
        return "Ask for a shorter reply, as max_new_tokens is fixed on this server."
    return "Raise max_new_tokens." if settings.grammar else "Raise max_new_tokens, or set a grammar."


def inline_error(error: Exception, payload: object, settings: Settings) -> Any | None:
    """Return the reply that reports `error` under the setting `error_format`, or None if the error is to be raised.

    Overload and shutdown are always raised, because only an HTTP status makes a caller or a load balancer try again. An
    error in a request to stream is raised too, because a streaming client would read nothing from a JSON reply.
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
    """Return the list of replies for a batch or if `reply_format` is "objects", and otherwise the one reply alone."""
    return replies if batch or settings.reply_format == "objects" else replies[0]


def unlisted(reply: Any) -> Any:
    """Return the only item of a list of one, and any other reply unchanged."""
    return reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
