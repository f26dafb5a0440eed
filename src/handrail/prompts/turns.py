"""Arranges a prompt as the turns of a chat, which is the form that every template renders."""

from dataclasses import replace

from handrail.core.prompt import Chat, Message, Text
from handrail.core.prompt_template import field_values, text_field
from handrail.prompts.images import (
    MARK,
)


def as_chat(prompt: Text) -> Chat:
    """Return a chat whose only turn is the user's text, with its images."""
    message = Message(role="user", content=prompt.text)
    return Chat(
        (message | {"images": list(prompt.images)} if prompt.images else message,),
        template_arguments=prompt.template_arguments,
        fields=prompt.fields,
        system_prompt=prompt.system_prompt,
    )


def with_system(chat: Chat, default: str | None) -> Chat:
    """Open the chat with `default` unless it has a system message of its own, and add its `system_suffix`."""
    if not (default or chat.system_suffix):
        return chat
    messages = list(chat.messages)
    first = next((at for at, message in enumerate(messages) if message["role"] == "system"), None)
    if first is None:
        messages.insert(first := 0, Message(role="system", content=default or ""))
    if chat.system_suffix:
        content = "\n\n".join(filter(None, (messages[first]["content"], chat.system_suffix)))
        messages[first] = messages[first] | {"content": content}
    return replace(chat, messages=tuple(messages))


def with_fields(chat: Chat, template: str, field: str) -> Chat:
    """Return the chat with the values of `prompt_template`'s fields in its template arguments, for `LiteralRenderer`.

    Repairs and truncation work on turns, so one of the fields also becomes the user's turn.
    """
    messages = chat.messages
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    text = messages[asked[-1]]["content"] if asked else ""
    place = text_field(template, chat.fields)
    values = field_values(template, text if place else MARK.sub("", text), chat.fields, field)
    values |= {name: value for name, value in chat.fields.items() if name in values and MARK.match(str(value))}
    if not place:  # the turn's images then open the first field
        first = next(iter(values))
        values[first] = "".join(MARK.findall(text)) + values[first]
    if asked and (len(asked) == 1 or not place):
        systems = [message for message in messages[: asked[-1]] if message["role"] == "system"]
        before = messages[: asked[-1]] if place else systems  # the template has no room for earlier turns
        # A system message opens the first field. Otherwise the longest is the one to cut.
        place = next(iter(values)) if systems else max(values, key=lambda name: len(MARK.sub("", values[name])))
        messages = (*before, Message(role="user", content=values[place]), *messages[asked[-1] + 1 :])
    return replace(chat, messages=messages, template_arguments={"place": place or next(iter(values)), "values": values})
