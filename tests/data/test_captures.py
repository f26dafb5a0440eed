"""Captures as a layout of the data reader, and the commands that read them."""

import gc
import gzip
import json
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.bulk.row_requests import parse_row
from handrail.capture.records import encode_record, new_record
from handrail.core.errors import BatchError
from handrail.core.identity import Identity
from handrail.core.prompt import Chat
from handrail.core.settings import Settings
from handrail.data.mapping import ColumnMapping
from handrail.data.sample import read_sample
from handrail.data.source import Source
from handrail.prompts.images import images_in
from handrail.protocols import anthropic, openai, tgi
from handrail.protocols.handler import HandlerRequest
from tests.support.batch import read_jsonl
from tests.support.captures import add, ask, capturing, tell
from tests.support.training import checked, run, save_model

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "find", "arguments": '{"a": 1}'}}]}
PNG = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"
PARTS = [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": {"url": PNG}}, {"type": "text", "text": "B"}]
CHATS = openai.ChatCompletionRequest, "/v1/chat/completions"


def rows(data, mapping=None):
    return list(Source.survey(data, mapping or ColumnMapping()).rows())


def answers(data):
    return [(row.payload["inputs"], row.answer, row.own["rating"]) for row in rows(data)]


@pytest.mark.parametrize(
    ("protocol", "route", "body"),
    [
        (HandlerRequest, "/", {"inputs": "Hi", "parameters": {"system_prompt": "", "stop": ["a"], "top_p": 0.5}}),
        (HandlerRequest, "/", {"inputs": {"topic": "a", "input": 3}, "candidate_labels": ["x", "y"]}),
        (HandlerRequest, "/", {"inputs": "Hi", "topic": "a", "candidate_labels": []}),
        (HandlerRequest, "/", {"messages": [*CHAT, {"role": "assistant", "content": "He"}], "logit_bias": {"5": 1}}),
        (*CHATS, {"messages": [*CHAT, CALL, {"role": "tool", "content": "2"}], "tools": [TOOL], "tool_choice": "find"}),
        (*CHATS, {"messages": CHAT, "verbosity": "low", "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}}),
        (*CHATS, {"messages": CHAT, "response_format": {"type": "json_object"}}),
        (*CHATS, {"messages": CHAT, "response_format": {"type": "json_schema", "schema": {"type": "integer"}}}),
        (*CHATS, {"messages": [{"role": "user", "content": PARTS}], "max_tokens": 3}),
        (openai.ResponsesRequest, "/v1/responses", {"input": [*CHAT, {"role": "assistant", "content": "Yes"}]}),
        (anthropic.MessagesRequest, "/v1/messages", {"messages": CHAT[1:], "system": "Hm.", "max_tokens": 4}),
        (openai.CompletionRequest, "/v1/completions", {"prompt": "Once", "temperature": 0}),
        (tgi.GenerateRequest, "/generate", {"inputs": f"A![]({PNG})B", "parameters": {"do_sample": False, "top_k": 5}}),
    ],
)
def test_a_row_asks_what_the_caller_asked_on_any_route(tmp_path, protocol, route, body):
    settings = Settings(prompt_template="{topic}: {input}", images=True)
    with capturing(tmp_path) as writer:
        add(writer, "a", body, "x", protocol=protocol, settings=settings, route=route)
    [row] = rows(tmp_path, ColumnMapping().for_model(settings, {}, False))

    def meaning(request):
        prompt, params = request.prompt, request.params.resolve({}, {}, request.convention)
        if isinstance(prompt, Chat):
            prompt = replace(prompt, effort_field=None, continue_final_message=prompt.is_continued)
        images = [(image.source, image.offset) for image in images_in(prompt)]
        text = repr(prompt)
        for image in images_in(prompt):
            text = text.replace(repr(image), "")
        grammar = request.grammar and (request.grammar.kind, request.grammar.value)
        options = request.strip, request.fill_context, request.split_reasoning, request.free_text or bool(grammar)
        return text, images, params.model_dump(exclude={"seed"}), grammar, request.candidate_labels, options

    [sent], [again] = protocol.parse(body, settings).to_requests(settings), parse_row(settings, row)
    assert meaning(again) == meaning(sent)


def test_only_the_latest_correction_is_a_label_wherever_it_lies(tmp_path, caplog):
    with capturing(tmp_path) as first, capturing(tmp_path) as second:
        for id in "abcd":
            ask(second, id, id.upper(), "own")
        ask(second, "a", "A", "shadow", shadow=True)
        add(second, "e", {"inputs": ["E", "F"]}, "own", "own")
        tell(second, "a", correction="old")
        tell(first, "a", correction={"label": "new"})
        tell(second, "a", rating="bad")
        tell(first, "b", rating="bad")
    with capturing(tmp_path) as third:
        tell(third, "b", rating="good")
        tell(third, "e", index=1, correction="f")
        tell(third, "gone", correction="?")
        add(third, "ids", {"prompt": [1, 2]}, "x", protocol=openai.CompletionRequest)
    assert answers(tmp_path) == [
        ("A", {"label": "new"}, "bad"),
        ("B", None, "good"),
        *((question, None, None) for question in "CDE"),
        ("F", "f", None),
    ]
    assert "its request is not among these captures: 1." in caplog.text and "token ids" in caplog.text
    assert [row.messages[-1]["content"] for row in read_sample(str(tmp_path), 2).rows] == ['{"label": "new"}', "own"]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans(), st.integers(0, 2)), min_size=1, max_size=12))
