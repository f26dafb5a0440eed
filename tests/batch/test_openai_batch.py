"""OpenAI's Batch files, whose replies are checked with the types of OpenAI's own client."""

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from handrail.core.errors import BatchError
from tests.support.batch import read_jsonl, run_on, write_jsonl

pytestmark = pytest.mark.once

CHAT = [{"role": "user", "content": "Name a river."}]


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", "max_tokens": 3, **body}}


def test_each_body_is_answered_in_openais_format_and_the_job_resumes(worker, tmp_path):
    requests = [
        request("chat", messages=CHAT),
        request("refused", messages=CHAT, temperature=9),
        "no request",
        request("text", "/v1/completions", prompt="Once", n=2, temperature=1),
        request("other", "/v1/images/generations"),
    ]
    source, output = write_jsonl(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    summary = run_on(worker, source, output)
    chat, refused, broken, text, other = lines = read_jsonl(output)
    assert [line["custom_id"] for line in lines] == ["chat", "refused", None, "text", "other"]
    assert chat.keys() == {"id", "custom_id", "response", "error"} and summary.counts.errors == 3
    assert [line["response"]["status_code"] for line in (chat, refused, text, other)] == [200, 400, 200, 400]
    assert "temperature" in refused["response"]["body"]["error"]["message"] and "object" in broken["error"]["message"]
    assert len(Completion.model_validate(text["response"]["body"]).choices) == 2

    plain = write_jsonl(tmp_path / "plain.jsonl", [{"messages": CHAT, "max_new_tokens": 3}])
    run_on(worker, plain, tmp_path / "plain.out")
    reply = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content
    assert reply.strip() == read_jsonl(tmp_path / "plain.out")[0]["generated_text"].strip()

    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]) + b'{"id": "ba')
    summary = run_on(worker, source, output)
    assert (summary.resumed_after, summary.counts.errors) == (3, 3)
    assert read_jsonl(output)[3]["response"]["body"]["choices"] == text["response"]["body"]["choices"]


def test_csv_is_refused_as_the_output(worker, tmp_path):
    with pytest.raises(BatchError, match="OpenAI Batch file, whose output is JSON Lines"):
        run_on(worker, write_jsonl(tmp_path / "in.jsonl", [request("a", messages=CHAT)]), tmp_path / "out.csv")
