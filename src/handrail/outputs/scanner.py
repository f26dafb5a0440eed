"""A search for regular expressions in streamed text, whose results do not depend on how the text is split."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from handrail.core.errors import EngineError

_CONTEXT = 64  # characters that a look-behind may see
_MAX_SECONDS = 5  # for one search: a model's own pattern may backtrack without end
# Matches the assertions that the end of the text so far could wrongly satisfy.
_LOOKS_AHEAD = re.compile(r"\$|\\[ZzbB]|\(\?!")


@functools.lru_cache(1024)
def compile_pattern(pattern: str) -> Any:
    """Compile a pattern with `regex`, which unlike `re` reports partial matches. Raise ValueError if it is invalid."""
    import regex  # imported late, so that a start which parses nothing does not wait for it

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
    """A buffer of streamed text, which is consumed from the front as matches become certain."""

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
        """Return whether the unread text begins a match of `pattern` that more text could complete or change."""
        return self._undecided(pattern, anchored=True) is not None

    def waits(self, patterns: Sequence[str]) -> bool:
        """Return whether more text is needed before `match` can decide on any of `patterns`."""
        return not self.ended and any(map(self.may_start, patterns))

    def match(self, pattern: str) -> Any:
        """Consume and return a match of `pattern` at the current position, or return None."""
        if found := find(pattern, self._text, self._at, anchored=True):
            self._at = found.end()
        return found

    def search(self, patterns: Sequence[str]) -> tuple[str, int, Any]:
        """Consume text up to and including the first non-empty match of any pattern.

        Return the text before the match, the pattern's index and the match. If no match is certain yet, consume only
        the text that cannot be part of one, and return None as the match.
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
        """Return the first position from which matching `pattern` runs into the end of the text, or None."""
        # The probe never matches in full, so it matches partially just where the text ends before the outcome is known.
        probe = f"(?>{pattern})" + (r"(?:\n?\Z.|(*FAIL))" if _LOOKS_AHEAD.search(pattern) else "(*FAIL)")
        found = find(probe, self._text, self._at, anchored=anchored, partial=True)
        return int(found.start()) if found else None