def test_feedback_on_an_id_that_was_used_again_goes_to_the_last_reply_before_it(tmp_path_factory, events):
    folder, expected, latest = tmp_path_factory.mktemp("captures"), {}, {}
    for number, (id, is_reply, file) in enumerate([("a", True, 0), *events]):
        record = new_record("reply" if is_reply else "feedback", id, 0, 1e9 + 100 * number) | {"correction": number}
        if is_reply:
            record |= dict.fromkeys(("route", "model", "fingerprint"), "x")
            record |= {"request": {"inputs": str(number)}, "reply": {"text": ""}}
            latest[id], expected[str(number)] = str(number), None
        elif id in latest:
            expected[latest[id]] = number
        with (folder / f"{file}.jsonl").open("ab") as stream:
            stream.write(encode_record(record))
    assert [(question, label) for question, label, _ in answers(folder)] == list(expected.items())


def test_a_file_cut_anywhere_gives_its_whole_records_and_only_damage_inside_it_is_reported(tmp_path, caplog):
    with capturing(tmp_path) as writer:
        ask(writer, "a", "A", "x")
        ask(writer, "b", "é" * 20, "x")
    [file] = tmp_path.iterdir()
    first, second = file.read_bytes().splitlines(keepends=True)
    for length in range(0, len(second) - 1, 7):
        file.write_bytes(first + second[:length])
        (tmp_path / "capture-just-begun.jsonl").write_bytes(second[:length])
        assert answers(tmp_path) == [("A", None, None)]
    assert not caplog.text
    file.write_bytes(first[:50] + b"\n" + first.replace(b'"request"', b'"lost"') + second + first[:50] + b"\n")
    assert len(rows(file)) == 1 and "damaged: 3." in caplog.text


