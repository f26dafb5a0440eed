"""The model that validates a handler's payload, turns it into requests and builds the response."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.prompt import Chat, Text, ToolUse
from handrail.core.prompt_template import INPUT, field_names
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.prompts.turns import as_chat
from handrail.protocols import tgi
from handrail.protocols.base import (
    EndUser,
    GenerationRequest,
    PreparedPrompt,
    StreamEncoder,
    end_user,
)
from handrail.protocols.handler.inputs import Inputs, to_prompt
from handrail.protocols.handler.parameters import NO_PARAMETERS, PARAMETER_NAMES, HandlerParameters
from handrail.protocols.handler.payload import normalize_payload, own_payload_keys, stream_flag
from handrail.protocols.handler.replies import ErrorReply, Reply, shape_replies, to_reply
from handrail.protocols.images import has_images
from handrail.protocols.messages import ChatMessage, Messages
from handrail.protocols.tools import ToolOptions


class HandlerRequest(GenerationRequest, ToolOptions):
    """The handler's payload. It has `inputs` or `messages`, and may have parameters or template fields beside them."""

    errors = tgi.ERRORS
    response_model = list[Reply] | list[ErrorReply] | list[str] | str | Json
    event_model = tgi.StreamResponse
    expected = 'an object such as {"inputs": "Hello"}'
    example: ClassVar[Json] = {"inputs": "Hello", "parameters": {"max_new_tokens": 20}}
    parameter_names: ClassVar[frozenset[str]] = PARAMETER_NAMES

    inputs: Inputs | None = None
    messages: Messages | None = None
    parameters: HandlerParameters | None = None
    stream: Annotated[bool, BeforeValidator(stream_flag)] | None = None
    model: Any = Field(None, description="The served name, or an adapter's. Without adapters, any name.")
    user: EndUser = None
    shared_fields: SkipJsonSchema[Json] = Field({}, alias="<fields>")  # gathered by `normalize`

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return normalize_payload(given, cls.parameter_names, settings)

    @classmethod
    def own_keys(cls, payload: Mapping[str, Any], settings: Settings) -> dict[str, str]:
        return own_payload_keys(payload, cls.parameter_names, settings)

    @classmethod
    def has_prompt(cls, payload: Mapping[str, Any], settings: Settings) -> bool:
        """Return whether an unvalidated payload has a prompt, a field of the template or an image."""
        names = ("inputs", "messages", INPUT, *field_names(settings.prompt_template))
        beside = payload.get("parameters")
        has_image = any(has_images(each, settings) for each in (payload, beside) if isinstance(each, Mapping))
        return has_image or any(payload.get(name) is not None for name in names)

    @property
    def num_replies(self) -> int:
        """Return how many replies each input gets."""
        return (self.parameters or NO_PARAMETERS).num_return_sequences

    @property
    def params(self) -> SamplingParams:
        return (self.parameters or NO_PARAMETERS).params

    def with_stream(self, stream: bool) -> "HandlerRequest":
        return self if bool(self.stream) == stream else self.model_copy(update={"stream": stream})

    def to_requests(self, settings: Settings) -> list[Request]:
        prompts, parameters = self._prompts(settings), self.parameters or NO_PARAMETERS
        params, is_json = parameters.params, settings.reply_format == "json"
        if self.stream:
            if len(prompts) > 1:
                problem = f"has {len(prompts)} prompts, and a stream takes one."
                raise InputError("inputs", f"{problem} Stream each by itself.")
            tgi.check_streamable(params)
            if self.num_replies > 1:
                raise InputError("num_return_sequences", "cannot be streamed, as a stream holds one reply. Remove it.")
        if tool_use := self._tool_use(settings):
            chats = {field: each if isinstance(each, Chat) else as_chat(each) for field, each in prompts.items()}
            prompts = {field: replace(chat, tool_use=tool_use) for field, chat in chats.items()}
        options = {
            "stream": bool(self.stream),
            "strip": settings.strip_reply and not params.return_full_text,  # keeps the space after an echoed prompt
            "split_reasoning": is_json or tool_use is not None,  # a call inside a thought is no call
            "model": None if self.model is None else str(self.model),
            "user": end_user(self.user),
        }
        return [parameters.to_request(prompt, field=field, **options) for field, prompt in prompts.items()]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any:
        return self.to_mixed_response(outputs, [settings] * len(outputs))

    def to_mixed_response(self, outputs: Sequence[RequestOutput], settings: Sequence[Settings]) -> Any:
        replies, count = [self._reply(*pair) for pair in zip(outputs, settings, strict=True)], self.num_replies
        if count == 1:
            return shape_replies(replies, self.batch is not None, settings[0])
        # As in transformers' pipeline, each input has a list of replies.
        return [replies[at : at + count] for at in range(0, len(replies), count)] if self.batch else replies

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        return tgi.TokenStream(self.params.details, lambda output: output.text)

    @property
    def batch(self) -> Sequence[Any] | None:
        """Return `inputs` if it is a list of prompts, even a list of one, and otherwise None."""
        return self.inputs if isinstance(self.inputs, list) and not isinstance(self.inputs[0], ChatMessage) else None

    def _reply(self, output: RequestOutput, settings: Settings) -> Any:
        return (
            output.echo + output.text if settings.reply_format == "string" else to_reply(self.params, output, settings)
        )

    def _tool_use(self, settings: Settings) -> ToolUse | None:
        """Return the tools on offer, or None. Refuse them if the reply would have no place for a call."""
        if (tool_use := self.to_tool_use()) is None or tool_use.choice == "none":
            return None
        if self.stream:
            raise InputError("tools", "cannot be streamed here. Remove stream, or post to /v1/chat/completions.")
        if settings.reply_format in ("string", "json"):
            problem = f"cannot be used here, as reply_format is {settings.reply_format}, which has no place for a call."
            raise InputError("tools", f"{problem} Post to /v1/chat/completions.")
        return tool_use

    def _prompts(self, settings: Settings) -> dict[str, Text | Chat]:
        """Return the prompts, each under the name that error messages use for it, such as `inputs[2]`."""
        given: Json = {"messages": self.messages} if self.messages else {"inputs": self.inputs}
        if self.batch:
            given = {f"inputs[{index}]": prompt for index, prompt in enumerate(self.batch)}
        return {field: to_prompt(prompt, self.shared_fields, field, settings) for field, prompt in given.items()}
