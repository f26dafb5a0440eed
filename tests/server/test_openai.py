import json
from contextlib import closing
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.service.assembly import load_service
from tests.support.models import greedy_of, logits_of, small_tokenizer, tiny
from tests.support.server import CONTEXT, parrot_service, say, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK calls text completions deprecated

CHAT = "/v1/chat/completions"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def chat(live, words, **options):
    return live.sdk().chat.completions.create(model="any", messages=say(words), **options)


def both_ways(live, words, **options):
    """Return the choices, after checking that the SDK builds the same choices from a stream."""
    whole = chat(live, words, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(live, words, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot

    def essence(choice):
        message = choice.message
        calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        thought = getattr(message, "reasoning_content", None)
        return choice.index, message.role, message.content, thought, calls, choice.finish_reason, choice.logprobs

    assert list(map(essence, joined.choices)) == list(map(essence, whole.choices))
    assert joined.usage == whole.usage
    return whole.choices


def test_a_chat_is_answered_under_any_model_name(live):
    reply = chat(live, " Hello there")
    prompt = small_tokenizer().apply_chat_template(say(" Hello there"), add_generation_prompt=True, return_dict=True)
    assert (reply.object, reply.model) == ("chat.completion", "parrot")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello there", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt["input_ids"]), 3)
    assert reply._request_id
    assert [model.id for model in live.sdk().models.list()] == [live.sdk().models.retrieve("a/b").id] == ["parrot"]


@settings(max_examples=25)
@given(
    words=st.lists(
        st.sampled_from([" EN", "D", "TER", " ", "\n", "é", "🦜", "\u2028", "\x85", "<think>", "</think>", "a"])
    ),
    most=st.integers(1, 12),
    logprobs=st.booleans(),
)
def test_a_stream_joined_is_the_whole_reply(_shared, words, most, logprobs):
    both_ways(_shared[2], "".join(words), max_tokens=most, stop="END", logprobs=logprobs)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": " thr"}, "one two", "stop"),
        ({"max_tokens": 2}, "one two", "length"),
        ({"max_completion_tokens": 1}, "one", "length"),
        ({"max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}, "one two three", "length"),
        ({"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}, "one two three", "stop"),
        ({"presence_penalty": 0, "top_p": 1, "user": "u", "store": False}, "one two three", "stop"),
    ],
)
def test_a_reply_ends_where_it_was_told_to(live, options, text, reason):
    [choice] = both_ways(live, "one two three", **options)
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_logit_bias_is_applied(live):
    [bias] = small_tokenizer().encode("cat")
    assert chat(live, "dog", logit_bias={str(bias): 100}, max_tokens=2).choices[0].message.content == "catcat"


def test_choices_are_sampled_by_default_differ_and_follow_the_seed(live):
    first, again = (both_ways(live, "", n=3, seed=0, max_tokens=4, logit_bias={"2": -100}) for _ in range(2))
    assert first == again
    assert len({choice.message.content for choice in first}) == 3
    assert chat(live, "a", n=3).usage.prompt_tokens == chat(live, "a").usage.prompt_tokens


def test_a_greedy_default_of_the_operator_wins_over_openais(checkpoint):
    with closing(parrot_service(checkpoint, do_sample=False)[0]) as service, serving(service) as live:
        reply = live.post("/v1/completions", prompt="Go", max_tokens=3, seed=1).json()
    assert reply["choices"][0]["text"] == "\n\n\n"


def test_logprobs_carry_the_bytes_of_split_characters(live):
    [choice] = both_ways(live, "a🦜", logprobs=True, top_logprobs=2)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a🦜"
    assert all([top.token for top in entry.top_logprobs] == [entry.token, "\n"] for entry in entries)


def test_reasoning_comes_apart_from_the_answer(live):
    [choice] = both_ways(live, "<think>Hmm.</think>\n\nYes.")
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", "Yes.")


def test_the_sdk_parses_and_streams_a_pydantic_model(live):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int

    options = {"model": "any", "messages": say('{"kind": "dog", "legs": 4} and so on'), "response_format": Pet}
    assert live.sdk().chat.completions.parse(**options).choices[0].message.parsed == Pet(kind="dog", legs=4)
    with live.sdk().chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == Pet(kind="dog", legs=4)


def test_a_model_that_prefers_newlines_still_ends_its_json(live):
    schema = WEATHER["function"]["parameters"]
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    [choice] = both_ways(live, "\n" * 50, response_format=form, temperature=0, max_tokens=400)
    assert choice.finish_reason == "stop"
    assert choice.message.content.endswith("}")
    jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    "schema", [{"type": "strng"}, {"type": "integer", "minimum": 2, "maximum": 1}, {"uniqueItems": True}, None]
)
def test_a_bad_schema_is_refused_while_its_neighbour_runs_on(live, parrot, schema):
    parrot.open.clear()
    neighbour = chat(live, "still here", stream=True)
    with pytest.raises(openai.BadRequestError, match="response_format"):
        chat(live, "x", response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    parrot.open.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in neighbour) == "still here"


def test_a_forced_call_can_be_sent_back_with_its_result(live):
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = both_ways(live, "No.", tools=[CLOCK, WEATHER], tool_choice=named, temperature=0, max_tokens=300)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    result = {"role": "tool", "tool_call_id": call.id, "content": "say:Rain"}
    reply = live.sdk().chat.completions.create(
        model="any", messages=[*say("No."), choice.message, result], tools=[WEATHER], max_tokens=1
    )
    assert reply.choices[0].message.content == "Rain"


def test_a_call_without_arguments_has_an_empty_object_in_both_forms(live):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_tokens": 300}
    [choice] = both_ways(live, "No.", tools=[CLOCK], **options)
    assert [call.function.arguments for call in choice.message.tool_calls] == ["{}"]


def test_calls_that_the_model_chooses_to_make_are_parsed(live):
    calls = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {}}]
    words = "Let me see." + "".join(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    [choice] = both_ways(live, words, tools=[WEATHER, CLOCK])
    made = choice.message.tool_calls
    assert [{"name": one.function.name, "arguments": json.loads(one.function.arguments)} for one in made] == calls
    assert (choice.message.content, len({one.id for one in made})) == ("Let me see.", 2)
    assert both_ways(live, "Hi", tools=[WEATHER])[0].finish_reason == "stop"


def test_allowed_tools_narrow_what_may_be_called(live):
    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [CLOCK]}}

    words = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    options = {"tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 300}
    assert chat(live, words, **options).choices[0].finish_reason == "tool_calls"
    assert chat(live, words, tool_choice=allowed("auto"), **options).choices[0].message.tool_calls is None
    [choice] = chat(live, words, tool_choice=allowed("required"), **options).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["clock"]


def test_completions_take_several_prompts_and_keep_their_spaces(live):
    options = {"model": "any", "prompt": ["say: a", "say: b c"], "n": 2, "echo": True}
    reply = live.sdk().completions.create(**options)
    assert [choice.text for choice in reply.choices] == ["say: a a"] * 2 + ["say: b c b c"] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 10)
    joined = [""] * 4
    for chunk in live.sdk().completions.create(**options, stream=True):
        joined[chunk.choices[0].index] += chunk.choices[0].text
    assert joined == [choice.text for choice in reply.choices]


