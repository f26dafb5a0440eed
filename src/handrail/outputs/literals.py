"""A parser of values and calls as models write them: in JSON, in Python, or with bare keys and custom string quotes.

Python's own parser would refuse a line break or an apostrophe in a string, which templates write unescaped.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""(["'])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_KEY = re.compile(r"[^:=,(){}\[\]]+")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\'\\/bfnrt]')
_CONSTANTS = {"True": True, "False": False, "None": None}


def parse_literal(text: str, string_delims: Sequence[Sequence[str]] = ()) -> Any:
    reader = _Reader(text, string_delims)
    return reader.whole(reader.value())


def parse_call_list(text: str) -> list[dict[str, Any]]:
    """Parse a list of Python calls, such as `[weather(city='Oslo'), time()]`, into their names and arguments."""
    reader = _Reader(text, ())
    return reader.whole(reader.items("[", reader.call, "]"))


class _Reader:
    """A recursive-descent parser. Each method consumes one item of the text, or raises ValueError."""

    def __init__(self, text: str, string_delims: Sequence[Sequence[str]]) -> None:
        self._text = text
        self._string_delims = string_delims
        self._at = 0

    def whole(self, value: T) -> T:
        if self._text[self._at :].strip():
            raise ValueError("text after the value")
        return value

    def value(self) -> Any:
        if (string := self._string()) is not None:
            return string
        if self._sees("["):
            return self.items("[", self.value, "]")
        if self._sees("{"):
            return dict(self.items("{", lambda: self._pair(":"), "}"))
        word = self._read(_WORD)[0]
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def call(self) -> dict[str, Any]:
        name = self._read(_KEY)[0].strip()
        return {"name": name, "arguments": dict(self.items("(", lambda: self._pair("="), ")"))}

    def items(self, open: str, item: Callable[[], T], close: str) -> list[T]:
        self._expect(open)
        items = []
        while not self._sees(close):
            items.append(item())
            if not self._sees(close):
                self._expect(",")
        self._expect(close)
        return items

    def _pair(self, sign: str) -> tuple[str, Any]:
        if (key := self._string()) is None:
            key = self._read(_KEY)[0].strip()
        self._expect(sign)
        return key, self.value()

    def _string(self) -> str | None:
        for open, close in self._string_delims:
            if self._sees(open):
                start = self._at + len(open)
                stop = self._text.index(close, start)
                self._at = stop + len(close)
                return self._text[start:stop]
        if not self._sees('"', "'"):
            return None
        written = self._read(_STRING)[2]
        return _ESCAPE.sub(lambda found: "'" if found[0] == "\\'" else json.loads(f'"{found[0]}"'), written)

    def _sees(self, *marks: str) -> bool:
        self._read(_SPACE)
        return self._text.startswith(marks, self._at)

    def _expect(self, mark: str) -> None:
        if not self._sees(mark):
            raise ValueError(f"no {mark}")
        self._at += len(mark)

    def _read(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError("no value")
        self._at = found.end()
        return found
