"""`check --data` and `bundle --data` on rows whose trainer is not known. transformers gives the ids of training."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail import EndpointHandler, evaluate
from handrail.check.training.run import TrainingCheck, TrainingData
from handrail.core.errors import BatchError, InputError
from tests.support.deploy import hub_stand_in
from tests.support.templates import PLAIN, STRICT, TAGGED_CALLS, WITH_BOS
from tests.support.tokenizers import KINDS
from tests.support.training import (
    NEW,
    PAIRS,
    chat,
    chat_rows,
    checked,
    mended,
    run,
    save_model,
    served_ids,
    text_rows,
    write_rows,
)
from tests.support.uploads import opened

SYSTEM = 'Sort the "ticket" {as} JSON.\nBe brief.'
SWITCHED = PLAIN + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
THINKER = SWITCHED.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' and '<think>' not in m.content }}{{ m.content }}"
)
OFF = {"enable_thinking": False}
ALPACA = "Below is a task.\n\n### Instruction:\n{}\n\n### Response:\n"


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def data(tmp_path):
    return lambda rows: write_rows(tmp_path / "train.jsonl", rows)


def rendered(tokenizer, messages, **arguments):
    prompts = messages[-1]["role"] == "user"
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompts, **arguments)


def chat_ids(tokenizer, messages, **arguments):
    return tokenizer.encode(rendered(tokenizer, messages, **arguments), add_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_system_prompt_in_every_row_is_given_to_callers(model, data, kind):
    tokenizer = save_model(model, WITH_BOS, kind)
    assert mended(model, data(chat_rows(SYSTEM)), "system prompt") == {"system_prompt": SYSTEM}
    assert served_ids(model) == chat_ids(tokenizer, chat(NEW, system=SYSTEM))


def test_the_report_shows_the_first_difference_and_a_line_for_the_settings_file(model, data):
    save_model(model)
    result = run("check", model, "--data", data(chat_rows("Be brief.")), "--no-generate")
    assert result.exit_code == 1
    assert 'Difference  Row 1, after "<|open|>"\n            in training   "system\\nBe brief.' in result.stdout
    assert '            for a caller  "user\\nWhere is' in result.stdout
    assert 'Set         system_prompt = "Be brief."\n' in result.stdout


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('system_prompt = "Be kind."', "no system prompt"),
        ('prompt_template = "Q: {input}\\nA:"', "prompt_template replaces it"),
        ('prompt_format = "raw"', "prompt_format replaces it"),
        ("chat_template = '{% for m in messages %}{{ m.content }}!{% endfor %}'", "chat_template replaces it"),
        ("chat_template_kwargs = { enable_thinking = false }", "Thinking"),
        ("bos_tokens = 1", "BOS"),
    ],
)
def test_a_setting_that_training_did_not_have_is_undone(model, data, setting, cause):
    tokenizer = save_model(model, SWITCHED)
    (model / "handrail.toml").write_text(f"max_new_tokens = 7  # mine\n{setting}\n")
    assert list(mended(model, data(chat_rows()), cause)) == [setting.split()[0]]
    assert served_ids(model) == chat_ids(tokenizer, chat(NEW))
    assert "max_new_tokens = 7  # mine" in (model / "handrail.toml").read_text()
    assert setting in (model / "handrail.toml.bak").read_text()


@pytest.mark.parametrize("columns", [{}, {"chat_template_kwargs": OFF}])
def test_thinking_is_turned_off_if_no_row_has_a_thought(model, data, columns):
    tokenizer = save_model(model, THINKER)
    assert mended(model, data(chat_rows(**columns)), "Thinking") == {"chat_template_kwargs": OFF}
    assert served_ids(model) == chat_ids(tokenizer, chat(NEW), **OFF)


def test_thinking_is_turned_on_if_the_rows_have_thoughts(model, data):
    tokenizer = save_model(model, THINKER)
    file = data(
        [{"messages": chat(question, f"<think>Hm.</think>{reply}")} for question, reply in PAIRS] + chat_rows()[:3]
    )
    assert checked(model, file)["matching"] == len(PAIRS) + 3
    (model / "handrail.toml").write_text("chat_template_kwargs = { enable_thinking = false }")
    mended(model, file, "Thinking")
    assert served_ids(model) == chat_ids(tokenizer, chat(NEW))


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "legacy"])
@pytest.mark.parametrize(
    "prompt",
    [ALPACA, "[INST] {} [/INST]", "USER: {} ASSISTANT:", "Question: {}\nAnswer:", "<|user|>\n{}\n<|assistant|>\n"],
)
def test_markup_in_a_text_column_becomes_the_prompt_template(model, data, prompt, kind):
    tokenizer = save_model(model, kind=kind)
    rows = text_rows(prompt + ("{}</s>" if prompt.endswith("\n") else " {}</s>"))
    assert mended(model, data(rows), "template") == {"prompt_template": prompt.format("{input}")}
    assert served_ids(model) == tokenizer.encode(prompt.format(NEW))


def test_markup_with_two_fields_takes_an_object(model, data):
    tokenizer, prompt = save_model(model), "### Context:\n{}\n\n### Question:\n{}\n\n### Answer:\n"
    rows = [{"prompt": prompt.format(reply, question), "completion": reply} for question, reply in PAIRS]
    mended(model, data(rows), "several fields, which callers must send as an object: context, question")
    assert served_ids(model, {"context": "C", "question": "Q"}) == tokenizer.encode(prompt.format("C", "Q"))


def test_the_users_own_names_for_the_fields_are_accepted(model, data):
    save_model(model)
    (model / "handrail.toml").write_text('prompt_template = "Subject: {title}\\n{body}\\nCategory:\\n"')
    rows = [{"prompt": f"Subject: {reply}\n{question}\nCategory:\n", "completion": "x"} for question, reply in PAIRS]
    assert checked(model, data(rows))["matching"] == len(rows)


def test_prompts_without_markup_are_served_without_the_chat_template(model, data):
    tokenizer = save_model(model)
    mended(model, data([{"prompt": question, "completion": f" {reply}"} for question, reply in PAIRS]), "no template")
    assert served_ids(model) == tokenizer.encode(NEW)


def test_a_system_prompt_is_found_in_texts_that_the_chat_template_made(model, data):
    tokenizer = save_model(model, around="$A")
    rows = [{"text": rendered(tokenizer, row["messages"]), **row} for row in chat_rows(SYSTEM)]
    assert mended(model, data(rows), "system prompt") == {"system_prompt": SYSTEM}


@pytest.mark.parametrize(("template", "count"), [(WITH_BOS, 2), (PLAIN, 1)])
def test_a_bos_that_the_tokenizer_added_to_a_rendered_chat_is_served(model, data, template, count):
    tokenizer = save_model(model, template)
    rows = [{"text": rendered(tokenizer, row["messages"])} for row in chat_rows()]
    assert mended(model, data(rows), "BOS") == {"bos_tokens": count}
    assert served_ids(model) == tokenizer.encode(rendered(tokenizer, chat(NEW)))


def test_token_ids_show_that_training_had_no_bos(model, data):
    tokenizer, rows = save_model(model, None), []
    for question, reply in PAIRS:
        prompt, answer = (
            tokenizer.encode(it, add_special_tokens=False) for it in (f"Q: {question}\nA:", f" {reply}</s>")
        )
        mask = [0, 0] + [1] * len(prompt + answer)
        labels = [-100] * (2 + len(prompt)) + answer
        rows.append({"input_ids": [0, 0, *prompt, *answer], "labels": labels, "attention_mask": mask})
    assert mended(model, data(rows), "BOS") == {"prompt_template": "Q: {input}\nA:", "bos_tokens": 0}
    assert served_ids(model) == tokenizer.encode(f"Q: {NEW}\nA:", add_special_tokens=False)


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "legacy"])
@pytest.mark.parametrize("column", ["text", "input_ids"])
def test_the_answers_own_column_shows_where_the_prompt_ends(model, data, column, kind):
    tokenizer, rows = save_model(model, kind=kind), []
    for question, reply in PAIRS:
        text = f"Reply to this.\n{question}\n\n{reply}</s>"
        rows.append(
            {"instruction": question, "output": reply, column: text if column == "text" else tokenizer.encode(text)}
        )
    assert mended(model, data(rows), "template") == {"prompt_template": "Reply to this.\n{input}\n\n"}
    assert served_ids(model) == tokenizer.encode(f"Reply to this.\n{NEW}\n\n")


def test_a_system_block_inside_the_chat_templates_markup_is_found(model, data):
    turn = "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + '</s>' }}"
    tokenizer = save_model(model, "{% for m in messages %}" + turn + "{% endfor %}", around="$A")
    head = "<<SYS>>\nBe brief.\n<</SYS>>\n\n"
    mended(model, data([{"text": rendered(tokenizer, chat(head + q, a))} for q, a in PAIRS]), "template")
    assert served_ids(model) == chat_ids(tokenizer, chat(head + NEW))


def test_no_space_follows_a_bos_that_was_written_in_the_text(model, data):
    tokenizer = save_model(model, None, "metaspace")
    (model / "README.md").write_text("- TRL: 1.21.0")
    assert mended(model, data(text_rows("<s>Q: {}\nA: {}")), "template") == {"prompt_template": "<s>Q: {input}\nA:"}
    assert served_ids(model) == tokenizer.encode(f"<s>Q: {NEW}\nA:", add_special_tokens=False)


def test_an_unclear_start_of_the_reply_is_refused_until_the_user_or_a_column_settles_it(model, data, tmp_path):
    save_model(model)
    rows = text_rows("Question: {0}\nAnswer: {1}\nScore: {1}!</s>")
    result = run("check", model, "--data", data(rows), "--no-generate")
    assert result.exit_code == 1 and "might start at 'Answer:' or at 'Score:'" in result.stdout
    with pytest.raises(BatchError, match="might start at 'Answer:' or at 'Score:'"):
        run("batch", model, data(rows), tmp_path / "out.jsonl")
    scored = [row | {"score": f"{reply}!"} for row, (_, reply) in zip(rows, PAIRS, strict=True)]
    assert checked(model, data(scored))["fix"] == {"prompt_template": "Question: {question}\nAnswer: {answer}\nScore:"}
    for template in ("Question: {input}\\nAnswer:", "Question: {q}\\nAnswer: {a}\\nScore:"):
        (model / "handrail.toml").write_text(f'prompt_template = "{template}"')
        assert checked(model, data(rows))["matching"] == len(rows)


def test_a_thought_in_a_column_of_its_own_stays_a_part_of_the_reply(model, data):
    save_model(model)
    rows = [{"question": q, "response": a, "text": ALPACA.format(q) + f"<think>{q}</think>{a}</s>"} for q, a in PAIRS]
    assert checked(model, data(rows))["fix"] == {"prompt_template": ALPACA.format("{input}")}


@pytest.mark.parametrize("with_input", [4, 12])
def test_a_plain_question_never_lands_in_alpacas_input(model, data, with_input):
    tokenizer, prompt = save_model(model), "### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:\n"
    rows = [{"text": prompt.format(q, a if at < with_input else "") + f"{a}</s>"} for at, (q, a) in enumerate(PAIRS)]
    mended(model, data(rows), "template")
    if with_input == 4:
        assert served_ids(model) == tokenizer.encode(prompt.format(NEW, ""))
    else:
        assert served_ids(model, {"instruction": NEW, "input": "x"}) == tokenizer.encode(prompt.format(NEW, "x"))
        with pytest.raises(InputError, match="takes the fields instruction, input"):
            served_ids(model)


def test_batch_and_evals_loss_leave_the_space_before_a_reply_to_the_model(model, data):
    tokenizer, rows = save_model(model), text_rows("Q: {}\nA: {}</s>")
    mended(model, data(rows), "template")
    with EndpointHandler(str(model), max_new_tokens=1) as handler:
        assert handler.map(rows)[0].reply["input_length"] == len(tokenizer.encode(f"Q: {PAIRS[0][0]}\nA:"))
        found = evaluate(handler, rows)
    assert found.results["own_prompt"] is None
    assert found.loss == pytest.approx(checked(model, data(rows), "--generate")["loss"]["served"], abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "is_ruled_out"),
    [
        ('grammar = { type = "regex", value = "[0-9]+" }', True),
        ('grammar = { type = "regex", value = "[A-Z][a-z]+ number [0-9]+" }', False),
        ('candidate_labels = ["yes", "no"]', True),
        ('stop = ["number"]', True),
        ('stop = ["\\n"]', False),
    ],
)
def test_a_setting_that_rules_out_the_training_replies_is_pointed_out(model, data, setting, is_ruled_out):
    save_model(model)
    (model / "handrail.toml").write_text(setting)
    warnings = checked(model, data(chat_rows()))["warnings"]
    assert [f"{setting.split()[0]} rules out 12" in each for each in warnings] == [True] * is_ruled_out


@pytest.mark.parametrize("end", ["<END>", "[/ASK]"])
def test_replies_that_end_in_a_mark_of_their_own_get_a_stop(model, data, end):
    tokenizer = save_model(model, None)
    fix = mended(model, data(text_rows(ALPACA + "{}" + end)), "will not stop")
    stop = {"stop": [end]} if end == "<END>" else {"eos_token_id": [tokenizer.convert_tokens_to_ids(end)]}
    assert fix == {"prompt_template": ALPACA.format("{input}"), **stop}


@pytest.mark.parametrize(("end", "is_shown"), [("<|end|>", True), ("</answer>", False)])
def test_another_models_end_token_before_the_real_one_gets_a_stop(model, data, end, is_shown):
    tokenizer = save_model(model, None)
    fix = mended(model, data(text_rows(ALPACA + "{}" + end + tokenizer.eos_token)), "text template")
    assert fix.get("stop") == ([end] if is_shown else None)


def test_replies_that_end_in_nothing_stay_a_fault_that_bundle_warns_of(model, data):
    save_model(model, None)
    file = data(text_rows(ALPACA + "{}"))
    printed = run("bundle", model, "--data", file).stdout
    assert "Warning: The replies end in no end token" in printed and "No fault found" not in printed
    [mismatch] = checked(model, file)["mismatches"]
    assert "has not learnt to stop" in mismatch


def test_rows_with_tools_match_callers_who_send_them(model, data):
    save_model(model, TAGGED_CALLS)
    tool = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {"type": "object"}}}
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {}}}]}
    report = checked(model, data([{"messages": [*chat(question), call], "tools": [tool]} for question, _ in PAIRS]))
    assert (report["matching"], report["warnings"]) == (
        len(PAIRS),
        ["Every row has tools, so callers must send them too."],
    )


HEALTHY = {
    "messages": chat_rows(),
    "prompt and completion": [{"prompt": chat(q), "completion": chat(None, a)} for q, a in PAIRS],
    "preferences": [{"chosen": chat(q, a), "rejected": chat(q, "No.")} for q, a in PAIRS],
    "ShareGPT": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
    "several turns": [{"messages": chat(q, a) + chat(a, q)} for q, a in PAIRS],
    "own system prompts": [{"messages": chat(q, a, f"You sell {a}.")} for q, a in PAIRS],
    "one customer in most rows": [
        {"messages": chat(q, a, q if at % 3 == 0 else "Maria")} for at, (q, a) in enumerate(PAIRS)
    ],
    "a few other tasks": chat_rows() + chat_rows("Translate.")[:3],
    "questions that look like markup": [{"messages": chat(f"Question: {q}\nAnswer:", a)} for q, a in PAIRS],
    "one row": chat_rows()[:1],
    "a broken row": [*chat_rows(), {"messages": 3}],
}


@pytest.mark.parametrize("template", [PLAIN, WITH_BOS])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_rows_raise_no_alarm(model, data, name, template):
    save_model(model, template)
    report = checked(model, data(HEALTHY[name]))
    assert (report["mismatches"], report["fix"]) == ([], {})
    assert report["matching"] >= min(len(PAIRS), len(HEALTHY[name]))


def test_columns_that_the_users_code_formatted_are_said_to_be_a_guess(model, data):
    save_model(model)
    (model / "handrail.toml").write_text('prompt_template = "### Task:\\n{input}\\n### Reply:\\n"')
    report = checked(model, data([{"instruction": question, "output": reply} for question, reply in PAIRS]))
    assert report["fix"] == {} and "dataset.to_json" in report["warnings"][0]
    assert "could not be checked" in report["warnings"][1]


@pytest.mark.parametrize(
    ("template", "rows", "message"),
    [
        (None, chat_rows(), "has no chat template"),
        (STRICT, chat_rows("Be brief."), "refused by the chat template"),
        (PLAIN, text_rows("{} {}"), "nothing marks where the reply starts"),
        (PLAIN, [{"sentence": "Hi", "tag": 1}], "has the columns 'sentence', 'tag'"),
        (PLAIN, [], "empty"),
    ],
)
def test_rows_that_do_not_show_what_training_saw_are_refused_with_the_cause(model, data, template, rows, message):
    save_model(model, template)
    result = run("check", model, "--data", data(rows), "--no-generate")
    assert result.exit_code == 1 and message in result.stdout and "Model " in result.stdout


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_model(folder := tmp_path_factory.mktemp("model"), WITH_BOS), opened(folder)


@settings(max_examples=25)
@given(system=st.text(st.characters(codec="utf-8"), min_size=1, max_size=40), others=st.integers(0, 5))
def test_any_system_prompt_that_most_rows_have_is_the_whole_fix(checkpoint, tmp_path_factory, system, others):
    file = write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", chat_rows()[:others] + chat_rows(system))
    assert TrainingCheck(checkpoint[1], TrainingData(str(file))).compare().fix == {"system_prompt": system}


def test_no_row_is_uploaded_even_if_the_data_lies_in_the_models_folder(model, monkeypatch):
    save_model(model)
    monkeypatch.setenv("HF_TOKEN", "hf_write")
    with hub_stand_in(monkeypatch) as hub:
        result = run(
            "bundle", model, "--data", write_rows(model / "train.jsonl", chat_rows("Be brief.")), "--push", "me/it"
        )
    assert result.exit_code == 0 and b"Be brief." in hub.files["handrail.toml"]
    assert not [name for name, content in hub.files.items() for question, _ in PAIRS if question.encode() in content]
