"""`handrail eval` on a LoRA that is really trained, with transformers and peft as the oracle."""

import csv
import json
import shutil
import subprocess
import sys
import weakref
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from handrail.batch import model as batch_model
from handrail.cli.app import app
from handrail.core.errors import HandrailError
from handrail.service import assembly
from tests.support.batch import write_jsonl
from tests.support.formats import NAMED, tokenizer_for
from tests.support.scripted import scripted
from tests.support.uploads import TEMPLATE, edit_json, small, upload

CHATS = [
    [{"role": "user", "content": f"{number}{letter}"}, {"role": "assistant", "content": label}]
    for number in range(4)
    for letter, label in zip("abcdef", ("red", "blue", "tan") * 2, strict=True)
]
HOSTILE = '<script>alert(1)</script><img src="x">[red]a[/red]\x1b[2J\x9b\u202e'
PARROT = """
import json, handrail
class EndpointHandler(handrail.EndpointHandler):
    def preprocess(self, request):
        print("noise")
        request.reply, request.text = request.text, "a"
        if request.reply == "refuse":
            raise ValueError("is refused.")
    def postprocess(self, request, text):
        return request.reply
"""


def encode(folder, chat, template=TEMPLATE):
    """Return the token ids of a chat's prompt and of its answer, tokenised as a trainer would."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    prompt, whole = (
        tokenizer.encode(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **options))
        for turns, options in ((chat[:-1], {"add_generation_prompt": True}), (chat, {}))
    )
    return prompt, whole[len(prompt) :]


def loss_of(model, pairs):
    width = max(len(prompt + answer) for prompt, answer in pairs)
    ids = [(prompt + answer + [0] * width)[:width] for prompt, answer in pairs]
    labels = [([-100] * len(prompt) + answer + [-100] * width)[:width] for prompt, answer in pairs]
    return model(input_ids=torch.tensor(ids), labels=torch.tensor(labels)).loss


@torch.no_grad()
def measure(model, pairs):
    """Return the numbers of the rows that the model gets right, and its loss, as transformers computes them."""
    prompts = torch.tensor([prompt for prompt, _ in pairs])
    replies = model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=6)
    written = replies[:, prompts.shape[1] :].tolist()
    right = {at for at, (_, answer) in enumerate(pairs) if written[at][: len(answer)] == answer}
    return SimpleNamespace(right={at + 1 for at in right}, loss=loss_of(model, pairs).item())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("eval")
    base = upload(small(), root / "base")
    pairs = [encode(root / "base", chat) for chat in CHATS]
    truth = {"base": measure(base, pairs)}
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(1, 61):
        loss_of(model, pairs).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (15, 60):
            model.save_pretrained(folder := root / f"run/checkpoint-{step}")
            edit_json(folder / "adapter_config.json", base_model_name_or_path=str(root / "base"))
            truth[folder.name] = measure(model, pairs)
    data = write_jsonl(root / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return SimpleNamespace(root=root, base=root / "base", folder=root / "run", data=data, truth=truth)


def printed(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments), "--threads", "1"], catch_exceptions=False).stdout


def figures(*arguments):
    return json.loads(printed(*arguments, "--json"))


def figures_and_error(*arguments):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments), "--json"])
    return json.loads(result.stdout), str(result.exception or "")


def assert_true(results, *truths):
    for place, (model, truth) in enumerate(zip(results["models"], truths, strict=True)):
        assert {each["row"] for each in results["examples"] if each["replies"][place]["correct"]} == truth.right
        assert model["accuracy"] == len(truth.right) / len(CHATS)
        assert model["loss"] == pytest.approx(truth.loss, abs=1e-4)


def test_an_early_checkpoint_ranks_below_the_last_as_peft_counts_them(run, monkeypatch):
    runners, choose = [], assembly.choose_runner

    def alone(*arguments):
        assert not any(runner() for runner in runners), "two models are in memory"
        runners.append(weakref.ref(runner := choose(*arguments)))
        return runner

    monkeypatch.setattr(assembly, "choose_runner", alone)
    results = figures(run.folder, run.data, "--against", "checkpoint-*", "--against", "base", "--max-new-tokens", 6)
    last, early, base = (run.truth[name] for name in ("checkpoint-60", "checkpoint-15", "base"))
    assert len(last.right) > len(early.right) > 0 and len(runners) == 3
    assert_true(results, last, early, base)
    assert results["accuracy"] == len(last.right) / len(CHATS)
    assert results["ranking"] == [f"{run.folder}/checkpoint-60", "checkpoint-15", "base"]
    assert results["best"] == results["ranking"][0]
    compared = results["comparisons"][0]
    assert (set(compared["lost"]), compared["verdict"]) == (last.right - early.right, "worse")
    table = results["models"][1]["confusion"]
    assert table["labels"] == ["blue", "red", "tan"] and list(map(sum, table["counts"])) == [8, 8, 8]
    assert sum(line[at] for at, line in enumerate(table["counts"])) == len(early.right)


@pytest.mark.once
def test_a_model_that_fails_to_load_leaves_the_others_results(run, tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()  # `--against base` must not pick this folder
    monkeypatch.chdir(tmp_path)
    against = ["--against", 'grammar={"type": "regex", "value": "("}', "--against", "base"]
    results, error = figures_and_error(run.folder, run.data, *against, "--max-new-tokens", 6, "--html", "r.html")
    assert_true(results, run.truth["checkpoint-60"], run.truth["base"])
    assert list(results["not_measured"]) == [against[1]] and "was not measured" in error
    assert "Not measured" in (tmp_path / "r.html").read_text()


@pytest.mark.once
def test_named_adapters_share_a_load_and_outweigh_a_rows_own(run, tmp_path, caplog):
    lines = [f"{chat[0]['content']};{chat[1]['content']};new" for chat in CHATS]
    (data := tmp_path / "a.csv").write_text("\n".join(["Text;Right Label;adapter_id", *lines]))
    adapters = json.dumps({"new": f"{run.folder}/checkpoint-60", "old": f"{run.folder}/checkpoint-15"})
    flags = ["--column", "text", "--expected", "right_label", "--adapters", adapters, "--max-new-tokens", 6]
    caplog.set_level("INFO", "handrail.service.assembly")  # an earlier `check` may have raised this logger's level
    results = figures(run.base, data, *flags, "--against", "old", "--against", "base")
    assert_true(results, *(run.truth[name] for name in ("checkpoint-60", "checkpoint-15", "base")))
    assert caplog.text.count("Loading ") == 1


@pytest.mark.once
def test_another_folder_gets_the_models_settings_and_a_changed_prompt_is_pointed_out(run, tmp_path):
    model = shutil.copytree(run.folder / "checkpoint-60", tmp_path / "model")
    (model / "handrail.toml").write_text('candidate_labels = ["tan", "red", "blue", "pink"]\nrunner = "sequential"')
    rows = [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS[:3]]
    against = ["--against", run.folder / "checkpoint-60", "--against", "system_prompt=Hi"]
    results = figures(model, write_jsonl(tmp_path / "a.jsonl", rows), *against)
    assert results["confusion"]["labels"] == ["tan", "red", "blue", "pink"] and results["accuracy"] == 1
    assert results["loss"] == results["models"][1]["loss"] != results["models"][2]["loss"]
    notes = "\n".join(results["notes"])
    assert (
        "checkpoint-60: It has the same weights" in notes and "=Hi: Its prompt is not the first model's in 3" in notes
    )


@pytest.mark.once
def test_the_loss_is_on_the_tokens_of_training(run, tmp_path):
    template = TEMPLATE.replace("}}\n{{ m.content }}", "}}: {{ m.content | trim }}").replace(
        "assistant\n", "assistant:"
    )
    chat = [CHATS[0][0], {"role": "assistant", "content": "red \n"}]
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    flags = [run.base, data, "--runner", "sequential", "--max-new-tokens", 1]
    results, pair = figures(*flags, "--chat-template", template), encode(run.base, chat, template)
    assert results["loss_tokens"] == len(pair[1]) == len(" red") + 1
    assert results["loss"] == pytest.approx(loss_of(small(), [pair]).item(), abs=1e-4)

    write_jsonl(data, [{"prompt": "0a", "completion": " red"}, {"prompt": "a", "completion": "b" * 600}])
    results, pair = (
        figures(*flags, "--prompt-format", "raw"),
        encode(run.base, chat, "0a{{ ' red</s>' * messages[1:] | length }}"),
    )
    assert results["loss"] == pytest.approx(loss_of(small(), [pair]).item(), abs=1e-4)
    assert any("The loss leaves out 1 " in note for note in results["notes"])


@pytest.mark.once
def test_a_reply_that_is_cut_off_inside_its_thought_has_no_answer(run):
    def reply(template):
        flags = ["--runner", "sequential", "--max-new-tokens", 1, "--limit", 1, "--chat-template", template]
        return figures(run.folder, run.data, *flags)["examples"][0]["replies"][0]["text"]

    assert reply(TEMPLATE) == "r" and reply(TEMPLATE.replace("assistant\n", "assistant\n<think>\n")) == ""


@pytest.fixture
def parrot(run, tmp_path):
    """Return a function that makes `eval`'s arguments from (prompt, expected) pairs, for a handler that echoes."""

    def arguments(*pairs, code=PARROT):
        (tmp_path / "handler.py").write_text(code)
        data = write_jsonl(tmp_path / "a.jsonl", [{"inputs": text, "expected": value} for text, value in pairs])
        return [run.base, data, "--handler", tmp_path / "handler.py", "--runner", "sequential", "--max-new-tokens", 1]

    return arguments


