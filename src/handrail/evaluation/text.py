"""Values as text, and long texts shortened for a reader."""

import json

_GAP = " […] "


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shorten(text: str, most: int) -> str:
    """Cut the middle out of a text of over `most` characters, and mark the gap.

    Both ends stay, because prompts often share a long instruction and differ only after it.
    """
    if len(text) <= most:
        return text
    half = (most - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:]
