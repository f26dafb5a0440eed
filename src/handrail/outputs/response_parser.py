"""Separates a streamed reply into its thought, its text and its calls, in any format that regions describe."""

import re
import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.output import ToolCall
from handrail.core.output_format import OutputFormat, Region
from handrail.outputs.parsers import Stripper
from handrail.outputs.scanner import Scanner, compile_pattern
from handrail.outputs.tool_calls import read_calls

_LONGEST_LEAD = 64  # the most whitespace characters that may come before a leading region
_BRACKETS = (r"[{\[]", r"[}\]]")


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


Part = str | Thought | ToolCall


class ResponseParser:
    """A state machine that splits streamed text into thoughts, answer text and tool calls.

    Each state is a method, which consumes the text that it can decide on and returns whether to keep going. A call is
    held until it is complete, unless its region is `streamed`. If it proves not to be a call, it is output as text.

    A model that was trained without thoughts never closes one that the prompt opened. If it ends its reply there, what
    it wrote is parsed again as the answer. A stream has by then sent it as a thought, so it appears as both.
    """

    def __init__(self, format: OutputFormat) -> None:
        self._regions = format.regions
        # Under a grammar, whatever follows the start of an answer belongs to it.
        self._inner = [region for region in format.regions if not region.leading and not format.grammar]
        self._tools = format.tool_use.tools if format.tool_use else ()
        self._opened = format.opened
        self._answer_openings = format.answer_openings
        self._scanner = Scanner()
        self._stripper = Stripper()
        self._out: list[Part] = []
        self._num_calls = 0
        self._cut_off = False
        self._after_thought = False
        self._may_be_answer = False  # the prompt opened this thought, and the model has written no mark of its own
        self._lead = ""  # whitespace, which is dropped if a thought or a call comes next
        self._state: Callable[[], bool] = self._in_lead
        self._begin(Region("mark", ""), "", {})

    def push(self, text: str) -> list[Part]:
        self._scanner.push(text)
        while self._state():
            pass
        out, self._out = self._out, []
        return out

    def finish(self, cut_off: bool) -> list[Part]:
        """End the reply, and return the parts that were held back.

        `cut_off` means that the model did not end the reply itself, so a call that is still open may be incomplete.
        """
        self._scanner.ended, self._cut_off = True, cut_off
        return self.push("")

    def _in_lead(self) -> bool:
        """Consume whitespace at the start of the reply or after a region, until a region or the answer begins."""
        scanner = self._scanner
        if self._opened and scanner.rest:
            if scanner.rest.startswith(self._answer_openings):
                self._opened = None
            elif scanner.waits(list(map(re.escape, self._answer_openings))):
                return False
        # A model may repeat the mark with which the prompt opened its thought.
        regions = [self._opened] if self._opened else self._regions
        if scanner.rest and scanner.waits([region.open for region in regions]):
            return False
        for region in regions if scanner.rest else ():
            if (found := scanner.match(region.open)) and (found[0] or region.kind == "tool_calls"):
                return self._open(region, found[0], found.groupdict())
        if scanner.rest[:1].isspace() and len(self._lead) < _LONGEST_LEAD:
            self._lead += scanner.take(1)
            self._lead = self._lead.lstrip("\n") if self._after_thought else self._lead
            return True
        if not scanner.rest and not scanner.ended:
            return False
        if self._opened:
            return self._open(self._opened, "", {})
        self._out.append(self._lead if scanner.rest or not self._num_calls else "")
        self._lead, self._state = "", self._in_text
        return True

    def _in_text(self) -> bool:
        before, index, found = self._scanner.search([region.open for region in self._inner])
        self._out.append(before)
        return bool(found) and self._open(self._inner[index], found[0], found.groupdict())

    def _open(self, region: Region, mark: str, captures: dict[str, str]) -> bool:
        self._may_be_answer = region is self._opened and not mark
        self._opened, self._after_thought = None, False
        if region.kind == "mark":
            self._state = self._in_lead
            return True
        self._begin(region, self._lead + mark, captures)
        self._lead = ""
        if region.kind == "reasoning":
            self._state = self._in_thought
        elif region.content == "json" and not compile_pattern(region.close).groupindex:
            self._state = self._in_json
        else:
            self._state = self._in_calls
        return True

    def _begin(self, region: Region, head: str, captures: dict[str, str]) -> None:
        self._region, self._head, self._captures = region, head, captures
        self._body: list[str] = []
        self._depth = 0
        self._string_end = ""

    def _in_thought(self) -> bool:
        before, _, found = self._scanner.search([self._region.close])
        self._out.append(Thought(self._stripper.push(before + "\n" if found else before)))
        if not found:
            if not self._may_be_answer:
                return False
            self._body.append(before)
            if not self._scanner.ended or self._cut_off:
                return False
            self._scanner.push("".join(self._body))
            self._regions = tuple(region for region in self._regions if region.kind != "reasoning")
        self._after_thought, self._state = True, self._in_lead
        return True

    def _in_calls(self) -> bool:
        """Consume calls up to their closing mark, or up to the end of the reply if the model ends it there."""
        close = [self._region.close] if self._region.close else []
        before, _, found = self._scanner.search(close)
        self._body.append(before)
        if found:
            self._captures |= found.groupdict()
            self._state = self._in_lead if self._give_calls(found[0]) else self._in_text
        elif self._scanner.ended:
            self._state = self._in_text
            if self._cut_off and close:
                self._give_text()
            else:
                self._give_calls()
        return self._state != self._in_calls

    def _in_json(self) -> bool:
        """Consume JSON up to its last closing bracket, ignoring any marks and brackets inside its strings."""
        scanner = self._scanner
        if not self._depth and scanner.rest.lstrip()[:1] not in ("", "{", "["):
            return self._give_text()
        delims: Sequence[Sequence[str]] = [*self._region.content_args.get("string_delims", ()), ('"', '"')]
        if self._string_end:
            patterns = [re.escape(self._string_end), *([r"\\."] if self._string_end == '"' else [])]
        else:
            patterns = [*_BRACKETS, *(re.escape(open) for open, _ in delims)]
        before, index, found = scanner.search(patterns)
        self._add_json(before + (found[0] if found else ""))
        if not found:
            return scanner.ended and not self._region.streamed and self._give_text()
        if self._string_end:
            self._string_end = self._string_end if index else ""
        elif index >= len(_BRACKETS):
            self._string_end = delims[index - len(_BRACKETS)][1]
        else:
            self._depth += -1 if index else 1
        if not self._depth:
            self._num_calls += self._region.streamed
            self._state = self._after_json if self._region.streamed or self._give_calls() else self._in_text
        return True

    def _add_json(self, text: str) -> None:
        if text and self._region.streamed:
            id, name = ("", "") if self._body else (_new_call_id(), self._captures["name"])
            self._out.append(ToolCall(id, name, text, self._num_calls))
        self._body += [text] if text else []

    def _after_json(self) -> bool:
        """Consume the link to the next call, or the closing mark. The finished call counts even if neither follows."""
        scanner, region = self._scanner, self._region
        if scanner.waits([pattern for pattern in (region.link, region.close) if pattern]):
            return False
        if region.link and (found := scanner.match(region.link)):
            return self._open(region, found[0], found.groupdict())
        if scanner.ended and scanner.may_start(region.close):
            scanner.take(len(scanner.rest))
        scanner.match(region.close)
        self._state = self._in_lead
        return True

    def _give_calls(self, close: str = "") -> bool:
        calls = read_calls(self._region, "".join(self._body), self._captures, self._tools)
        for name, arguments in calls:
            self._out.append(ToolCall(_new_call_id(), name, arguments, self._num_calls))
            self._num_calls += 1
        if not calls:
            self._body.append(close)
            self._give_text()
        return bool(calls)

    def _give_text(self) -> bool:
        self._out.append(self._head + "".join(self._body))
        self._state = self._in_text
        return True


def _new_call_id() -> str:
    """Return a random id of nine letters or digits, the only form that Mistral's models know. Other models take any."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
