import json

import pytest
from typer.testing import CliRunner

from handrail.check.report import QUESTION, SAMPLE_TOKENS
from handrail.cli.app import app
from handrail.core.errors import LoadError
from handrail.planning.hardware import Hardware
from handrail.service import assembly
from tests.support.models import greedy_of
from tests.support.uploads import POINTER, edit_json, opened, small, upload

pytestmark = pytest.mark.once
PROMPT = f"<|turn|>user\n{QUESTION}</s><|turn|>assistant\n"


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def model(tmp_path):
    return upload(small(), tmp_path / "run/checkpoint-3")


def test_the_report_holds_a_real_generation(tmp_path, model):
    result = check(tmp_path, "--json", "--hardware", "t4", "--runner", "sequential")
    report, tokenizer = json.loads(result.stdout), opened(tmp_path).tokenizer
    assert (result.exit_code, report["ok"]) == (0, True)
    assert report["model"]["parameters"] == model.num_parameters()
    assert "Found the model in run/checkpoint-3." in report["notes"]
    assert report["prompt"]["text"] == PROMPT
    assert report["end_tokens"] == [{"id": 2, "text": "</s>"}]
    assert report["plan"]["summary"] == "float16 on GPU 0, sdpa"
    answer = greedy_of(model, tokenizer.encode(PROMPT), SAMPLE_TOKENS)[: report["generation"]["tokens"]]
    expected = tokenizer.backend_tokenizer.decode(answer, skip_special_tokens=True)
    assert report["generation"]["text"].replace("\ufffd", "").strip() == expected.replace("\ufffd", "").strip() != ""


def test_the_users_question_is_shown_and_answered(tmp_path, model):
    report = json.loads(check(tmp_path, "--json", "--runner", "sequential", "--prompt", "Why?").stdout)
    tokenizer, prompt = opened(tmp_path).tokenizer, PROMPT.replace(QUESTION, "Why?")
    assert (report["prompt"]["text"], report["verification"]) == (prompt, None)
    answer = greedy_of(model, tokenizer.encode(prompt), SAMPLE_TOKENS)[: report["generation"]["tokens"]]
    expected = tokenizer.backend_tokenizer.decode(answer, skip_special_tokens=True)
    assert report["generation"]["text"].replace("\ufffd", "").strip() == expected.replace("\ufffd", "").strip() != ""
    assert check(tmp_path, "--prompt", "x" * 600).exit_code == 1


def test_a_flag_sets_the_answers_length(tmp_path, model):
    report = json.loads(check(tmp_path, "--json", "--runner", "sequential", "--max-new-tokens", "2").stdout)
    assert report["generation"]["tokens"] == 2


@pytest.mark.parametrize(("typed", "shown"), [("\\n", "Q:\\\\nHi"), ("\n", "Q:\\n\n")])
def test_a_typed_backslash_n_is_told_from_a_line_break(tmp_path, model, typed, shown):
    result = check(tmp_path, "--no-generate", "--prompt", "Hi", "--prompt-template", f"Q:{typed}{{input}}")
    assert shown in result.stdout
    assert ("not a line break" in result.stderr) == (typed != "\n")


def test_the_plan_is_printed_once_and_before_the_load(tmp_path, model, monkeypatch):
    def start(*_):
        print("<loading>", flush=True)
        raise LoadError("Out of memory.")

    monkeypatch.setattr("handrail.check.report.start", start)
    result = check(tmp_path)
    before, after = result.output.split("<loading>\n")
    assert "the weights take" in before
    assert after.split() == ["Fault", "Out", "of", "memory."]
    assert (result.stdout.count("the weights take"), result.exit_code) == (1, 1)


def test_a_model_that_fits_only_there_is_planned_and_not_run(tmp_path, model, monkeypatch):
    monkeypatch.setattr(assembly, "this_machine", lambda **_: Hardware(host_memory=1000))
    result = check(tmp_path, "--hardware", "l4", "--quantize", "int4")
    assert result.exit_code == 0
    assert all(part in result.stdout for part in ("bitsandbytes NF4", "line `bitsandbytes`", "Not run", "<|turn|>user"))
    assert check(tmp_path).exit_code == 1


def test_a_fault_is_reported_and_fails_the_command(tmp_path, model):
    assert "Unknown hardware 'tpu'" in check(tmp_path, "--hardware", "tpu").stdout
    assert "Fault       grammar" in check(tmp_path, "--no-generate", "--grammar", '{"type":"regex","value":"("}').stdout
    edit_json(tmp_path / "run/checkpoint-3/tokenizer_config.json", chat_template="{% for %}")
    assert "chat template cannot be used" in check(tmp_path, "--no-generate").stdout
    (tmp_path / "run/checkpoint-3/model.safetensors").write_text(POINTER)
    result = check(tmp_path, "--json")
    assert result.exit_code == 1
    assert "model.safetensors is a Git LFS pointer" in json.loads(result.stdout)["fault"]


def test_room_for_adapters_is_needed_but_is_no_weight(tmp_path, model):
    bare, roomy = (assembly.plan_for(opened(tmp_path, max_adapter_bytes=room)).usable[0] for room in (None, 10**6))
    assert (roomy.weight_bytes, roomy.need_bytes) == (bare.weight_bytes, bare.need_bytes + 10**6)


def test_no_progress_bar_goes_into_a_log(tmp_path, model):
    result = check(tmp_path, "--runner", "sequential", "--verify")
    assert result.exit_code == 0
    assert "it/s" not in result.output


def test_the_prompts_of_other_routes_are_shown_where_they_differ(tmp_path, model):
    arguments = (tmp_path, "--no-generate", "--prompt", "Hi", "--prompt-template", "Q: {input}")
    others = json.loads(check(*arguments, "--json").stdout)["prompt"]["other_routes"]
    assert (others[-1]["title"], others[-1]["text"]) == ("Raw", "Hi")
    assert others[-1]["routes"] in check(*arguments).stdout
