"""The HTML report of a real evaluation, in a real browser."""

import json

import pytest
from typer.testing import CliRunner

from handrail.cli.app import app
from tests.support.batch import write_jsonl
from tests.support.browser import chromium, resize, texts
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once

YES, NO = (json.dumps({"type": "regex", "value": word}) for word in ("yes", "no"))
OPENING = "Read this ticket. " * 140
# Finds the selector's elements that the window or a scrolling box cuts off, or that are collapsed.
OUT_OF_SIGHT = """
return [...document.querySelectorAll(arguments[0])].filter((cell) => {
  const own = cell.getBoundingClientRect(), box = (cell.closest("div") ?? cell).getBoundingClientRect();
  return !cell.checkVisibility() || own.right > Math.min(box.right, innerWidth) + 1 || own.bottom > box.bottom + 1;
}).length;
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Provide the browser and the terminal's output. Each model gets 11 rows right that the other gets wrong."""
    with chromium() as browser:
        root = tmp_path_factory.mktemp("report")
        upload(small(), root / "a-model-with-a-rather-long-name")
        rows = [{"inputs": f"{OPENING}It is number {at}: yes", "expected": ("yes", "no")[at % 2]} for at in range(22)]
        arguments = [root / "a-model-with-a-rather-long-name", write_jsonl(root / "a.jsonl", rows)]
        arguments += ["--grammar", YES, "--against", f"grammar={NO}", "--html", root / "a.html"]
        arguments += ["--runner", "sequential", "--overflow", "truncate", "--max-input-tokens", 40, "--no-loss"]
        shown = CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False).stdout
        browser.get((root / "a.html").as_uri())
        yield browser, shown


def test_on_paper_every_row_is_there_with_their_count(report):
    browser, _ = report
    resize(browser, 720, 1000)  # an A4 sheet between its margins
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    assert f"Rows that changed with grammar={NO} (22)" in texts(browser, "summary")
    assert len(texts(browser, ".texts tbody tr")) == 22 + 11
    assert browser.execute_script(OUT_OF_SIGHT, "td, p") == 0


def test_on_a_phone_every_reply_and_figure_is_on_the_screen(report):
    browser, _ = report
    resize(browser, 375, 700)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "screen"})
    cells = "[open] :is(.texts, .figures) td"
    assert "✗ no" in texts(browser, cells) and browser.execute_script(OUT_OF_SIGHT, cells) == 0
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375


def test_long_prompts_show_their_ends_and_a_tie_has_no_winner(report):
    browser, shown = report
    prompts = set(texts(browser, ".texts td:nth-child(2)"))
    assert {prompt.rpartition(". ")[2] for prompt in prompts} == {f"It is number {at}: yes" for at in range(22)}
    assert all(prompt.startswith("Read this") and prompt.count("[…]") == 1 for prompt in prompts)
    assert "[…]" in shown and "0: yes" in " ".join(shown.split())
    assert texts(browser, ".figures td:nth-child(2)") == ["50.0%", "50.0%"] and texts(browser, ".figures .good") == []