@pytest.mark.once
def test_json_is_scored_by_field_after_the_hooks_and_failures_count(parrot):
    wanted = {"a": 1, "b": {"c": "x"}}
    replies = ['<think>{</think> {"b": {"c": "x"}, "a": 1}', '{"a": 1, "b": {"c": "X"}}', '{"a": 1', "refuse"]
    arguments = parrot(*((reply, wanted) for reply in replies), ("no answer", None))
    results = figures(*arguments, "--fail-under", "20%")
    assert [results[key] for key in ("rows", "correct", "failed", "accuracy", "parses")] == [5, 1, 2, 0.2, 0.5]
    assert {name: field["accuracy"] for name, field in results["fields"].items()} == {"a": 0.5, "b.c": 0.25}
    assert results["examples"][1]["replies"][0]["wrong_fields"] == ["b.c"]
    assert results["loss"] > 1  # although the hook withholds the tokens' scores from callers
    assert "is refused" in results["examples"][3]["replies"][0]["error"]
    assert "1 of the wrong replies would be right with --match loose." in results["notes"]
    with pytest.raises(HandrailError, match="1 of 5 rows are right"):
        printed(*arguments, "--fail-under", "0.21")
    with pytest.raises(HandrailError, match="Every row failed"):
        printed(*arguments, "--max-input-tokens", 2)


