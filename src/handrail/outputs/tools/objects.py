"""One call's JSON object, read as it streams."""

import json
import re
import secrets
import string
from collections.abc import Collection

from handrail.core.output import ToolCall

_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+":\s*')
_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})


def new_call_id() -> str:
    """Nine letters or digits, the only form that Mistral's models know. Other models take any."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class CallObject:
    def __init__(self, index: int) -> None:
        self.complete = False
        self._index = index
        self._letters: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = False
        self._arguments: slice | None = None  # the part that is not yet streamed
        self._named = False

    @property
    def text(self) -> str:
        return "".join(self._letters)

    def read(self, text: str) -> str:
        """Takes text up to the object's closing brace, and returns the rest."""
        for at, letter in enumerate(text):
            self._letters.append(letter)
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == '"':
                self._in_string = True
            elif letter == "{":
                self._depth += 1
                if self._depth == 2 and self._arguments is None:
                    self._arguments = slice(len(self._letters) - 1, None)
            elif letter == "}":
                self._depth -= 1
                if self._depth == 1 and self._arguments is not None:
                    self._arguments = slice(self._arguments.start, len(self._letters))
                if self._depth == 0:
                    self.complete = True
                    return text[at + 1 :]
        return ""

    def streamed(self) -> ToolCall | None:
        """What is new since the last call. Only for an object that a grammar vouches for."""
        if self._arguments is None or not (fresh := "".join(self._letters[self._arguments])):
            return None
        self._arguments = slice(self._arguments.start + len(fresh), self._arguments.stop)
        if self._named or not (head := _HEAD.match(self.text)):
            return ToolCall("", "", fresh, self._index)
        self._named = True
        return ToolCall(new_call_id(), head[1], fresh, self._index)

    def parsed(self, names: Collection[str]) -> ToolCall | None:
        """The whole call, if it is valid JSON and names one of the tools."""
        try:
            call = json.loads(self.text, strict=False)
            if not _KEYS.issuperset(call):
                return None
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or name not in names or not isinstance(arguments, dict | None):
                return None
            text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
            text.encode()  # raises on half a surrogate pair
        except (ValueError, RecursionError):
            return None
        return ToolCall(new_call_id(), name, text, self._index)
