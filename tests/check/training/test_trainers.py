"""`check --data` with the files of ms-swift, LLaMA-Factory, axolotl and TRL.

The expected prompts are those that ms-swift 4.6, LLaMA-Factory 0.9.5 and axolotl 0.21 make of such rows.
"""

import json
import tomllib
from importlib.resources import files

import pytest
import yaml

from handrail.check.training.trainers.markups import named_template
from handrail.core.prompt import Text
from handrail.core.settings import Settings
from handrail.prompts.prompter import Prompter
from tests.support.templates import WITH_BOS, turns
from tests.support.tokenizers import CONTROLS, build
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

pytestmark = pytest.mark.once
SPECIAL = (*CONTROLS, "<|im_start|>", "<|im_end|>")
EMPTY = "<think>\n\n</think>\n\n"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is false %}"
    + EMPTY
    + "{% endif %}{% endif %}"
)
ASKED = f"<|im_start|>user\n{NEW}<|im_end|>\n<|im_start|>assistant\n"
ALPACA_ROWS = [{"instruction": question, "input": "", "output": reply} for question, reply in PAIRS]


def system_turn(text):
    return f"<|im_start|>system\n{text}<|im_end|>\n"


class Run:
    """A trainer's output folder, with its rows beside it."""

    def __init__(self, root):
        self.root, self.model, self.flags = root, root / "model", ()
        self.tokenizer = save_model(self.model, CHATML, special=SPECIAL)
        self.rows(chat_rows())

    def rows(self, rows):
        self.data = write_rows(self.root / "train.jsonl", rows)

    def swift(self, **arguments):
        arguments = {"swift_version": "4.6.0", "model": "base", "system": None, "hub_token": "hf_secret"} | arguments
        (self.model / "args.json").write_text(json.dumps(arguments))

    def llama_factory(self, **arguments):
        (self.model / "README.md").write_text("---\ntags:\n- llama-factory\n- lora\n---\n")
        (self.root / "run.yaml").write_text(yaml.dump({"model_name_or_path": "base", "stage": "sft"} | arguments))
        self.flags = ("--trainer-config", self.root / "run.yaml")

    def axolotl(self, **dataset):
        other = {"path": "other.jsonl", "type": "completion"}
        config = yaml.dump({"base_model": "base", "datasets": [other, {"path": "data/train.jsonl", **dataset}]})
        details = "<details><summary>See axolotl config</summary>\n\naxolotl version: `0.21.0`\n"
        details += f"```yaml\n{config}\n```\n\n</details>"
        (self.model / "README.md").write_text(f"---\ntags:\n- axolotl\n---\n{details}<br>\n")

    def checked(self):
        return checked(self.model, self.data, *self.flags)

    def serves(self, prompt, cause, inputs=NEW):
        """Assert that callers get `prompt`, once the mismatch with this cause has been mended. Return the fix."""
        fix = mended(self.model, self.data, cause, *self.flags) if cause else self.checked()["mismatches"]
        assert cause or not fix
        assert served_ids(self.model, inputs) == self.tokenizer.encode(prompt, add_special_tokens=False)
        return fix


@pytest.fixture
def trained(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "prompt", "cause"),
    [
        ({"template": "qwen"}, system_turn("You are a helpful assistant.") + ASKED, "system prompt"),
        ({"template": "qwen", "system": "Sort it."}, system_turn("Sort it.") + ASKED, None),
        ({"template": "qwen", "system": ""}, ASKED, None),
        ({"template": "chatml"}, "<s>" + ASKED, "BOS"),
        ({"template": "qwen3", "loss_scale": "default+ignore_empty_think"}, ASKED + EMPTY, "Thinking"),
        ({"template": "qwen3", "loss_scale": "ignore_empty_think", "add_non_thinking_prefix": False}, ASKED, None),
        (
            {"template": "default"},
            f"<s>You are a helpful assistant.\n\n### Human:\n{NEW}\n\n### Assistant:\n",
            "another chat",
        ),
        ({"template": "llama3", "template_backend": "jinja"}, ASKED, None),
        ({"template": "qwen", "use_chat_template": False}, f"<s>{NEW}", "template"),
    ],
)
def test_ms_swift(trained, arguments, prompt, cause):
    trained.swift(**arguments)
    trained.serves(prompt, cause)
    assert "hf_secret" not in json.dumps(trained.checked())


