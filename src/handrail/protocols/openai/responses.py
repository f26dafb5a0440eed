"""The request to `/v1/responses`. The server stores nothing, so each request holds the whole conversation."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator
from pydantic.functional_validators import ModelWrapValidatorHandler

from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.prompt import Chat, Message, ReasoningEffort
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.protocols.api import SAMPLING_NAMES, TemplateArguments, TokenCount, effort_field
from handrail.protocols.base import PreparedPrompt, StreamEncoder, StrictModel, String, Unsupported
from handrail.protocols.grammars import ResponseFormat, bounded_copy
from handrail.protocols.messages import join_turns
from handrail.protocols.openai.base import OpenAIRequest, TopCount
from handrail.protocols.openai.responses_input import AdditionalToolsItem, Input, MessageItem, ToolSearchOutputItem
from handrail.protocols.openai.responses_output import ResponsesEvent, ResponsesResponse, ResponseStream, ResponseWriter
from handrail.protocols.openai.responses_tools import OfferedTool, Tools, offered_tools
from handrail.protocols.openai.verbosity import VERBOSITY_SENTENCES, Verbosity
from handrail.protocols.tools import ToolChoice, to_tool_use

_SEND_HISTORY = "Nothing is stored, so send the whole conversation in input: the earlier input, then each output item."
_UNSUPPORTED: Unsupported = {
    "previous_response_id": (("",), _SEND_HISTORY),
    "conversation": (("",), _SEND_HISTORY),
    "prompt": ((), "No prompts are stored. Send instructions and input, or a raw prompt to /v1/completions."),
    "background": ((False,), "Nothing is stored to fetch later. Use stream."),
    "background_options": (({},), "Nothing is stored to fetch later. Use stream."),
    "context_management": (([],), 'Set truncation to "auto" to drop the oldest turns.'),
    "moderation": ((), ""),
}
# The request's options that a response repeats, each with the value to show if the request left it out.
_REPEATED: Json = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": None,
    "max_output_tokens": None,
    "temperature": None,
    "top_p": None,
    "top_logprobs": 0,
    "truncation": "disabled",
    "metadata": {},
    "user": None,
}
_STATELESS = {"store": False, "background": False, "previous_response_id": None}


class TextOptions(StrictModel):
    format: ResponseFormat | None = Field(None, description='Such as `{"type": "json_schema", "schema": SCHEMA}`.')
    verbosity: Verbosity = "medium"


class ReasoningOptions(StrictModel):
    unsupported: ClassVar[Unsupported] = {
        "context": (("auto", "all_turns"), "Leave the earlier reasoning items out of input."),
        "mode": (("standard",), ""),
        "experimental": (({},), ""),
    }

    effort: ReasoningEffort | None = None
    # These two are ignored: the response has the whole thought, so a summary would add nothing.
    summary: Any = None
    generate_summary: Any = None


class ResponsesRequest(OpenAIRequest):
    """A request to answer a conversation, which is formatted with the model's own chat template."""

    sampling_names = {"max_output_tokens": "max_new_tokens"} | SAMPLING_NAMES
    unsupported = _UNSUPPORTED
    response_model = ResponsesResponse
    event_model = ResponsesEvent
    example: ClassVar[Json] = {"input": "Hello", "max_output_tokens": 20}

    input: Input
    instructions: String = ""
    tools: Tools = Field([])
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[String] = Field([], fail_fast=True, description="Only `message.output_text.logprobs` adds anything.")
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: TemplateArguments | None = None
    store: bool = Field(False, description="False keeps it out of captures. No response can be fetched later.")

    # These fields are accepted and ignored. They only label a request, or configure what Handrail never does: running
    # hosted tools, generating images and padding events.
    client_metadata: Any = None
    access_programs: Any = None
    storage_routing: Any = None
    max_tool_calls: Any = None
    image: Any = None
    stream_options: Any = None

    _repeated: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_options_as_sent(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        body = handler(value)
        body._repeated = _REPEATED | {name: value[name] for name in _REPEATED if value.get(name) is not None}
        return body

    def to_requests(self, settings: Settings) -> list[Request]:
        tools = [tool.function for tool in self._offered_tools()]
        bounded_copy([tool.parameters for tool in tools], "tools")  # so far, each list was only checked alone
        effort = self.reasoning.effort if self.reasoning else None
        last = self.input[-1] if isinstance(self.input, list) else None
        chat = Chat(
            self._messages(),
            to_tool_use(tools, self.tool_choice, self.parallel_tool_calls),
            self.chat_template_kwargs or {},
            effort,
            effort_field=effort_field(effort, "reasoning.effort"),
            continue_final_message=isinstance(last, MessageItem) and last.status in ("in_progress", "incomplete"),
            system_suffix=VERBOSITY_SENTENCES[self.text.verbosity] if self.text else "",
        )
        params = self.params.with_options(details=self._scored, top_n_tokens=self.top_logprobs)
        grammar = self.text.format.to_grammar("text.format") if self.text and self.text.format else None
        if_no_room = "cut_prompt" if self.truncation == "auto" else "cut_reply"
        return [self._request(chat, params, grammar, if_no_room=if_no_room, field="input")]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> ResponsesResponse:
        return self._writer(outputs[0].model).whole(outputs[0])

    @classmethod
    def to_token_count(cls, count: int) -> TokenCount:
        return {"object": "response.input_tokens", "input_tokens": count}

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        return ResponseStream(self._writer(prepared[0].identity.name))

    @property
    def _scored(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def _messages(self) -> tuple[Message, ...]:
        if isinstance(self.input, str):
            messages = [Message(role="user", content=self.input)]
        else:
            messages = [turn for at, item in enumerate(self.input) if (turn := item.to_message(f"input[{at}]"))]
        if self.instructions:
            messages.insert(0, Message(role="system", content=self.instructions))
        return join_turns(messages)

    def _offered_tools(self) -> list[OfferedTool]:
        """Return the request's tools, then the tools that its items add. If two share a name, the later one is kept."""
        items = self.input if isinstance(self.input, list) else []
        lists = [item.tools for item in items if isinstance(item, AdditionalToolsItem | ToolSearchOutputItem)]
        added = {tool.function.name: tool for tools in lists for tool in offered_tools(tools)}
        own = [added.pop(tool.function.name, tool) for tool in offered_tools(self.tools)]
        return [*own, *added.values()]

    def _writer(self, model: str) -> ResponseWriter:
        return ResponseWriter(model, self._repeated | _STATELESS, self._offered_tools(), self._scored)
