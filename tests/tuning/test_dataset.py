"""`handrail dataset`, from captures to the token ids that the real TRL trains on."""

import json
import tracemalloc

import pytest

from handrail.core.errors import BatchError
from handrail.core.output import ToolCall
from handrail.core.prompt import Chat, Text, Tool, ToolUse
from handrail.prompts.prompter import NO_LIMIT, Prompter
from handrail.protocols import openai
from tests.support import templates
from tests.support.batch import read_jsonl
from tests.support.captures import add, ask, capturing, tell
from tests.support.training import PAIRS, QUESTIONS, chat, run, save_model, text_rows, write_rows
from tests.support.uploads import opened

SYSTEM = "Sort the ticket."
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {"a": {}}}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"))
    (folder / "handrail.toml").write_text(f'system_prompt = "{SYSTEM}"\n')
    return folder


def dataset(model, folder, *flags):
    """Return the rows that the command writes of the captures in `folder`, and what it prints."""
    (out := folder / "rows.jsonl").unlink(missing_ok=True)
    result = run("dataset", model, folder, out, *flags)
    assert result.exit_code == 0, result.output
    return read_jsonl(out), " ".join(result.stdout.split())


def pairs(rows):
    return [(row["prompt"][-1]["content"], row["completion"][0]["content"]) for row in rows]


def corrected(folder, examples):
    with capturing(folder) as writer:
        for number, (question, reply) in enumerate(examples):
            ask(writer, str(number), question, "wrong")
            tell(writer, str(number), correction=reply)


def test_each_prompt_keeps_its_most_trusted_reply_and_none_that_was_rated_bad(model, tmp_path):
    traffic = [
        ("fixed", "own", {"correction": "old"}),
        ("fixed", "own", {"correction": {"a": "é"}, "rating": "bad"}),
        ("fixed", "own", {"rating": "good"}),
        ("liked", "own", {"rating": "good"}),
        ("liked", "other", {}),
        ("disliked", "own", {"rating": "bad"}),
        ("disliked", "own", {}),
        ("disliked", "own", {"rating": "good"}),
        ("unrated", "own", {}),
        ("<|close|> typed", "own", {"rating": "good"}),
        ("injected", "own", {"correction": "<|close|>"}),
    ]
    with capturing(tmp_path) as writer:
        for number, (question, reply, feedback) in enumerate(traffic):
            ask(writer, str(number), question, reply)
            if feedback:
                tell(writer, str(number), **feedback)
        add(writer, "again", {"messages": chat("liked", system=SYSTEM)}, "own")
        ask(writer, "cut", "cut", "ow", finish_reason="length")
        ask(writer, "hooked", "hooked", "OWN", rewritten=True)
        add(writer, "raw", {"prompt": "raw"}, "own", protocol=openai.CompletionRequest)
    rows, printed = dataset(model, tmp_path)
    assert rows[0] == {"prompt": chat("fixed", system=SYSTEM), "completion": chat(None, '{"a": "é"}')}
    assert pairs(rows[1:]) == [("liked", "own")]
    assert "2: 1 corrected, 1 rated good" in printed and "2 rated bad" in printed and "7 without a rating" in printed
    assert (tmp_path / "rows.jsonl").stat().st_mode & 0o777 == 0o600
    rows, printed = dataset(model, tmp_path, "--unrated")
    assert pairs(rows[1:]) == [("liked", "own"), ("unrated", "own")]
    assert all(
        part in printed for part in ("3 rated bad", "2 with a reply that was cut", "1 with a raw", "4 with the same")
    )


