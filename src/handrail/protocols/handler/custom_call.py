"""Lets a command talk to a handler that overrides `__call__`, which takes a payload and may return anything."""

import base64
import json
from collections.abc import Mapping
from typing import Any, cast

from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Text
from handrail.core.request import Request
from handrail.protocols.handler.replies import unlisted


def to_payload(request: Request) -> Json:
    """Convert a command's request into a payload for a handler's own `__call__`.

    A chat of one message is sent as a string, or as an object if it has images, because most handlers expect that.
    """
    prompt = request.prompt
    assert isinstance(prompt, Text | Chat)
    turns = list(prompt.messages) if isinstance(prompt, Chat) else [{"content": prompt.text, "images": prompt.images}]
    messages: list[Json] = []
    for turn in cast(list[Json], turns):
        files = [base64.b64encode(image.source).decode() for image in turn.get("images", ())]
        messages.append({key: value for key, value in (turn | {"images": files}).items() if value != []})
    inputs: Any = messages if len(messages) > 1 else messages[0]["content"]
    if len(messages) == 1 and files:
        inputs = {"text": inputs} | ({"images": files} if len(files) > 1 else {"image": files[0]})
    adapter = {"adapter_id": request.adapter_id} if request.adapter_id else {}
    return {"inputs": inputs, "parameters": request.params.given | adapter}


def reply_text(reply: Any) -> str:
    """Return the text to print for whatever a handler's own `__call__` returned."""
    if isinstance(reply := unlisted(reply), Mapping):
        reply = reply.get("generated_text", reply)
    return reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False, default=str)
