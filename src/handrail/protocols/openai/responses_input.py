"""The items and tools of a request to `/v1/responses`, as a chat's messages and functions.

A model knows only functions. So a custom tool, which takes free text, is shown to it as a function of one string, and
a tool in a namespace as one whose name starts with the namespace's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from handrail.core.errors import InputError
from handrail.core.prompt import Message, Tool
from handrail.core.settings import Settings
from handrail.protocols.base import Json, RequestModel, String, of_type, one_of, type_tag
from handrail.protocols.grammars import BOUNDED_TOOLS, FunctionDefinition, ToolName
from handrail.protocols.messages import Arguments, ChatMessage, Content, not_empty, to_turn, tool_call


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class MessageItem(ChatMessage):
    type: Literal["message"] = "message"
    status: Any = None


class ThoughtPart(RequestModel):
    text: String


class ReasoningItem(RequestModel):
    type: Literal["reasoning"]
    content: list[ThoughtPart] = Field([], fail_fast=True)
    summary: list[ThoughtPart] = Field([], fail_fast=True)

    def to_message(self, field: str) -> Message | None:
        """None for another model's encrypted thought."""
        thought = "\n\n".join(part.text for part in self.content or self.summary)
        return Message(role="assistant", content="", reasoning_content=thought) if thought else None


class CallItem(RequestModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: String
    name: String
    namespace: String | None = None
    arguments: Arguments = Field({}, description="Of a function.")
    input: String = Field("", description="Of a custom tool.")

    def to_message(self, field: str) -> Message:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        call = tool_call(self.call_id, _qualified(self.namespace, self.name), arguments)
        return Message(role="assistant", content="", tool_calls=[call])


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: String = ""
    output: Content

    def to_message(self, field: str) -> Message:
        return to_turn("tool", self.output, f"{field}.output") | {"tool_call_id": self.call_id}


_ITEM_TAGS: dict[Any, str] = {
    "message": "<message>",
    None: "<message>",
    "reasoning": "<reasoning>",
    **dict.fromkeys(("function_call", "custom_tool_call"), "<call>"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "<output>"),
}
InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[CallItem, Tag("<call>")]
    | Annotated[CallOutputItem, Tag("<output>")],
    one_of("an item", lambda item: _ITEM_TAGS[item.get("type")]),
    of_type(
        *_ITEM_TAGS,
        advice="Send only messages, reasoning, tool calls and their outputs, each whole: nothing is stored.",
    ),
]
Input = Annotated[
    Annotated[String, Tag("<string>")]
    | Annotated[list[InputItem], Field(min_length=1, fail_fast=True), BeforeValidator(not_empty), Tag("<array>")],
    one_of("a string or a list of items"),
]


class FunctionTool(FunctionDefinition):
    type: Literal["function"] = "function"

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        nested = given.get("function")  # as a chat completion has it
        return nested if isinstance(nested, dict) else given


class CustomToolFormat(RequestModel):
    type: Literal["text", "grammar"]
    syntax: String = ""
    definition: String = ""


class CustomTool(RequestModel):
    type: Literal["custom"]
    name: ToolName
    description: String | None = None
    format: CustomToolFormat | None = None

    def to_tool(self) -> Tool:
        text = {"type": "string"}
        if self.format and self.format.type == "grammar":
            text["description"] = f"Follows this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(
            self.name, self.description, {"type": "object", "properties": {"input": text}, "required": ["input"]}
        )


_NOT_HOSTED = "The server runs no tools itself. Remove it, or offer a function that your client runs."
_Function, _Custom = Tag("<function>"), Tag("<custom>")
CallableTool = Annotated[
    Annotated[FunctionTool, _Function] | Annotated[CustomTool, _Custom],
    type_tag("function"),
    of_type("function", "custom", None, advice=_NOT_HOSTED),
]


class NamespaceTool(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: String | None = None
    tools: Annotated[list[CallableTool], BOUNDED_TOOLS]


class OfflineSearchTool(RequestModel):
    """Codex offers this by default. It may search only pages that the server has stored, which are none."""

    type: Literal["web_search"]
    external_web_access: Literal[False]

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("external_web_access") is not False:
            raise InputError("type", f"'web_search' is not supported. {_NOT_HOSTED}")
        return given


AnyTool = Annotated[
    Annotated[FunctionTool, _Function]
    | Annotated[CustomTool, _Custom]
    | Annotated[NamespaceTool, Tag("<namespace>")]
    | Annotated[OfflineSearchTool, Tag("<web_search>")],
    type_tag("function"),
    of_type("function", "custom", "namespace", "web_search", None, advice=_NOT_HOSTED),
]


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the model sees it, and as the caller named it."""

    function: Tool
    name: str
    namespace: str | None
    custom: bool


def offered_tools(tools: Sequence[AnyTool], namespace: NamespaceTool | None = None) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from offered_tools(tool.tools, tool)
        elif not isinstance(tool, OfflineSearchTool):
            function, within = tool.to_tool(), namespace.name if namespace else None
            function = replace(function, name=_qualified(within, tool.name))
            yield OfferedTool(function, tool.name, within, isinstance(tool, CustomTool))
