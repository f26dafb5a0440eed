"""Separates a reply's tool calls from its text."""

from collections.abc import Callable, Iterator

from handrail.core.output import ToolCall
from handrail.core.prompt import ToolUse
from handrail.core.request import ToolCallFormat
from handrail.outputs.holdback import Finder
from handrail.outputs.tools import FORMATS, LLAMA
from handrail.outputs.tools.objects import CallObject

_LONGEST_GAP = 256


def _solid(text: str) -> str:
    return "".join(text.split())


class CallReader:
    """A free model's call is held until it is whole: if it then proves not to be a call, it is given back as text.

    A call under a grammar is certain, so its arguments stream.
    """

    def __init__(self, use: ToolUse, enforced: ToolCallFormat | None) -> None:
        self.count = 0
        self._names = frozenset(tool.name for tool in use.tools)
        self._enforced = enforced
        self._required = use.choice == "required"
        self._formats = {} if enforced else {format.marker: format for format in FORMATS}
        self._markers = Finder(self._formats)
        self._out: list[str | ToolCall] = []
        # A reply starts in a gap: a call may come first, in a format that needs no marker.
        self._format = enforced or LLAMA
        self._gap = ""
        self._after_call = False
        self._object = CallObject(0)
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
        return (
            "" if self._format.end.strip().startswith(self._gap.strip()) and self._after_call else self._unspent_gap()
        )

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
        ways = [_solid(format.link)] if self._after_call else [_solid(format.start), format.marker]
        for at, letter in enumerate(text):
            if letter == "{" and _solid(self._gap) in ways:
                self._object, self._state = CallObject(self.count), self._in_object
                return text[at:]
            gap = _solid(self._gap + letter)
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
        self.count += 1
        self._gap, self._after_call, self._state = "", True, self._in_gap
        return rest

    def _end(self) -> str:
        return _solid(self._format.end) if self._after_call else ""

    def _unspent_gap(self) -> str:
        """The gap, less what closed the call before it."""
        end = self._end()
        return self._gap.lstrip().removeprefix(end) if end and self._gap.lstrip().startswith(end) else self._gap
