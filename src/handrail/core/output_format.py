"""The form of a reply: its grammar, its parts and its labels. The service works these out as it prepares a request."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from handrail.core.prompt import ToolUse
from handrail.core.request import Grammar


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a reply, between matches of two regular expressions. A mark is just `open`, which gives no text.

    The fields up to `transform_each` mean what they do in the `response_template` of a transformers tokenizer.
    """

    kind: Literal["reasoning", "tool_calls", "mark"]
    open: str
    close: str = ""
    content: str = "text"
    content_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    transform: Any = None  # without one, the content is a call or, if `open` captures a name, its arguments
    transform_each: bool = False
    link: str = ""  # opens another call, straight after one in JSON
    leading: bool = False  # it cannot follow text
    streamed: bool = False  # its arguments are passed on as they come


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The grammar that a reply must follow, and how to parse it. The default is free text, passed on as it is."""

    grammar: Grammar | None = None
    exact: bool = False  # whitespace around the answer is part of what the grammar asked for
    continued: bool = False  # the reply goes on from the caller's text, so whitespace at its start is part of it
    regions: tuple[Region, ...] = ()  # of two that open at one place, the first counts
    opened: Region | None = None  # the thought that the prompt ends in
    answer_openings: tuple[str, ...] = ()  # a reply that starts with one of these has skipped that thought
    tool_use: ToolUse | None = None
    markup: frozenset[str] = frozenset()  # special tokens that count as text


@dataclass(frozen=True, slots=True)
class LabelTokens:
    """One way for a reply to be this label."""

    label: str
    ids: tuple[int, ...]
