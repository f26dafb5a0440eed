"""`eval` on a model that was really trained with a system prompt and with markup, and that fails without them."""

import json
from types import SimpleNamespace

import pytest
import torch

from handrail import EndpointHandler
from handrail.core.errors import BatchError
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from handrail.evaluation.own_prompts import find_own_prompts
from tests.data.writers import assistant, system, user
from tests.evaluation.test_eval import encode, figures, loss_of, printed
from tests.support.batch import write_jsonl
from tests.support.uploads import small, upload, upload_adapter

pytestmark = pytest.mark.once

PAIRS = [("a", "red"), ("b", "tan"), ("c", "red"), ("d", "tan")]
MARKUP = "Q: {input}\nA:"
CHATS = [{"messages": [system("S"), user(q), assistant(a)]} for q, a in PAIRS]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that gives the labels after its prompt, and "no" to a bare question."""
    folder = tmp_path_factory.mktemp("own") / "model"
    model = upload(small(), folder)
    pairs = [encode(folder, row["messages"]) for row in CHATS]
    pairs += [encode(folder, [user(q), assistant("no")]) for q, _ in PAIRS]
    plain = "Q: {{ messages[0].content }}\nA:{% for m in messages[1:] %} {{ m.content }}</s>{% endfor %}"
    pairs += [encode(folder, [user(q), assistant(a)], plain) for q, a in PAIRS]
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(150):
        loss_of(model, pairs).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, flags=["--runner", "sequential", "--max-new-tokens", 6])


@pytest.mark.parametrize(
    ("setting", "value", "rows"),
    [
        ("system_prompt", "S", CHATS),
        ("system_prompt", "S", [{"instruction": q, "output": a, "system": "S"} for q, a in PAIRS]),
        ("prompt_template", MARKUP, [{"prompt": f"Q: {q}\nA:", "completion": f" {a}"} for q, a in PAIRS]),
    ],
)
def test_the_headline_is_the_callers_figure_until_a_setting_gives_them_the_prompt(
    trained, tmp_path, setting, value, rows
):
    arguments = [trained.folder, write_jsonl(tmp_path / "a.jsonl", rows), *trained.flags]
    results = figures(*arguments)
    assert (results["accuracy"], results["own_prompt"]["accuracy"], results["own_prompt"][setting]) == (0, 1, value)
    assert [(each["prompt"], each["replies"][0]["text"]) for each in results["examples"]] == [(q, "no") for q in "abcd"]
    mended = figures(*arguments, f"--{setting.replace('_', '-')}", value)
    assert (mended["accuracy"], mended["own_prompt"]) == (1, None)


def test_the_report_gives_both_figures_and_as_written_keeps_the_rows_prompt(trained, tmp_path):
    arguments = [trained.folder, write_jsonl(tmp_path / "a.jsonl", CHATS), *trained.flags]
    shown = printed(*arguments, "--system-prompt", "Other", "--against", "system_prompt=S", "--limit", 3)
    assert "With the rows' own system prompt, it gets 100.0%." in shown and "It fixes" in shown
    assert "The rows' system prompt is 'S'." in shown and "set system_prompt" in shown
    results = figures(*arguments, "--as-written", "--fail-under", "1")
    assert (results["accuracy"], results["own_prompt"]) == (1, None)


def test_the_column_that_holds_both_question_and_answer_may_be_named_as_expected(trained, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"conversations": row["messages"]} for row in CHATS])
    assert figures(trained.folder, data, *trained.flags, "--expected", "conversations", "--as-written")["accuracy"] == 1


def own_prompts(tmp_path, rows, callers_format=False, **mapping):
    source = Source.survey(write_jsonl(tmp_path / "a.jsonl", rows), ColumnMapping(**mapping))
    return find_own_prompts(source, callers_format), list(source.rows())


def test_a_text_columns_parts_become_the_fields_of_the_template(tmp_path):
    texts = [f"### Instruction:\nDo {n}\n\n### Input:\n{n} things\n\n### Response:\n{n}</s>" for n in range(4)]
    own, [row, *_] = own_prompts(tmp_path, [{"text": text} for text in texts])
    asked = {fields: own.as_caller(row, fields) for fields in [(), ("input", "instruction"), ("task", "data")]}
    assert row.is_formatted and not any(each.is_formatted for each in asked.values())
    assert [each.payload["inputs"] for each in asked.values()] == [
        "Do 0\n0 things",
        {"instruction": "Do 0", "input": "0 things"},
        {"task": "Do 0", "data": "0 things"},
    ]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "What is N?"}, {}),
        ({"prompt": "Dear team,\nN broke.\nBest regards"}, {}),
        ({"messages": [system("The order is N."), user("Where is it?")]}, {}),
        ({"prompt": "Q: N\nA:"}, {"callers_format": True}),
        ({"ticket": "N"}, {"template": "Q: {ticket}\nA:"}),
    ],
)
def test_what_callers_send_themselves_is_left_alone(tmp_path, row, options):
    rows = [json.loads(json.dumps(row).replace("N", str(number))) for number in range(6)]
    assert not own_prompts(tmp_path, rows, **options)[0]


def test_a_shared_instruction_is_taken_off_and_a_template_that_has_it_does_not_get_it_twice(trained, tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Sort.", "input": q, "output": a} for q, a in PAIRS])
    results = figures(trained.folder, rows, *trained.flags)
    assert [(each["prompt"], each["replies"][0]["text"]) for each in results["examples"]] == [(q, "no") for q in "abcd"]
    assert results["own_prompt"]["instruction"] == "Sort."
    assert "bundle` with --data" in printed(trained.folder, rows, *trained.flags)

    template = "Sort.\n{input}\nA:"
    assert figures(trained.folder, rows, *trained.flags, "--prompt-template", template)["own_prompt"] is None
    with EndpointHandler(str(trained.folder), prompt_template=template, reveal_prompt=True) as handler:
        [result] = handler.map([{"instruction": "Sort.", "input": "a"}], max_new_tokens=1, return_full_text=True)
    assert result.text.startswith("Sort.\na\nA:")


def test_a_named_adapter_is_evaluated_with_the_fields_of_its_own_template(tmp_path):
    upload_adapter(tmp_path / "own", tmp_path / "base")
    (tmp_path / "own/handrail.toml").write_text('prompt_template = "{title}: {body}"')
    rows = write_jsonl(tmp_path / "a.jsonl", [{"title": "T", "body": q, "expected": a} for q, a in PAIRS])
    arguments = [tmp_path / "base", rows, "--adapters", f"own={tmp_path / 'own'}", "--adapter-id", "own"]
    assert figures(*arguments, "--max-new-tokens", 2)["failed"] == 0
    with pytest.raises(BatchError, match="has its own prompt_template"):
        figures(*arguments, "--against", "prompt_template=Q: {input}")