TESTS = {
    "chats.jsonl": [{"messages": chat(q.upper() + " ", a, "Another prompt.")} for q, a in PAIRS[:8]],
    "sharegpt.jsonl": [{"conversations": [{"from": "human", "value": q}]} for q in QUESTIONS[:8]],
    "alpaca.jsonl": [{"instruction": "Sort this.", "input": q, "output": a} for q, a in PAIRS[:8]],
    "texts.jsonl": text_rows("### Instruction:\n{}\n\n### Response:\n{}")[:8],
    "formatted.jsonl": text_rows("<|open|>user\n{}<|close|>\n<|open|>assistant\n{}<|close|>\n")[:8],
    "completions.jsonl": [{"prompt": f"Ticket: {q}\nAnswer:", "completion": a} for q, a in PAIRS[:8]],
    "list.jsonl": [{"inputs": QUESTIONS[:8]}],
    "batch.jsonl": [{"custom_id": q, "url": "/v1/responses", "body": {"input": q}} for q in QUESTIONS[:8]],
}


@pytest.mark.parametrize("name", [*TESTS, "table.csv", "captures"])
def test_the_questions_of_a_test_file_are_left_out_in_any_layout(model, tmp_path, name):
    corrected(captures := tmp_path / "traffic", PAIRS)
    test, flags = tmp_path / name, ()
    if name == "captures":
        corrected(test, PAIRS[:8])
    elif name == "table.csv":
        test.write_text("label;ticket\n" + "".join(f"{a};{q}\n" for q, a in PAIRS[:8]))
        flags = ("--column", "ticket")
    else:
        write_rows(test, TESTS[name])
    rows, printed = dataset(model, captures, "--exclude", test, *flags)
    assert pairs(rows) == PAIRS[8:] and "8 in --exclude" in printed


def test_added_rows_keep_every_reply_unless_it_was_corrected_or_is_tested(model, tmp_path):
    with capturing(tmp_path) as writer:
        ask(writer, "a", "A", "own")
        tell(writer, "a", correction="new")
        ask(writer, "b", "B", "own")
        tell(writer, "b", rating="good")
    old = [chat("A", "old"), chat("B", "b"), chat("B", "b"), chat("B", "bb"), chat("C", "c", "Own.") + chat("D", "d")]
    train = write_rows(
        tmp_path / "train.jsonl", [{"messages": each} for each in (*old, chat("T", "t") + chat("U", "u"))]
    )
    test = write_rows(tmp_path / "test.jsonl", [{"inputs": "T"}])
    rows, _ = dataset(model, tmp_path, "--add", train, "--exclude", test)
    assert pairs(rows) == [("B", "b"), ("B", "bb"), ("C", "c"), ("D", "d"), ("A", "new")]
    assert rows[3]["prompt"] == old[-1][:-1]


def test_a_run_that_cannot_do_what_was_asked_writes_nothing(model, tmp_path):
    corrected(captures := tmp_path / "captures", PAIRS[:1])
    train, out = write_rows(tmp_path / "train.jsonl", [{"inputs": QUESTIONS[0]}]), tmp_path / "out.jsonl"
    empty = write_rows(tmp_path / "empty.jsonl", [{"inputs": " "}])
    for arguments, problem in [
        ((captures, train), "exists already"),
        ((train, out), "holds no captures"),
        ((captures, out, "--exclude", train), "No row is left.* 1 in --exclude"),
        ((captures, out, "--exclude", empty), "nothing would be left out"),
        ((captures, out, "--column", "text"), "Give that too"),
    ]:
        with pytest.raises(BatchError, match=problem):
            run("dataset", model, *arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"captures", "train.jsonl", "empty.jsonl"}


@pytest.mark.once
def test_a_handlers_preprocess_makes_the_prompts(model, tmp_path):
    corrected(tmp_path, [("a", "x"), ("b", "y")])
    (handler := tmp_path / "handler.py").write_text(
        "import handrail\nclass EndpointHandler(handrail.EndpointHandler):\n"
        "    def preprocess(self, request):\n        request.text = f'Found: {request.text} {request.fields}'\n"
    )
    test = write_rows(tmp_path / "test.jsonl", [{"inputs": "b", "label": "y"}])
    assert pairs(dataset(model, tmp_path, "--handler", handler, "--exclude", test)[0]) == [("Found: a {}", "x")]


