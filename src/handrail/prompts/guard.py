"""Keeps control tokens that a caller typed apart from those that the template wrote.

Before the template sees a caller's text, the first character of each control token in it is swapped for a stand-in.
Whatever still reads as a control token after rendering is therefore the template's own.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def _trie(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`. A plain alternation would try a thousand reserved tokens at each `<`."""
    ordered = sorted(words)
    groups = itertools.groupby(filter(None, ordered), key=lambda word: word[0])
    branches = [re.escape(first) + _trie(word[1:] for word in group) for first, group in groups]
    if not branches:
        return "" if ordered else "(?!)"
    if not ordered[0]:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class Guard:
    def __init__(self, controls: Collection[str]) -> None:
        self.pattern = re.compile(_trie(controls))
        self._starts = frozenset(control[:end] for control in controls for end in range(1, len(control)))
        self._longest = max(map(len, controls), default=0)
        # Digits survive a template's filters (tojson, trim, upper), and no caller ever sees these.
        self._secret = f"{secrets.randbelow(10**20):020}"
        self._stand_in = re.compile(self._secret + r"([0-9]{7})")

    def hide(self, text: str, keep: Collection[str] = ()) -> str:
        """Hide every control token but those in `keep`."""

        def swap(found: re.Match[str]) -> str:
            token = found[0]
            return token if token in keep else self._swap(token[0]) + self.pattern.sub(swap, token[1:])

        text = self.pattern.sub(swap, text)
        # Half a token at the end could be completed by whatever the template puts next.
        end = len(text.rstrip())
        for at in reversed(range(max(0, end - self._longest), end)):
            if text[at:end] in self._starts:
                text = text[:at] + self._swap(text[at]) + text[at + 1 :]
        return text

    def hide_within(self, value: Any) -> Any:
        """Hide control tokens in every string of a JSON value, keys included."""
        if isinstance(value, str):
            return self.hide(value)
        if isinstance(value, Mapping):
            return {self.hide_within(key): self.hide_within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide_within(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        return self._stand_in.sub(lambda found: chr(int(found[1])), text)

    def _swap(self, letter: str) -> str:
        return f"{self._secret}{ord(letter):07}"
