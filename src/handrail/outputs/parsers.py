"""Parsers of streamed text. Each holds back what it cannot judge yet, so no split of the input changes the result."""

from collections.abc import Iterable
from typing import Literal

THINK_START, THINK_END = "<think>", "</think>"
_LONGEST_LEAD = 64  # characters of whitespace before the reasoning


class StringMatcher:
    """Finds the first of some strings to be complete."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._targets = tuple(target for target in targets if target)
        self._initials = frozenset(target[0] for target in self._targets)
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None, str]:
        """The text that is surely before any target; the target, if one is complete; and the text after it."""
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text, None, ""
        found = [(at + len(target), at) for target in self._targets if (at := text.find(target)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        for at, letter in enumerate(text):
            if letter in self._initials and any(target.startswith(text[at:]) for target in self._targets):
                text, self._held = text[:at], text[at:]
                break
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Stripper:
    """`str.strip` for a stream."""

    def __init__(self) -> None:
        self._started = False
        self._spaces: list[str] = []

    def push(self, text: str) -> str:
        if not self._started:
            text = text.lstrip()
            self._started = bool(text)
        solid = text.rstrip()
        if not solid:
            self._spaces.append(text)
            return ""
        held, self._spaces = "".join(self._spaces), [text[len(solid) :]]
        return held + solid


class ReasoningParser:
    """Separates the `<think>` block with which a reply may open from the answer."""

    def __init__(self, opened: bool) -> None:
        """`opened`: the prompt ends inside the block."""
        self._state: Literal["start", "inside", "closed", "answer"] = "start"
        self._opened = opened
        self._lead = ""
        self._close = StringMatcher([THINK_END])
        self._stripper = Stripper()

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning, and the answer, that `text` adds."""
        reasoning = ""
        if self._state == "start":
            text, self._lead = self._lead + text, ""
            solid = text.lstrip()
            timely = len(text) - len(solid) <= _LONGEST_LEAD
            if timely and solid.startswith(THINK_START):
                self._state, text = "inside", solid.removeprefix(THINK_START)
            elif timely and THINK_START.startswith(solid):
                self._lead, text = text, ""
            else:
                self._state = "inside" if self._opened else "answer"
        if self._state == "inside":
            reasoning, closed, text = self._close.push(text)
            reasoning = self._stripper.push(reasoning)
            self._state = "closed" if closed else "inside"
        if self._state == "closed":
            text = text.lstrip("\n")
            self._state = "answer" if text else "closed"
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        held, self._lead = self._lead + self._close.flush(), ""
        return (self._stripper.push(held), "") if self._opened or self._state == "inside" else ("", held)
