"""Values from a file, made fit to be written as standard JSON."""

import base64
import json
import math
from typing import Any

from handrail.core.errors import InputError
from handrail.core.validation import brief

MAX_DEPTH = 64


def parse_json(text: str, field: str) -> Any:
    try:
        return plain(json.loads(text))
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except RecursionError:
        problem = f"is nested deeper than the limit of {MAX_DEPTH} levels"
    except ValueError:
        problem = "has a number with thousands of digits"
    raise InputError(field, f"{problem}; got {brief(text)}.")


def plain(value: Any, finite: bool = False, depth: int = 0) -> Any:
    """Dates and decimals become text, and bytes too, in base64 unless UTF-8. NaN is how tables say "missing": null.

    With `finite` so is infinity, which JSON cannot hold. Until then it stays, to be refused where it is a parameter.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    match value:
        case None | str() | int():
            return value
        case float():
            return None if math.isnan(value) or (finite and math.isinf(value)) else value
        case dict():
            return {str(name): plain(item, finite, depth + 1) for name, item in value.items()}
        case list() | tuple():
            return [plain(item, finite, depth + 1) for item in value]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    return str(value)
