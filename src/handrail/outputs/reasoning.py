"""Separates the `<think>` span with which a reply may open from the answer."""

from typing import Literal

from handrail.outputs.holdback import Finder, Stripper

OPEN, CLOSE = "<think>", "</think>"
_LONGEST_LEAD = 64  # characters of whitespace before the span


class Reasoning:
    def __init__(self, opened: bool) -> None:
        """`opened`: the prompt ends inside a span."""
        self._state: Literal["start", "inside", "closed", "answer"] = "start"
        self._opened = opened
        self._lead = ""
        self._close = Finder([CLOSE])
        self._stripper = Stripper()

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning, and the answer, that `text` adds."""
        thought = ""
        if self._state == "start":
            text, self._lead = self._lead + text, ""
            solid = text.lstrip()
            timely = len(text) - len(solid) <= _LONGEST_LEAD
            if timely and solid.startswith(OPEN):
                self._state, text = "inside", solid.removeprefix(OPEN)
            elif timely and OPEN.startswith(solid):
                self._lead, text = text, ""
            else:
                self._state = "inside" if self._opened else "answer"
        if self._state == "inside":
            thought, closed, text = self._close.push(text)
            thought = self._stripper.push(thought)
            self._state = "closed" if closed else "inside"
        if self._state == "closed":
            text = text.lstrip("\n")
            self._state = "answer" if text else "closed"
        return thought, text

    def flush(self) -> tuple[str, str]:
        held, self._lead = self._lead + self._close.flush(), ""
        return (self._stripper.push(held), "") if self._opened or self._state == "inside" else ("", held)
