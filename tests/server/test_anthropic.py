"""`/v1/messages`, through the real SDK, which validates each reply and event against its own types."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import CONTEXT, say, serving

pytestmark = pytest.mark.once

PATH = "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
CALL = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def connect(live, key="none"):
    return anthropic.Anthropic(base_url=live.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def messages(_shared):
    with connect(_shared[2]) as client:
        yield client.messages


def both_ways(messages, words, **options):
    """Return the message, after checking that the SDK builds the same message from a stream."""
    options = {"model": "any", "messages": say(words), "max_tokens": 300, "extra_body": {"temperature": 0}} | options
    whole = messages.create(**options)
    with messages.stream(**options) as stream:
        joined = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage

    assert essence(joined) == essence(whole)
    return whole


def test_a_chat_is_answered_and_counted(live, messages):
    reply = both_ways(messages, "Hello there", system="Be kind.", metadata={"user_id": "u"})
    chat = live.post("/chat_tokenize", messages=[{"role": "system", "content": "Be kind."}, *say("Hello there")])
    counted = messages.count_tokens(model="any", system="Be kind.", messages=say("Hello there"))
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Hello there"], "end_turn")
    assert reply.usage.input_tokens == counted.input_tokens == len(chat.json()["tokenize_response"])
    assert (reply.model, reply.usage.output_tokens, bool(reply._request_id)) == ("parrot", 3, True)


def test_events_come_in_anthropics_order_and_under_their_own_names(live):
    body = {"messages": say(f"<think>Hmm, so.</think>Let me see.{CALL}"), "tools": [WEATHER], "stream": True}
    lines = live.post(PATH, **body).text.split("\n\n")[:-1]
    pairs = [(name.removeprefix("event: "), json.loads(data[6:])) for name, data in map(str.splitlines, lines)]
    assert all(name == event["type"] for name, event in pairs)
    steps = ((event.get("index"), event.get("delta", {}).get("type", name)) for name, event in pairs)
    assert [step for step, _ in groupby(steps)] == [
        (None, "message_start"),
        *((0, name) for name in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((1, name) for name in ("content_block_start", "text_delta", "content_block_stop")),
        *((2, name) for name in ("content_block_start", "input_json_delta", "content_block_stop")),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    assert pairs[0][1]["message"]["usage"]["input_tokens"] == pairs[-2][1]["usage"]["input_tokens"] > 0


@settings(max_examples=25)
@given(
    words=st.lists(st.sampled_from([" EN", "D", " ", "\n", "🦜", "\u2028", "<think>", "</think>", "a"])),
    most=st.integers(1, 12),
)
def test_a_stream_is_the_whole_reply(messages, words, most):
    assert both_ways(messages, "".join(words), max_tokens=most, stop_sequences=["END"]).content


@pytest.mark.parametrize(
    ("options", "ending"),
    [({"stop_sequences": ["x", " thr"]}, ("stop_sequence", " thr")), ({"max_tokens": 2}, ("max_tokens", None))],
)
def test_a_reply_says_why_it_ended(messages, options, ending):
    reply = both_ways(messages, "one two three", **options)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one two", *ending)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_can_be_sent_back_with_its_result(messages, choice):
    tools = [CLOCK, WEATHER] if "name" in choice else [WEATHER]
    reply = both_ways(messages, "No.", tools=tools, tool_choice=choice)
    [call] = reply.content
    assert (reply.stop_reason, call.name, call.input["city"] in ("Oslo", "Lima")) == ("tool_use", "weather", True)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "say:Rain"}]}
    history = [*say("No."), {"role": "assistant", "content": reply.content}, result]
    assert messages.create(model="any", messages=history, tools=tools, max_tokens=1).content[0].text == "Rain"


def test_a_call_that_is_cut_short_still_has_an_object(messages):
    options = {"tools": [WEATHER], "tool_choice": {"type": "any"}}
    length = both_ways(messages, CALL.lstrip(), **options).usage.output_tokens
    cut = [both_ways(messages, CALL.lstrip(), max_tokens=most, **options) for most in range(length - 14, length - 2)]
    inputs = [block.input for reply in cut for block in reply.content if block.type == "tool_use"]
    assert {reply.stop_reason for reply in cut} == {"max_tokens"}
    assert (inputs[0], inputs[-1]) == ({}, {"city": "Oslo"})


def test_a_thought_is_a_block_of_its_own_unless_omitted(messages):
    words = "<think>Hmm.</think>\n\nYes."
    thought, answer = both_ways(messages, words, thinking={"type": "enabled", "budget_tokens": 1024}).content
    assert (thought.thinking, answer.text, bool(thought.signature)) == ("Hmm.", "Yes.", True)
    thought, answer = both_ways(messages, words, thinking={"type": "adaptive", "display": "omitted"}).content
    assert (thought.thinking, answer.text) == ("", "Yes.")


def test_the_sdk_parses_a_pydantic_model(messages):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]

    reply = messages.parse(model="any", messages=say('{"kind": "dog"} and so on'), max_tokens=50, output_format=Pet)
    assert reply.parsed_output == Pet(kind="dog")


def test_what_claude_code_sends_is_served(live):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = {
        "model": "claude",
        "max_tokens": 32_000,
        "system": [{"type": "text", "text": "You write code.", **cached}],
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "# Environment", **cached}]},
            {"role": "user", "content": [{"type": "text", "text": text} for text in ("A reminder.", f"say:{CALL}")]},
        ],
        "tools": [WEATHER | {"input_schema": CITY | {"$schema": "https://json-schema.org/draft/2020-12/schema"}}],
        "metadata": {"user_id": "{}"},
        "thinking": {"type": "adaptive", "display": "updates"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "dangerous_tool_use"}],
        "stream": True,
    }
    assert live.events(f"{PATH}?beta=true", **body)[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"messages": []}, "messages: is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role:"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type: 'file'"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "messages[0].content[0]: belongs"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type:"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema:"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "weather"}}, "tool_choice:"),
        ({"tool_choice": "auto"}, "tool_choice: should be an object"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type:"),
        ({"output_config": {"task_budget": {"total": 1}}}, "output_config.task_budget:"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management:"),
        ({"stop_sequences": [1]}, "stop"),
        ({"max_tokens": -1}, "max_tokens:"),
        ({"messages": say(" word" * CONTEXT)}, "prompt is too long"),
    ],
)
def test_a_bad_field_is_refused_by_name(messages, body, start):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(model="any", messages=say("a"), max_tokens=1, extra_body=body)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert caught.value.body["error"]["message"].startswith(start)


def test_a_prompt_that_is_too_long_can_still_be_counted(messages):
    assert messages.count_tokens(model="any", messages=say(" word" * CONTEXT)).input_tokens > CONTEXT


def test_failures_have_anthropics_shape(service, messages):
    options = {"model": "any", "messages": say("a boom"), "max_tokens": 5}
    with pytest.raises(anthropic.InternalServerError, match="choked.*api_error"):
        messages.create(**options)
    with pytest.raises(anthropic.APIStatusError, match="choked.*api_error"):
        list(messages.create(**options, stream=True))
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.batches.list()
    with serving(service, api_key="k") as live, connect(live, "k") as right, connect(live) as wrong:
        assert right.messages.create(**options | {"max_tokens": 1}).content[0].text == "a"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            wrong.messages.create(**options)
