"""Requests in the shapes that Codex and Claude Code send, judged by the prompt that the model gets."""

import json

import pytest

from handrail.server import endpoints
from tests.server.test_responses import CITY, CLOCK, WEATHER, both_ways, sdk, written
from tests.support.server import events_of, say

pytestmark = pytest.mark.once

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SKY = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [WEATHER | {"defer_loading": True}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "high"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
}


@pytest.fixture
def prompts(service, monkeypatch):
    """Return a list that collects the text of each prompt that reaches the engine."""
    seen, submit = [], service.submit

    def record(prepared, listener):
        seen.extend(request.prompt_text for request in prepared)
        return submit(prepared, listener)

    monkeypatch.setattr(service, "submit", record)
    return seen


@pytest.fixture
def prompt_of(live, prompts):
    def post(path, **body):
        reply = live.post(path, **body, max_new_tokens=1)
        assert reply.status_code == 200, reply.text
        return prompts[-1]

    return post


def tool_round(path, arguments="{}", result="Rain"):
    """Return the body of a request whose history ends with a call and its result."""
    function = {"name": "weather", "arguments": arguments}
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **function}
        return {"input": [*say("Hi"), call, {"type": "function_call_output", "call_id": "a", "output": result}]}
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
        return {"messages": [*say("Hi"), call, {"role": "tool", "tool_call_id": "a", "content": result}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": arguments}]}
    answered = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]}
    return {"messages": [*say("Hi"), call, answered]}


def test_tools_among_the_input_join_the_requests_own(live, prompt_of):
    added = {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [SKY, CLOCK]}
    plain = prompt_of(RESPONSES, input=say("Hi"), tools=[CLOCK, SKY])
    assert prompt_of(RESPONSES, input=[added, *say("Hi"), added], tools=[CLOCK]) == plain
    [call] = both_ways(live, "", input=[added, *say(written("sky__weather", city="Oslo"))]).output
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", '{"city": "Oslo"}')


def test_tools_among_the_input_share_the_limit_on_size(live):
    large = [{"name": name, "parameters": {"description": "a" * 200_000}} for name in "ab"]
    reply = live.post(RESPONSES, input=[{"type": "additional_tools", "tools": large[:1]}, *say("")], tools=large[1:])
    assert "tools: is 400," in reply.json()["error"]["message"]


def test_the_client_runs_a_tool_search_and_the_model_calls_what_it_found(live, prompts):
    options = {"model": "any", "input": say(written("tool_search", query="rain")), "tools": [SEARCH]}
    with sdk(live).stream(**options) as stream:
        [streamed] = [event.item for event in stream if event.type == "response.output_item.done"]
    [call] = sdk(live).create(**options).output
    for item in (call, streamed):
        assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [SKY]}
    history = [*say("Hi"), call, found, *say(written("sky__weather", city="Lima"))]
    [look] = both_ways(live, "", input=history, tools=[SEARCH]).output
    assert (look.type, look.namespace, look.name) == ("function_call", "sky", "weather")
    assert '"tool_search", "arguments": {"query": "rain"}' in prompts[-1]
    assert "The tool sky__weather is available." in prompts[-1]


