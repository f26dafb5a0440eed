"""The client for OpenAI's protocol: where it sends, what it sends, and what it makes of a stream."""

import base64
import io
import json
import shutil
import socket
import ssl
import subprocess
import time

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.mock_server import END, Refusal, event, mock_server, piece
from handrail.client.address import Address, is_url
from handrail.client.bodies import open_source, to_body
from handrail.client.server import Server
from handrail.client.stream import Reply, read_stream
from handrail.core.errors import BatchError, InputError
from handrail.data.mapping import ColumnMapping
from tests.support.batch import write_jsonl

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def hello(_):
    return [piece("Hel"), piece("lo"), END]


def refusing(*answer):
    def refuse(*_):
        raise Refusal(*answer)

    return refuse


def ask(url, key=None):
    server = Server(Address.parse(url), key)
    return server.send(server.prepare(HI), time.perf_counter() + 60)


@pytest.mark.parametrize(
    ("url", "origin", "target", "model"),
    [
        ("localhost:8080", ("http", "localhost", 8080), "/v1/models", None),
        ("http://[::1]:81/v1/#a/b", ("http", "::1", 81), "/v1/models", "a/b"),
        ("HTTPS://host/models/mine", ("https", "host", 443), "/models/mine/v1/models", None),
        ("https://host/v1beta/openai/", ("https", "host", 443), "/v1beta/openai/models", None),
        ("http://host/é/chat/completions?key=secret", ("http", "host", 80), "/%C3%A9/models?key=secret", None),
    ],
)
def test_an_address_may_be_a_root_a_base_url_or_a_route(url, origin, target, model):
    address = Address.parse(url)
    assert is_url(url) and (address.origin, address.target("/models"), address.model) == (origin, target, model)
    assert "secret" not in repr(address)


def test_a_bad_address_or_key_is_refused_without_being_quoted():
    assert not any(map(is_url, ["me/model", "./a:80", "me/model@v6", "system_prompt=http://a", "C:/models"]))
    for url in ("ftp://host", "http://", "http://host:x", "http://a b", "http://[", "http://me:secret@host"):
        with pytest.raises(BatchError, match="A server's address") as error:
            Address.parse(url)
        assert "secret" not in str(error.value)
    with pytest.raises(BatchError, match="line break"):
        Server(Address.parse("127.0.0.1:1"), "secret\n")


def test_only_the_given_address_gets_anything_and_only_the_given_key(monkeypatch, tmp_path):
    with mock_server(hello) as other, mock_server(hello) as server:
        (tmp_path / "netrc").write_text("default login me password secret")
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, other.url)
        for name in ("HANDRAIL_API_KEY", "OPENAI_API_KEY", "HF_TOKEN"):
            monkeypatch.setenv(name, "secret")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert ask(server.url).pieces == ask(server.url, "mine").pieces == ["Hel", "lo"]
        assert [headers["authorization"] for _, headers, _ in server.seen] == [None] * 2 + ["Bearer mine"] * 2

        server.reply = refusing(307, {}, {"location": f"{other.url}/v1/chat/completions"})
        assert "no redirect is followed" in str(ask(server.url, "mine").error)
        server.models = server.reply
        with pytest.raises(BatchError, match="no redirect is followed"):
            ask(server.url, "mine")
        assert other.seen == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_checked(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out crt -subj /CN=a"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "crt", tmp_path / "key")
    with mock_server(hello, tls=tls) as server:
        with pytest.raises(BatchError, match="certificate verify failed"):
            ask(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "crt"))
        assert ask(server.url).pieces == ["Hel", "lo"]


