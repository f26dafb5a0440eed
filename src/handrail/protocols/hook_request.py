"""`HookRequest`, which is the request as a user's hooks see it, and its conversion to and from `Request`."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from handrail.core.json_values import Json
from handrail.core.output import Label
from handrail.core.prompt import Chat, Image, Message, Prompt, RawText, Text, TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.media.budget import within_budget
from handrail.protocols.base import parse_text
from handrail.protocols.handler import HandlerParameters
from handrail.protocols.images import attach, take_images, to_images, with_images
from handrail.protocols.messages import parse_messages
from handrail.protocols.tools import ToolOptions

if TYPE_CHECKING:
    import PIL.Image


@dataclass
class HookRequest:
    """One prompt and its parameters, in the same form whichever route they came by.

    `preprocess` may change `messages`, `fields`, `parameters` and `tools`, and may add attributes of its own. The other
    attributes describe the caller and the reply.
    """

    messages: list[Message] = field(default_factory=list)  # a prompt sent as a string is one user message
    fields: dict[str, Any] = field(default_factory=dict)  # an object sent as `inputs`, and the caller's own keys
    parameters: dict[str, Any] = field(default_factory=dict)  # only what the caller sent, under the handler's names
    labels: list[Label] = field(default_factory=list)  # set for `postprocess` with candidate_labels, best first
    finish_reason: str | None = None  # set for `postprocess`
    tools: list[dict[str, Any]] = field(default_factory=list)  # those on offer, in the form of OpenAI's chat API
    id: str = ""  # the same for all prompts of one call; on a server, the `x-request-id` that the log shows
    user: str | None = None  # the end user, as the caller named them
    input_length: int | None = None  # the prompt's tokens; set for `postprocess` and `postprocess_stream`
    generated_tokens: int | None = None  # the reply's tokens, with its end token; set for `postprocess`
    # Set for `postprocess` with candidate_labels: each label's logprob, before the scores are scaled to add up to 1.
    label_logprobs: dict[str, float] = field(default_factory=dict)
    _settings: Settings = field(default_factory=Settings, repr=False, compare=False)

    @property
    def text(self) -> str:
        """Return the text of the last user message."""
        return self._question()["content"]

    @text.setter
    def text(self, text: str) -> None:
        self._question(add=True)["content"] = text

    @property
    def images(self) -> tuple["PIL.Image.Image", ...]:
        """Return the decoded images of the last user message.

        If a hook assigns the same number of images, each new image takes the old one's place in the text.
        """
        return tuple(map(self.open_image, self._question().get("images", ())))

    @images.setter
    def images(self, images: Iterable[Any]) -> None:
        question, new = self._question(add=True), to_images(list(images), "images")
        if len(old := question.get("images", ())) == len(new):
            new = [replace(was, source=image.source) for image, was in zip(new, old, strict=True)]
        question["images"] = new

    def open_image(self, image: Any) -> "PIL.Image.Image":
        """Decode an image from `fields` or from a message's `images`.

        The call may wait while other hooks hold many decoded images.
        """
        from handrail.media.files import on_white, open_image, read_image

        image = image if isinstance(image, Image) else Image(image)
        data = read_image(image, self._settings)
        return within_budget(lambda: on_white(open_image(data, image.name, self._settings)))

    def _question(self, add: bool = False) -> Message:
        """Return the last user message, or an empty one if there is none. With `add`, the empty one joins the chat."""
        empty = Message(role="user", content="")
        found = next((message for message in reversed(self.messages) if message["role"] == "user"), empty)
        if add and found is empty:
            self.messages.append(empty)
        return found


def to_hook_request(request: Request, decode: Callable[[TokenIds], str], settings: Settings) -> HookRequest:
    """Return a copy of a request in the form that hooks see. `decode` turns a prompt of token ids into text."""
    prompt, shown = request.prompt, HookRequest(parameters=request.params.given, _settings=settings)
    if isinstance(prompt, Chat):
        shown.messages = list(prompt.messages)
        offered = prompt.tool_use.tools if prompt.tool_use and request.offers_tools else ()
        functions = ({key: value for key, value in asdict(tool).items() if value is not None} for tool in offered)
        shown.tools = [{"type": "function", "function": function} for function in functions]
    elif isinstance(prompt, TokenIds):
        shown.text = decode(prompt)
    elif prompt.text or prompt.images:
        shown.messages = [with_images(Message(role="user", content=prompt.text), prompt.images)]
    others: Json = {"candidate_labels": request.candidate_labels or None, "cache_salt": request.cache_salt}
    others |= {"adapter_id": request.adapter_id, "num_return_sequences": request.n if request.n > 1 else None}
    if request.grammar:
        others["grammar"] = {"type": request.grammar.kind, "value": request.grammar.value}
    if isinstance(prompt, Text | Chat):
        shown.fields = dict(prompt.fields)
        others |= {"system_prompt": prompt.system_prompt, "chat_template_kwargs": prompt.template_arguments or None}
    given = {name: value for name, value in (shown.parameters | others).items() if value is not None}
    shown.parameters = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    return copied(shown)


def copied(shown: HookRequest) -> HookRequest:
    """Return a deep copy of a hook's request that shares only the settings with the original."""
    return deepcopy(shown, {id(shown._settings): shown._settings})


