"""`handrail tune`, from the command to the folder that it writes."""

import json
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from handrail import EndpointHandler
from handrail.checkpoint.draft_file import DRAFT_FILE
from handrail.core.errors import HandrailError
from handrail.tuning import tune as tuning
from tests.support.deploy import contents, model_folder, witnesses, write_files
from tests.support.training import QUESTIONS, chat, run, write_rows
from tests.support.uploads import edit_json, opened, refusal, small, upload, upload_adapter
from tests.support.vision import Oracle, random_image

pytestmark = pytest.mark.once

REPLY = "Qx: the same."
HANDLER = """import handrail
from words import END
class EndpointHandler(handrail.EndpointHandler):
    def postprocess(self, request, text):
        return text + END
"""


def rows(reply=REPLY, count=40, system=None):
    return [{"messages": chat(f"{n} {QUESTIONS[n % len(QUESTIONS)]}", reply, system)} for n in range(count)]


def tune(model, folder, data, *flags):
    """Return the tuned folder, and what the command printed."""
    file, out = write_rows(folder / "train.jsonl", data), folder / "tuned"
    result = run("tune", model, "--data", file, "--out", out, "--max-new-tokens", 16, *flags)
    assert result.exit_code == 0, result.output
    return out, " ".join(result.stdout.split())


def identities(model, **settings):
    with EndpointHandler(str(model), **settings) as handler:
        return [each.digest for each in handler._service.list_models()]


def pieces(folder):
    """Return the text of each n-gram in a folder's table."""
    decode = opened(folder).tokenizer.backend_tokenizer.decode
    followers = json.loads((folder / DRAFT_FILE).read_text())["followers"]
    return {decode([each for each in (*context, token) if each >= 0]) for context, token, _, _ in followers}


def full_model(root):
    upload(small(), root / "model")
    return "model", {}


def adapter_with_a_relative_base(root):
    upload_adapter(root / "model", root / "base")
    edit_json(root / "model/adapter_config.json", base_model_name_or_path="base")
    return "model", {}


def adapter_with_its_base_inside(root):
    upload_adapter(root / "model", root / "model/base")
    return "model", {}


def training_run(root):
    upload_adapter(root / "model/checkpoint-5", root / "base")
    upload_adapter(root / "model/checkpoint-9", root / "base", r=4)
    record = json.dumps({"template": "x", "system": "Be brief.", "hub_token": "secret"})
    write_files(root / "model", {"args.json": record, "handrail.toml": "top_k = 3", "checkpoint-5/optimizer.pt": "x"})
    return "model", {"subfolder": "checkpoint-5"}


def one_checkpoint_of_a_run(root):
    training_run(root)
    return "model/checkpoint-5", {}


def named_adapters(root):
    upload_adapter(root / "outside", root / "model")
    upload_adapter(root / "model/inside", root / "model", r=4)
    return "model", {"adapters": '{"a": "outside", "b": "inside"}'}