def test_completions_give_transformers_own_text_and_logprobs(tiny_repo):
    model, tokenizer = tiny(), small_tokenizer()
    prompt = tokenizer.encode("The capital of France is")
    ids = prompt + greedy_of(model, prompt, 5)
    scores = torch.log_softmax(torch.tensor(logits_of(model, ids)), -1)
    with closing(load_service(str(tiny_repo), {"runner": "sequential"})) as service, serving(service) as live:
        options = {"model": "any", "prompt": prompt, "max_tokens": 5}
        [choice] = live.sdk().completions.create(**options, temperature=0, echo=True, logprobs=1).choices
        assert live.sdk().completions.create(**options, best_of=3, seed=1).usage.completion_tokens == 15
    found = choice.logprobs
    assert choice.text == tokenizer.decode(ids)
    assert found.token_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx([scores[at, id].item() for at, id in enumerate(ids[1:])], abs=1e-3)
    for token, at in zip(found.tokens, found.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, at)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"temperature": 2.5}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (CHAT, {"n": 10**30}, "n"),
        (CHAT, {"top_logprobs": 3}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"stream": "maybe"}, "stream"),
        (CHAT, {"stream_options": True}, "stream_options"),
        (CHAT, {"stop": list("abcdefghijklmnopqrstuvwxyzABCDEFG")}, "stop"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"tools": [CLOCK], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "tool_choice"),
        (CHAT, {"tools": [CLOCK], "tool_choice": {"type": "allowed_tools", "allowed_tools": 1}}, "tool_choice"),
        (CHAT, {"cache_salt": ""}, "cache_salt"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ["a", 3]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [1, -1]}, "prompt"),
        ("/v1/completions", {"prompt": [1, 10**30]}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 200, "n": 2}, "prompt"),
        ("/v1/completions", {"suffix": "x"}, "suffix"),
        ("/v1/completions", {"best_of": 3, "n": 2}, "best_of"),
        ("/v1/completions", {"echo": True, "logprobs": 0, "stream": True}, "echo"),
    ],
)
def test_a_bad_field_is_refused_by_name(live, path, body, param):
    reply = live.post(path, **({"messages": say("a")} if path == CHAT else {"prompt": "a"}) | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_stream_that_is_too_long_gets_a_real_status(live):
    with pytest.raises(openai.BadRequestError, match=f"the limit is {CONTEXT - 1}") as caught:
        chat(live, " word" * CONTEXT, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_a_failure_reaches_the_sdk_whole_or_in_mid_stream(live):
    with pytest.raises(openai.InternalServerError, match="choked"):
        chat(live, "a boom")
    stream = chat(live, "a boom", stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "a"]
    with pytest.raises(openai.APIError, match="choked"):
        next(stream)