def test_ms_swift_tokenises_its_text_apart_from_the_bos(trained):
    tokenizer = save_model(trained.model, None, "metaspace")
    trained.swift(template="default", system="Be brief.")
    mended(trained.model, trained.data, "template")
    assert served_ids(trained.model) == tokenizer.encode(f"Be brief.\n\n### Human:\n{NEW}\n\n### Assistant:\n")


def test_ms_swift_makes_chats_of_its_renamed_columns(trained):
    trained.swift(template="qwen3_coder", columns={"ticket": "prompt", "queue": "completion"})
    trained.rows([{"ticket": question, "queue": reply} for question, reply in PAIRS])
    report = trained.checked()
    assert (report["trainer"], report["matching"], report["warnings"]) == ("ms-swift", len(PAIRS), [])


@pytest.mark.parametrize(
    ("arguments", "prompt", "cause"),
    [
        ({}, ASKED, None),
        ({"template": "chatml"}, ASKED, None),
        ({"template": "chatml", "default_system": "Sort it."}, system_turn("Sort it.") + ASKED, "system prompt"),
        ({"template": "qwen3"}, ASKED + EMPTY, "Thinking"),
        ({"template": "qwen3", "enable_thinking": False}, ASKED + EMPTY, "Thinking"),
        ({"template": "default"}, f"Human: {NEW}</s>\nAssistant:", "another chat template"),
        (
            {"template": "llama2", "default_system": "Hi."},
            f"<s>[INST] <<SYS>>\nHi.\n<</SYS>>\n\n{NEW} [/INST]",
            "another chat",
        ),
    ],
)
def test_llama_factory(trained, arguments, prompt, cause):
    trained.llama_factory(**arguments)
    trained.rows(ALPACA_ROWS)
    trained.serves(prompt, cause)


@pytest.mark.parametrize("enable_thinking", [True, None])
def test_llama_factory_learns_when_to_think_if_some_rows_have_a_thought(trained, enable_thinking):
    trained.llama_factory(template="qwen3", enable_thinking=enable_thinking)
    trained.rows([*chat_rows(), {"messages": chat("Why?", "<think>\nHm.\n</think>\n\nSo.")}])
    assert list(trained.checked()["fix"]) == ([] if enable_thinking else ["chat_template_kwargs"])


def test_an_instruction_that_every_row_has_is_added_to_the_callers_input(trained):
    trained.llama_factory(template="chatml")
    trained.rows([{"instruction": "Sort it.", "input": question, "output": reply} for question, reply in PAIRS])
    trained.serves(ASKED.replace(NEW, f"Sort it.\n{NEW}"), "Every row has the instruction 'Sort it.'")


def test_the_space_that_sentencepiece_adds_to_each_of_llama_factorys_parts_is_served(trained):
    tokenizer = save_model(trained.model, CHATML, "metaspace", special=SPECIAL)
    trained.llama_factory(template="vicuna", default_system="Be brief.")
    mended(trained.model, trained.data, "template", *trained.flags)
    parts = [tokenizer.encode(part, add_special_tokens=False) for part in ("Be brief.", f"USER: {NEW} ASSISTANT:")]
    assert served_ids(trained.model) == parts[0] + parts[1]


@pytest.mark.parametrize("reads_system", [False, True])
def test_llama_factory_reads_only_the_columns_that_its_index_names(trained, reads_system):
    trained.llama_factory(template="chatml")
    trained.rows([{"ticket": question, "queue": reply, "system": "Sort it."} for question, reply in PAIRS])
    columns = {"prompt": "ticket", "response": "queue"} | ({"system": "system"} if reads_system else {})
    index = {"other": {"hf_hub_url": "a/b"}, "mine": {"file_name": "train.jsonl", "columns": columns}}
    (trained.root / "dataset_info.json").write_text(json.dumps(index))
    assert trained.checked()["fix"] == ({"system_prompt": "Sort it."} if reads_system else {})