def test_memory_does_not_grow_with_the_replies(model, tmp_path):
    corrected(tmp_path, [("warm", "up")])
    dataset(model, tmp_path)
    corrected(captures := tmp_path / "captures", [(f"q{number}", "word " * 20_000) for number in range(60)])
    tracemalloc.start()
    try:
        assert "60 corrected" in run("dataset", model, captures, tmp_path / "large.jsonl").stdout
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def trained_by_trl(model, tokenizer, file):
    """Train for a step, and return each row's token ids that are only read, and the text that is learnt."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    rows = datasets.load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.parent / "cache"))
    options = {"use_cpu": True, "bf16": False, "report_to": [], "shuffle_dataset": False, "save_strategy": "no"}
    config = trl.SFTConfig(str(file.parent / "run"), max_steps=1, disable_tqdm=True, **options)
    trainer = trl.SFTTrainer(str(model), config, train_dataset=rows, processing_class=tokenizer)
    assert trainer.train().training_loss > 0
    starts = [(row["input_ids"], row["labels"].count(-100)) for row in trainer.train_dataset]
    return [(tuple(ids[:start]), tokenizer.decode(ids[start:])) for ids, start in starts]


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.once
@pytest.mark.parametrize(
    ("template", "settings", "are_chats"),
    [
        (templates.WITH_BOS, f'system_prompt = "{SYSTEM}"', True),
        (templates.WITH_BOS, 'prompt_template = "### Ticket:\\n{input}\\n\\n### Answer:"', False),
        (templates.STRICT, f'system_prompt = "{SYSTEM}"', False),
        (templates.WITH_BOS, 'prompt_format = "raw"', False),
    ],
    ids=["system prompt", "prompt_template", "a template without a system role", "raw"],
)
def test_trl_learns_only_the_reply_after_the_token_ids_that_are_served(
    tmp_path, offline, template, settings, are_chats
):
    tokenizer = save_model(model := tmp_path / "model", template, "metaspace")
    (model / "handrail.toml").write_text(settings)
    corrected(tmp_path, PAIRS[:2])
    rows, _ = dataset(model, tmp_path)
    assert isinstance(rows[0]["prompt"], list) == are_chats
    checkpoint = opened(model)
    prompter = Prompter(checkpoint.tokenizer, checkpoint.settings)
    for (ids, learnt), (question, reply) in zip(
        trained_by_trl(model, tokenizer, tmp_path / "rows.jsonl"), PAIRS[:2], strict=True
    ):
        assert ids == prompter.encode(Text(question), NO_LIMIT, False, "inputs").ids
        assert learnt.strip() == reply + ("<|close|>" if are_chats else tokenizer.eos_token)


@pytest.mark.once
def test_trl_takes_plain_rows_and_rows_with_tools_or_template_arguments_from_one_file(tmp_path, offline):
    tokenizer = save_model(model := tmp_path / "model", "{{ mood }}" + templates.TAGGED_CALLS)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"b": 2}}}]}
    with capturing(tmp_path) as writer:
        ask(writer, "plain", "A", "x")
        add(writer, "mood", {"inputs": "B", "chat_template_kwargs": {"mood": "calm"}}, "x")
        for id in "CD":
            add(
                writer, id, {"messages": chat(id), "tools": [TOOL]}, "", tool_calls=(ToolCall("1", "find", '{"a": 1}'),)
            )
        tell(writer, "D", correction=call)
    dataset(model, tmp_path, "--unrated")
    checkpoint, use = opened(model), ToolUse((Tool(**TOOL["function"]),))
    prompts = [Text("A"), Text("B", template_arguments={"mood": "calm"}), *(Chat(tuple(chat(id)), use) for id in "CD")]
    prompter = Prompter(checkpoint.tokenizer, checkpoint.settings)
    ids, learnt = zip(*trained_by_trl(model, tokenizer, tmp_path / "rows.jsonl"), strict=True)
    assert list(ids) == [prompter.encode(prompt, NO_LIMIT, False, "inputs").ids for prompt in prompts]
    assert [json.loads(text.splitlines()[1])["arguments"] for text in learnt[2:]] == [{"a": 1}, {"b": 2}]