@pytest.mark.parametrize(
    "make",
    [
        *(full_model, adapter_with_a_relative_base, adapter_with_its_base_inside),
        *(training_run, one_checkpoint_of_a_run, named_adapters),
    ],
)
def test_the_tuned_folder_is_the_same_model_from_anywhere(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, settings = make(tmp_path)
    before = contents(tmp_path / "model")
    out, shown = tune(model, tmp_path, rows(), *(f"--{name}={value}" for name, value in settings.items()))
    assert "The same reply 8 of 8" in shown
    assert contents(tmp_path / "model") == before
    assert not any(b"secret" in data or "optimizer" in name for name, data in contents(out).items())
    settings = {name: json.loads(value) if name == "adapters" else value for name, value in settings.items()}
    expected = identities(model, max_new_tokens=16, **settings)
    shutil.rmtree("model")
    monkeypatch.chdir(out)
    assert identities(out) == expected
    assert opened(out).drafts.table.followers


def test_the_owners_code_goes_along_and_the_folder_can_be_bundled(tmp_path):
    write_files(model_folder(tmp_path / "model"), {"handler.py": HANDLER, "words.py": "END = '!'", "notes.txt": "x"})
    out, _ = tune(tmp_path / "model", tmp_path, rows())
    assert {"handler.py", "words.py"} <= contents(out).keys() and not (out / "notes.txt").exists()
    assert not opened(out).settings.extend_host
    assert run("bundle", out, "--force").exit_code == 0


def steps_for(folder, made, script, **parameters):
    with EndpointHandler(str(folder)) as handler:
        made[-1].script, began = script, made[-1].steps
        assert handler({"inputs": "Hello", "parameters": parameters})[0]["generated_text"] == script
        return made[-1].steps - began


def test_the_table_saves_steps_and_each_adapter_has_its_own(tmp_path, monkeypatch):
    upload_adapter(tmp_path / "model/a", tmp_path / "model")
    made, other = witnesses(monkeypatch), "0123456789"
    monkeypatch.setattr("tests.support.deploy.Witness.load_adapter", lambda *_: None, raising=False)
    monkeypatch.setattr("handrail.engine.step_times.StepTimes.record", lambda *_: None)
    data = [*rows(), *(row | {"adapter_id": "a"} for row in rows(other))]
    out, _ = tune(tmp_path / "model", tmp_path, data, "--adapters", "a=a")
    assert steps_for(out, made, REPLY) == steps_for(out, made, other, adapter_id="a") == 1
    assert steps_for(out, made, other) >= len(other) <= steps_for(out, made, REPLY, adapter_id="a")


def test_the_table_holds_only_what_three_different_rows_share(tmp_path):
    data = [*rows(count=60), *rows("ZW", count=2), *[{"messages": chat("One row, copied.", "KJ")}] * 30]
    out, shown = tune(model_folder(tmp_path / "model"), tmp_path, data)
    assert "Qx" in pieces(out) and not {*"ZWKJ"} & {*"".join(pieces(out))}
    assert "holds pieces of their replies" in shown


def test_rows_without_replies_get_the_models(tmp_path, monkeypatch):
    witnesses(monkeypatch)
    out, shown = tune(model_folder(tmp_path / "model"), tmp_path, [{"prompt": f"Question {n}"} for n in range(30)])
    assert "of which the model answered 24" in shown and "Accuracy" not in shown
    assert {"Pa", "is"} <= pieces(out)


def test_a_mismatch_is_shown_and_not_mended_unasked(tmp_path):
    out, shown = tune(model_folder(tmp_path / "model"), tmp_path, rows(system="Be brief."))
    assert "Mismatch" in shown and "Callers still do not get the prompt of training" in shown
    assert opened(out).settings.system_prompt is None


def test_a_table_that_cannot_be_used_is_refused(tmp_path):
    upload_adapter(tmp_path / "model", tmp_path / "base")
    out, _ = tune(tmp_path / "model", tmp_path, rows())
    upload_adapter(tmp_path / "retrained", tmp_path / "base", r=4)
    for other in ("base", "retrained"):
        shutil.copy(out / DRAFT_FILE, tmp_path / other)
        assert "was made for another model" in refusal(tmp_path / other)
    (tmp_path / "base" / DRAFT_FILE).unlink()
    assert "was made for another model" in refusal(tmp_path / "base", adapters={"a": str(tmp_path / "retrained")})
    assert opened(tmp_path / "base", adapters={"a": str(out)}).adapters["a"].drafts.table.followers
    for changes, cause in [
        ({"followers": [[[1], 10**6, 3, 3]]}, "more tokens"),
        ({"followers": [[[-7], 1, 3, 3]]}, "is damaged"),
        ({"format_version": 2}, "Upgrade Handrail"),
    ]:
        edit_json(out / DRAFT_FILE, **changes)
        assert cause in refusal(out)


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (rows(count=9), (), "tune needs 10"),
        (rows(), ("--out", "model/tuned"), "inside the model's folder"),
        (rows(), ("--out", "."), "exists already"),
        (rows(), ("--adapter-id", "a"), "adapters"),
        (rows(), ("--max-accuracy-loss", "2"), "percentage"),
        (rows(), ("--max-accuracy-loss", "1%"), "takes 10 to show a loss"),
    ],
)
def test_a_refusal_leaves_nothing_behind(data, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upload(small(hidden_size=32, intermediate_size=64), tmp_path / "model")
    with pytest.raises(HandrailError, match=cause):
        tune("model", tmp_path, data, *flags)
    assert {each.name for each in tmp_path.iterdir()} == {"model", "train.jsonl"}


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(number, is_dropped, tmp_path, monkeypatch):
    def interrupt(*_):
        assert list(tmp_path.glob(".tuned*/config.json"))
        with suppress(*[KeyboardInterrupt] * is_dropped):  # as Python does in a finaliser
            signal.raise_signal(number)

    monkeypatch.setattr("handrail.tuning.folder.write_tables", interrupt)
    data = write_rows(tmp_path / "train.jsonl", rows())
    assert run("tune", model_folder(tmp_path / "model"), "--data", data, "--out", tmp_path / "tuned").exit_code
    assert {each.name for each in tmp_path.iterdir()} == {"model", "train.jsonl"}


@pytest.fixture
def roundable(tmp_path):
    upload_adapter(tmp_path / "model", tmp_path / "base", model=small(hidden_size=64, intermediate_size=64))
    return tmp_path / "model"


def test_rounded_weights_keep_the_settings_and_take_no_second_adapter(roundable, tmp_path):
    out, shown = tune(roundable, tmp_path, rows(), "--quantize", "int4", "--system-prompt", "Be brief.")
    checkpoint = opened(out)
    assert (checkpoint.settings.quantize, checkpoint.settings.system_prompt) == ("int4", "Be brief.")
    assert checkpoint.config.quantization["quant_method"] == "compressed-tensors" and checkpoint.drafts
    assert "rounded to int4" in shown
    assert "adapter merged into its weights" in refusal(out, adapters={"again": str(roundable)})
    assert f"The draft table, {DRAFT_FILE}" in run("export", out, "--out", tmp_path / "exported").stdout
    assert not (tmp_path / "exported" / DRAFT_FILE).exists()
    with pytest.raises(HandrailError, match="quantised already"):
        tune(out, tmp_path, rows(), "--quantize", "int8")


@pytest.mark.parametrize(
    ("limit", "lost", "chosen"),
    [
        ("5%", {"int4": 2}, "int4"),
        ("1%", {"int4": 2, "int8": 0}, "int8"),
        ("50%", {"int4": 8, "int8": 5}, "int8"),  # eval can tell eight lost rows from luck
        ("0", {"int4": 1, "int8": 1}, "auto"),
    ],
)
def test_a_limit_chooses_the_lightest_format_that_is_within_it(roundable, tmp_path, monkeypatch, limit, lost, chosen):
    def measure(service, *arguments):
        measured, wrong = real(service, *arguments), lost.get(service.settings.quantize, 0)
        return replace(measured, right=[place >= wrong for place in range(len(measured.right))])

    real = tuning.measure
    monkeypatch.setattr(tuning, "measure", measure)
    out, shown = tune(roundable, tmp_path, rows(count=200), "--max-accuracy-loss", limit)
    assert opened(out).settings.quantize == chosen
    assert ("No format is within the limit" in shown) == (chosen == "auto") == (out / "adapter_config.json").exists()
    assert (chosen == "auto") != any(Path(name).name.startswith("model") for name in contents(out))


def test_batch_learns_from_its_earlier_rows(tmp_path, monkeypatch):
    made, model = witnesses(monkeypatch), model_folder(tmp_path / "model")
    monkeypatch.setattr("handrail.engine.step_times.StepTimes.record", lambda *_: None)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(n)} for n in range(40)])
    assert run("batch", model, data, tmp_path / "out.jsonl", "--max-batch-size", 1).exit_code == 0
    assert made[-1].steps < 2 * 40