def test_copies_and_other_files_in_the_folder_add_no_rows(tmp_path):
    with capturing(tmp_path) as writer:
        ask(writer, "a", "A", "x")
    [file] = tmp_path.iterdir()
    (tmp_path / "monday.jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
    (tmp_path / "train.jsonl").write_text('{"inputs": "other"}')
    assert answers(tmp_path) == answers(tmp_path / "monday.jsonl.gz") == [("A", None, None)]


def test_a_job_reads_a_private_copy_while_the_server_goes_on_and_deletes_it_afterwards(tmp_path):
    with capturing(tmp_path) as writer:
        ask(writer, "a", "A", "x")
    source = Source.survey(tmp_path, ColumnMapping())
    next(tmp_path.iterdir()).unlink()
    assert source.layout == "captures" and [row.payload for row in source.rows()] == [{"inputs": "A"}]
    copy = source.data.files[0].path
    assert copy.stat().st_mode & 0o777 == 0o600
    del source
    gc.collect()
    assert not copy.exists()


def test_the_replies_of_several_models_are_mixed_only_on_request(tmp_path):
    with capturing(tmp_path) as writer:
        ask(writer, "a", "A", "x", model="acme")
        payload = {"text": "B", "stream": False, "parameters": {"adapter_id": "gone"}}
        writer.add_custom("b", "/", Identity("base", "base", "0"), payload, {"any": 1}, size=9)
    with pytest.raises(BatchError, match="has the models 'acme', 'base'.*:all"):
        rows(tmp_path)
    assert answers(f"{tmp_path}:acme") == [("A", None, None)]
    found = rows(f"{tmp_path}:all", ColumnMapping().for_model(Settings(), {"acme": Settings()}, False))
    assert [row.payload for row in found] == [{"inputs": "A", "adapter_id": "acme"}, {"text": "B", "parameters": {}}]
    assert [row.hook_fields for row in found] == [{}, {}]  # no hook may read the old reply or its correction


def test_a_folder_without_requests_or_of_a_later_format_is_refused(tmp_path):
    with capturing(tmp_path), pytest.raises(BatchError, match="has no captured request"):
        rows(tmp_path)
    (tmp_path / "later.jsonl").write_text('{"capture_format": 2}')
    with pytest.raises(BatchError, match="format 2, and this Handrail reads 1. Upgrade"):
        rows(tmp_path)


def test_memory_does_not_grow_with_the_replies_or_the_corrections(tmp_path):
    with capturing(tmp_path) as writer:
        for number in range(100):
            ask(writer, str(number), "q", "r" * 50_000)
            tell(writer, str(number), correction="c" * 50_000)
    tracemalloc.start()
    try:
        assert Source.survey(tmp_path, ColumnMapping()).count == 100
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.once
def test_batch_eval_and_tune_take_captures_and_only_corrections_are_scored(tmp_path):
    model, captures = tmp_path / "model", tmp_path / "captures"
    save_model(model)
    (model / "handrail.toml").write_text('candidate_labels = ["yes", "no"]\n')
    with capturing(captures) as writer:
        for number in range(12):
            add(writer, str(number), {"messages": [{"role": "user", "content": f"Is it {number}?"}]}, "yes")
            tell(writer, str(number), **({"correction": "no"} if number < 4 else {"rating": "good"}))
    run("batch", model, captures, tmp_path / "out.jsonl")
    out = read_jsonl(tmp_path / "out.jsonl")
    assert [(row["request_id"], row["captured_reply"]) for row in out] == [(str(n), "yes") for n in range(12)]
    report = json.loads(run("eval", model, captures, "--against", "system_prompt=Hm", "--json").stdout)
    assert (report["rows"], report["scored"]) == (12, 4)
    assert report["correct"] == sum(row["generated_text"] == "no" for row in out[:4])
    printed = run("tune", model, "--data", captures, "--out", tmp_path / "tuned").stdout
    assert "Wrote" in printed and "Mismatch" not in printed


@pytest.mark.once
def test_check_counts_the_requests_that_would_be_refused_and_bundle_keeps_the_system_prompt(tmp_path):
    model, captures = tmp_path / "model", tmp_path / "captures"
    save_model(model)
    (model / "handrail.toml").write_text('system_prompt = "Sort it."\nmax_input_tokens = 99\n')
    with capturing(captures) as writer:
        ask(writer, "a", "A", "x")
        add(writer, "b", {"inputs": {"field": "of no template"}}, "x")
        ask(writer, "c", "Too long. " * 100, "x")
    report = checked(model, captures, "--generate")
    assert (report["rows"], report["matching"], report["mismatches"], report["fix"]) == (3, 1, [], {})
    assert "2 of the sampled requests would be refused. The first is row 2" in report["warnings"][-1]
    assert "1 of 3 sampled questions are accepted" in run("bundle", model, "--data", captures).stdout
    assert 'system_prompt = "Sort it."' in (model / "handrail.toml").read_text()
