import re
import tomllib
from pathlib import Path

import pytest
import typer

from handrail.cli.app import app
from handrail.core.settings import Settings
from tests.support import settings_page

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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


def examples(language):
    return [text for page in PAGES for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]


def test_every_example_of_a_command_uses_flags_that_it_has():
    commands = typer.main.get_command(app).commands
    lines = re.findall(r"(?:^| )handrail (\w+) ([^#\n]*)", "".join(examples("sh")).replace("\\\n", ""), re.M)
    assert lines
    for name, rest in lines:
        flags = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags, (name, rest)


def test_every_example_of_a_settings_file_is_valid():
    files = [tomllib.loads(text) for text in examples("toml") if "model_providers" not in text]  # that one is Codex's
    assert files
    for values in files:
        assert Settings.model_validate(values).model_fields_set >= values.keys()


def test_the_readmes_python_example_prints_what_it_says(capsys):
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    exec(example, {})
    assert capsys.readouterr().out.strip() == re.search(r"# (.*)", example)[1]