def test_the_model_is_the_servers_only_one_or_the_one_that_the_url_names():
    with mock_server(hello) as server:
        ask(server.url)
        assert server.seen[-1][2] == HI | {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
        server.models = lambda: [{"id": "small"}, {"id": "large"}]
        assert not ask(f"{server.url}#large").error and server.seen[-1][2]["model"] == "large"
        for url, cause in {server.url: "Name one", f"{server.url}#larg": "Did you mean large"}.items():
            with pytest.raises(BatchError, match=cause):
                ask(url)
        server.models = refusing(404, {})
        assert not ask(server.url).error and "model" not in server.seen[-1][2]
        server.models = refusing(401, {"error": {"message": "Who is secret?\x1b[2J"}})
        with pytest.raises(BatchError, match="Give its key with --api-key"):
            ask(server.url)
        with pytest.raises(BatchError, match=r"Who is \[key\]\?\\x1b"):
            ask(server.url, "secret")
    with socket.socket() as unused, pytest.raises(BatchError, match="Connection refused"):
        unused.bind(("127.0.0.1", 0))
        ask(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([piece("a")], "stopped early"),
        ([b'{"choices": []}'], "not a stream"),
        ([piece("a"), event({"error": {"message": "It broke."}}), END], "error in the stream: It broke."),
        *(([event(chunk)], "not a chunk") for chunk in ([], {"choices": [1]}, {"usage": {"prompt_tokens": "1"}})),
        ([b"data: {\n\n"], "not a chunk"),
    ],
)
def test_a_broken_stream_is_an_error(pieces, cause):
    with mock_server(lambda _: pieces) as server:
        assert cause in str(ask(server.url).error)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.text('a "\\\n\r\x85\u2028é😀', min_size=1), max_size=5),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(1, 90),
)
def test_a_stream_reads_the_same_however_it_is_cut(texts, newline, size):
    opening = b": ping\n\n" + event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    chunks = (json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False) for text in texts)
    data = (opening + b"".join(b"data:%s\n\n" % each.encode() for each in chunks) + END).replace(b"\n", newline)
    read_stream((data[at : at + size] for at in range(0, len(data), size)), reply := Reply(), str)
    assert (reply.pieces, len(reply.times), reply.finish_reason) == (texts, len(texts), "stop")


def bodies(folder, rows, **defaults):
    source = open_source(str(write_jsonl(folder / "a.jsonl", rows)), ColumnMapping())
    return [to_body(row, defaults) for row in source.rows()]


def test_rows_of_each_layout_become_openais_bodies_without_their_answers(tmp_path):
    PIL.Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    (tmp_path / "a.png").write_bytes(png.getvalue())
    tools = [{"type": "function", "function": {"name": "f"}}]
    turns = [
        ("human", "Hi"),
        ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
        ("observation", "2"),
        ("gpt", "3"),
    ]
    schema = {"type": "object"}
    rows = [
        {"instruction": "Hi", "output": "Hello", "system": "Own"},
        {"inputs": "Hi", "user": 7, "adapter_id": "a", "parameters": {"max_tokens": 3, "do_sample": False}},
        {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": tools},
        {"prompt": "Hi", "image": "a.png", "parameters": {"grammar": {"type": "json_schema", "value": schema}}},
    ]
    alpaca, request, calling, picture = bodies(tmp_path, rows, max_new_tokens=9, temperature=0.5, system_prompt="All")
    own, shared = ({"role": "system", "content": text} for text in ("Own", "All"))
    assert alpaca == {"messages": [own, *HI["messages"]], "max_tokens": 9, "temperature": 0.5}
    assert request == {
        "messages": [shared, *HI["messages"]],
        "max_tokens": 3,
        "temperature": 0,
        "user": "7",
        "model": "a",
    }
    assert [turn["role"] for turn in calling["messages"]] == ["system", "user", "assistant", "tool"]
    assert calling["messages"][2]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 1}'}
    assert calling["tools"] == tools
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    assert picture["messages"][1]["content"][0] == {"type": "image_url", "image_url": {"url": url}}
    assert picture["response_format"] == {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}

    texts = [{"text": f"### Instruction:\n{n}{n} plus {n}\n\n### Response:\n{n}"} for n in range(9)]
    assert bodies(tmp_path, texts)[1]["prompt"].rstrip() == "### Instruction:\n11 plus 1\n\n### Response:"
    batch = [{"custom_id": "1", "url": "/v1/chat/completions", "body": HI}]
    assert bodies(tmp_path, batch, max_new_tokens=2) == [HI | {"max_tokens": 2}]
    for row in ({"inputs": {"a": "b"}}, {"inputs": ["a", "b"]}, {"inputs": "a", "candidate_labels": ["b", "c"]}):
        with pytest.raises(InputError):
            bodies(tmp_path, [row])
