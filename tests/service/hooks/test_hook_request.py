"""What a hook is told about the caller's request and about the reply."""

import json

import pytest
import torch

import handrail
from handrail.core.errors import HookError
from tests.support.models import logits_of
from tests.support.templates import TAGGED_CALLS
from tests.support.uploads import opened

pytestmark = pytest.mark.once
CHAT = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/": {"inputs": "Hello"},
    "/generate": {"inputs": "Hello"},
    "/tokenize": {"inputs": "Hello"},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": CHAT, "max_tokens": 9},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("a", "b")]


class Records(handrail.EndpointHandler):
    def preprocess(self, request):
        self.seen = request


class Reports(handrail.EndpointHandler):
    def postprocess(self, request, text):
        return [request.input_length, request.generated_tokens, request.label_logprobs, request.fields, request.id]


def test_every_route_shows_the_callers_own_keys_its_user_and_the_id(served):
    with served(Records) as (handler, live, model):
        for path, body in BODIES.items():
            reply = live.post(path, **body, ticket={"number": 7}, user="ann")
            assert reply.status_code == 200, reply.text
            seen = handler.seen
            assert (seen.fields, seen.user, seen.id) == (
                {"ticket": {"number": 7}},
                "ann",
                reply.headers["x-request-id"],
            )
            assert "ticket" not in model.prompt
        live.post("/invocations", instances=[{"inputs": "Hello", "ticket": 8}], user="bob")
        assert (handler.seen.fields, handler.seen.user) == ({"ticket": 8}, "bob")
        live.post("/v1/messages", **BODIES["/v1/messages"], metadata={"user_id": "cy"})
        assert (handler.seen.fields, handler.seen.user) == ({}, "cy")


def test_a_key_that_looks_like_a_parameter_is_refused_unless_the_hook_takes_it(served):
    class Takes(handrail.EndpointHandler):
        def preprocess(self, request):
            request.parameters["max_new_tokens"] = request.fields.pop("max_new", 9)

    with served(Takes) as (handler, _, _):
        assert handler({"inputs": "Hello", "max_new": 2})[0]["generated_tokens"] == 2
        for payload, cause in (({"temprature": 1}, "Did you mean temperature"), ({"num_beams": 4}, "^num_beams")):
            with pytest.raises(handrail.InputError, match=cause):
                handler({"inputs": "Hello"} | payload)
    with served(handrail.EndpointHandler) as (handler, _, _), pytest.raises(handrail.InputError, match="^ticket"):
        handler({"inputs": "Hello", "ticket": 7})


def test_a_hook_can_make_the_prompt_from_own_keys_alone(served):
    class Asks(handrail.EndpointHandler):
        def preprocess(self, request):
            if "subject" in request.fields:
                request.text = f"About {request.fields['subject']}"

    with served(Asks) as (handler, _, model):
        handler({"subject": "parcels"})
        assert "user\nAbout parcels</s>" in model.prompt
        with pytest.raises(handrail.InputError, match="^inputs: is missing"):
            handler({"other": "parcels"})


def test_each_prompt_gets_its_own_copy_of_the_keys_and_the_calls_id(served):
    class Appends(Reports):
        def preprocess(self, request):
            request.fields["trail"].append(request.text)

    payload = {"inputs": ["a", "b"], "trail": []}
    with served(Appends, reply_format="json") as (handler, _, _):
        first, second, later = *handler(payload), handler(payload)[0]
    assert (first[3], second[3], payload["trail"]) == ({"trail": ["a"]}, {"trail": ["b"]}, [])
    assert first[4] == second[4] != later[4]


def test_postprocess_gets_the_counts_that_the_caller_gets_for_each_reply(served):
    with served(Reports) as (handler, live, _):
        replies = handler({"inputs": "Hello", "weight": 0.5, "num_return_sequences": 2, "do_sample": True})
        assert len(replies) == 2
        for reply in replies:
            counts = [reply["input_length"], reply["generated_tokens"]]
            assert json.loads(reply["generated_text"])[:4] == [*counts, {}, {"weight": 0.5}]
        completion = live.sdk().chat.completions.with_raw_response.create(model="m", messages=CHAT)
        usage, told = completion.parse().usage, json.loads(completion.parse().choices[0].message.content)
        assert told == [usage.prompt_tokens, usage.completion_tokens, {}, {}, completion.headers["x-request-id"]]


