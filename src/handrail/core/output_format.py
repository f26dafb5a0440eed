"""The form of a reply: its grammar, its parts and its labels. The service works these out as it prepares a request."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from handrail.core.prompt import ToolUse
from handrail.core.request import Grammar


@dataclass(frozen=True, slots=True)
class Region:
    """A delimited part of a reply, such as a thought or a tool call, between matches of `open` and `close`.

    Both are regular expressions. A region of the kind "mark" has only `open`, and its match is dropped from the text.
    The fields up to `transform_each` mean what they do in the `response_template` of a transformers tokenizer.
    """

    kind: Literal["reasoning", "tool_calls", "mark"]
    open: str
    close: str = ""
    content: str = "text"
    content_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    transform: Any = None  # without one, the content is a call or, if `open` captures a name, its arguments
    transform_each: bool = False
    link: str = ""  # a pattern that opens another call, straight after a call in JSON
    leading: bool = False  # the region can open only before any text of the reply
    streamed: bool = False  # a call's arguments are passed on as they are generated


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The grammar that a reply must follow, and how to parse it. The default is free text, passed on as it is."""

    grammar: Grammar | None = None
    exact: bool = False  # whitespace around the answer is part of what the grammar asked for
    continued: bool = False  # the reply goes on from the caller's text, so whitespace at its start is part of it
    regions: tuple[Region, ...] = ()  # if two regions open at the same place, the earlier in this tuple wins
    opened: Region | None = None  # the reasoning region that the prompt has opened, so that the reply starts inside it
    answer_openings: tuple[str, ...] = ()  # a reply that starts with one of these has skipped that thought
    tool_use: ToolUse | None = None
    markup: frozenset[str] = frozenset()  # special tokens that are kept as text, for the parser and the grammar


@dataclass(frozen=True, slots=True)
class LabelTokens:
    """One sequence of tokens that spells a candidate label. A label may have several."""

    label: str
    ids: tuple[int, ...]
