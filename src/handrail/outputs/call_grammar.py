"""The grammar of a forced tool call, in the format that the model's chat template uses.

The format, or spelling, is learnt by rendering sample calls and finding their made-up names in the result.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from handrail.core.output_format import Region
from handrail.core.prompt import MessageToolCall, Tool, ToolUse
from handrail.core.request import Grammar
from handrail.outputs.argument_grammar import ArgumentRules, PairSpelling, UnspellableError
from handrail.outputs.grammar import lark_literal, lark_rule

_NAME, _OTHER = "zqcalled", "zqother"
_ARGUMENTS = {"zqc": 7001, "zqb": "zqvalue", "zqa": 7002}  # the string stays in the middle if a template sorts them
SAMPLE_TOOLS = (Tool(_NAME, None, {"properties": {key: {"const": _ARGUMENTS[key]} for key in _ARGUMENTS}}),)
SAMPLE_CALLS: tuple[MessageToolCall, ...] = (
    {"id": "zq0000001", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}},
    {"id": "zq0000002", "type": "function", "function": {"name": _OTHER, "arguments": {}}},
)
_SAMPLE_ID, _ANY_ID = re.compile("zq000000[12]"), "[A-Za-z0-9]{9}"
_AS_JSON = re.compile(rf'(.*?){_NAME}(.*?)(\{{\s*"zq[ac]".*?\}})(.*)', re.DOTALL)
_AS_PAIRS = re.compile(
    rf"(?P<start>.*?){_NAME}(?P<first>.*?)zq(?P<key>[ac])(?P<assign>.*?)700\d(?P<between>.*?)"
    r"zqb(?P=assign)(?P<quote>.*?)zqvalue(?P=quote)(?P=between)zq[ac](?P=assign)700\d(?P<end>.*)",
    re.DOTALL,
)
_PLAIN_NAME = re.compile(r"[\w.:/-]+")

# A schema with none of these asks for no arguments.
_ARGUMENT_KEYWORDS = (
    "properties", "required", "additionalProperties", "patternProperties", "minProperties", "$ref", "anyOf", "oneOf",
    "allOf", "enum", "const",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class CallSpelling:
    """The text that a model writes around its tool calls.

    A reply has `start`, a name and its arguments; then `link`, a name and its arguments for each further call; and then
    `end`.
    """

    start: str
    # None allows only one call: a model that never learnt to make several would repeat its call without end.
    link: str | None
    end: str
    arguments: str | PairSpelling  # for JSON arguments, the text between the name and the object

    def region(self, tools: Sequence[Tool]) -> Region:
        """Return the region that parses these calls and streams their JSON arguments.

        Streaming them before they are complete is safe, because the grammar guarantees that they are valid.
        """
        assert isinstance(self.arguments, str)
        names = "|".join(sorted((re.escape(tool.name) for tool in tools), key=len, reverse=True))
        head = f"(?P<name>{names}){_pattern(self.arguments)}"
        link = "" if self.link is None else _pattern(self.link) + head
        open = _pattern(self.start.lstrip()) + head
        return Region("tool_calls", open, _pattern(self.end), "json", link=link, streamed=True)


_HERMES_START, _HERMES_END = '<tool_call>\n{"name": "', "}\n</tool_call>"
HERMES = CallSpelling(_HERMES_START, None, _HERMES_END, '", "arguments": ')


def learn_spelling(one: str, two: str, bare: str) -> CallSpelling | None:
    """Infer a template's call format from how it renders `SAMPLE_CALLS`. Return None if that is not recognised.

    `one` is its text for the first sample, `two` for both, and `bare` for the second, which has no arguments.
    """
    one = one.rstrip()
    arguments: str | PairSpelling | None = None
    if found := _AS_JSON.fullmatch(one):
        with suppress(ValueError):
            start, arguments, end = found[1], found[2] if json.loads(found[3]) == _ARGUMENTS else None, found[4]
    if arguments is None and (found := _AS_PAIRS.fullmatch(one)) and _OTHER in bare:
        start, without = found["start"], bare.strip().partition(_OTHER)[2]
        end = common_prefix(found["end"][::-1], without[::-1])[::-1]
        close = found["end"].removesuffix(end)
        if found["between"].startswith(close) and (close or found["quote"]):
            arguments = PairSpelling(
                first=found["first"],
                assign=found["assign"],
                quote=found["quote"],
                close=close,
                between=found["between"].removeprefix(close),
                empty=without.removesuffix(end),
                tags=tuple(re.findall(r"<[^<>]+>", end)),
                sorted=found["key"] == "a",
            )
    if arguments is None or one.count(_NAME) > 1:
        return None
    # The link is the text between the end of the first call's arguments and the second call's name.
    shared = one.removesuffix(end)
    before, has_second, _ = two.partition(_OTHER)
    link = before.removeprefix(shared) if has_second and before.startswith(shared) else None
    return CallSpelling(start, link, end, arguments)


def common_prefix(one: str, other: str) -> str:
    return one[: next((at for at, letter in enumerate(one) if not other.startswith(letter, at)), None)]


def call_rules(use: ToolUse, spelling: CallSpelling) -> tuple[str, CallSpelling]:
    """Return the Lark lines that define the rule `calls`, and the spelling that they use.

    That is `spelling`, or Hermes' format if `spelling` cannot express these tools.
    """
    tools = [tool for tool in use.tools if use.only in (None, tool.name)]
    try:
        # Each schema is compiled on its own, so that its $refs keep their meaning.
        arguments = [_arguments_rules(f"arguments_{at}", tool, spelling.arguments) for at, tool in enumerate(tools)]
    except UnspellableError:
        return call_rules(use, HERMES)
    # A tool chosen by name is called once.
    more = f"({_lark(spelling.link)} call)*" if spelling.link is not None and use.parallel and not use.only else ""
    options = " | ".join(f"{lark_literal(tool.name)} arguments_{at}" for at, tool in enumerate(tools))
    lines = f"calls: {lark_opening(spelling.start)} call {more} {_lark(spelling.end)}\ncall: {options}\n"
    return lines + "".join(arguments), spelling


def _arguments_rules(name: str, tool: Tool, spelling: str | PairSpelling) -> str:
    schema: Mapping[str, object] = {**(tool.parameters or {}), "type": "object"}
    takes_some = any(schema.get(keyword) not in (None, False, [], {}) for keyword in _ARGUMENT_KEYWORDS)
    if isinstance(spelling, PairSpelling):
        if not _PLAIN_NAME.fullmatch(tool.name):
            raise UnspellableError
        return ArgumentRules(name, schema, spelling).lines() if takes_some else f"{name}: {_lark(spelling.empty)}\n"
    if not takes_some:
        return f'{name}: {_lark(spelling)} "{{}}"\n'
    rule = lark_rule(f"{name}_json", Grammar("json_schema", schema, "tools"))
    return f"{name}: {_lark(spelling)} {name}_json\n{rule}"


def lark_opening(text: str) -> str:
    """Return Lark for `text` with its leading whitespace optional, since a model may leave that out."""
    lead = text.removesuffix(text.lstrip())
    return f"{lark_literal(lead)}? {_lark(text.lstrip())}" if lead else _lark(text)


def _lark(text: str) -> str:
    """Return Lark for `text`, with a pattern for any call id in place of each sample id."""
    return f" /{_ANY_ID}/ ".join(map(lark_literal, _SAMPLE_ID.split(text)))


def _pattern(text: str) -> str:
    return _ANY_ID.join(map(re.escape, _SAMPLE_ID.split(text)))
