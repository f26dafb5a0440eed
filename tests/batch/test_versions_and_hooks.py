"""Each row gets its adapter's settings, and a handler's hooks get its columns."""

import hashlib
import json
import shutil

import pytest
from typer.testing import CliRunner

from handrail import EndpointHandler, InputError, evaluate
from handrail.cli.app import app
from handrail.core.errors import BatchError
from tests.support.batch import read_csv, read_jsonl, write_jsonl
from tests.support.deploy import write_files
from tests.support.uploads import TEMPLATE, upload_adapter

pytestmark = pytest.mark.once
TOMLS = {
    "sum": 'prompt_template = "{a}+{b}="\nreply_keys = { generated_text = "total" }',
    "sort": 'system_prompt = "Sort it."\ncandidate_labels = ["x", "y"]',
}
TELLS = """
import handrail

class EndpointHandler(handrail.EndpointHandler):
    def postprocess(self, request, text):
        return request.fields
"""
MEETS = """
import threading
import handrail

class EndpointHandler(handrail.EndpointHandler):
    others = threading.Barrier(4, timeout=20)

    def preprocess(self, request):
        self.others.wait()
        if request.text == "bad":
            raise ValueError("Not that one.")
        request.parameters["adapter_id"] = request.fields["tenant"]
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    upload_adapter((root := tmp_path_factory.mktemp("trained")) / "adapter", root / "base")
    return root


@pytest.fixture
def adapters(trained, tmp_path):
    copies = {name: shutil.copytree(trained / "adapter", tmp_path / name) for name in TOMLS}
    return {name: write_files(folder, {"handrail.toml": TOMLS[name]}) for name, folder in copies.items()}


@pytest.fixture
def run(trained, adapters):
    def run(command, *words):
        named = ",".join(f"{name}={folder}" for name, folder in adapters.items())
        words = (command, trained / "base", *words, "--adapters", named, "--max-new-tokens", 3)
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    return run


@pytest.fixture
def handler(trained, adapters):
    with EndpointHandler(trained / "base", adapters=adapters, max_new_tokens=3) as handler:
        yield handler


def test_each_row_gets_the_handlers_reply_for_its_adapter(run, handler, tmp_path):
    (source := tmp_path / "in.csv").write_text("adapter_id,prompt,a,b\nsum,,1,2\nsort,Hi,3,4\n,Hi,5,6\n")
    payloads = [{"a": "1", "b": "2", "adapter_id": "sum"}, {"inputs": "Hi", "adapter_id": "sort"}, {"inputs": "Hi"}]
    replies = [handler(payload)[0] for payload in payloads]
    for name in ("out.jsonl", "out.csv"):
        run("batch", source, tmp_path / name)
    for row, reply in zip(read_jsonl(tmp_path / "out.jsonl"), replies, strict=True):
        assert reply.items() <= row.items()
    total, labelled, plain = read_csv(tmp_path / "out.csv")
    assert (total["total"], json.loads(labelled["labels"]), plain["labels"]) == (
        replies[0]["total"],
        replies[1]["labels"],
        "",
    )


def test_a_file_may_hold_only_the_fields_of_an_adapters_template(run, handler, tmp_path):
    (source := tmp_path / "in.csv").write_text("adapter_id,a,b\nsum,1,2\n")
    run("batch", source, tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["total"] == handler({"a": "1", "b": "2", "model": "sum"})[0]["total"]


def test_an_openai_batch_row_gets_its_models_settings(run, tmp_path):
    body = {"model": "sort", "messages": [{"role": "user", "content": "Hi"}]}
    source = write_jsonl(tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/v1/chat/completions", "body": body}])
    run("batch", source, tmp_path / "out.jsonl")
    [line] = read_jsonl(tmp_path / "out.jsonl")
    assert line["response"]["body"]["choices"][0]["message"]["content"] in ("x", "y")


def test_a_row_keeps_all_of_num_return_sequences(run, handler, tmp_path):
    row = {"inputs": "Hi", "num_return_sequences": 2, "do_sample": True, "seed": 3}
    run("batch", write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["replies"] == handler(row)


def test_a_job_does_not_resume_with_another_version_of_an_adapter_in_use(run, adapters, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": "Hi", "adapter_id": "sort"}] * 2)
    run("batch", source, output := tmp_path / "out.jsonl")
    whole = output.read_text()

    def resume():
        output.write_text(whole.splitlines(keepends=True)[0])
        run("batch", source, output)
        return output.read_text()

    write_files(adapters["sum"], {"handrail.toml": "top_k = 2"})
    write_files(adapters["sort"], {"handrail.toml": f"# A comment changes nothing.\n{TOMLS['sort']}"})
    assert resume() == whole
    write_files(adapters["sort"], {"handrail.toml": TOMLS["sort"].replace("it.", "all.")})
    with pytest.raises(BatchError, match=r"sort\.system_prompt was 'Sort it\.' and is 'Sort all\.'"):
        resume()
    write_files(adapters["sort"], {"handrail.toml": TOMLS["sort"], "chat_template.jinja": f"New{TEMPLATE}"})
    with pytest.raises(BatchError, match="the adapter sort is another one"):
        resume()


def test_a_schema_that_an_adapter_would_overrule_is_refused(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}')
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": "Hi", "adapter_id": "sort"}])
    with pytest.raises(BatchError, match="--schema would not apply to the adapter sort"):
        run("batch", source, tmp_path / "out.jsonl", "--schema", schema)


def test_hooks_get_a_rows_columns_but_never_its_answer(run, tmp_path):
    (file := tmp_path / "tells.py").write_text(TELLS)
    (source := tmp_path / "in.csv").write_text(
        'prompt,completion,temperature,Gold\nHi,Ho,21,"{""temperature"": ""21""}"\n'
    )
    run("batch", source, tmp_path / "out.jsonl", "--handler", file)
    [row] = read_jsonl(tmp_path / "out.jsonl")
    assert json.loads(row["generated_text"]).keys() == {"temperature", "Gold"}
    done = run("eval", source, "--handler", file, "--expected", "gold", "--json")
    assert json.loads(done.stdout)["models"][0]["accuracy"] == 1


def test_preprocess_runs_for_many_rows_at_once_and_the_order_is_kept(run, handler, tmp_path):
    (file := tmp_path / "meets.py").write_text(MEETS)
    texts = ["a", "bad", "b", "c", "d", "e", "f", "g"]
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": text, "tenant": "sort"} for text in texts])
    run("batch", source, tmp_path / "out.jsonl", "--handler", file)
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert "Not that one." in rows.pop(1)["error"]
    expected = handler({"inputs": [text for text in texts if text != "bad"], "adapter_id": "sort"})
    assert [row["labels"] for row in rows] == [reply["labels"] for reply in expected]


def test_the_column_model_chooses_an_adapter_if_it_names_one(run, handler, tmp_path):
    rows = [{"inputs": "Hi", "model": "sort"}, {"a": "1", "b": "2", "model": "sum"}, {"inputs": "Hi", "model": "srot"}]
    run("batch", write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
    for replies in (read_jsonl(tmp_path / "out.jsonl"), [result.reply for result in handler.map(rows)]):
        assert all(handler(row)[0].items() <= reply.items() for row, reply in zip(rows[:2], replies, strict=False))
        assert replies[2]["error"].startswith("model: is 'srot'")
    [data] = handler.map([{"inputs": "Hi", "model": "Corolla"}])
    assert (data.reply, data.columns) == (handler({"inputs": "Hi"})[0], {"model": "Corolla"})
    assert "model another" in handler.map([rows[0] | {"adapter_id": "sum"}])[0].error


def test_a_job_of_an_earlier_release_keeps_model_as_data_and_ignores_details(run, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"inputs": "Hi"}, {"inputs": "Hi", "model": "sort", "details": True}])
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    words = ("--schema", schema)
    run("batch", write_jsonl(tmp_path / "one.jsonl", [{"inputs": "Hi"}]), output := tmp_path / "out.jsonl", *words)
    stored = json.loads((resume := tmp_path / "out.jsonl.resume").read_text())
    del stored["reading"]
    resume.write_text(json.dumps(stored | {"input": hashlib.sha256(source.read_bytes()).hexdigest()}))
    run("batch", source, output, *words)
    assert read_jsonl(output)[1] == {"input_row": 2, "model": "sort", "reply": 1}


class Routes(EndpointHandler):
    def preprocess(self, request):
        if "route" in request.fields:
            request.parameters["adapter_id"] = request.fields.pop("route")


def test_a_hook_may_choose_the_adapter_whose_fields_a_row_has(trained, adapters):
    row = {"a": "1", "b": "2"}
    with Routes(trained / "base", adapters=adapters, max_new_tokens=3) as handler:
        routed, unrouted = handler.map([row | {"route": "sum"}, row])
        assert routed.reply == handler(row | {"route": "sum"})[0]
        assert "prompt_template" in unrouted.error


def test_an_adapter_that_a_hook_overrules_is_not_measured(trained, adapters):
    rows = [{"prompt": "Hi", "completion": "x", "route": "sort"}]
    with Routes(trained / "base", adapters=adapters, max_new_tokens=3) as handler:
        missing = evaluate(handler, rows, adapter_id="sort", against=["base", "sort"]).results["not_measured"]
        assert list(missing) == ["base"] and "sends rows to sort" in missing["base"]
        with pytest.raises(InputError, match="sum cannot be measured"):
            evaluate(handler, [rows[0] | {"a": 1, "b": 2}], adapter_id="sum")
