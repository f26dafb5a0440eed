"""The OpenAPI document is checked against what the server really accepts and returns."""

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.protocols.anthropic import MessagesRequest
from handrail.protocols.openai import ChatCompletionRequest, ResponsesRequest
from handrail.protocols.tgi import PARAMETER_NAMES
from handrail.server.app import create_routes
from tests.support.server import events_of, say

pytestmark = pytest.mark.once

TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 60}
DETAILS = {"details": True, "top_n_tokens": 1, "stop": "z"}
CHAT = {"messages": say("<think>a</think>b"), "logprobs": True, "top_logprobs": 1}
FORCED = {"temperature": 0, "stream": True}
RESPONSES = {"input": say("<think>a</think>b"), "top_logprobs": 1}
MESSAGES = {"messages": say("<think>a</think>b"), "system": [{"type": "text", "text": "s"}]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def document(_shared):
    return _shared[2].http.get("/openapi.json").json()


def check(document, schema, value):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def check_reply(document, path, reply):
    content = document["paths"][path][reply.request.method.lower()]["responses"][str(reply.status_code)]["content"]
    schema = content[kind := reply.headers["content-type"].partition(";")[0]]["schema"]
    if kind == "text/event-stream":
        for event in (event for event in events_of(reply.text) if event != "[DONE]"):
            check(document, schema["properties"]["data"]["anyOf"][0]["contentSchema"], event)
    else:
        check(document, schema, reply.json() if kind == "application/json" else reply.text)


def test_every_route_is_described_by_valid_schemas(live, document):
    assert set(document["paths"]) == {route.path_format for route in create_routes(live.state)}
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    top_p = document["components"]["schemas"]["Parameters"]["properties"]["top_p"]["anyOf"][0]
    assert (top_p["minimum"], top_p["maximum"]) == (0, 1)


@pytest.mark.parametrize("path", ["/info", "/v1/models", "/v1/models/{name}", "/metrics", "/playground"])
def test_descriptions_match_the_document(live, document, path):
    check_reply(document, path, live.http.get(path))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/", {"inputs": ["say:a", say("b")], "parameters": DETAILS}),
        ("/predict", {"messages": say("a"), "parameters": DETAILS, "stream": True}),
        ("/generate", {"inputs": "say:a", "parameters": DETAILS | {"decoder_input_details": True}}),
        ("/generate_stream", {"inputs": "say:a"}),
        ("/tokenize", {"inputs": "a"}),
        ("/chat_tokenize", CHAT),
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | STREAM),
        ("/v1/chat/completions", {"messages": say("a"), "temperature": 0} | TOOLS),
        ("/v1/chat/completions", {"messages": say("a"), "temperature": 0} | TOOLS | STREAM),
        ("/v1/completions", {"prompt": "say:a", "logprobs": 1, "echo": True}),
        ("/v1/completions", {"prompt": ["say:a"], "logprobs": 1} | STREAM),
        ("/v1/responses", RESPONSES),
        ("/v1/responses", RESPONSES | STREAM),
        ("/v1/responses", FORCED | {"input": "a", "tools": [{"type": "function", "name": "f"}], "tool_choice": "f"}),
        ("/v1/responses/input_tokens", RESPONSES),
        ("/v1/messages", MESSAGES),
        ("/v1/messages", MESSAGES | {"stream": True}),
        (
            "/v1/messages",
            MESSAGES | FORCED | {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}},
        ),
        ("/v1/messages/count_tokens", MESSAGES),
        ("/invocations", {"instances": ["say:a"]}),
        ("/invocations", CHAT | STREAM),
    ],
)
def test_requests_replies_and_errors_match_the_document(live, document, path, body):
    check(document, document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"], body)
    replies = [live.post(path, **body), live.post(path), live.http.post(path)]
    assert [reply.status_code // 100 for reply in replies] == [2, 4, 4]
    for reply in replies:
        check_reply(document, path, reply)


FIELDS = "inputs messages prompt instances parameters n stream stream_options response_format tools tool_choice echo"
KNOWN = {name for api in (ChatCompletionRequest, ResponsesRequest, MessagesRequest) for name in api.known_names()}
NAMES = st.sampled_from(sorted({*FIELDS.split(), *KNOWN, *PARAMETER_NAMES}))
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 0.5, 1e308, "", "a", "2"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES | st.just("type"), inner, max_size=2),
    max_leaves=4,
)
BODIES = {
    "/": {"inputs": "say:a"},
    "/generate": {"inputs": "say:a"},
    "/chat_tokenize": {"messages": say("a")},
    "/v1/chat/completions": {"messages": say("a"), "max_tokens": 2},
    "/v1/completions": {"prompt": "say:a", "max_tokens": 2},
    "/v1/responses": {"input": "say:a", "max_output_tokens": 2},
    "/v1/messages": {"messages": say("a"), "max_tokens": 2},
    "/invocations": {"instances": ["say:a"], "parameters": {"max_new_tokens": 2}},
}


@settings(max_examples=300)
@given(st.sampled_from(sorted(BODIES)), NAMES, VALUES)
def test_no_value_of_any_field_is_a_server_error(_shared, document, path, name, value):
    body = BODIES[path] | {name: value}
    if "inputs" in BODIES[path] and name != "parameters":
        inner = {name: body.pop(name)} if name in PARAMETER_NAMES else {}
        body["parameters"] = {"max_new_tokens": 2} | inner
    reply = _shared[2].post(path, **body)
    assert reply.status_code in (200, 400, 422), reply.text
    check_reply(document, path, reply)
