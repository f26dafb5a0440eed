import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from handrail.batch.job import run_job
from handrail.batch.spec import make_job_spec
from handrail.cli.app import app
from handrail.core.errors import BatchError
from handrail.data.mapping import ColumnMapping
from tests.support.batch import mixed_rows, read_jsonl, run_on, write_jsonl
from tests.support.server import wait_until
from tests.support.uploads import edit_json, upload_adapter

FLAGS = ["--max-new-tokens", "4", "--threads", "1"]


def batch(*arguments):
    return CliRunner().invoke(app, ["batch", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.once
def test_a_job_killed_and_resumed_equals_an_unbroken_one(worker, tiny_repo, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", mixed_rows(300)), tmp_path / "out.jsonl"
    run_on(worker, source, tmp_path / "unbroken.jsonl")
    command = [sys.executable, "-m", "handrail", "batch", tiny_repo, source, out, *FLAGS, "--max-batch-size", "2"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or (out.exists() and out.stat().st_size > 10_000), 200)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < out.read_bytes().count(b"\n") < 300
    said = batch(tiny_repo, source, out, *FLAGS).output
    assert "300 rows, 6 with an error (the first is row 8)" in said and "Resumed after row" in said
    assert out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_a_table_through_a_template_and_then_with_other_settings(tiny_repo, tmp_path):
    (source := tmp_path / "in.csv").write_text("id;topic\n1;rivers\n2;rivers\n")
    arguments = [tiny_repo, source, out := tmp_path / "new/out.jsonl", "--template", "On {topic}", *FLAGS]
    assert "2 rows, 0 with an error" in batch(*arguments).output
    first, second = read_jsonl(out)
    assert first["generated_text"] and first | {"input_row": 2, "id": "2"} == second
    with pytest.raises(BatchError, match="--seed was 0 and is 1"):
        batch(*arguments, "--seed", "1")
    with pytest.raises(BatchError, match="max_new_tokens was 4 and is 5"):
        batch(*arguments, "--max-new-tokens", "5")


@pytest.mark.once
def test_a_misspelt_variable_is_pointed_out_once(tiny_repo, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HANDRAIL_TEMPRATURE", "1")
    batch(tiny_repo, write_jsonl(tmp_path / "in.jsonl", mixed_rows(1)), tmp_path / "out.jsonl", *FLAGS)
    assert caplog.text.count("HANDRAIL_TEMPRATURE") == 1


def test_a_job_that_cannot_start_leaves_no_file(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", mixed_rows(1))
    for cause, arguments in {
        "does not exist": [tmp_path / "none.jsonl", tmp_path / "out.jsonl"],
        "End its name in .jsonl or .csv": [source, tmp_path / "out.parquet"],
        "not a plain file": [source, tmp_path],
        "goes with --ray": [source, tmp_path / "out.jsonl", "--workers", "2"],
        "has no weights": [source, tmp_path / "out.jsonl"],
    }.items():
        with pytest.raises(Exception, match=cause):
            batch(tmp_path, *arguments)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.once
def test_rows_choose_adapters_and_only_those_must_stay_as_they_were(tmp_path, caplog):
    for name, target in {"acme": "q_proj", "spare": "up_proj"}.items():
        upload_adapter(tmp_path / name, base := tmp_path / "base", target_modules=[target, "down_proj"])
    (source := tmp_path / "in.csv").write_text("prompt,Adapter ID\nHi,acme\nHi,\nHi,acne\n")
    adapters = json.dumps({name: str(tmp_path / name) for name in ("acme", "spare")})
    arguments = [base, source, out := tmp_path / "out.jsonl", *FLAGS, "--runner", "sequential", "--adapters", adapters]
    batch(*arguments)
    assert "Did you mean acme" in caplog.text
    (question := tmp_path / "question.csv").write_text("prompt\nHi\n")
    batch(tmp_path / "acme", question, alone := tmp_path / "alone.jsonl", *FLAGS, "--runner", "sequential")
    adapted, bare, unknown = read_jsonl(out)
    assert adapted == read_jsonl(alone)[0] | {"Adapter ID": "acme"}
    assert adapted["generated_text"] != bare["generated_text"]
    assert "'acne', which is not served here" in unknown["error"]
    edit_json(tmp_path / "spare/adapter_config.json", lora_alpha=3)
    assert "Resumed after row 3" in batch(*arguments).output
    edit_json(tmp_path / "acme/adapter_config.json", lora_alpha=3)
    with pytest.raises(BatchError, match="the adapter acme is another one"):
        batch(*arguments)


@pytest.mark.once
def test_rows_that_name_an_adapter_need_the_setting_unless_a_release_began_the_job(tiny_repo, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt,adapter_id\nHi,acme\nHo,acme\n")
    with pytest.raises(BatchError, match="adapter_id is 'acme'.*Give --adapters NAME=PATH, or rename the column"):
        batch(tiny_repo, source, out := tmp_path / "out.jsonl", *FLAGS)
    assert not out.exists()

    as_released = ColumnMapping(data_columns=frozenset({"adapter_id"}))
    run_job(make_job_spec(str(tiny_repo), {"max_new_tokens": 2}, source, as_released), out)
    whole, job = read_jsonl(out), json.loads((stored := tmp_path / "out.jsonl.resume").read_text())
    stored.write_text(json.dumps({name: value for name, value in job.items() if name != "reading"}))
    write_jsonl(out, whole[:1])
    assert "0 with an error" in batch(tiny_repo, source, out, "--max-new-tokens", 2).output
    assert read_jsonl(out) == whole
