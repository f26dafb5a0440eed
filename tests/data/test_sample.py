import json
import tracemalloc

import pytest

from handrail.core.errors import BatchError
from handrail.data import spread
from handrail.data.sample import read_sample
from tests.data.writers import WRITERS, assistant, system, user, write_csv, write_parquet, write_saved
from tests.support.batch import write_jsonl

pytestmark = pytest.mark.once

CHAT = [system("S"), user("Q\nI"), assistant("A")]
SHAREGPT = [{"from": "human", "value": "Q\nI"}, {"from": "gpt", "value": "A"}]
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}


def sample_of(tmp_path, *rows, count=10):
    return read_sample(str(write_jsonl(tmp_path / "a.jsonl", rows)), count)


@pytest.mark.parametrize(
    ("layout", "row"),
    [
        ("messages", {"messages": CHAT, "system": "unused"}),
        ("messages", {"messages": CHAT[1:], "system": "S", "solution": "unused"}),
        ("ShareGPT", {"conversations": SHAREGPT, "system": "S"}),
        ("ShareGPT", {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "system": "S"}),
        ("ShareGPT", {"conversation": [{"human": "Q\nI", "assistant": "A"}], "system": "S"}),
        ("Alpaca", {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [], "text": "unused"}),
        ("Alpaca", {"instruction": "Q\nI", "input": "", "chosen": "A", "rejected": "B", "system": "S"}),
        ("query and response", {"query": "Q\nI", "response": "A", "system": "S"}),
        ("question and answer", {"question": "Q\nI", "response": "A", "system_prompt": "S"}),
        ("prompt and completion", {"prompt": CHAT[:2], "completion": CHAT[2:]}),
        ("preference pairs", {"prompt": CHAT[:2], "chosen": CHAT[2:], "rejected": [assistant("B")]}),
        ("preference pairs", {"prompt": "Q\nI", "chosen": CHAT, "rejected": [*CHAT[:2], assistant("B")]}),
        ("preference pairs", {"chosen": CHAT, "rejected": [*CHAT[:2], assistant("B")]}),
        ("OpenAI preference pairs", {"input": {"messages": CHAT[:2]}, "preferred_output": CHAT[2:]}),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_every_layout_gives_the_whole_conversation(tmp_path, layout, row, name):
    sample = read_sample(str(WRITERS[name](tmp_path / name, [row])), 5)
    [read] = sample.rows
    assert (sample.layout, sample.skipped, read.number, read.messages) == (layout, 0, 1, tuple(CHAT))
    assert read.fields.keys() == row.keys() and not (read.tools or read.template_arguments or read.has_images)


def test_history_tools_calls_template_arguments_and_images(tmp_path):
    call = {"from": "function_call", "value": json.dumps({"name": "f", "arguments": {"x": 1}})}
    history, calling, seeing = sample_of(
        tmp_path,
        {"query": "Q", "response": "A", "history": [["q", "a"]], "chat_template_kwargs": {"enable_thinking": False}},
        {"conversations": [SHAREGPT[0], call], "tools": json.dumps([TOOL])},
        {"messages": [user("<image>Q"), assistant("A")], "images": ["never/read.png"]},
    ).rows
    assert history.messages == (user("q"), assistant("a"), user("Q"), assistant("A"))
    assert history.template_arguments == {"enable_thinking": False}
    assert calling.tools == [{"type": "function", "function": TOOL}]
    assert calling.messages[-1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert seeing.has_images and seeing.messages == (user("Q"), assistant("A"))


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "Once upon a time"}],
        [{"id": n, "text": f"### Instruction:\nQ{n}\n\n### Response:\nA{n}"} for n in range(3)],
        [{"prompt": "Q ->", "completion": " A"}],
        [{"input_ids": [1, 2], "labels": [-100, 2]}],
    ],
)
def test_plain_text_and_token_ids_have_no_messages(tmp_path, rows):
    assert [(row.fields, row.messages) for row in sample_of(tmp_path, *rows).rows] == [(row, None) for row in rows]


def test_bad_rows_are_counted_and_a_file_of_them_is_refused(tmp_path):
    sample = sample_of(tmp_path, "no object", {"messages": [{"role": "cat"}]}, {"messages": CHAT}, {"instruction": ""})
    assert ([row.number for row in sample.rows], sample.skipped) == ([3], 3)
    for cause, rows in {
        "It is empty": [],
        "Row 1 has the columns 'a'. Give the rows as the trainer got them": [{"a": 1}],
        "text without markup": [{"text": "Good", "label": 1}],
        r"Row 1 cannot be read: messages\[0\].role": [{"messages": [{"role": "cat", "content": "Q"}]}],
    }.items():
        with pytest.raises(BatchError, match=cause):
            sample_of(tmp_path, *rows)


@pytest.mark.parametrize("write", [write_jsonl, lambda *given: write_parquet(*given, 1000), write_saved])
def test_a_large_file_is_sampled_from_end_to_end_and_little_of_it_is_held(tmp_path, write, monkeypatch):
    monkeypatch.setattr(spread, "_MAX_ROWS", 800)
    rows = [{"query": "q" * (n % 400), "response": str(n + 1)} for n in range(1, 30_001)]
    data = str(write(tmp_path / "rows", rows))
    read_sample(data, 1)  # imports are not part of the peak
    tracemalloc.start()
    sample = read_sample(data, 40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    places = [int(row.fields["response"]) - 1 for row in sample.rows]
    assert len(places) == 40 and {place // 3001 for place in places} == set(range(10)) and peak < 1_000_000
    assert all(place - row.number in (0, 15_000) for place, row in zip(places, sample.rows, strict=True))
    assert read_sample(data, 40) == sample


def test_a_file_that_cannot_be_skipped_through_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "_MAX_ROWS", 200)
    data = write_csv(tmp_path / "a.csv", [{"query": "Q", "response": "A"}] * 300)
    data.write_bytes(data.read_bytes() + b'"never closed\n\n')
    numbers = [row.number for row in read_sample(str(data), 20).rows]
    assert len(numbers) == 20 and 150 < numbers[-1] <= 201
