"""Writes a setting as a line that can be pasted into handrail.toml."""

from typing import Any

import tomlkit


def as_toml(name: str, value: Any) -> str:
    return f"{name} = {tomlkit.item(_inline(value)).as_string()}"


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(each) for key, each in value.items()})
    return table
