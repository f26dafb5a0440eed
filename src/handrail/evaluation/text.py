"""Values and calls of tools as text."""

import json
from collections.abc import Iterable

from handrail.core.json_values import Json


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def calls_as_text(calls: Iterable[tuple[str, Json]]) -> str:
    """Return calls of tools, each a name and its arguments, as a JSON list. Their order has no meaning, so it sorts."""
    ordered = sorted(calls, key=lambda call: json.dumps(call, sort_keys=True).casefold())
    return as_text([{"name": name, "arguments": arguments} for name, arguments in ordered])
