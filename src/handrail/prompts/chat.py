"""Renders a chat as a prompt, after rewriting any turns that the model's template would refuse or drop."""

import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Message, Tool, ToolUse
from handrail.outputs.parser_config import ParserConfig
from handrail.outputs.regions import COMMON_MARKS
from handrail.prompts.images import MARK, ImageFormat, at_placeholders, content_parts
from handrail.prompts.templates import ChatTemplate, TemplateCapabilities, tool_json
from handrail.prompts.tokenizer import Guard

# Marks the end of an assistant turn that the reply continues. It is made of digits, which a template's filters leave
# alone, and no caller ever sees it.
_CONTINUE_HERE = f"{secrets.randbelow(10**20):020}"
_IMAGE_NOTE = "[An image is left out here, because this model reads only text.]"


def render_chat(
    template: ChatTemplate,
    chat: Chat,
    guard: Guard,
    config: ParserConfig,
    field: str,
    images: ImageFormat | None = None,
) -> str:
    """Return the chat's prompt, with every control token that the caller typed escaped by `guard`.

    With `images`, the template gets each image as a content part, and the placeholders that it writes are replaced with
    the images' marks. Raise InputError if the template fails.
    """
    try:
        text = _render(template, chat, guard, config, images)
    except Exception as error:
        reason = MARK.sub("", guard.unescape(str(error))).replace(_CONTINUE_HERE, "")[:300]
        raise InputError(field, f"the model's chat template cannot show this chat: {reason}") from None
    if not chat.is_continued:
        return text
    text, found, rest = text.rpartition(_CONTINUE_HERE)
    if not found:
        raise InputError(field, "the model's chat template drops a final assistant turn. End with a user turn.")
    # If the template trimmed the space after the mark, it would have trimmed the turn's trailing whitespace too.
    return text if rest.startswith(" ") else text.rstrip()


def with_image_notes(chat: Chat) -> Chat:
    """Replace each image in a tool's result with a note, for a model that reads only text.

    An agent keeps such a result in its history, so refusing it would refuse every later turn too.
    """
    if not any("images" in message for message in chat.messages):
        return chat

    def noted(message: Message) -> Message:
        if message["role"] != "tool" or "images" not in message:
            return message
        message = message.copy()
        cuts = [0, *(image.offset for image in message.pop("images")), None]
        first, *rest = (message["content"][start:stop] for start, stop in itertools.pairwise(cuts))
        lines = [first, *(line for text in rest for line in (_IMAGE_NOTE, text))]
        return message | {"content": "\n".join(filter(None, lines))}

    return replace(chat, messages=tuple(map(noted, chat.messages)))


def _render(template: ChatTemplate, chat: Chat, guard: Guard, config: ParserConfig, images: ImageFormat | None) -> str:
    messages, use, tools = list(map(_without_repeated_thought, chat.messages)), chat.tool_use, None
    if use and use.choice != "none":
        if all(message["role"] != "user" for message in messages):  # some templates write the tools into a user turn
            messages.insert(int(messages[0]["role"] == "system"), Message(role="user", content=""))
        if template.supports.tools:
            shown = use.tools if template.supports.bare_tools else map(_with_empty_defaults, use.tools)
            tools = guard.escape_json([tool_json(tool) for tool in shown])
        else:
            messages = _with_tool_prompt(messages, use, guard)
    if not template.supports.tool_calls:
        messages = [_calls_as_text(message, guard) for message in messages]
    has_images = images is not None and any(MARK.search(message["content"]) for message in messages)
    messages = _repair(messages, template.supports_with_images if has_images else template.supports)
    messages = [
        _text_as_thought(one) if _has_text_thought_and_calls(one) and template.refuses_full_call else one
        for one in messages
    ]
    if chat.is_continued:
        messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}{_CONTINUE_HERE} "}
    escaped = [_escaped(message, template, guard, config, bool(images)) for message in messages]
    opens_turn = chat.add_generation_prompt and not chat.is_continued
    text = template.renderer.render(escaped, tools, opens_turn, guard.escape_json(chat.template_arguments))
    if images is None:
        return text
    return at_placeholders(text, images, [mark for message in messages for mark in MARK.findall(message["content"])])


def _escaped(message: Message, template: ChatTemplate, guard: Guard, config: ParserConfig, image_parts: bool) -> Json:
    """Return the message in the template's format, with the control tokens in the caller's text escaped."""
    keep: set[str] = set()
    # An earlier answer or a system prompt may hold tokens that the model itself writes, but none that frames a turn.
    if message["role"] in ("assistant", "system") and guard.pattern.search(message["content"]):
        marks = config.thought_marks | config.switches if message["role"] == "system" else config.thought_marks
        keep = {*COMMON_MARKS, *(mark for mark in marks if mark not in template.plain_turns)}
    message = message | {"content": "".join(guard.escape(piece, keep) for piece in MARK.split(message["content"]))}
    if "reasoning_content" in message:
        message["reasoning_content"] = guard.escape(message["reasoning_content"])
    formatted = template.message_format.apply(message)
    if image_parts and MARK.search(message["content"]):
        formatted["content"] = list(content_parts(message["content"]))
    others = formatted.keys() - {"role", "content", "from", "value"}
    return formatted | {key: guard.escape_json(formatted[key]) for key in others}


