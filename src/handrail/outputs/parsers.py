"""Parsers of streamed text. Each holds back what it cannot judge yet, so no split of the input changes the result."""

from collections.abc import Iterable


class StringMatcher:
    """Finds the first of several strings to appear in full in streamed text."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._targets = tuple(target for target in targets if target)
        self._initials = frozenset(target[0] for target in self._targets)
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None, str]:
        """Add `text`, and return (the text before a match, the matched target or None, the text after it).

        Without a match, any ending that could be the start of a target is held back for the next call.
        """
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
    """`str.strip` for streamed text. It holds whitespace back until other text follows."""

    def __init__(self, left: bool = True) -> None:
        self._started = not left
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
