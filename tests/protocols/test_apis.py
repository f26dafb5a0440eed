"""Chat completions, responses and Anthropic's messages all become the same `Request`."""

from contextlib import closing
from typing import Any

import anthropic.types.beta.message_create_params as anthropic_beta
import openai.types.chat.completion_create_params as openai_chat
import openai.types.completion_create_params as openai_completions
import openai.types.responses.response_create_params as openai_responses
import pytest

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput, Token
from handrail.core.settings import Settings
from handrail.protocols.anthropic import MessagesRequest
from handrail.protocols.anthropic.response import to_response
from handrail.protocols.handler import HandlerRequest
from handrail.protocols.openai import ChatCompletionRequest, CompletionRequest, ResponsesRequest
from handrail.protocols.tgi import GenerateRequest, Parameters
from tests.support import formats, templates
from tests.support.scripted import scripted
from tests.support.tokenizers import build

pytestmark = pytest.mark.once

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
BODIES = {
    ChatCompletionRequest: {"messages": HI},
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: {"messages": HI},
}


def request_of(api, settings=None, **body):
    [request] = api.parse(BODIES.get(api, {}) | body, settings or Settings()).to_requests(settings or Settings())
    return request


def test_one_conversation_gives_one_chat_in_each_api():
    calls = [("a", '{"city": "Oslo"}', {"city": "Oslo"}, "Rain"), ("b", "{}", {}, "Sun")]
    function = {"name": "weather", "description": "Now."}
    chat = request_of(
        ChatCompletionRequest,
        messages=[
            {"role": "system", "content": "Be kind."},
            *HI,
            {
                "role": "assistant",
                "reasoning_content": "Hmm.",
                "content": "Let me see.",
                "tool_calls": [{"id": id, "name": "weather", "arguments": text} for id, text, _, _ in calls],
            },
            *({"role": "tool", "tool_call_id": id, "content": result} for id, _, _, result in calls),
            {"role": "user", "content": "And?"},
        ],
        tools=[{"type": "function", "function": function | {"parameters": SCHEMA}}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    responses = request_of(
        ResponsesRequest,
        instructions="Be kind.",
        input=[
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Let me see.", "annotations": []}]},
            *({"type": "function_call", "call_id": id, "name": "weather", "arguments": t} for id, t, _, _ in calls),
            *({"type": "function_call_output", "call_id": id, "output": result} for id, _, _, result in calls),
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
            {"role": "user", "content": "And?"},
        ],
        tools=[function | {"type": "function", "parameters": SCHEMA, "strict": False}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    [omitted] = to_response(RequestOutput(reasoning="Hmm."), "model", omit_thinking=True)["content"]
    uses = [{"type": "tool_use", "id": id, "name": "weather", "input": value} for id, _, value, _ in calls]
    results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, _, _, result in calls]
    messages = request_of(
        MessagesRequest,
        system=[{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be kind.")],
        messages=[
            *HI,
            {"role": "assistant", "content": [omitted, {"type": "text", "text": "Let me see."}, *uses]},
            {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]},
        ],
        tools=[function | {"input_schema": SCHEMA}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    for other in (responses, messages):
        assert (other.prompt.messages, other.prompt.tool_use) == (chat.prompt.messages, chat.prompt.tool_use)


def test_a_final_assistant_turn_is_continued_where_the_api_says_so():
    turns = [*HI, {"role": "assistant", "content": "Well"}]
    assert request_of(MessagesRequest, messages=turns).prompt.is_continued
    assert not request_of(ResponsesRequest, input=turns).prompt.is_continued


@pytest.mark.parametrize(
    ("api", "body", "own"),
    [
        (ResponsesRequest, {"text": {"verbosity": "low"}}, {"instructions": "Theirs."}),
        (ChatCompletionRequest, {"verbosity": "low"}, {"messages": [{"role": "system", "content": "Theirs."}, *HI]}),
    ],
)
def test_verbosity_joins_the_system_prompt_that_would_have_been_used(api, body, own):
    with closing(scripted(build(template=templates.PLAIN), system_prompt="Ours.")[0]) as service:
        ours, theirs = service.prepare([request_of(api, store=True, **body, **more) for more in ({}, own)])
    assert "system\nOurs.\n\nKeep your answers brief.<|close|>" in ours.prompt_text
    assert "system\nTheirs.\n\nKeep your answers brief.<|close|>" in theirs.prompt_text


@pytest.mark.parametrize(
    ("api", "body", "effort", "field"),
    [
        (ResponsesRequest, {"reasoning": {"effort": "low"}}, "low", None),
        (ResponsesRequest, {"reasoning": {"effort": "none"}}, "none", "reasoning.effort"),
        (MessagesRequest, {"thinking": {"type": "adaptive"}}, None, None),
        (MessagesRequest, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max", None),
        (MessagesRequest, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low", None),
        (MessagesRequest, {"thinking": {"type": "enabled", "budget_tokens": 31_999}}, "high", None),
        (MessagesRequest, {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "none", "thinking"),
    ],
)
def test_only_a_wish_for_no_thought_must_be_met_by_the_template(api, body, effort, field):
    chat = request_of(api, **body).prompt
    assert (chat.reasoning_effort, chat.effort_field) == (effort, field)


def test_a_model_that_always_reasons_refuses_only_to_stop():
    with closing(scripted(build(template=templates.PLAIN + "{# </think> #}"))[0]) as service:
        assert service.prepare([request_of(MessagesRequest, output_config={"effort": "low"})])
        with pytest.raises(InputError, match="^thinking: "):
            service.prepare([request_of(MessagesRequest, thinking={"type": "disabled"})])


@pytest.mark.parametrize("api", BODIES)
def test_another_apis_field_is_accepted_if_it_asks_for_nothing(api):
    neutral = {"n": 1, "echo": False, "logprobs": False, "tools": [], "response_format": {"type": "text"}}
    assert request_of(api, **neutral) == request_of(api)


def test_a_token_does_not_hide_a_likelier_one_with_the_same_text():
    likelier = Token(1, -1.0, text=" ", utf8=b" ")
    output = RequestOutput(tokens=(Token(2, -5.0, (likelier,), " ", utf8=b" "),), text=" ", finish_reason="length")
    body = CompletionRequest.parse({"prompt": "a", "logprobs": 1}, Settings())
    [choice] = body.to_response([output], Settings())["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{" ": -1.0}]


def test_every_route_carries_the_cache_salt():
    requests = [request_of(api, cache_salt="s") for api in BODIES]
    requests += [
        request_of(api, inputs="a", parameters={"cache_salt": "s"}) for api in (HandlerRequest, GenerateRequest)
    ]
    assert {request.cache_salt for request in requests} == {"s"}


@pytest.mark.parametrize("api", BODIES)
def test_a_cache_salt_is_limited_in_characters(api):
    assert request_of(api, cache_salt="é" * 1024).cache_salt == "é" * 1024
    with pytest.raises(InputError, match="cache_salt: should have 1 to 1,024 characters, and has 1,025"):
        request_of(api, cache_salt="é" * 1025)


@pytest.mark.parametrize(
    ("api", "params"),
    [
        (ChatCompletionRequest, openai_chat.CompletionCreateParamsStreaming),
        (CompletionRequest, openai_completions.CompletionCreateParamsStreaming),
        (ResponsesRequest, openai_responses.ResponseCreateParamsStreaming),
        (MessagesRequest, anthropic_beta.MessageCreateParamsStreaming),
    ],
)
def test_every_parameter_of_the_sdks_has_been_thought_of(api, params):
    in_headers = {"betas", "user_profile_id", "workspace_id"}
    assert params.__annotations__.keys() - api.known_names() - api.unsupported.keys() <= in_headers


@pytest.mark.parametrize("api", [*BODIES, Parameters])
def test_a_field_of_another_route_is_told_a_route_that_takes_it(api):
    takes = {
        "/v1/chat/completions": ChatCompletionRequest,
        "/v1/completions": CompletionRequest,
        "/v1/responses": ResponsesRequest,
        "/v1/messages": MessagesRequest,
        "/generate": Parameters,
    }
    idle = {name for other in takes.values() for name, field in other.model_fields.items() if field.annotation is Any}
    elsewhere = {name for other in takes.values() for name in other.known_names()} - idle - {"store", "stream"}
    for name in elsewhere - api.known_names() - api.unsupported.keys():
        with pytest.raises(InputError, match=f"{name}: .* It belongs to /") as caught:
            api.parse(BODIES.get(api, {}) | {name: 7}, Settings())
        assert name in takes[str(caught.value).partition("belongs to ")[2].partition(";")[0].rstrip(".")].known_names()


@pytest.mark.parametrize(
    ("api", "body", "words"),
    [
        (ResponsesRequest, {"messages": HI}, "/v1/chat/completions; here, use input"),
        (ChatCompletionRequest, {"max_output_tokens": 1}, "/v1/responses; here, use max_tokens"),
        (ChatCompletionRequest, {"previous_response_id": "a"}, "/v1/responses, which refuses it too"),
        (ResponsesRequest, {"functions": [{}]}, "/v1/chat/completions, which refuses it too; here, use tools"),
        (ResponsesRequest, {"system_prompt": "a"}, "the handler's route, /; here, use instructions"),
        (HandlerRequest, {"inputs": "a", "max_tool_calls": 1}, "/v1/responses"),
        (GenerateRequest, {"prompt": "a"}, "/v1/completions; here, use inputs"),
        (HandlerRequest, {"prompt": "a"}, "is missing.* /v1/completions"),
    ],
)
def test_the_refusal_gives_this_routes_name_for_the_field(api, body, words):
    with pytest.raises(InputError, match=words):
        request_of(api, **body)


def test_an_answer_that_came_back_as_a_thought_too_is_shown_once():
    turns = [*HI, {"role": "assistant", "content": "Rain.", "reasoning_content": "Rain."}, *HI]
    with closing(scripted(formats.tokenizer_for(formats.XML))[0]) as service:
        [prepared] = service.prepare([request_of(ChatCompletionRequest, messages=turns)])
    assert prepared.prompt_text.count("Rain.") == 1