def _repair(messages: Sequence[Message], supports: TemplateCapabilities) -> list[Message]:
    """Return the messages rewritten to avoid each feature that the template lacks, such as a system role."""
    chat = list(messages)
    if supports.tool_calls:
        chat = chat if supports.parallel_tool_calls else list(_one_call_a_turn(chat))
        chat = chat if supports.any_call_id else [_short_ids(message) for message in chat]
    if not supports.tool_results:
        chat = _results_as_text(chat)
    if chat[-1]["role"] != "user" and not supports.system_anywhere:
        supports = replace(supports, system=False)
    chat = _place_system(chat, supports)
    return chat if supports.any_order else _alternate(chat)


def _without_repeated_thought(message: Message) -> Message:
    """Return the message without its `reasoning_content` if that only repeats its `content`.

    An answer that the model wrote inside an unclosed thought is returned under both keys, and clients send both back.
    """
    message = message.copy()
    if message["content"] and message.get("reasoning_content") == message["content"]:
        del message["reasoning_content"]
    return message


def _has_text_thought_and_calls(message: Message) -> bool:
    """Return whether a turn has text, a thought and tool calls all at once, which some templates refuse."""
    return all(message.get(key) for key in ("content", "reasoning_content", "tool_calls"))


def _text_as_thought(message: Message) -> Message:
    return message | {"content": "", "reasoning_content": _join(message["reasoning_content"], message["content"])}


def _with_empty_defaults(tool: Tool) -> Tool:
    """Return the tool with an empty description and parameters if it has none, for templates that need both."""
    return Tool(tool.name, tool.description or "", {"type": "object", "properties": {}, **(tool.parameters or {})})


def _with_tool_prompt(messages: Sequence[Message], use: ToolUse, guard: Guard) -> list[Message]:
    """Return the messages with the tools described in the system message, for a template that ignores tools.

    The description asks for calls in the Hermes format, which most models have seen.
    """
    tools = [tool for tool in use.tools if use.only in (None, tool.name)]
    listing = "\n".join(json.dumps(tool_json(tool)["function"], ensure_ascii=False) for tool in tools)
    prompt = (
        f"You can use these tools, each described in JSON:\n{guard.escape(listing)}\n\n"
        'To use one, reply in this form:\n<tool_call>\n{"name": "the tool\'s name", "arguments": {...}}\n</tool_call>\n'
        + ("You must use a tool now." if use.choice == "required" else "If none is needed, answer in plain words.")
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": _join(messages[0]["content"], prompt)}, *messages[1:]]
    return [Message(role="system", content=prompt), *messages]


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merge(run: Sequence[Message]) -> Message:
    merged: Message = run[-1] | {"content": _join(*(message["content"] for message in run))}
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _calls_as_text(message: Message, guard: Guard) -> Message:
    message = message.copy()
    functions = [call["function"] for call in message.pop("tool_calls", ())]
    calls = [json.dumps({"name": one["name"], "arguments": one["arguments"]}, ensure_ascii=False) for one in functions]
    blocks = [f"<tool_call>\n{guard.escape(call)}\n</tool_call>" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *blocks]))}


def _results_as_text(chat: Sequence[Message]) -> list[Message]:
    repaired: list[Message] = []
    for role, run in itertools.groupby(chat, key=lambda message: message["role"]):
        if role == "tool":
            blocks = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            repaired.append(Message(role="user", content="\n".join(blocks)))
        else:
            repaired += run
    return repaired


def _one_call_a_turn(chat: Sequence[Message]) -> Iterator[Message]:
    """Yield the chat with parallel tool calls split into turns of one call, each followed by its result."""
    at = 0
    while at < len(chat):
        message, at = chat[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while at < len(chat) and chat[at]["role"] == "tool":
            results.setdefault(chat[at].get("tool_call_id"), []).append(chat[at])
            at += 1
        for index, call in enumerate(calls):
            yield (
                Message(role="assistant", content="", tool_calls=[call]) if index else message | {"tool_calls": [call]}
            )
            yield from results.pop(call["id"], ())
        yield from itertools.chain.from_iterable(results.values())


def _short_ids(message: Message) -> Message:
    """Return the message with its tool call ids hashed to nine letters or digits, as Mistral's templates require."""

    def short(id: str) -> str:
        return id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]

    message = message.copy()
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call["id"])} for call in message["tool_calls"]]
    answered = message.pop("tool_call_id", "")
    return message | {"tool_call_id": short(answered)} if message["role"] == "tool" else message


def _place_system(chat: Sequence[Message], supports: TemplateCapabilities) -> list[Message]:
    """Return the chat with each system message that the template cannot render moved into a user turn.

    The text goes at the start of the user turn that follows it. If none does, it becomes a user turn of its own.
    """
    if supports.system and supports.late_system:
        return list(chat)
    placed: list[Message] = []
    waiting: list[str] = []
    for role, group in itertools.groupby(chat, key=lambda message: message["role"]):
        run = list(group)
        if role == "system" and supports.system and not placed:
            run = [_merge(run)]
        elif role == "system":
            waiting, run = [message["content"] for message in run], []
        elif waiting and role == "user":
            run[0], waiting = run[0] | {"content": _join(*waiting, run[0]["content"])}, []
        elif waiting:
            run, waiting = [Message(role="user", content=_join(*waiting)), *run], []
        placed += run
    return [*placed, Message(role="user", content=_join(*waiting))] if waiting else placed


def _alternate(chat: Sequence[Message]) -> list[Message]:
    """Return the chat with consecutive turns of one role merged, and with a user turn first after any system turn."""
    merged: list[Message] = []
    for role, group in itertools.groupby(chat, key=lambda message: message["role"]):
        run = list(group)
        merged += run if role == "tool" else [_merge(run)]
    first = int(merged[0]["role"] == "system")
    if first == len(merged) or merged[first]["role"] != "user":
        merged.insert(first, Message(role="user", content=""))
    return merged
