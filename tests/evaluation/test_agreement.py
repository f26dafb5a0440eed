"""Comparing models on rows that have no labels, or only a few."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import handrail
from handrail.cli.app import app
from handrail.evaluation.agreement import agreement
from handrail.evaluation.examples import Example
from handrail.evaluation.matching import Rule
from handrail.evaluation.trial import Answer
from tests.support.batch import write_jsonl
from tests.support.captures import ask, capturing, tell
from tests.support.uploads import small, upload

pytestmark = pytest.mark.once

# Each prompt holds both versions' replies, and the version with a system prompt gives the second.
TWO_VERSIONS = """
import handrail
class EndpointHandler(handrail.EndpointHandler):
    def __call__(self, data):
        prompt = data.get("inputs") or data["messages"][-1]["content"]
        if (reply := prompt.split("|")[bool(self._service.settings.system_prompt)]) == "refuse":
            raise ValueError("is refused.")
        return {"generated_text": reply}
"""
NEW = "system_prompt=new"
PROMPTS = [
    '{"a": 1, "b": {"c": 2}}|{"b": {"c": 2}, "a": 1.0}',
    '{"a": 1, "b": {"c": 2}}|{"a": 1, "b": {"c": 3}}',
    '{"a": 1, "b": {"c": 2}}|{"a": 1, "b": {"c": 4}, "d": 5}',
    '{"a": 1}|{"a": 1',
    '{"a": 1}|refuse',
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("agreement") / "model")
    (folder.parent / "two.py").write_text(TWO_VERSIONS)
    return folder


def run(model, data, *flags):
    arguments = ["eval", model, data, "--handler", model.parent / "two.py", "--runner", "sequential", *flags]
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_without_labels_every_output_has_the_agreement_and_none_a_verdict(model, tmp_path):
    data, page = write_jsonl(tmp_path / "a.jsonl", [{"inputs": text} for text in PROMPTS]), tmp_path / "a.html"
    result = run(model, data, "--against", NEW, "--json")
    results = json.loads(result.stdout)
    [compared] = results["comparisons"]
    assert result.exit_code == 0
    assert (compared["rows"], compared["agreement"], compared["changed"]) == (4, 0.25, [2, 3, 4])
    assert compared["changed_fields"] == {"b.c": [2, 3], "d": [3]}
    assert [(each["parses"], each["failed"]) for each in results["models"]] == [(1, 0), (0.75, 1)]
    assert [results[key] for key in ("accuracy", "interval", "loss", "best", "ranking")] == [None] * 4 + [[]]
    assert [compared[key] for key in ("verdict", "difference", "p_value")] == [None] * 3
    assert {reply["correct"] for each in results["examples"] for reply in each["replies"]} == {None}

    for report in (run(model, data, "--against", NEW, "--html", page).stdout, page.read_text()):
        assert "25.0%" in report and f"Rows that changed with {NEW} (3)" in report and "b.c" in report
        assert not any(word in report for word in ("Accuracy", "Wrong", "worse", "is better,", "verdict", "✗", "✓"))


def test_a_missing_label_is_still_a_mistake_in_an_ordinary_file(model, tmp_path):
    rows = [{"prompt": "a|a", "response": "a"}, {"prompt": "b|b"}]
    results = json.loads(run(model, write_jsonl(tmp_path / "a.jsonl", rows), "--against", NEW, "--json").stdout)
    assert [results[key] for key in ("accuracy", "scored", "failed")] == [0.5, 2, 1]

    bare = write_jsonl(tmp_path / "bare.jsonl", rows[1:])
    blank = write_jsonl(tmp_path / "blank.jsonl", [{"prompt": "b|b", "expected": None}])
    for cause, arguments in {
        "or --against OTHER": [bare],
        "--fail-under needs an accuracy": [bare, "--against", NEW, "--fail-under", "0"],
        "expected: is missing or empty": [blank, "--against", NEW],
    }.items():
        assert cause in str(run(model, *arguments).exception)


def test_captures_are_scored_where_they_are_corrected_and_compared_everywhere(model, tmp_path):
    with capturing(data := tmp_path / "captures") as writer:
        for id, prompt in enumerate(["a|a", "a|b", "c|d", "e|e"]):
            ask(writer, str(id), prompt, prompt[0])
        tell(writer, "1", correction="b")
        tell(writer, "3", correction="e")
    results = json.loads(run(model, data, "--against", NEW, "--json").stdout)
    [compared] = results["comparisons"]
    assert [(each["rows"], each["scored"], each["accuracy"]) for each in results["models"]] == [(4, 2, 0.5), (4, 2, 1)]
    assert [compared[key] for key in ("rows", "changed", "scored", "gained", "difference")] == [4, [2, 3], 2, [2], 0.5]
    shown = run(model, data, "--against", NEW).stdout
    assert all(text in shown for text in ("on 2 rows with a label, of 4", "Agreement with", "favour any other version"))

    alone = json.loads(run(model, data, "--json").stdout)
    assert ([each["row"] for each in alone["examples"]], alone["accuracy"]) == ([2, 4], 0.5)


def test_python_compares_real_replies_and_shows_what_the_rows_own_prompt_changes(model):
    rows = [{"prompt": text, "system": "Be brief."} for text in "abc"]
    against = ["threads=1", 'grammar={"type": "regex", "value": "zzz"}']
    found = handrail.evaluate(model, rows, against=against, max_new_tokens=4, runner="sequential")
    assert (found.accuracy, found.interval, found.loss) == (None, None, None)
    assert [each["agreement"] for each in found.results["comparisons"]] == [1, 0]
    assert "gives the reply that callers get in" in str(found) and "<h1>Agreement</h1>" in found.to_html()


TEXTS = st.sampled_from(
    ["a", "A.", "a b", "1", "1.0", "is 1", "", '{"a": 1}', '{"a": "1"}', 'So {"a": 1}', "{}", "[1]"]
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(TEXTS, TEXTS, st.sampled_from(Rule))
def test_agreement_is_symmetric_and_a_reply_agrees_with_itself(a, b, rule):
    def compared(ours, theirs):
        return agreement([Example(1, "", None)], [Answer(ours)], [Answer(theirs)], rule)

    assert compared(a, b) == compared(b, a) and compared(a, a)["agreement"] == 1