@pytest.mark.once
def test_failed_rows_never_pass_for_a_difference_in_quality(parrot, tmp_path):
    code = PARROT.replace('request.reply, request.text = request.text, "a"', "request.reply = request.text[0]")
    pairs = [("a" * 90, "a")] * 8 + [("b", "b"), ("c", "x")]
    page, limits = tmp_path / "a.html", ["--against", "max_input_tokens=2", "--against", "max_input_tokens=60"]
    results, error = figures_and_error(*parrot(*pairs, code=code), *limits, "--html", page)
    assert [(model["correct"], model["failed"]) for model in results["models"]] == [(9, 0), (0, 10), (1, 8)]
    compared = [[each[key] for key in ("rows", "lost", "difference", "verdict")] for each in results["comparisons"]]
    assert compared == [[0, [], None, None], [2, [], 0, "unclear"]]
    assert (results["best"], results["ranking"][-1]) == (None, "max_input_tokens=2")
    assert error == "--against max_input_tokens=2 has no verdict, because no row was answered by both models."
    assert "On the 2 rows of 10 that both models answered, max_input_tokens=60 gets the same" in page.read_text()

    arguments = [*parrot(*pairs, code=code), "--max-input-tokens", 2, "--against", "max_input_tokens=200"]
    results, error = figures_and_error(*arguments, "--html", page)
    assert (results["models"][1]["correct"], results["comparisons"][0]["verdict"], results["best"]) == (9, None, None)
    assert "Every row failed" in error and "more than chance" not in page.read_text()


