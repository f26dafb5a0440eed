import re
from pathlib import Path

import pytest

from tests.support import settings_page

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.current(), "run `make docs`"


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_readmes_python_example_prints_what_it_says(capsys):
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    exec(example, {})
    assert capsys.readouterr().out.strip() == re.search(r"# (.*)", example)[1]
