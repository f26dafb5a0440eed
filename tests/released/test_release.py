"""The two promises: a program written against a release keeps working, and what a release stored still opens."""

import json
import shutil
from pathlib import Path

import pytest

from handrail.bulk.row_requests import parse_row
from handrail.core.draft_table import START
from handrail.core.prompt import RawText, Text
from handrail.core.settings import Settings
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from handrail.deploy.settings_file import choose_settings
from tests.released import record
from tests.support.uploads import opened

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/interface.json"))
CHANGED_DEFAULTS = {"fallback": None}  # each has its upgrade step in CHANGELOG.md


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_kept(old, new, place=""):
    """`new` may have more keys, and nothing else may differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            assert key in new, f"{place}/{key} is gone"
            assert_kept(value, new[key], f"{place}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{place}/{index}")
    else:
        assert new == (pytest.approx(old, abs=1e-3) if isinstance(old, float) else old), place


def test_the_first_release_is_on_record():
    assert RELEASES[0].name == "0.1.0"


@pytest.mark.parametrize("new", [{}, {"a": []}, {"a": [{}]}, {"a": [{"b": 0.6}]}, {"a": [{"b": "0.5"}]}])
def test_the_comparison_allows_only_additions(new):
    old = {"a": [{"b": 0.5}]}
    assert_kept(old, {"a": [{"b": 0.5, "c": 1}], "d": 2})
    with pytest.raises(AssertionError):
        assert_kept(old, new)


@pytest.mark.once
def test_names_signatures_settings_and_flags_stay(release):
    interface = recorded(release, "interface")
    interface["settings"] |= CHANGED_DEFAULTS
    assert_kept(interface, record.interface())


@pytest.mark.once
def test_routes_metrics_and_replies_stay(release):
    assert_kept(recorded(release, "server"), record.server_surface(release / "model"))


@pytest.mark.parametrize("name", record.BUNDLES)
def test_a_bundle_answers_as_it_did_and_upgrades_without_losing_anything(release, name, tmp_path):
    stored = release / "bundles" / name
    for source in (release / "model", stored):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    assert_kept(recorded(release, "bundles")[name], record.bundle_behaviour(tmp_path))

    assert "handrail.zip      updated" in record.run("bundle", tmp_path)
    for file in ("handler.py", "handrail.toml"):
        assert (tmp_path / file).read_bytes() == (stored / file).read_bytes()
    before, after = ((folder / "requirements.txt").read_text() for folder in (stored, tmp_path))
    assert after.startswith("einops  # mine\n") and after.count("llguidance") == 1
    assert ("bitsandbytes" in after) == ("bitsandbytes" in before)


@pytest.mark.once
def test_a_preset_replaces_a_starter_file_that_was_never_edited_without_force(release):
    edited = (release / "bundles/starter/handrail.toml").read_text()
    unedited = edited[: edited.index("stop = ")]  # the recorded bundle's own settings start here
    assert choose_settings(unedited, "inst_chat", force=False)[1] == set()
    assert choose_settings(edited, "inst_chat", force=False)[1] == {"handrail.toml"}


@pytest.mark.parametrize("kind", record.JOBS)
def test_a_half_done_job_resumes_to_the_bytes_that_the_release_would_have_written(release, kind, tmp_path):
    model = shutil.copytree(release / "model", tmp_path / "model")
    jobs = shutil.copytree(release / "jobs", tmp_path / "jobs")
    shutil.copy(jobs / "handrail.toml", model)
    assert "Resumed after row" in record.run_job(model, jobs, kind)
    assert (jobs / f"out.{kind}").read_bytes() == (jobs / f"whole.{kind}").read_bytes()


def test_a_draft_table_of_format_1_opens_with_its_model(tmp_path):
    folder = shutil.copytree(RELEASES[0] / "model", tmp_path / "model")
    shutil.copy(Path(__file__).parent / "drafts/1.json", folder / "handrail_drafts.json")
    table = opened(folder).drafts.table
    assert table.guess(START) == (chr(5), pytest.approx(4 / 4.5))
    assert table.guess(START + chr(5)) == (chr(6), pytest.approx(3 / 4.5))


def test_captures_of_format_1_give_their_requests_and_their_labels():
    rows = list(Source.survey(Path(__file__).parent / "captures/1.jsonl", ColumnMapping()).rows())
    prompts = [parse_row(Settings(), row)[0].prompt for row in rows]
    assert prompts[:2] == [
        Text(text, system_prompt="Sort it.") for text in ("Où est mon colis ?", "Card [card] was charged.")
    ]
    chats = [[turn["content"] for turn in chat.messages] for chat in prompts[2:5]]
    assert chats == [["Say hi."], ["Be brief.", "Name a colour."], ["Find order 7."]]
    assert (prompts[4].tool_use.choice, prompts[5:]) == ("required", [RawText("Once upon a time")])
    assert [row.own["rating"] for row in rows] == [None, "bad", "good", None, None, None]
    assert [row.answer for row in rows[:4]] == [None, "billing", None, {"colour": "blue"}]
    assert rows[4].answer["tool_calls"][0]["function"] == {"name": "find", "arguments": {"order": 8}}