@pytest.mark.once
def test_both_models_get_the_same_requests_whatever_adapter_the_rows_name(run, tmp_path):
    def compare(model, other, *flags):
        rows = [{"messages": chat, "parameters": {"adapter_id": name}} for chat in CHATS[:3] for name in ("new", "x")]
        data, fast = write_jsonl(tmp_path / "a.jsonl", rows), ["--runner", "sequential", "--max-new-tokens", 6]
        results, _ = figures_and_error(model, data, "--against", other, *flags, *fast)
        return [(model["correct"], model["failed"]) for model in results["models"]]

    last, served = run.folder / "checkpoint-60", shutil.copytree(run.base, tmp_path / "served")
    shutil.copytree(last, served / "new")
    (served / "handrail.toml").write_text("[adapters]\nnew = 'new'")
    assert compare(run.folder, "checkpoint-15") == [(0, 6), (0, 6)]
    assert compare(served, last) == [(3, 3), (3, 3)]
    assert compare(served, shutil.copytree(served, tmp_path / "twin"), "--adapter-id", "new") == [(6, 0), (6, 0)]


@pytest.mark.once
def test_several_expected_columns_are_the_fields_of_one_object(parrot):
    rows = [
        ('{"n": 3, "kind": "a", "ok": true}', "a", "3.0", "TRUE"),
        ('{"kind": ["b"], "n": "3", "ok": null}', '["b"]', "3.00E+00", ""),
        ('{"kind": "", "n": 7, "ok": false}', "", "007", "false"),
        ('{"kind": "a", "n": 3, "ok": true, "more": 1}', "a", "3", "true"),
        ("{}", "", "", ""),
    ]
    model, data, *flags = parrot()
    with (table := data.with_suffix(".csv")).open("w", newline="") as stream:
        csv.writer(stream).writerows([("inputs", "Kind", "n", "ok"), *rows])
    flags += ["--expected", "kind", "--expected", "n", "--expected", "ok"]
    results = figures(model, table, *flags)
    replies = [example["replies"][0] for example in results["examples"]]
    assert results["examples"][0]["expected"] == '{"kind": "a", "n": 3.0, "ok": true}'
    assert [reply["correct"] for reply in replies] == [True, True, False, False, False]
    assert replies[2]["wrong_fields"] == ["n"] and "all missing or empty" in replies[4]["error"]
    assert "1 of the wrong replies have every expected field right, and other fields besides." in results["notes"]
    assert any("numbers where the file has text, such as '007' for n." in note for note in results["notes"])

    write_jsonl(data, [{"inputs": rows[0][0], "kind": "a", "n": n, "ok": True} for n in (3, "3")])  # JSON has types
    assert [each["replies"][0]["correct"] for each in figures(model, data, *flags)["examples"]] == [True, False]


@pytest.mark.once
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that stands for a full disk")
def test_a_full_disk_under_one_output_is_named_and_the_other_is_still_written(run, tmp_path, monkeypatch):
    arguments = [run.base, run.data, "--limit", 1, "--max-new-tokens", 1, "--html", page := tmp_path / "a.html"]
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "handrail", "eval", *map(str, arguments), "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr.endswith("Error: Cannot write the results to standard output: No space left on device.\n")
    assert done.returncode == 1 and "Accuracy on 1 row" in (before := page.read_text())

    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: write(Path("/dev/full"), data))
    results, error = figures_and_error(*arguments, "--runner", "sequential")
    assert (results["rows"], error) == (1, f"Cannot write to {page}: No space left on device.")
    assert page.read_text() == before


@pytest.mark.once
def test_a_call_of_a_tool_is_right_if_its_name_and_arguments_are(tmp_path, monkeypatch):
    service, runner = scripted(tokenizer_for(NAMED), max_new_tokens=60)
    runner.script = '[TOOL_CALLS]f[ARGS]{"x": 1}'
    monkeypatch.setattr(assembly, "start", lambda _: service)
    monkeypatch.setattr(batch_model, "settings_of", lambda *_: {})  # the scripted service has no plan
    upload(small(), tmp_path / "model")
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
    answers = [{"from": "function_call", "value": json.dumps({"name": "f", "arguments": {"x": x}})} for x in (1, 2)]
    chats = [[{"from": "human", "value": "Q"}, answer] for answer in [*answers, {"from": "gpt", "value": "A"}]]
    data = write_jsonl(tmp_path / "a.jsonl", [{"conversations": chat, "tools": json.dumps([tool])} for chat in chats])
    results = figures(tmp_path / "model", data)
    assert [each["replies"][0]["correct"] for each in results["examples"]] == [True, False, False]
    assert results["failed"] == 0