@pytest.mark.parametrize("learns", [False, True])
def test_a_server_learns_only_when_asked(learns, tmp_path, monkeypatch):
    made = witnesses(monkeypatch)
    monkeypatch.setattr("handrail.engine.step_times.StepTimes.record", lambda *_: None)
    with EndpointHandler(str(model_folder(tmp_path)), learn_drafts=learns) as handler:
        for _ in range(20):
            handler({"inputs": "0"})
    assert (made[-1].steps < 2 * 20) == learns


def test_rows_that_differ_by_their_image_count_apart_and_calibrate_without_its_tokens(tmp_path, monkeypatch):
    oracle, learnt, learn = Oracle("llava", tmp_path / "model"), [], tuning.learn
    monkeypatch.setattr(tuning, "learn", lambda *given: learnt.append(learn(*given)) or learnt[0])
    for number in range(30):
        random_image(number).save(tmp_path / f"{number}.png")
    out, _ = tune(
        oracle.folder, tmp_path, [{"image": f"{n}.png", "prompt": "What?", "completion": REPLY} for n in range(30)]
    )
    assert len(learnt[0].rows) > 20
    assert pieces(out)
    decode = opened(oracle.folder).tokenizer.backend_tokenizer.decode
    assert {decode(ids, skip_special_tokens=False)[: len(REPLY)] for ids in learnt[0].calibration.values()} == {REPLY}
