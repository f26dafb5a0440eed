"""The request as a user's hooks see it, to and from the one request type."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from handrail.core.json_values import Json
from handrail.core.output import Label
from handrail.core.prompt import Chat, Image, Message, Prompt, RawText, Text, TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.media.budget import within_budget
from handrail.protocols.handler import HandlerParameters
from handrail.protocols.images import attach, take_images, to_images, with_images
from handrail.protocols.messages import parse_messages

if TYPE_CHECKING:
    import PIL.Image


@dataclass
class HookRequest:
    """One prompt, whichever route it came by. `preprocess` may change what is not the reply's, and add attributes."""

    messages: list[Message] = field(default_factory=list)  # a string is one user message
    fields: dict[str, Any] = field(default_factory=dict)  # an object under `inputs`
    parameters: dict[str, Any] = field(default_factory=dict)  # those that were sent, by the handler's names
    labels: list[Label] = field(default_factory=list)  # for `postprocess`, with candidate_labels: best first
    finish_reason: str | None = None  # for `postprocess`
    _settings: Settings = field(default_factory=Settings, repr=False, compare=False)

    @property
    def text(self) -> str:
        """The last user message."""
        return self._question()["content"]

    @text.setter
    def text(self, text: str) -> None:
        self._question(add=True)["content"] = text

    @property
    def images(self) -> tuple["PIL.Image.Image", ...]:
        """Those of the last user message, decoded. Set as many again, and they keep their places in the text."""
        return tuple(map(self.open_image, self._question().get("images", ())))

    @images.setter
    def images(self, images: Iterable[Any]) -> None:
        question, new = self._question(add=True), to_images(list(images), "images")
        if len(old := question.get("images", ())) == len(new):
            new = [replace(was, source=image.source) for image, was in zip(new, old, strict=True)]
        question["images"] = new

    def open_image(self, image: Any) -> "PIL.Image.Image":
        """Decode one from `fields` or from a message's `images`. It may wait while other hooks hold many."""
        from handrail.media.files import on_white, open_image, read_image

        image = image if isinstance(image, Image) else Image(image)
        data = read_image(image, self._settings)
        return within_budget(lambda: on_white(open_image(data, image.name, self._settings)))

    def _question(self, add: bool = False) -> Message:
        empty = Message(role="user", content="")
        found = next((message for message in reversed(self.messages) if message["role"] == "user"), empty)
        if add and found is empty:
            self.messages.append(empty)
        return found


def to_hook_request(request: Request, decode: Callable[[TokenIds], str], settings: Settings) -> HookRequest:
    prompt, shown = request.prompt, HookRequest(parameters=request.params.given, _settings=settings)
    if isinstance(prompt, Chat):
        shown.messages = list(prompt.messages)
    elif isinstance(prompt, TokenIds):
        shown.text = decode(prompt)
    elif prompt.text or prompt.images:
        shown.messages = [with_images(Message(role="user", content=prompt.text), prompt.images)]
    others: Json = {"candidate_labels": request.candidate_labels or None, "cache_salt": request.cache_salt}
    others["adapter_id"] = request.adapter_id
    if request.grammar:
        others["grammar"] = {"type": request.grammar.kind, "value": request.grammar.value}
    if isinstance(prompt, Text | Chat):
        shown.fields = dict(prompt.fields)
        others |= {"system_prompt": prompt.system_prompt, "chat_template_kwargs": prompt.template_arguments or None}
    given = {name: value for name, value in (shown.parameters | others).items() if value is not None}
    shown.parameters = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    return copied(shown)


def copied(shown: HookRequest) -> HookRequest:
    return deepcopy(shown, {id(shown._settings): shown._settings})


def with_changes(request: Request, before: HookRequest, after: HookRequest, settings: Settings) -> Request:
    """Only what the hook changed is checked again, as a route may allow what the handler's parameters do not."""
    kept = {name for name, value in before.parameters.items() if after.parameters.get(name) == value}
    changed = HandlerParameters.parse({k: v for k, v in after.parameters.items() if k not in kept}, settings)
    params = {name: value for name, value in request.params.given.items() if name in kept} | changed.params.given
    prompt = request.prompt
    if (before.messages, before.fields) != (after.messages, after.fields):
        prompt = _prompt(prompt, before, after, request.field, settings)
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
        model=None if after.parameters.get("adapter_id") != request.adapter_id else request.model,
        free_text=request.free_text or changed.free_text,
    )


def _prompt(old: Prompt, before: HookRequest, after: HookRequest, field: str, settings: Settings) -> Prompt:
    """Of the kind that it was, unless a string has become a chat or a raw one has gained fields."""
    fields, added = take_images(after.fields, "", settings)
    if not after.messages:
        return Text("", fields, images=tuple(added))
    texts = {image.name: message["content"] for message in before.messages for image in message.get("images", ())}
    messages = attach([_moved(message, texts) for message in parse_messages(after.messages, field)], added)
    if isinstance(old, Chat):
        return replace(old, messages=messages, fields=fields)
    if [message["role"] for message in messages] != ["user"]:
        return Chat(messages, fields=fields)
    text, images = messages[0]["content"], tuple(messages[0].get("images", ()))
    return Text(text, fields, images=images) if fields or isinstance(old, Text) else RawText(text, images)


def _moved(message: Message, texts: dict[str, str]) -> Message:
    """Where a hook has changed the text, each image stays beside what is left of its own. `texts` are the old ones."""
    new = message["content"]
    images = [
        replace(image, offset=_offset(image.offset, texts.get(image.name, new), new))
        for image in message.get("images", ())
    ]
    return with_images(message, sorted(images, key=lambda image: image.offset))


def _offset(offset: int, old: str, new: str) -> int:
    if offset in (0, len(old)):
        return offset and len(new)
    if (start := new.find(old[:offset])) >= 0:
        return start + offset
    return start if (start := new.rfind(old[offset:])) >= 0 else min(offset, len(new))
