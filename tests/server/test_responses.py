"""`/v1/responses`, through the real SDK, which validates each reply and event against its own types."""

import json
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import CONTEXT, say

pytestmark = pytest.mark.once

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}


def sdk(live):
    options = {"api_key": "none", "max_retries": 0, "http_client": live.http, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{live.url}/v1", **options).responses


def written(name, **arguments):
    return f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def both_ways(live, words, **options):
    """Return the response, after checking that a stream's deltas, its items and its last event all agree."""
    options = {"model": "any", "input": say(words), "temperature": 0} | options
    whole, events = sdk(live).create(**options), list(sdk(live).create(**options, stream=True))
    last = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, last.id, last.usage) == (f"response.{whole.status}", events[0].response.id, whole.usage)

    def essence(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    assert essence(last) == essence(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    for item in last.output:
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        fields = item.model_dump()
        assert text == (item.content[0].text if "content" in fields else fields.get("arguments", fields.get("input")))
    return whole


def test_a_string_is_answered_and_the_options_are_repeated(live):
    reply = sdk(live).create(model="any", input="say:Hello there", instructions="Be kind.", metadata={"a": "b"})
    chat = live.post("/chat_tokenize", messages=[{"role": "system", "content": "Be kind."}, *say("Hello there")])
    counted = sdk(live).with_raw_response.create(model="any", input="say:a", store=True).http_response.json()
    assert (reply.output_text, reply.status, reply.model) == ("Hello there", "completed", "parrot")
    assert (reply.instructions, reply.metadata, reply.tool_choice) == ("Be kind.", {"a": "b"}, "auto")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(chat.json()["tokenize_response"]), 3)
    assert counted["store"] is False
    assert sdk(live).input_tokens.count(input="say:a").input_tokens == counted["usage"]["input_tokens"]


def test_events_come_in_openais_order_and_under_their_own_names(live):
    words = f"<think>Hmm, so.</think>Let me see.{written('clock')}"
    lines = live.post(PATH, input=say(words), tools=[CLOCK], stream=True).text.split("\n\n")[:-1]
    pairs = [(name.removeprefix("event: "), json.loads(data[6:])) for name, data in map(str.splitlines, lines)]
    assert all(name == event["type"] for name, event in pairs)
    assert [name.removeprefix("response.") for name, _ in groupby(name for name, _ in pairs)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


@settings(max_examples=25)
@given(
    words=st.lists(st.sampled_from([" EN", "D", " ", "\n", "🦜", "\u2028", "<think>", "</think>", "a"])),
    most=st.integers(1, 12),
)
def test_a_stream_is_the_whole_reply(_shared, words, most):
    assert both_ways(_shared[2], "".join(words), max_output_tokens=most, extra_body={"stop": "END"}).output


def test_a_reply_at_its_limit_is_incomplete_and_can_be_continued(live):
    reply = both_ways(live, "one two three", max_output_tokens=2)
    assert (reply.output_text, reply.status, reply.output[0].status) == ("one two", "incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"
    going_on = sdk(live).input_tokens.count(input=[*say("one two three"), *reply.output])
    assert going_on.input_tokens == reply.usage.total_tokens


def test_a_thought_is_an_item_of_its_own_and_is_counted(live):
    reply = both_ways(live, "<think>Hmm.</think>\n\nYes.", reasoning={"effort": "high", "summary": "auto"})
    assert [(item.type, item.content[0].text) for item in reply.output] == [("reasoning", "Hmm."), ("message", "Yes.")]
    thought = live.post("/tokenize", inputs="<think>Hmm.").json()
    assert reply.usage.output_tokens_details.reasoning_tokens == len(thought)


def test_logprobs_come_when_included(live):
    assert both_ways(live, "a b").output[0].content[0].logprobs == []
    scores = both_ways(live, "a b", include=["message.output_text.logprobs"], top_logprobs=2).output[0].content[0]
    assert [(one.token, len(one.top_logprobs)) for one in scores.logprobs] == [("a", 2), (" b", 2)]


def test_the_sdk_parses_and_streams_a_pydantic_model(live):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    options = {"model": "any", "input": say('{"kind": "dog"} and so on'), "text_format": Pet}
    assert sdk(live).parse(**options).output_parsed == Pet(kind="dog")
    with sdk(live).stream(**options) as stream:
        assert stream.get_final_response().output_parsed == Pet(kind="dog")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_forced_call_can_be_sent_back_with_its_result(live, choice):
    [call] = both_ways(live, "No.", tools=[CLOCK, WEATHER], tool_choice=choice, max_output_tokens=300).output
    assert (call.name, json.loads(call.arguments)["city"] in ("Oslo", "Lima")) == ("weather", True)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "say:Rain"}
    reply = sdk(live).create(model="any", input=[*say("No."), call, result], tools=[WEATHER], max_output_tokens=1)
    assert reply.output_text == "Rain"


def test_what_codex_sends_is_served_and_its_tools_are_called_in_their_own_form(live):
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.+/'}
    options = {
        "instructions": "You write code.",
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": patch},
            {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [WEATHER]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "session",
        "extra_body": {"client_metadata": {"x-codex-window-id": "1"}},
    }
    [edit] = both_ways(live, written("apply_patch", input="+a\nb"), **options).output
    [look] = both_ways(live, written("mcp__sky__weather", city="Oslo"), **options).output
    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "apply_patch", "+a\nb")
    assert (look.type, look.namespace, look.name) == ("function_call", "mcp__sky__", "weather")


def test_truncation_drops_old_turns_and_leaves_room_for_the_reply(live):
    turns = [{"role": role, "content": " word" * 100} for role in ("user", "assistant") * (CONTEXT // 200)]
    with pytest.raises(openai.BadRequestError) as caught:
        sdk(live).create(model="any", input=[*turns, *say("Hi")])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    reply = sdk(live).create(model="any", input=[*turns, *say("Hi")], truncation="auto", max_output_tokens=1000)
    assert reply.output_text == "Hi"
    assert CONTEXT - 1300 < reply.usage.input_tokens <= CONTEXT - 1000


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation in input"),
        ({"conversation": {"id": "c"}}, "conversation", "send the whole conversation in input"),
        ({"background": True}, "background", "Use stream"),
        ({"input": []}, "input", "is empty"),
        ({"input": None}, "input", "a string or a list of items"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "`store: false`"),
        ({"input": [{"id": "a"}]}, "input[0].type", "`store: false`"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "only text"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "a string"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input", "no messages"),
        ({"tools": [CLOCK, {"type": "local_shell"}]}, "tools[1].type", "as a function"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"input": [{"type": "additional_tools", "tools": [{"name": "a b"}]}]}, "input[0].tools[0].name", "spaces"),
        ({"tools": [CLOCK], "tool_choice": {"type": "file_search"}}, "tool_choice", "one of the tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "strng"}}}}, "text.format", "strng"),
        ({"text": {"fromat": {}}}, "text.fromat", "Did you mean format"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
    ],
)
def test_a_bad_field_is_refused_by_name(live, body, param, words):
    reply = live.post(PATH, **{"input": "a"} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("words", ["a boom", " boom"])
def test_a_failure_in_mid_stream_raises_in_the_sdk_and_fails_the_response(live, words):
    with pytest.raises(openai.APIError, match="choked"):
        list(sdk(live).create(model="any", input=say(words), stream=True))
    events = live.events(PATH, input=say(words), stream=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [events[at]["type"] for at in (0, -2, -1)] == ["response.created", "error", "response.failed"]
    assert "choked" in events[-1]["response"]["error"]["message"]