def test_the_labels_logprobs_are_those_of_transformers(repo, model):
    tokenizer = opened(repo).tokenizer

    def logprob(label):
        ids, start = tokenizer.encode(f"Sort: {label}"), len(tokenizer.encode("Sort: "))
        rows = torch.from_numpy(logits_of(model, ids)).log_softmax(-1)
        return float(sum(rows[at - 1, ids[at]] for at in range(start, len(ids))))

    with Reports(repo, reply_format="json", prompt_format="raw") as handler:
        told = handler({"inputs": "Sort: ", "candidate_labels": ["yes", "no"]})
    assert told[2] == pytest.approx({label: logprob(label) for label in ("yes", "no")}, abs=1e-3)


def test_a_hook_sees_the_tools_in_one_form_and_may_narrow_them(served):
    class Narrows(handrail.EndpointHandler):
        def preprocess(self, request):
            self.offered, request.tools = request.tools, request.tools[:1]

    anthropics = [{"name": name, "input_schema": {"type": "object"}} for name in ("a", "b")]
    with served(Narrows, chat_template=TAGGED_CALLS) as (handler, live, model):
        for path, tools in (("/", TOOLS), ("/v1/chat/completions", TOOLS), ("/v1/messages", anthropics)):
            assert live.post(path, **BODIES[path], tools=tools).status_code == 200
            assert handler.offered == TOOLS
            assert '"a"' in model.prompt and '"b"' not in model.prompt


def test_vertex_gives_each_instance_what_stands_beside_them(served):
    with served(Records) as (handler, live, _):
        live.post("/invocations", instances=["Hello"], ticket=8, user="bob", top_k=2)
        assert (handler.seen.fields, handler.seen.user, handler.seen.parameters) == ({"ticket": 8}, "bob", {"top_k": 2})
        live.post(
            "/invocations", instances=[{"inputs": "Hi", "ticket": 9, "parameters": {"top_k": 3}}], ticket=8, top_k=2
        )
        assert (handler.seen.fields, handler.seen.parameters) == ({"ticket": 9}, {"top_k": 3})


def test_no_route_takes_an_unsupported_parameter_or_a_setting_for_an_own_key(served):
    keys = {"num_beams": 4, "suppress_tokens": [5], "guided_choice": ["a"], "prompt_template": "{input}"}
    with served(Records) as (_, live, _):
        for path, body in BODIES.items():
            for name, value in keys.items():
                reply = live.post(path, **body, **{name: value})
                assert reply.status_code in (400, 422) and name in reply.text, (path, name)


def test_parameters_hold_only_what_the_caller_sent(served):
    with served(Records) as (handler, live, _):
        for path, body in BODIES.items():
            live.post(path, **body)
            assert handler.seen.parameters == ({"max_new_tokens": 9} if "max_tokens" in body else {}), path
        live.post("/v1/chat/completions", messages=CHAT, n=2)
        assert handler.seen.parameters == {"num_return_sequences": 2}


def test_a_hook_may_set_system_and_may_not_change_the_number_of_replies(served):
    class Sets(handrail.EndpointHandler):
        def preprocess(self, request):
            request.parameters |= {"system": "Be brief.", "num_return_sequences": 1}

    with served(Sets) as (handler, _, model):
        handler({"inputs": "Hello", "system": "Be long."})
        assert "system\nBe brief." in model.prompt
        with pytest.raises(HookError):
            handler({"inputs": "Hello", "num_return_sequences": 2, "do_sample": True})


def test_a_row_has_its_user_and_an_id_that_follows_from_its_number(served):
    class Tells(handrail.EndpointHandler):
        def postprocess(self, request, text):
            return f"{request.id} {request.user}"

    class Prepares(Tells, Records):
        pass

    for kind in (Tells, Prepares):
        with served(kind) as (handler, _, _):
            results = handler.map([{"inputs": "Hello", "user": "ann"}, "Hello"])
            assert [result.text for result in results] == ["req_1 ann", "req_2 None"]
            assert results[0].columns == {"user": "ann"}
            assert not handler({"inputs": "Hello"})[0]["generated_text"].startswith("req_")
