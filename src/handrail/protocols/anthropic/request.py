"""Anthropic's request to `/v1/messages`, and its conversion to a chat."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, Tag, model_validator

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.prompt import Chat, Message, ReasoningEffort, Tool, ToolUse
from handrail.core.request import Grammar, Request
from handrail.core.settings import Settings
from handrail.core.validation import Positive
from handrail.protocols.anthropic import response
from handrail.protocols.api import SAMPLING_NAMES, APIRequest, TemplateArguments, effort_field
from handrail.protocols.base import (
    PreparedPrompt,
    RequestModel,
    StreamEncoder,
    StrictModel,
    String,
    Unsupported,
    expect,
    of_type,
    one_of,
    type_tag,
)
from handrail.protocols.grammars import ResponseFormat
from handrail.protocols.images import ImagePart, with_images
from handrail.protocols.messages import (
    Arguments,
    Content,
    ResultContent,
    TextPart,
    join_turns,
    not_empty,
    to_turn,
    tool_call,
)
from handrail.protocols.tools import BOUNDED_TOOLS, ObjectSchema, ToolName, to_tool_use

_NOT_HOSTED = "The server has no tools of its own. Remove it, or define a tool that your client runs."
_HOSTED_TYPE = r"^(web_search|web_fetch|code_execution|advisor|tool_search_tool|mcp_toolset)(_\w+)?$"
_KEEP_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_UNSUPPORTED: Unsupported = {
    "context_management": (({}, {"edits": []}, _KEEP_THOUGHTS), "Shorten the history in the client, or set truncate."),
    "compaction": ((), "Shorten the history in the client, or set truncate."),
    "thread": ((), "Nothing is stored, so send the whole conversation in messages."),
    "resumption": ((), "Nothing is stored. Remove it."),
    "container": ((), _NOT_HOSTED),
    "mcp_servers": (([],), _NOT_HOSTED),
    "server_timeout_minutes": ((), "The setting request_timeout decides that."),
}
# Claude Code opens its system prompt with a block that is meant for Anthropic's billing. It differs between requests,
# so it would keep everything after it out of the prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


def _is_billing_note(block: object) -> bool:
    return isinstance(block, TextPart) and block.text.startswith(_BILLING_NOTE)


class ThinkingParam(RequestModel):
    type: Literal["thinking"]
    thinking: String = ""
    signature: Annotated[String, AfterValidator(response.thought_in)] = ""  # decoded to the thought in it, if any


class RedactedThinkingParam(RequestModel):
    """An encrypted thought. Only Anthropic can read it, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]


class ToolUseParam(RequestModel):
    type: Literal["tool_use"]
    id: String
    name: String
    input: Arguments


class ToolResultParam(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: String
    content: ResultContent = ""
    is_error: bool = False

    def to_message(self, field: str) -> Message:
        lead = "Error: " if self.is_error else ""  # chat templates have no flag for a failed call
        turn = to_turn("tool", self.content, f"{field}.content", "\n")
        images = [replace(image, offset=len(lead) + image.offset) for image in turn.get("images", ())]
        return with_images(turn, images) | {"content": lead + turn["content"], "tool_call_id": self.tool_use_id}


BlockParam = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ImagePart, Tag("<image>")]
    | Annotated[ThinkingParam, Tag("<thinking>")]
    | Annotated[RedactedThinkingParam, Tag("<redacted_thinking>")]
    | Annotated[ToolUseParam, Tag("<tool_use>")]
    | Annotated[ToolResultParam, Tag("<tool_result>")],
    type_tag(),
    of_type(
        "text",
        "image",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        advice="Send only text, images, thoughts, tool calls and their results.",
    ),
]
_ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class MessageParam(RequestModel):
    expected = "a message with a role and content"

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Annotated[String, Tag("<string>")] | Annotated[list[BlockParam], Field(fail_fast=True), Tag("<array>")],
        one_of("a string or a list of blocks"),
    ]

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("tool_calls"):
            raise InputError("tool_calls", "belongs to /v1/chat/completions; here, use blocks of type tool_use.")
        return given

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for index, block in enumerate(() if isinstance(self.content, str) else self.content):
            if (role := _ROLE_OF.get(block.type, self.role)) != self.role:
                raise InputError(f"content[{index}]", f"belongs in a message whose role is {role}.")
        return self

    def to_messages(self, field: str) -> Iterator[Message]:
        """Yield a message for each thought, tool call and result, and then one message with all text and images."""
        if isinstance(self.content, str):
            yield Message(role=self.role, content=self.content)
            return
        for index, block in enumerate(self.content):
            if isinstance(block, ThinkingParam):
                yield Message(role="assistant", content="", reasoning_content=block.thinking or block.signature)
            elif isinstance(block, ToolUseParam):
                yield Message(role="assistant", content="", tool_calls=[tool_call(block.id, block.name, block.input)])
            elif isinstance(block, ToolResultParam):
                yield block.to_message(f"{field}.content[{index}]")
        if any(isinstance(block, TextPart | ImagePart) for block in self.content):
            yield to_turn(self.role, self.content, f"{field}.content", "\n")


