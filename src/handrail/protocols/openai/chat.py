"""`/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput, Token, ToolCall
from handrail.core.prompt import Chat
from handrail.core.request import Request
from handrail.protocols.exchange import Context, Exchange, Json, parse_flag, parse_object, parse_value
from handrail.protocols.grammars import parse_tools
from handrail.protocols.messages import parse_messages
from handrail.protocols.openai.envelope import Envelope, finish_reason, token_name
from handrail.protocols.openai.fields import TOP_COUNT, parse_common

_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "logprobs",
    "top_logprobs",
)


def parse_chat(body: Mapping[str, Any], context: Context) -> Exchange:
    chat = Chat(
        parse_messages(body.get("messages"), "messages"),
        parse_tools(body.get("tools"), body.get("tool_choice"), body.get("parallel_tool_calls")),
        parse_object(body.get("chat_template_kwargs"), "chat_template_kwargs"),
    )
    common = parse_common(body, context.settings, _FIELDS)
    logprobs = parse_flag(body.get("logprobs"), "logprobs")
    top = parse_value(TOP_COUNT, body.get("top_logprobs"), "top_logprobs")
    if top and not logprobs:
        raise InputError("top_logprobs", "needs logprobs. Set logprobs to true.")
    parameters = common.parameters.replace(details=logprobs, top_n_tokens=top or 0)
    query = Request(
        chat,
        parameters,
        common.grammar,
        common.n,
        "openai",
        common.stream,
        split_reasoning=True,
        fill_context=True,
        field="messages",
    )
    envelope = Envelope(context, common, "chatcmpl")

    def whole(completions: Sequence[RequestOutput]) -> Json:
        choices = [_choice(index, completion, logprobs) for index, completion in enumerate(completions)]
        return envelope.whole("chat.completion", choices, completions)

    deltas = _Deltas(common.n, logprobs, may_call=chat.tool_use is not None)
    return Exchange((query,), whole, envelope.stream("chat.completion.chunk", common.n, deltas))


def _choice(index: int, completion: RequestOutput, logprobs: bool) -> Json:
    message: Json = {"role": "assistant", "content": completion.text or (None if completion.tool_calls else "")}
    if completion.reasoning:
        message["reasoning_content"] = completion.reasoning
    if completion.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in completion.tool_calls
        ]
    return {
        "index": index,
        "message": message,
        "logprobs": _logprobs(completion.tokens) if logprobs else None,
        "finish_reason": finish_reason(completion),
    }


class _Deltas:
    """The SDK joins repeated strings, so a role, and a call's id and name, are each sent once."""

    def __init__(self, count: int, logprobs: bool, may_call: bool) -> None:
        self._logprobs = logprobs
        # It also needs the choices to appear in order, so all of them open with the first token of any.
        opening = {"role": "assistant", "content": None if may_call else ""}
        scores = {"logprobs": _logprobs(()) if logprobs else None}
        self._openings = [_chunk(index, opening) | scores for index in range(count)]

    def __call__(self, output: RequestOutput, whole: RequestOutput | None) -> list[Json]:
        chunks, self._openings = self._openings, []
        scored = self._logprobs and any(not token.special for token in output.tokens)
        if (delta := _delta(output)) or scored:
            chunks.append(_chunk(output.index, delta) | {"logprobs": _logprobs(output.tokens) if scored else None})
        if whole:
            delta = {} if whole.text or whole.tool_calls else {"content": ""}
            chunks.append(_chunk(output.index, delta) | {"finish_reason": finish_reason(whole)})
        return chunks


def _chunk(index: int, delta: Mapping[str, Any]) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _delta(piece: RequestOutput) -> Json:
    calls = [_call_part(part) for part in piece.tool_calls]
    parts = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
    return {name: value for name, value in parts.items() if value}


def _call_part(part: ToolCall) -> Json:
    if not part.id:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.index, "id": part.id, "type": "function", "function": function}


def _logprobs(tokens: Sequence[Token]) -> Json:
    shown = (token for token in tokens if not token.special)
    return {"content": [_scored(token) | {"top_logprobs": list(map(_scored, token.top))} for token in shown]}


def _scored(token: Token) -> Json:
    return {"token": token_name(token), "logprob": token.logprob, "bytes": list(token.utf8)}
