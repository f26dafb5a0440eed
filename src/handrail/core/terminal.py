"""Helpers that make a model's or a user's text safe to print, since a terminal would obey control codes in it."""

import re

_CONTROL_CODES = r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # all but the tab and the line feed
_CONTROLS = re.compile(f"[{_CONTROL_CODES}]")
# Beside the control codes: tabs, marks that reorder or hide text, and halves of surrogate pairs.
_INVISIBLE = re.compile(rf"[{_CONTROL_CODES}\t\u200b\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with each invisible character spelt out as Python escapes it. Line feeds stay."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def without_control_codes(text: str) -> str:
    """Return the text without its control codes, for a reply that is read as prose and not inspected."""
    return _CONTROLS.sub("", text)