def test_what_is_not_known_of_the_template_is_said(trained):
    trained.llama_factory(template="my_own")
    assert "does not know LLaMA-Factory's template 'my_own'" in trained.checked()["warnings"][0]
    assert "--trainer-config" in checked(trained.model, trained.data)["warnings"][0]


TASK = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
OWN = {"system_prompt": "Sort.", "system_format": "## {system}\n", "no_input_format": "Q: {instruction}\nA:"}


@pytest.mark.parametrize(
    ("dataset", "rows", "prompt", "cause"),
    [
        ({"type": "chat_template"}, chat_rows(), ASKED, None),
        ({"type": "alpaca"}, ALPACA_ROWS, f"<s>{TASK}\n\n### Instruction:\n{NEW}\n\n### Response:\n", "text template"),
        (
            {"type": OWN | {"field_instruction": "ticket", "field_output": "queue"}},
            [{"ticket": question, "queue": reply} for question, reply in PAIRS],
            f"<s>## Sort.\nQ: {NEW}\nA:",
            "text template",
        ),
        ({"type": "completion"}, text_rows("Q: {}\nA: {}"), f"<s>Q: {NEW}\nA:", "text template"),
        (
            {"type": "input_output"},
            [
                {"segments": [{"label": False, "text": f"Q: {q}\nA:"}, {"label": True, "text": f"{a}</s>"}]}
                for q, a in PAIRS
            ],
            f"Q: {NEW}\nA:",
            "BOS",
        ),
        (
            {"type": "chat_template", "chat_template": "alpaca", "field_messages": "turns"},
            [{"turns": chat(question, reply)} for question, reply in PAIRS],
            f"<s>### Instruction:\n{NEW}\n\n### Response:\n",
            "another chat template",
        ),
        (
            {"type": "chat_template", "chat_template": "jinja", "chat_template_jinja": turns()},
            chat_rows(),
            f"<|open|>user\n{NEW}<|close|>\n<|open|>assistant\n",
            "another chat template",
        ),
    ],
)
def test_axolotl(trained, dataset, rows, prompt, cause):
    trained.axolotl(**dataset)
    trained.rows(rows)
    trained.serves(prompt, cause)


@pytest.mark.parametrize(
    ("card", "bos", "stops"),
    [
        ("- TRL: 0.15.2", 2, False),
        ("- TRL: 0.24.0", 2, True),
        ("- TRL: 1.21.0", 1, True),
        ("- unsloth\n- TRL: 0.24.0", 1, False),
    ],
)
def test_the_model_card_says_what_was_added_to_a_text(tmp_path, card, bos, stops):
    save_model(model := tmp_path / "model", WITH_BOS)
    (model / "README.md").write_text(f"---\ntags:\n- trl\n{card}\n")
    report = checked(model, write_rows(tmp_path / "train.jsonl", text_rows("<s>Q: {}\nA: {}")))
    assert (report["fix"].get("bos_tokens", 1), not report["unmended"], report["warnings"]) == (bos, stops, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file"),
        ("template: [", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("epochs: 3", "Give the file that the trainer was run with"),
        ("model_name_or_path: a\ntemplate: [1]", "template in"),
        ("base_model: a\ndatasets: [{type: {no_input_format: '{instruction.__class__}'}}]", "does not fit the format"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(trained, text, message):
    trained.rows(ALPACA_ROWS)
    if text:
        (trained.root / "run.yaml").write_text(text)
    result = run(
        "check", trained.model, "--data", trained.data, "--trainer-config", trained.root / "run.yaml", "--no-generate"
    )
    assert result.exit_code == 1 and message in result.stdout


def test_every_built_in_template_can_be_served():
    table = tomllib.loads(
        files("handrail.check.training.trainers").joinpath("markups.toml").read_text(encoding="utf-8")
    )
    tokenizer, tokens = build(), {"bos": "<s>", "eos": "</s>", "prefix": "<s>"}
    markups = {named_template(it, names.split()[0]).markup for it in table.keys() - {"markups"} for names in table[it]}
    for markup in markups - {None}:
        prompter = Prompter(tokenizer, Settings(chat_template=markup.as_jinja(tokens, True), system_prompt="Be brief."))
        text = prompter.encode(Text(NEW), 1000, False, "inputs").text
        assert "Be brief." in text and NEW in text and text.endswith(markup.empty_thought)
