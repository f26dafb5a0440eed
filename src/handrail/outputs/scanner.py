"""Finds regular expressions in streamed text. No split of the text changes what is found."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from handrail.core.errors import EngineError

_CONTEXT = 64  # characters that a look-behind may see
_MAX_SECONDS = 5  # for one search: a model's own pattern may backtrack without end
_LOOKS_AHEAD = re.compile(r"\$|\\[ZzbB]|\(\?!")  # in a way that the end of the text so far would satisfy


@functools.lru_cache(1024)
def compile_pattern(pattern: str) -> Any:
    """With `regex`, which unlike `re` reports partial matches. Raises ValueError."""
    import regex  # a start that parses nothing need not wait for it

    try:
        return regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid ({error})") from None


def find(pattern: str, text: str, at: int = 0, *, anchored: bool = False, partial: bool = False) -> Any:
    compiled = compile_pattern(pattern)
    method = compiled.match if anchored else compiled.search
    try:
        # To release the GIL would cost the engine's thread more than the search does.
        return method(text, at, partial=partial, concurrent=False, timeout=_MAX_SECONDS)
    except TimeoutError:
        raise EngineError("A pattern in the model's response_template takes too long. Simplify it.") from None


class Scanner:
    """Holds the text that is not yet taken."""

    def __init__(self) -> None:
        self.ended = False  # no more text will come
        self._text = ""
        self._at = 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def push(self, text: str) -> None:
        spent = max(0, self._at - _CONTEXT)
        self._text, self._at = self._text[spent:] + text, self._at - spent

    def take(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]

    def may_start(self, pattern: str) -> bool:
        """Whether the rest is the beginning of a match, which more text could complete or change."""
        return self._undecided(pattern, anchored=True) is not None

    def waits(self, patterns: Sequence[str]) -> bool:
        """Whether it is too early to `match` these."""
        return not self.ended and any(map(self.may_start, patterns))

    def match(self, pattern: str) -> Any:
        """Takes a match that starts here."""
        if found := find(pattern, self._text, self._at, anchored=True):
            self._at = found.end()
        return found

    def search(self, patterns: Sequence[str]) -> tuple[str, int, Any]:
        """Takes the text that is surely before any match and, if it is certain, the first match that is not empty.

        Gives that text, the index of the pattern, and its match or None.
        """
        stop, index, first = len(self._text), 0, None
        for number, pattern in enumerate(patterns):
            found = find(pattern, self._text, self._at)
            while found and not found[0] and found.start() < stop:
                found = find(pattern, self._text, found.start() + 1)
            if found and found.start() < stop:
                stop, index, first = found.start(), number, found
        for pattern in () if self.ended else patterns:
            if (start := self._undecided(pattern)) is not None and start <= stop:
                stop, first = start, None
        before, self._at = self._text[self._at : stop], first.end() if first else stop
        return before, index, first

    def _undecided(self, pattern: str, anchored: bool = False) -> int | None:
        """The first place from which matching runs into the end of the text."""
        # This can never match whole, so it is partial just where the end is reached before the outcome is known.
        probe = f"(?>{pattern})" + (r"(?:\n?\Z.|(*FAIL))" if _LOOKS_AHEAD.search(pattern) else "(*FAIL)")
        found = find(probe, self._text, self._at, anchored=anchored, partial=True)
        return int(found.start()) if found else None
