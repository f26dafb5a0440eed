"""The request as a user's hooks see it, to and from the one request type."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from handrail.core.output import Label
from handrail.core.prompt import Chat, Message, Prompt, RawText, Text, TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.base import Json
from handrail.protocols.handler import HandlerParameters, parse_prompt


@dataclass
class HookRequest:
    """One prompt, whichever route it came by. `preprocess` may change the first three, and add attributes."""

    messages: list[Message] = field(default_factory=list)  # a string is one user message
    fields: dict[str, Any] = field(default_factory=dict)  # an object under `inputs`
    parameters: dict[str, Any] = field(default_factory=dict)  # those that were sent, by the handler's names
    labels: list[Label] = field(default_factory=list)  # for `postprocess`, with candidate_labels: best first
    finish_reason: str | None = None  # for `postprocess`

    @property
    def text(self) -> str:
        """The last user message."""
        return next((message["content"] for message in reversed(self.messages) if message["role"] == "user"), "")

    @text.setter
    def text(self, text: str) -> None:
        if asked := [message for message in self.messages if message["role"] == "user"]:
            asked[-1]["content"] = text
        else:
            self.messages.append(Message(role="user", content=text))


def to_hook_request(request: Request, decode: Callable[[TokenIds], str]) -> HookRequest:
    prompt, shown = request.prompt, HookRequest(parameters=request.params.given)
    if isinstance(prompt, Chat):
        shown.messages = list(prompt.messages)
    elif text := decode(prompt) if isinstance(prompt, TokenIds) else prompt.text:
        shown.text = text
    others: Json = {"candidate_labels": request.candidate_labels or None, "cache_salt": request.cache_salt}
    others["adapter_id"] = request.adapter_id
    if request.grammar:
        others["grammar"] = {"type": request.grammar.kind, "value": request.grammar.value}
    if isinstance(prompt, Text | Chat):
        shown.fields = dict(prompt.fields)
        others |= {"system_prompt": prompt.system_prompt, "chat_template_kwargs": prompt.template_arguments or None}
    given = {name: value for name, value in (shown.parameters | others).items() if value is not None}
    shown.parameters = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    return deepcopy(shown)


def with_changes(request: Request, before: HookRequest, after: HookRequest, settings: Settings) -> Request:
    """Only what the hook changed is checked again, as a route may allow what the handler's parameters do not."""
    kept = {name for name, value in before.parameters.items() if after.parameters.get(name) == value}
    changed = HandlerParameters.parse({k: v for k, v in after.parameters.items() if k not in kept}, settings)
    params = {name: value for name, value in request.params.given.items() if name in kept} | changed.params.given
    prompt = request.prompt
    if (before.messages, before.fields) != (after.messages, after.fields):
        prompt = _prompt(prompt, after, request.field)
    if isinstance(prompt, Text | Chat):
        prompt = replace(
            prompt,
            system_prompt=after.parameters.get("system_prompt"),
            template_arguments=after.parameters.get("chat_template_kwargs") or {},
        )
    return replace(
        request,
        prompt=prompt,
        params=SamplingParams().replace(**params),
        grammar=request.grammar if "grammar" in kept else changed.to_grammar(),
        candidate_labels=tuple(after.parameters.get("candidate_labels") or ()),
        cache_salt=after.parameters.get("cache_salt"),
        adapter_id=request.adapter_id if "adapter_id" in kept else changed.adapter_id,
        free_text=request.free_text or changed.free_text,
    )


def _prompt(old: Prompt, after: HookRequest, field: str) -> Prompt:
    """Of the kind that it was, unless a string has become a chat or a raw one has gained fields."""
    fields = dict(after.fields)
    chat = parse_prompt(after.messages, field) if after.messages else Text("")
    if isinstance(chat, Text):
        return replace(chat, fields=fields)
    if isinstance(old, Chat):
        return replace(old, messages=chat.messages, fields=fields)
    if [message["role"] for message in chat.messages] != ["user"]:
        return replace(chat, fields=fields)
    text = chat.messages[0]["content"]
    return Text(text, fields) if fields or isinstance(old, Text) else RawText(text)