def with_changes(request: Request, before: HookRequest, after: HookRequest, settings: Settings) -> Request:
    """Return `request` with the changes that a hook made between `before` and `after`.

    Only the changed values are validated again, because a route may allow values that the handler's parameters do not.
    """
    if "system" in after.parameters:  # as in a payload, this is another name for `system_prompt`
        parameters = dict(after.parameters)
        if (system := parameters.pop("system")) not in (None, ""):
            parameters["system_prompt"] = parse_text(system, "system")
        after = replace(after, parameters=parameters)
    kept = {name for name, value in before.parameters.items() if after.parameters.get(name) == value}
    changed = HandlerParameters.parse({k: v for k, v in after.parameters.items() if k not in kept}, settings)
    params = {name: value for name, value in request.params.given.items() if name in kept} | changed.params.given
    if "num_return_sequences" in changed.model_fields_set and changed.num_return_sequences != request.n:
        raise TypeError("it set num_return_sequences, and only the caller chooses how many replies there are")
    prompt = request.prompt
    if before.tools != after.tools:
        prompt = _with_tools(prompt, after.tools, settings)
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


def _with_tools(prompt: Prompt, tools: list[Json], settings: Settings) -> Chat:
    """Return a chat with the tools that a hook left, and with its caller's choice among them."""
    if not isinstance(prompt, Chat) or (use := prompt.tool_use) is None or use.choice == "none":
        raise TypeError("it added tools to a request that offers none, whose caller would not expect a call")
    given = {"tools": tools, "tool_choice": use.only or use.choice, "parallel_tool_calls": use.parallel}
    return replace(prompt, tool_use=ToolOptions.parse(given, settings).to_tool_use())


def _prompt(old: Prompt, before: HookRequest, after: HookRequest, field: str, settings: Settings) -> Prompt:
    """Build the prompt from the messages and fields that a hook left.

    If the hook left no messages, the result is a `Text` of the fields alone, whatever `old` was. Otherwise a chat stays
    a chat, and any other prompt becomes one unless it has exactly one message, from the user. That message becomes a
    `Text` if `old` was one or there are fields, and else a `RawText`. Token ids therefore come back as text, which is
    tokenised again.
    """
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
    """Return the message with each image moved so that it stays beside the same text after a hook's edit.

    `texts` maps each image's name to the text of its message before the edit.
    """
    new = message["content"]
    images = [
        replace(image, offset=_offset(image.offset, texts.get(image.name, new), new))
        for image in message.get("images", ())
    ]
    return with_images(message, sorted(images, key=lambda image: image.offset))


def _offset(offset: int, old: str, new: str) -> int:
    """Return the position in the `new` text that corresponds to `offset` in the `old` text."""
    if offset in (0, len(old)):
        return offset and len(new)
    if (start := new.find(old[:offset])) >= 0:
        return start + offset
    return start if (start := new.rfind(old[offset:])) >= 0 else min(offset, len(new))