@pytest.mark.once
def test_a_handlers_own_call_is_what_is_scored(parrot):
    code = PARROT.partition("    def")[0] + "    def __call__(self, payload): return json.loads(payload['inputs'])"
    pairs = [('[{"generated_text": "a"}]', "a"), ('{"b": 1}', {"b": 1}), ('{"error": "no"}', "c"), ('"d"', "e")]
    results = figures(*parrot(*pairs, code=code))
    assert (results["correct"], results["failed"], results["loss"]) == (2, 1, None)


@pytest.mark.once
def test_text_stays_text_on_a_terminal_and_in_the_page(parrot, tmp_path):
    arguments = parrot((HOSTILE, {HOSTILE: 1}), ("a" * 9000, HOSTILE), ("refuse", "b"))
    shown = printed(*arguments, "--html", page := tmp_path / "report.html")
    assert "[red]a[/red]\\x1b[2J\\x9b\\u202e" in shown and "is refused" in shown and len(shown) < 9000
    assert not set(shown) & set("\x1b\x9b\u202e")

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert "table" in tags and not tags & {"script", "img", "link", "src", "href"}
    assert sum('<script>alert(1)</script><img src="x">' in text for text in texts) >= 4


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_a_classification_head_takes_labels_by_number(run, tmp_path, problem):
    config = small(id2label=dict(enumerate("xyz")), problem_type=problem, pad_token_id=0).config
    model = upload(transformers.AutoModelForSequenceClassification.from_config(config).eval(), tmp_path / "head")
    tokenizer, texts = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "head"), list("abcdefgh")
    logits = model(torch.tensor([tokenizer.encode(text) for text in texts])).logits
    labels = logits.argmax(-1) if "single" in problem else (logits > 0).int()
    labels[0] = (labels[0] + 1) % 3 if "single" in problem else 1 - labels[0]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels.tolist(), strict=True)]
    arguments = [
        tmp_path / "head",
        write_jsonl(tmp_path / "a.jsonl", rows),
        "--column",
        "text",
        "--runner",
        "sequential",
    ]
    results = figures(*arguments, "--expected", "label")
    assert results["accuracy"] == 7 / 8
    if "single" in problem:
        assert results["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)
        assert results["confusion"]["counts"][labels[0]][logits[0].argmax()] == 1
        write_jsonl(tmp_path / "a.jsonl", [{"text": CHATS[0], "expected": "x"}])
        assert figures(*arguments)["first_prompt"].endswith("red</s>")
        write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "expected": "spam"}])
        with pytest.raises(HandrailError, match="such as 'spam', is one of the model's labels"):
            printed(*arguments)
    else:
        rows = [{"text": row["text"], **dict(zip("xyz", row["label"], strict=True))} for row in rows]
        write_jsonl(tmp_path / "a.jsonl", rows)
        assert figures(*arguments, "--expected", "z", "--expected", "x", "--expected", "y")["accuracy"] == 7 / 8


@pytest.mark.once
def test_bad_input_is_refused_before_a_model_loads(run, tmp_path, monkeypatch):
    monkeypatch.delattr(assembly, "start")
    (table := tmp_path / "a.csv").write_text("prompt,label,blank\nHi,yes,\n")
    (empty := tmp_path / "empty.csv").write_text("prompt,label\n")
    for cause, arguments in {
        "Give --expected COLUMN, one of 'label'": [table],
        "Did you mean label": [table, "--expected", "lable"],
        "blank: is missing or empty": [table, "--expected", "blank"],
        "a part of the prompt": [table, "--expected", "label", "--template", "{prompt} {label}"],
        "has no column 'none'": [table, "--expected", "none", "--expected", "label"],
        "'prompt' is both expected": [table, "--expected", "prompt", "--expected", "label"],
        "has no rows": [empty],
        "no expected reply has one": [run.data, "--match", "number"],
        "one of exact, loose": [run.data, "--match", "fuzzy"],
        "such as 90%": [run.data, "--fail-under", "90"],
        "ends in .html": [run.data, "--html", run.data],
        "cannot be written": [run.data, "--html", tmp_path / "none/a.html"],
        "Did you mean checkpoint-15": [run.data, "--against", "checkpoint15"],
        "--against quantize=int3: Setting quantize": [run.data, "--against", "quantize=int3"],
        "has no weights": [run.data, "--against", tmp_path],
        "`adapters` lacks": [run.data, "--adapter-id", "acme"],
        "has no vision tower": [run.data, "--image-column", "photo"],
    }.items():
        with pytest.raises(HandrailError, match=cause):
            printed(run.folder, *arguments)
