"""The tools of a request to `/v1/responses`, and their conversion to functions.

A model knows only functions. So a custom tool, which takes free text, becomes a function of one string. A tool in a
namespace becomes a function whose name starts with the namespace. A hosted tool is left out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator, Tag

from handrail.core.json_values import Json
from handrail.core.prompt import Tool
from handrail.core.settings import Settings
from handrail.protocols.base import RequestModel, String, of_type, type_tag
from handrail.protocols.tools import BOUNDED_TOOLS, FunctionDefinition, ObjectSchema, ToolName

TOOL_SEARCH = "tool_search"  # the name under which the model sees the client's search for more tools

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
HostedType = Literal[
    "web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11", "file_search",
    "code_interpreter", "image_generation", "mcp", "programmatic_tool_calling", "clock", "video_read",
]  # fmt: skip


def qualified_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class OfferedTool:
    """A tool as the function that the model sees, with the name, call type and namespace that the caller uses."""

    function: Tool
    name: str
    call_type: CallType
    namespace: str | None = None


class FunctionTool(FunctionDefinition):
    type: Literal["function"] = "function"

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        nested = given.get("function")  # a chat completion's tools nest the definition under this key
        return nested if isinstance(nested, dict) else given

    def offered(self) -> Iterator[OfferedTool]:
        yield OfferedTool(self.to_tool(), self.name, "function_call")


class CustomToolFormat(RequestModel):
    type: Literal["text", "grammar"]
    syntax: String = ""
    definition: String = ""


class CustomTool(RequestModel):
    type: Literal["custom"]
    name: ToolName
    description: String | None = None
    format: CustomToolFormat | None = None

    def offered(self) -> Iterator[OfferedTool]:
        text = {"type": "string"}
        if self.format and self.format.type == "grammar":
            text["description"] = f"Follows this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        yield OfferedTool(Tool(self.name, self.description, parameters), self.name, "custom_tool_call")


_USE_A_FUNCTION = "Offer it as a function that your client runs."
_Function, _Custom = Tag("<function>"), Tag("<custom>")
CallableTool = Annotated[
    Annotated[FunctionTool, _Function] | Annotated[CustomTool, _Custom],
    type_tag("function"),
    of_type("function", "custom", None, advice=_USE_A_FUNCTION),
]


class NamespaceTool(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: String | None = None
    tools: Annotated[list[CallableTool], BOUNDED_TOOLS]

    def offered(self) -> Iterator[OfferedTool]:
        for tool in offered_tools(self.tools):
            function = replace(tool.function, name=qualified_name(self.name, tool.name))
            yield replace(tool, function=function, namespace=self.name)


class ToolSearchTool(RequestModel):
    """A tool that searches for more tools. The model is offered it only if the client runs the search."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: String | None = None
    parameters: ObjectSchema | None = None

    def offered(self) -> Iterator[OfferedTool]:
        if self.execution == "client":
            yield OfferedTool(Tool(TOOL_SEARCH, self.description, self.parameters), TOOL_SEARCH, "tool_search_call")


class HostedTool(RequestModel):
    """A tool that OpenAI's servers would run. Agents send such tools by default, so it is left out and not refused."""

    type: HostedType

    def offered(self) -> Iterator[OfferedTool]:
        yield from ()


_TOOL_TAGS: dict[Any, str] = {
    None: "<function>",
    **{kind: f"<{kind}>" for kind in ("function", "custom", "namespace", "tool_search")},
    **dict.fromkeys(get_args(HostedType), "<hosted>"),
}
AnyTool = Annotated[
    Annotated[FunctionTool, _Function]
    | Annotated[CustomTool, _Custom]
    | Annotated[NamespaceTool, Tag("<namespace>")]
    | Annotated[ToolSearchTool, Tag("<tool_search>")]
    | Annotated[HostedTool, Tag("<hosted>")],
    Discriminator(lambda tool: _TOOL_TAGS[tool.get("type")]),
    of_type(*_TOOL_TAGS, advice=_USE_A_FUNCTION),
]
Tools = Annotated[list[AnyTool], BOUNDED_TOOLS]


def offered_tools(tools: Iterable[AnyTool]) -> list[OfferedTool]:
    return [offered for tool in tools for offered in tool.offered()]
