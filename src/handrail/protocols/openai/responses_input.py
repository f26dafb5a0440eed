"""The input items of a request to `/v1/responses`, and their conversion to chat messages."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, Tag

from handrail.core.errors import InputError
from handrail.core.prompt import Message
from handrail.protocols.base import RequestModel, String, of_type, one_of
from handrail.protocols.messages import Arguments, ChatMessage, Content, ResultContent, not_empty, to_turn, tool_call
from handrail.protocols.openai.responses_tools import TOOL_SEARCH, Tools, offered_tools, qualified_name
from handrail.protocols.results import available

HostedItemType = Literal[
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools",
    "mcp_call",
]  # fmt: skip


class MessageItem(ChatMessage):
    type: Literal["message"] = "message"
    status: Any = None


def _as_written(content: object) -> object:
    """Replace each `encrypted_content` part with its text.

    Codex labels what the sending model wrote as encrypted, but the models served here write plain text.
    """
    if not isinstance(content, list):
        return content
    return [part.get("encrypted_content", part) if isinstance(part, dict) else part for part in content]


class AgentMessageItem(RequestModel):
    """A message between Codex and an agent that Codex has started. The receiving model sees it as a user message."""

    type: Literal["agent_message"]
    content: Annotated[Content, BeforeValidator(_as_written)]

    def to_message(self, field: str) -> Message:
        return to_turn("user", self.content, f"{field}.content")


class ThoughtPart(RequestModel):
    text: String


class ReasoningItem(RequestModel):
    type: Literal["reasoning"]
    content: list[ThoughtPart] = Field([], fail_fast=True)
    summary: list[ThoughtPart] = Field([], fail_fast=True)

    def to_message(self, field: str) -> Message | None:
        """Return the thought as an assistant message, or None if it has no text, as when another model encrypted it."""
        thought = "\n\n".join(part.text for part in self.content or self.summary)
        return Message(role="assistant", content="", reasoning_content=thought) if thought else None


class CallItem(RequestModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: String
    name: String
    namespace: String | None = None
    arguments: Arguments = Field({}, description="The arguments of a function call.")
    input: String = Field("", description="The text that a custom tool is called with.")

    def to_message(self, field: str) -> Message:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        call = tool_call(self.call_id, qualified_name(self.namespace, self.name), arguments)
        return Message(role="assistant", content="", tool_calls=[call])


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: String = ""
    output: ResultContent

    def to_message(self, field: str) -> Message:
        return to_turn("tool", self.output, f"{field}.output") | {"tool_call_id": self.call_id}


class ToolSearchCallItem(RequestModel):
    type: Literal["tool_search_call"]
    call_id: String = ""
    arguments: Arguments = Field({})

    def to_message(self, field: str) -> Message:
        return Message(role="assistant", content="", tool_calls=[tool_call(self.call_id, TOOL_SEARCH, self.arguments)])


class ToolSearchOutputItem(RequestModel):
    """The tools that a search found. They are added to the request's tools, so the message only names them."""

    type: Literal["tool_search_output"]
    call_id: String = ""
    tools: Tools

    def to_message(self, field: str) -> Message:
        lines = [available(tool.function.name) for tool in offered_tools(self.tools)]
        return Message(role="tool", content="\n".join(lines) or "No tools were found.", tool_call_id=self.call_id)


class AdditionalToolsItem(RequestModel):
    """An item that adds tools to the request's own."""

    type: Literal["additional_tools"]
    tools: Tools

    def to_message(self, field: str) -> None:
        return None


class HostedItem(RequestModel):
    """A record of what a hosted tool did earlier, on another server. It is left out of the prompt."""

    type: HostedItemType

    def to_message(self, field: str) -> None:
        return None


def _refuse_reference(item: object) -> object:
    """Refuse an item that only refers to an earlier item by its id, and name the client's setting that fixes it.

    The AI SDK sends such references unless it is told that nothing is stored.
    """
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        fix = "Set `store: false` in your client, so that it sends each item whole"
        where = "In the AI SDK, that is providerOptions: {openai: {store: false}}"
        raise InputError("type", f"'item_reference' is not supported, as nothing is stored. {fix}. {where}.")
    return item


_ITEM_TAGS: dict[Any, str] = {
    "message": "<message>",
    None: "<message>",
    **dict.fromkeys(("function_call", "custom_tool_call"), "<call>"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "<output>"),
    **{
        kind: f"<{kind}>"
        for kind in ("agent_message", "reasoning", "tool_search_call", "tool_search_output", "additional_tools")
    },
    **dict.fromkeys(get_args(HostedItemType), "<hosted>"),
}
InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[AgentMessageItem, Tag("<agent_message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[CallItem, Tag("<call>")]
    | Annotated[CallOutputItem, Tag("<output>")]
    | Annotated[ToolSearchCallItem, Tag("<tool_search_call>")]
    | Annotated[ToolSearchOutputItem, Tag("<tool_search_output>")]
    | Annotated[AdditionalToolsItem, Tag("<additional_tools>")]
    | Annotated[HostedItem, Tag("<hosted>")],
    one_of("an item", lambda item: _ITEM_TAGS[item.get("type")]),
    of_type(*_ITEM_TAGS, advice="Send only messages, reasoning, tools, and calls of functions with their outputs."),
    BeforeValidator(_refuse_reference),
]
Input = Annotated[
    Annotated[String, Tag("<string>")]
    | Annotated[list[InputItem], Field(min_length=1, fail_fast=True), BeforeValidator(not_empty), Tag("<array>")],
    one_of("a string or a list of items"),
]
