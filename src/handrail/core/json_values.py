"""The type, the depth limit and the helper that all of Handrail's JSON readers share."""

import re
from typing import Any

Json = dict[str, Any]

MAX_DEPTH = 64  # the most levels of nested lists and objects in a request's body, a schema or a row

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def without_fence(text: str) -> str:
    """Return what is inside a Markdown fence, in which chat models often put their JSON. Other text stays as it is."""
    return fenced[1] if (fenced := _FENCE.fullmatch(text.strip())) else text