def test_a_message_from_another_agent_is_a_users_turn(prompt_of):
    parts = [{"type": "input_text", "text": "Task:\n"}, {"type": "encrypted_content", "encrypted_content": "Look."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/look", "content": parts}
    assert prompt_of(RESPONSES, input=[item]) == prompt_of(RESPONSES, input="Task:\nLook.")


def test_hosted_tools_and_their_items_are_left_out(prompt_of):
    hosted = [
        {"type": "web_search", "external_web_access": True},
        {"type": "image_generation"},
        {"type": "tool_search"},
    ]
    history = [{"type": "web_search_call", "id": "ws_1", "status": "completed"}, *say("Hi")]
    for own in ([], [CLOCK]):
        assert prompt_of(RESPONSES, input=history, tools=hosted + own) == prompt_of(
            RESPONSES, input=say("Hi"), tools=own
        )
    own, search = {"name": "weather", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}
    plain = prompt_of(MESSAGES, messages=say("Hi"), tools=[own])
    assert prompt_of(MESSAGES, messages=say("Hi"), tools=[search, own]) == plain


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_in_a_result_becomes_a_note_on_a_text_model(live, prompt_of, path):
    parts = [{"type": "text", "text": "Before"}, IMAGES[path], {"type": "text", "text": "After"}]
    note = "[An image is left out here, because this model reads only text.]"
    assert f"Before\n{note}\nAfter" in prompt_of(path, **tool_round(path, result=parts))
    asked = live.post(path, **{"input" if path == RESPONSES else "messages": [{"role": "user", "content": parts}]})
    assert "is an image, and this model takes none" in asked.text


@pytest.mark.parametrize(
    ("path", "part", "words"),
    [
        (MESSAGES, {"type": "tool_reference", "tool_name": "clock"}, "The tool clock is available."),
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "It rains."}}, "It rains."),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "JVBE"}}, "A file is left out"),
        (MESSAGES, {"type": "search_result", "title": "Sky", "source": "a", "content": ["Wet"]}, "Sky (a)\nWet"),
        (RESPONSES, {"type": "input_file", "file_data": "JVBE"}, "A file is left out"),
        (CHAT, {"type": "file", "file": {"file_data": "JVBE"}}, "A file is left out"),
    ],
)
def test_other_parts_of_a_result_are_put_into_words(prompt_of, path, part, words):
    assert words in prompt_of(path, **tool_round(path, result=[part]))


@pytest.mark.parametrize("path", IMAGES)
def test_any_string_is_taken_as_the_arguments_of_an_earlier_call(prompt_of, path):
    for text, shown in [('{"city":', {}), ('{"days": 2, "city": "Os', {"days": 2}), ("[1]", {"arguments": "[1]"})]:
        assert f'"arguments": {json.dumps(shown)}}}' in prompt_of(path, **tool_round(path, text))
    for text in (" ", "rain", '{"a": "\\ud83d"}', '{"a":' * 1100):
        prompt_of(path, **tool_round(path, text))


def test_a_call_that_the_token_limit_cut_can_be_sent_back(live, prompt_of):
    options = {"model": "any", "input": say(written("weather", city="Oslo")[1:]), "tools": [WEATHER]}
    length = sdk(live).create(**options, tool_choice="required").usage.output_tokens
    calls = (
        sdk(live).create(**options, tool_choice="required", max_output_tokens=n).output[0] for n in range(length, 0, -1)
    )
    cut = next(call for call in calls if not call.arguments.endswith("}"))
    result = {"type": "function_call_output", "call_id": cut.call_id, "output": "That was cut short."}
    assert "That was cut short." in prompt_of(RESPONSES, input=[*say("Hi"), cut.model_dump(), result])


@pytest.mark.parametrize(
    ("path", "body", "names"),
    [
        (RESPONSES, {"input": say("Hi")}, ["response.created", *["response.in_progress"] * 2]),
        (MESSAGES, {"messages": say("Hi")}, ["message_start", "ping", "ping"]),
    ],
)
def test_a_stream_sends_events_while_it_waits_for_its_first_token(live, parrot, monkeypatch, path, body, names):
    monkeypatch.setattr(endpoints, "KEEP_ALIVE_SECONDS", 0.01)
    parrot.open.clear()
    lines = []
    with live.http.stream("POST", path, json=body | {"stream": True}) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if len(lines) == 9:  # three events, each with its name, its data and a blank line
                parrot.open.set()
    events = events_of("\n".join(lines))
    kinds = [event["type"] for event in events]
    assert (kinds[:3], kinds.count(names[0])) == (names, 1)
    assert kinds[-1] in ("response.completed", "message_stop")
    assert all(event.get("sequence_number", at) == at for at, event in enumerate(events))


def test_a_schema_goes_on_from_a_prefill_on_every_route(live):
    turns = [*say('"city": "Lima"}'), {"role": "assistant", "content": "{"}]
    form = {"type": "json_schema", "name": "city", "schema": CITY}
    unfinished = [turns[0], turns[1] | {"status": "incomplete"}]
    replies = [
        live.post(MESSAGES, messages=turns, output_config={"format": form}).json()["content"][0]["text"],
        live.post(CHAT, messages=turns, response_format=form).json()["choices"][0]["message"]["content"],
        sdk(live).create(model="any", input=unfinished, text={"format": form}).output_text,
        live.post("/", inputs=turns, parameters={"grammar": form}).json()[0]["generated_text"],
    ]
    assert replies == ['"city": "Lima"}'] * 4
