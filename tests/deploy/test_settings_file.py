import tomllib

import pytest

from handrail.deploy.bundle import plan_bundle, write_bundle
from handrail.deploy.settings_file import system_prompt_of

pytestmark = pytest.mark.once

TURN = 'turn = {"role": "system", "content": %s}\n'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (TURN % '"List " "dates."', "List dates."),
        ("\ufeffRULE: str = 'Café.'\r\n" + TURN % "RULE", "Café."),
        ("self.rule = 'List dates.'\n" + TURN % "self.rule" * 2, "List dates."),
        (TURN % '"One."' + TURN % '"Two."', None),
        ("rule = 'One.'\nrule += ' Two.'\n" + TURN % "rule", None),
        (TURN % 'f"Today is {day}."', None),
        (TURN % "argument", None),
        ('{"role": "user", "content": "Hi", **rest}', None),
        ("def broken(", None),
        ("\0", None),
    ],
)
def test_only_one_literal_prompt_is_taken(source, expected):
    assert system_prompt_of(source.encode()) == expected


def test_the_preset_takes_the_prompt_of_the_handler_that_it_replaces(folder):
    def bundled(**options):
        write_bundle(planned := plan_bundle(str(folder), preset="json_extractor", **options))
        warned = any("--system-prompt" in warning for warning in planned.warnings)
        return tomllib.loads((folder / "handrail.toml").read_text())["system_prompt"], warned

    assert bundled()[1]
    (folder / "handler.py").write_text("raise SystemExit\n" + TURN % '"List dates."')
    assert bundled(force=True) == bundled(force=True) == ("List dates.", False)
    assert bundled(settings={"system_prompt": "List sums."}) == bundled() == ("List sums.", False)
