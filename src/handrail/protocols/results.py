"""Converts the content of a tool's result to text and images, which are all that a model can read.

An agent keeps a result in its history, so refusing one part would refuse every later turn too. Any other kind of part
is therefore replaced by text.
"""

from collections.abc import Mapping
from typing import Any

_FILE_TYPES = ("document", "file", "input_file", "input_audio")
_FILE_NOTE = "[A file is left out here, because this model cannot read it.]"


def available(tool_name: str) -> str:
    """Return the sentence that tells a model that its search for tools has found this one."""
    return f"The tool {tool_name} is available."


def _in_words(part: Any) -> list[Any]:
    """Return the parts that replace one part of a result. Text and images stay as they are."""
    match part:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [available(name)]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [text]
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(texts)}:
            return [f"{title} ({source})", *texts]
    return [_FILE_NOTE if isinstance(part, Mapping) and part.get("type") in _FILE_TYPES else part]


def readable(content: object) -> object:
    """Return a result's content with only text and images, leaving a malformed part for validation to name."""
    return [each for part in content for each in _in_words(part)] if isinstance(content, list) else content
