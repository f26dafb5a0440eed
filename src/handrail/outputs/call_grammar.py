"""The grammar of a forced call, spelt as the model's template spells a sample call."""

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
    """Calls are `start`, a name and its arguments, then `link` and the same for each other, and `end`."""

    start: str
    link: str | None  # None: there is one call. A model that never learnt to make more repeats it without end
    end: str
    arguments: str | PairSpelling  # the text between a name and its arguments, if those are a JSON object

    def region(self, tools: Sequence[Tool]) -> Region:
        """Reads calls with JSON arguments as they stream, which is safe as the grammar vouches for them."""
        assert isinstance(self.arguments, str)
        names = "|".join(sorted((re.escape(tool.name) for tool in tools), key=len, reverse=True))
        head = f"(?P<name>{names}){_pattern(self.arguments)}"
        link = "" if self.link is None else _pattern(self.link) + head
        open = _pattern(self.start.lstrip()) + head
        return Region("tool_calls", open, _pattern(self.end), "json", link=link, streamed=True)


_HERMES_START, _HERMES_END = '<tool_call>\n{"name": "', "}\n</tool_call>"
HERMES = CallSpelling(_HERMES_START, None, _HERMES_END, '", "arguments": ')


def learn_spelling(one: str, two: str, bare: str) -> CallSpelling | None:
    """From what a template writes for the first of the sample calls, for both, and for the second."""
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
    # What stands between the first call's arguments and its end is where the link starts.
    shared = one.removesuffix(end)
    before, has_second, _ = two.partition(_OTHER)
    link = before.removeprefix(shared) if has_second and before.startswith(shared) else None
    return CallSpelling(start, link, end, arguments)


def common_prefix(one: str, other: str) -> str:
    return one[: next((at for at, letter in enumerate(one) if not other.startswith(letter, at)), None)]


def call_rules(use: ToolUse, spelling: CallSpelling) -> tuple[str, CallSpelling]:
    """Lines that define the rule `calls`, and their spelling: Hermes', if the given one cannot spell these tools."""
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
    """A model may leave out the whitespace that its template puts before a mark."""
    lead = text.removesuffix(text.lstrip())
    return f"{lark_literal(lead)}? {_lark(text.lstrip())}" if lead else _lark(text)


def _lark(text: str) -> str:
    """Where the template wrote a call's id, the model makes one up."""
    return f" /{_ANY_ID}/ ".join(map(lark_literal, _SAMPLE_ID.split(text)))


def _pattern(text: str) -> str:
    return _ANY_ID.join(map(re.escape, _SAMPLE_ID.split(text)))
