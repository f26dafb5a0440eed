"""The troubleshooting page and the messages in the source must not drift apart."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src/handrail"
ROWS = [line for line in (ROOT / "docs/troubleshooting.md").read_text().splitlines() if line.startswith("| `")]
QUOTES = [quote for row in ROWS for quote in re.findall("`(.+?)`", row.split("|")[1])]


def words(node):
    return "\n".join(each.value for each in ast.walk(node) if isinstance(getattr(each, "value", None), str))


def test_every_quote_is_from_a_message():
    source = "\n".join(words(ast.parse(file.read_text())) for file in SOURCE.rglob("*.py"))
    assert [quote for quote in QUOTES if quote not in source] == []


def test_every_refusal_of_loading_is_listed():
    refusals = [
        words(node)
        for file in (SOURCE / "assembly.py", *SOURCE.glob("loading/*.py"))
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("LoadError", "SettingsError")
    ]
    assert refusals
    assert [message for message in refusals if not any(quote in message for quote in QUOTES)] == []
