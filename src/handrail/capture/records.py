"""The stored format of captures, in which each line of JSON is one reply with its request, or one piece of feedback.

A request is stored in one form whichever route it came by, and as its caller sent it: before any hook, and without the
settings' system prompt or template. A reply is stored as the hooks left it. docs/capture.md lists the keys.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.prompt import Chat, Image, Message, RawText, Text, TokenIds, ToolUse
from handrail.core.request import Request
from handrail.core.sampling import wants_sampling
from handrail.prompts.turns import as_chat
from handrail.protocols.messages import parse_arguments

FORMAT_KEY, FORMAT_VERSION = "capture_format", 1
SIGNATURE = b'{"%s":' % FORMAT_KEY.encode()  # the first bytes of every line
MAX_RECORD_BYTES = 16_000_000  # the reader of data sets takes no longer line
REPLY, FEEDBACK = "reply", "feedback"  # the values of a record's `type`

# These change what a response shows beside the reply, and not the reply itself.
_DISPLAY_PARAMS = frozenset({"details", "decoder_input_details", "top_n_tokens", "return_full_text"})


def new_record(kind: str, id: str, index: int, time: float) -> Json:
    """Return the keys that every record has. `time` is in seconds since 1970."""
    written = datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {FORMAT_KEY: FORMAT_VERSION, "type": kind, "id": id, "index": index, "time": written}


def stored_request(request: Request) -> Json:
    """Return a request as a handler's payload would have it, with the few keys that only other routes can express."""
    prompt, hooks = request.prompt, request.hook_inputs
    if isinstance(prompt, Text) and prompt.images:
        prompt = as_chat(prompt)
    match prompt:
        case Chat():
            stored = _chat(prompt)
        case Text():
            stored = {"inputs": prompt.text}
        case RawText():
            pieces = _interleaved(prompt.text, prompt.images)
            text = "".join(each if isinstance(each, str) else f"![]({_source(each)})" for each in pieces)
            stored = {"inputs": text, "raw": True}
        case TokenIds():
            stored = {"token_ids": prompt.ids}
    others = {"fields": isinstance(prompt, Text | Chat) and dict(prompt.fields), "parameters": _parameters(request)}
    for_hooks = {"hook_fields": dict(hooks.own_fields), "user": hooks.user} if hooks else {}
    return stored | _filled(others | for_hooks)


def stored_reply(output: RequestOutput) -> Json:
    """Return a finished reply without its tokens, which take far more memory than its text."""
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in output.tool_calls
    ]
    others: Json = {"reasoning": output.reasoning, "tool_calls": calls, "labels": list(output.labels)}
    others["rewritten"] = output.rewritten
    counts = {"prompt_tokens": output.num_prompt_tokens, "generated_tokens": len(output.tokens)}
    return {"text": output.text, **_filled(others), "finish_reason": output.finish_reason, **counts}


def reply_turn(reply: Json) -> Json:
    """Return a stored reply as an assistant's turn, in the form that chat templates take."""
    calls = [
        call | {"function": call["function"] | {"arguments": parse_arguments(call["function"]["arguments"])}}
        for call in reply.get("tool_calls", ())
    ]
    others = {"reasoning_content": reply.get("reasoning"), "tool_calls": calls}
    return {"role": "assistant", "content": reply["text"], **_filled(others)}


def plain_copy(record: Json) -> Json:
    """Return a deep copy in JSON's own types. An image becomes text, and a number that is not finite becomes None."""
    copy: Json = json.loads(json.dumps(record, default=_source), parse_constant=lambda _: None)
    return copy


def encode_record(record: Json) -> bytes:
    """Return a record's line, which starts with `SIGNATURE` whatever a hook has done to the record."""
    others = {key: value for key, value in record.items() if key != FORMAT_KEY}
    return json_line({FORMAT_KEY: FORMAT_VERSION} | others)


def json_line(value: Json) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"  # half of a surrogate pair gets JSON's own escape


def _chat(chat: Chat) -> Json:
    options = {
        "continue_final_message": bool(chat.messages) and chat.is_continued,
        "reasoning_effort": chat.reasoning_effort,
        "system_suffix": chat.system_suffix,
    }
    return {"messages": list(map(_message, chat.messages)), **_tools(chat.tool_use), **_filled(options)}


def _message(message: Message) -> Json:
    """Return a message with any images as parts of its content, as OpenAI's API has them."""
    stored = {key: value for key, value in message.items() if key != "images"}
    if "images" in message:
        stored["content"] = [
            {"type": "text", "text": each}
            if isinstance(each, str)
            else {"type": "image_url", "image_url": {"url": _source(each)}}
            for each in _interleaved(message["content"], message["images"])
        ]
    return stored


def _interleaved(text: str, images: Sequence[Image]) -> list[str | Image]:
    pieces: list[str | Image] = []
    start = 0
    for image in images:
        pieces += [text[start : image.offset], image]
        start = image.offset
    return [piece for piece in (*pieces, text[start:]) if piece != ""]


def _source(image: Any) -> str:
    """Return an image's URL or base64. Raise TypeError for any other value, as `json.dumps` expects."""
    source = image.source if isinstance(image, Image) else image
    return source if isinstance(source, str) else base64.b64encode(source).decode()


def _tools(use: ToolUse | None) -> Json:
    if use is None:
        return {}
    functions = ({key: value for key, value in asdict(tool).items() if value is not None} for tool in use.tools)
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": {"type": "function", "function": {"name": use.only}} if use.only else use.choice,
        "parallel_tool_calls": use.parallel,
    }


def _parameters(request: Request) -> Json:
    """Return the parameters that the caller sent, such that they mean the same in a handler's payload."""
    given = {name: value for name, value in request.params.given.items() if name not in _DISPLAY_PARAMS}
    if (samples := wants_sampling(given, request.convention)) != wants_sampling(given, "handler"):
        given["do_sample"] = samples
    if request.grammar:
        given["grammar"] = {"type": request.grammar.kind, "value": request.grammar.value}
    if request.candidate_labels or (request.free_text and not request.grammar):
        given["candidate_labels"] = request.candidate_labels
    if isinstance(prompt := request.prompt, Text | Chat):
        given |= {
            "system_prompt": prompt.system_prompt,
            "chat_template_kwargs": dict(prompt.template_arguments) or None,
        }
    return {name: value for name, value in given.items() if value is not None}


def _filled(values: Json) -> Json:
    return {key: value for key, value in values.items() if value}