class ToolParam(RequestModel):
    name: ToolName
    description: String | None = None
    input_schema: ObjectSchema
    input_examples: list[Json] | None = None

    def to_tool(self) -> Tool:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return Tool(self.name, self.description, self.input_schema | examples)


class HostedToolParam(RequestModel):
    """A tool that Anthropic's servers would run. It is accepted, but the model is not offered it."""

    type: str = Field(pattern=_HOSTED_TYPE)


def _tool_tag(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return "<hosted>" if isinstance(kind, str) and re.match(_HOSTED_TYPE, kind) else "<custom>"


AnyTool = Annotated[
    Annotated[ToolParam, of_type("custom", None, advice=_NOT_HOSTED), Tag("<custom>")]
    | Annotated[HostedToolParam, Tag("<hosted>")],
    one_of("a tool", _tool_tag),
]


class ToolChoiceParam(StrictModel):
    expected = 'an object such as {"type": "auto"}'

    type: Literal["auto", "any", "tool", "none"]
    name: String | None = None
    disable_parallel_tool_use: bool = False

    def to_tool_use(self, tools: Sequence[Tool]) -> ToolUse | None:
        choice = {"any": "required", "tool": {"name": self.name}}.get(self.type, self.type)
        return to_tool_use(tools, choice, not self.disable_parallel_tool_use)


class ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = Field(None, description="Chooses the effort. Only `max_tokens` ends a thought.")
    display: String | None = Field(None, description="`omitted` leaves the thought's text out of the reply.")
    block_binding: Any = None  # an option for signatures, which Handrail does not check

    def to_effort(self) -> ReasoningEffort | None:
        if self.type != "enabled":
            return "none" if self.type == "disabled" else None
        budget = self.budget_tokens or 4096
        return "low" if budget < 4096 else "medium" if budget < 16_384 else "high"


class OutputConfig(StrictModel):
    unsupported: ClassVar[Unsupported] = {"task_budget": ((), "Use max_tokens.")}

    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = Field(None, description='`{"type": "json_schema", "schema": SCHEMA}`.')


class MessagesRequest(APIRequest):
    """A request to answer a chat, which is formatted with the model's own chat template."""

    errors = response.ERRORS
    sampling_names = {"max_tokens": "max_new_tokens", "stop_sequences": "stop"} | SAMPLING_NAMES
    unsupported = _UNSUPPORTED
    allows_no_tokens = True
    response_model = response.MessagesResponse
    event_model = response.MessagesEvent
    example: ClassVar[Json] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}

    messages: Annotated[
        list[MessageParam],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(not_empty),
        expect(list, "a list of messages, each with a role and content"),
    ]
    system: Content = ""
    tools: Annotated[list[AnyTool], BOUNDED_TOOLS] = Field([])
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = Field(None, description="The older name of `output_config.format`.")
    chat_template_kwargs: TemplateArguments | None = None

    # These fields are accepted and ignored. They only label a request, or configure Anthropic's own hosting.
    cache_control: Any = None
    anthropic_version: Any = None
    anthropic_beta: Any = None
    billing_policy: Any = None
    diagnostics: Any = None
    fallbacks: Any = None
    fallback_credit_token: Any = None
    inference_geo: Any = None
    speed: Any = None
    safeguards: Any = None  # Claude Code gets no verdict on its tool calls, and so judges them itself

    def to_requests(self, settings: Settings) -> list[Request]:
        tools = [tool.to_tool() for tool in self.tools if isinstance(tool, ToolParam)]
        if self.tools and not tools:
            # Claude Code searches the web with such a request, and would take whatever the model wrote for results.
            raise InputError("tools[0].type", f"names a hosted tool, and the request has no other. {_NOT_HOSTED}")
        effort = self.thinking.to_effort() if self.thinking else None
        if effort != "none" and self.output_config:
            effort = self.output_config.effort or effort
        chat = Chat(
            self._messages(),
            self.tool_choice.to_tool_use(tools) if self.tool_choice else to_tool_use(tools, "auto", parallel=True),
            self.chat_template_kwargs or {},
            effort,
            effort_field=effort_field(effort, "thinking"),
        )
        return [self._request(chat, self.params, self._grammar(), field="messages")]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> response.MessagesResponse:
        return response.to_response(outputs[0], outputs[0].model, self._omits_thinking)

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        name = prepared[0].identity.name
        return response.MessageStream(name, len(prepared[0].prompt_token_ids), self._omits_thinking)

    @property
    def _omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def _messages(self) -> tuple[Message, ...]:
        blocks = self.system
        if not isinstance(blocks, str):
            blocks = [block for block in blocks if not _is_billing_note(block)]
        system = to_turn("system", blocks, "system", "\n")
        parts = [part for at, message in enumerate(self.messages) for part in message.to_messages(f"messages[{at}]")]
        return join_turns([system, *parts] if system["content"] or "images" in system else parts)

    def _grammar(self) -> Grammar | None:
        if self.output_config and self.output_config.format:
            if self.output_format:
                raise InputError("output_format", "means the same as output_config.format. Send one of them.")
            return self.output_config.format.to_grammar("output_config.format")
        return self.output_format.to_grammar("output_format") if self.output_format else None
