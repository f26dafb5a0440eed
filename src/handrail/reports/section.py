"""A part of a report, which has a title, a table and some sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["", "good", "bad", "dim"]

_GAP = " […] "


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    tone: Tone = ""
    bar: tuple[float, float, float] | None = None  # an interval's ends, and the value between them


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Cell | str]] = ()
    sentences: Sequence[Cell | str] = ()
    # Except in "texts", the columns after the first hold numbers. A "matrix" keeps its columns on a narrow screen.
    layout: Literal["texts", "figures", "matrix"] = "texts"
    of_terminal: bool = True  # if false, the section is only on the HTML page, where it starts collapsed


def shorten(text: str, most: int) -> str:
    """Cut the middle out of a text of over `most` characters, and mark the gap.

    Both ends stay, because prompts often share a long instruction and differ only after it.
    """
    if len(text) <= most:
        return text
    half = (most - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:]
