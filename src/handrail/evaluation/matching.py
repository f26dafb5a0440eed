"""The rules that decide whether a reply matches the expected one."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from enum import StrEnum
from typing import Any

from handrail.core.json_values import without_fence
from handrail.data.rows import plain
from handrail.evaluation.text import as_text

Structure = dict[str, Any] | list[Any]

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_JSON_NUMBER = re.compile(rf"{_NUMBER.pattern}([eE][-+]?[0-9]{{1,2}})?")
_NUMBER_IN_TEXT = re.compile(r"(?:(?<![\w)])-)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)")
_QUOTES = " \"'`*“”‘’«»"
_STOPS = ".,;:!?。"
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"  # a letter of a script that puts spaces between words
_ABSENT = object()


class Rule(StrEnum):
    EXACT = "exact"
    LOOSE = "loose"
    CONTAINS = "contains"
    NUMBER = "number"

    @property
    def description(self) -> str:
        """The rule in words, which complete the sentence "A reply is right if ..."."""
        return {
            "exact": "it equals the expected text, but for whitespace around it. JSON and numbers count by value",
            "loose": "it equals the expected text, but for case, spacing, quotes around it and final punctuation",
            "contains": "it holds the expected text as whole words, in any case, or the expected JSON",
            "number": "its last number equals the last number of the expected text",
        }[self]

    def matches(self, reply: str, expected: str) -> bool:
        if (wanted := parse_structure(expected)) is not None:
            return self.same(self.structure(reply), wanted)
        if self is Rule.NUMBER and (number := last_number(expected)) is not None:
            return last_number(reply) == number
        if self is Rule.CONTAINS and (words := _loosened(expected)):
            apart = rf"(?<!{_LETTER})(?<![0-9][.,]){re.escape(words)}(?!{_LETTER}|[.,][0-9])"
            if re.search(apart, _loosened(reply)):
                return True
        return self.key(reply) == self.key(expected)

    def key(self, text: str) -> object:
        """Return a normalised form of the text, which is equal for texts that count as the same answer.

        Numbers and booleans count by value, because spreadsheets and pandas respell 3 as 3.0, and true as TRUE.
        """
        text = _tidied(text) if self is Rule.EXACT else _loosened(text)
        if _NUMBER.fullmatch(text):
            return Decimal(text)
        return text.lower() if text.lower() in ("true", "false") else text

    def structure(self, reply: str) -> Structure | None:
        """Return the reply parsed as a JSON object or list, or None. `contains` allows other text around the JSON."""
        if self is Rule.CONTAINS and (start := re.search(r"[{\[]", reply)):
            with suppress(ValueError, RecursionError):
                reply = reply[start.start() : json.JSONDecoder().raw_decode(reply, start.start())[1]]
        return parse_structure(reply)

    def same(self, got: object, wanted: object) -> bool:
        """Return whether two JSON values match. Only `exact` tells 1 from "1", and a null from a missing key."""
        if isinstance(got, dict) and isinstance(wanted, dict):
            return all(self.same(got.get(key, _ABSENT), wanted.get(key, _ABSENT)) for key in got.keys() | wanted.keys())
        if isinstance(got, list) and isinstance(wanted, list):
            return len(got) == len(wanted) and all(map(self.same, got, wanted))
        if self is Rule.EXACT:
            if isinstance(got, str) and isinstance(wanted, str):
                return _tidied(got) == _tidied(wanted)
            return got == wanted and isinstance(got, bool) == isinstance(wanted, bool)
        if got in (None, _ABSENT) or wanted in (None, _ABSENT):
            return got in (None, _ABSENT) and wanted in (None, _ABSENT)
        return self.key(str(got)) == self.key(str(wanted))

    def fields(self, got: object, wanted: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each expected field's dotted path, and whether `got` has that field right. A list is one field."""
        for name, value in wanted.items():
            own = got.get(name, _ABSENT) if isinstance(got, dict) else None
            if value and isinstance(value, dict):
                yield from self.fields(own, value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", isinstance(got, dict) and self.same(own, value)


def parse_structure(text: str) -> Structure | None:
    """Return the JSON object or list that the text holds, inside a Markdown fence or not, or else None."""
    text = without_fence(text).strip()
    with suppress(ValueError, RecursionError):
        if text.startswith(("{", "[")):
            value: Structure = plain(json.loads(text, parse_constant=int))  # `int` refuses NaN, as standard JSON does
            return value
    return None


def cell_value(cell: str) -> Any:
    """Return the JSON value that a CSV cell spells. An empty cell is null, and a code such as 007 stays text."""
    text = cell.strip()
    if text.lower() in ("true", "false", "null"):
        return json.loads(text.lower())
    with suppress(ValueError):  # Python refuses an integer of thousands of digits.
        if _JSON_NUMBER.fullmatch(text) and Decimal(str(number := json.loads(text))) == Decimal(text):
            return number
    structure = parse_structure(text)
    return (text or None) if structure is None else structure


def with_types_of(got: object, wanted: dict[str, Any]) -> dict[str, Any]:
    """Return `wanted`, an object made of CSV cells, with `got`'s value wherever the two differ only in type.

    A cell does not say whether it holds 3 or "3", nor whether it is null or "", so a reply may have either.
    """
    given = got if isinstance(got, dict) else {}
    return {
        name: given[name] if name in given and Rule.EXACT.same(cell_value(as_text(given[name])), value) else value
        for name, value in wanted.items()
    }


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER_IN_TEXT.findall(text.replace("−", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _tidied(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))


def _loosened(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return words.lstrip(_QUOTES).rstrip(_QUOTES + _STOPS) or words
