"""Separates a reply's tool calls from its text, in the formats that models write."""

import json
import re
import secrets
import string
from collections.abc import Callable, Collection, Iterator

from handrail.core.output import ToolCall
from handrail.core.prompt import ToolUse
from handrail.core.request import ToolCallFormat
from handrail.outputs.parsers import StringMatcher

# Hermes and Qwen: each call in its own pair of tags.
HERMES = ToolCallFormat(
    marker="<tool_call>",
    start="<tool_call>\n",
    link="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    arguments_key="arguments",
    signature="<tool_call>",
)
# Mistral: a marker, then a JSON list of calls.
MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]",
    start="[TOOL_CALLS] [",
    link=", ",
    end="]",
    arguments_key="arguments",
    signature="[TOOL_CALLS]",
)
# Llama 3.1: the reply is the call, with or without a marker before it.
LLAMA = ToolCallFormat(
    marker="<|python_tag|>",
    start="",
    link="; ",
    end="",
    arguments_key="parameters",
    signature='"parameters":',
)
FORMATS = (HERMES, MISTRAL, LLAMA)

_LONGEST_GAP = 256  # characters between a marker and its call
_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+":\s*')
_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})


def detect_format(written: str) -> ToolCallFormat:
    """The format of a call as a template writes it. Hermes if none fits, as Handrail's own tool prompt asks for it."""
    return next((format for format in FORMATS if format.signature in written), HERMES)


class ToolCallParser:
    """A free model's call is held until it is whole: if it then proves not to be a call, it is given back as text.

    A call under a grammar is certain, so its arguments stream.
    """

    def __init__(self, use: ToolUse, enforced: ToolCallFormat | None) -> None:
        self._num_calls = 0
        self._names = frozenset(tool.name for tool in use.tools)
        self._enforced = enforced
        self._required = use.choice == "required"
        self._formats = {} if enforced else {format.marker: format for format in FORMATS}
        self._markers = StringMatcher(self._formats)
        self._out: list[str | ToolCall] = []
        # A reply starts in a gap: a call may come first, in a format that needs no marker.
        self._format = enforced or LLAMA
        self._gap = ""
        self._after_call = False
        self._object = _CallObject(0)
        self._state: Callable[[str], str] = self._in_gap

    def push(self, text: str) -> Iterator[str | ToolCall]:
        while text:
            text = self._state(text)
        out, self._out = self._out, []
        return iter(out)

    def flush(self) -> str:
        if self._state == self._in_text:
            return self._markers.flush()
        if self._enforced and (self._state == self._in_object or self._after_call or self._required):
            return ""
        if self._state == self._in_object:
            return self._unspent_gap() + self._object.text
        closes_call = self._after_call and self._format.end.strip().startswith(self._gap.strip())
        return "" if closes_call else self._unspent_gap()

    def _in_text(self, text: str) -> str:
        before, marker, rest = self._markers.push(text)
        self._out.append(before)
        if marker:
            self._format, self._gap, self._after_call = self._formats[marker], marker, False
            self._state = self._in_gap
        return rest

    def _in_gap(self, text: str) -> str:
        """Between a marker or a call, and the next call."""
        format = self._format
        ways = [_without_spaces(format.link)] if self._after_call else [_without_spaces(format.start), format.marker]
        for at, letter in enumerate(text):
            if letter == "{" and _without_spaces(self._gap) in ways:
                self._object, self._state = _CallObject(self._num_calls), self._in_object
                return text[at:]
            gap = _without_spaces(self._gap + letter)
            if len(self._gap) > _LONGEST_GAP or not any(way.startswith(gap) for way in (*ways, self._end())):
                return self._leave_gap() + text[at:]
            self._gap += letter
        return ""

    def _leave_gap(self) -> str:
        """The part of the gap that is to be read again, as text."""
        gap, self._state = self._unspent_gap(), self._in_text
        if not self._after_call and gap.startswith(marker := self._format.marker):
            self._out.append(marker)
            return gap.removeprefix(marker)
        return gap

    def _in_object(self, text: str) -> str:
        rest = self._object.read(text)
        if self._enforced and (part := self._object.streamed()):
            self._out.append(part)
        if not self._object.complete:
            return ""
        if not self._enforced:
            part = self._object.parsed(self._names)
            self._out.append(part or self._unspent_gap() + self._object.text)
            if part is None:
                self._state = self._in_text
                return rest
        self._num_calls += 1
        self._gap, self._after_call, self._state = "", True, self._in_gap
        return rest

    def _end(self) -> str:
        return _without_spaces(self._format.end) if self._after_call else ""

    def _unspent_gap(self) -> str:
        """The gap, less what closed the call before it."""
        end = self._end()
        return self._gap.lstrip().removeprefix(end) if end and self._gap.lstrip().startswith(end) else self._gap


class _CallObject:
    """One call's JSON object, read as it streams."""

    def __init__(self, index: int) -> None:
        self.complete = False
        self._index = index
        self._letters: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = False
        self._arguments: slice | None = None  # the part that is not yet streamed
        self._named = False

    @property
    def text(self) -> str:
        return "".join(self._letters)

    def read(self, text: str) -> str:
        """Takes text up to the object's closing brace, and returns the rest."""
        for at, letter in enumerate(text):
            self._letters.append(letter)
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == '"':
                self._in_string = True
            elif letter == "{":
                self._depth += 1
                if self._depth == 2 and self._arguments is None:
                    self._arguments = slice(len(self._letters) - 1, None)
            elif letter == "}":
                self._depth -= 1
                if self._depth == 1 and self._arguments is not None:
                    self._arguments = slice(self._arguments.start, len(self._letters))
                if self._depth == 0:
                    self.complete = True
                    return text[at + 1 :]
        return ""

    def streamed(self) -> ToolCall | None:
        """What is new since the last call. Only for an object that a grammar vouches for."""
        if self._arguments is None or not (fresh := "".join(self._letters[self._arguments])):
            return None
        self._arguments = slice(self._arguments.start + len(fresh), self._arguments.stop)
        if self._named or not (head := _HEAD.match(self.text)):
            return ToolCall("", "", fresh, self._index)
        self._named = True
        return ToolCall(_new_call_id(), head[1], fresh, self._index)

    def parsed(self, names: Collection[str]) -> ToolCall | None:
        """The whole call, if it is valid JSON and names one of the tools."""
        try:
            call = json.loads(self.text, strict=False)
            if not _KEYS.issuperset(call):
                return None
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or name not in names or not isinstance(arguments, dict | None):
                return None
            text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
            text.encode()  # raises on half a surrogate pair
        except (ValueError, RecursionError):
            return None
        return ToolCall(_new_call_id(), name, text, self._index)


def _new_call_id() -> str:
    """Nine letters or digits, the only form that Mistral's models know. Other models take any."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
