"""Rewrites the tables of docs/settings.md from the settings themselves: `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from handrail.core.settings import GROUPS, OPERATOR_ONLY

PAGE = Path(__file__).parents[2] / "docs/settings.md"
MARKER = "<!-- `make docs` writes the rest of this page. -->"


def row(name, field):
    default = "" if field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    notes = [
        field.description,
        f"One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else "",
        "Not in `handrail.toml`." if OPERATOR_ONLY in field.metadata else "",
    ]
    return f"| `{name}` | {default} | {' '.join(filter(None, notes))} |\n"


def current():
    tables = "".join(
        f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        + "".join(row(*item) for item in group.model_fields.items())
        for title, group in GROUPS.items()
    )
    return f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n{tables}"


if __name__ == "__main__":
    PAGE.write_text(current())
