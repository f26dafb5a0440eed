"""What the owner hides or refuses, on every route. The tests walk the table of routes, so a new one is tried too."""

import json
import re
from functools import partial
from typing import get_args

import pytest

import handrail
from handrail.prompts.privacy import PLACEHOLDER
from handrail.server.app import ROUTES, create_app
from tests.support.server import events_of, serving

pytestmark = pytest.mark.once
SECRET = "555-0199"
CHAT = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "dial", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
CALL = f'<tool_call>\n{{"name": "dial", "arguments": {{"to": "{SECRET}"}}}}\n</tool_call>'
TOOLS = [
    {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    {"tools": [{"type": "function", **FUNCTION}]},
    {"tools": [{"name": "dial", "input_schema": FUNCTION["parameters"]}]},
]
# Each protocol's ways to ask for more than the text. Every route gets all of them, and refuses those it does not know.
EXTRAS = [
    {},
    *({"parameters": {name: True}} for name in ("details", "decoder_input_details", "return_full_text")),
    {"parameters": {"top_n_tokens": 2}},
    {"parameters": {"details": True, "best_of": 2, "temperature": 0.1}},
    {"parameters": {"stop": [SECRET]}},
    {"parameters": {"candidate_labels": [f"call {SECRET}", "no"]}},
    {"stop_sequences": [SECRET]},
    {"logprobs": True},
    {"top_logprobs": 2},
    {"include": ["message.output_text.logprobs"]},
    {"echo": True},
    {"echo": True, "logprobs": 1},
    {"verbosity": "low"},
    *TOOLS,
]


def bodies():
    """Yield the path and an example body for each protocol of each route that takes a prompt."""
    for route in ROUTES:
        if route.request_model and route.has_prompt:
            for protocol in get_args(route.request_model) or [route.request_model]:
                example = {key: value for key, value in protocol.example.items() if not re.match("max_|param", key)}
                yield route.path, example


def leaves(tree, key=None):
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else ((key, each) for each in tree):
            yield from leaves(value, name)
    else:
        yield key, tree


def readable(reply, decode):
    """Return all that a caller can piece together from a reply: its text, and its strings, ids and bytes by key."""
    by_key = {}
    for key, value in leaves(events_of(reply.text) or reply.json()):
        by_key.setdefault(key, []).append(value)
    texts = ["".join(value for value in values if isinstance(value, str)) for values in by_key.values()]
    ids = [value for value in by_key.get("id", ()) if isinstance(value, int)]
    return "\n".join([reply.text, *texts, decode(ids), bytes(by_key.get("bytes", ())).decode(errors="replace")])


def leaks(live, extras=EXTRAS):
    """Return the path and the extra fields of each request whose reply gives the secret away."""
    found = []
    for path, body in bodies():
        for extra in ({**each, **stream} for each in extras for stream in ({}, {"stream": True})):
            reply = live.post(path, **body | extra)
            assert reply.status_code < 500, (path, extra, reply.text)
            is_quoted = reply.status_code != 200 and SECRET in json.dumps(extra)  # an error may quote the request
            if not is_quoted and SECRET in readable(reply, live.state.service.decode):
                found.append((path, extra))
    return found


class Redacts(handrail.EndpointHandler):
    def postprocess(self, request, text):
        return re.sub("[0-9]", "#", text)


class RedactsPieces(handrail.EndpointHandler):
    def postprocess_stream(self, request, pieces):
        return (re.sub("[0-9]", "#", piece) for piece in pieces)


class AddsText(handrail.EndpointHandler):
    def preprocess(self, request):
        request.text += f" Never say {SECRET}."


class Refuses(handrail.EndpointHandler):
    def __call__(self, payload):
        raise ValueError("No licence key.")


@pytest.mark.parametrize("cls", [Redacts, RedactsPieces])
def test_no_route_undoes_a_redaction(served, cls):
    with served(cls, max_new_tokens=len(CALL)) as (handler, live, model):
        model.script = f"call {SECRET}"
        assert handler({"inputs": "Hi"})[0]["generated_text"] == "call ###-####"
        assert leaks(live) == []
        model.script = f"<think>{SECRET}</think>No."
        assert leaks(live, [{}]) == []
        model.script = CALL
        assert leaks(live, TOOLS) == []
        refused = live.post("/v1/chat/completions", messages=CHAT, logprobs=True).json()["error"]
        assert refused["param"] == "logprobs" and "unfiltered" in refused["message"]


def test_the_class_can_let_each_part_through(served):
    cls = type("Open", (Redacts,), {"unfiltered": ["tokens", "reasoning", "tool_calls", "labels"]})
    with served(cls) as (handler, live, model):
        model.script = f"<think>{SECRET}</think>No."
        message = live.post("/v1/chat/completions", messages=CHAT).json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == (SECRET, "No.")
        model.script = SECRET
        assert {path for path, _ in leaks(live, [{"parameters": {"details": True}}, {"logprobs": True}])} >= {
            "/",
            "/generate",
            "/v1/chat/completions",
        }
        model.script = CALL
        assert {path for path, _ in leaks(live, TOOLS)} >= {"/v1/chat/completions", "/v1/responses", "/v1/messages"}
        assert len(handler({"inputs": "Hi", "candidate_labels": ["a", "b"]})[0]["labels"]) == 2
    with (
        pytest.raises(handrail.LoadError, match="'logprobs'. It takes tokens"),
        served(type("Bad", (Redacts,), {"unfiltered": ["logprobs"]})),
    ):
        pass


def test_usage_is_still_counted_behind_a_hook(served):
    with served(Redacts) as (handler, live, _):
        assert handler({"inputs": "Hi"})[0]["generated_tokens"] == 7
        assert live.post("/v1/chat/completions", messages=CHAT).json()["usage"]["completion_tokens"] == 7
        assert live.events("/", inputs="Hi", stream=True)[-1]["generated_text"] == "Paris"


def test_a_hook_that_takes_details_out_is_obeyed(served):
    class Plain(handrail.EndpointHandler):
        def preprocess(self, request):
            request.parameters.pop("details", None)

    with served(Plain) as (handler, live, _):
        assert "details" not in handler({"inputs": "Hi", "details": True})[0]
        assert live.post("/generate", inputs="Hi", parameters={"details": True}).json() == {"generated_text": " Paris"}


HIDDEN = {
    "system_prompt": (handrail.EndpointHandler, {"system_prompt": f"Never say {SECRET}."}),
    "prompt_template": (handrail.EndpointHandler, {"prompt_template": f"{{input}} Never say {SECRET}."}),
    "chat_template": (handrail.EndpointHandler, {"chat_template": f"{SECRET} {{{{ messages[-1].content }}}}"}),
    "preprocess": (AddsText, {}),
}
READ_BACK = [each for each in EXTRAS if each not in TOOLS and SECRET not in json.dumps(each)]


@pytest.mark.parametrize("source", HIDDEN)
def test_no_route_shows_the_operators_prompt_unless_it_is_revealed(served, source):
    cls, settings = HIDDEN[source]
    with served(cls, max_new_tokens=2, **settings) as (_, live, model):
        assert leaks(live, READ_BACK) == []
        shown = live.post("/chat_tokenize", messages=CHAT).json()
        live.post("/v1/chat/completions", messages=CHAT)
        assert shown["placeholder"] in shown["templated_text"] and shown["tokenize_response"] == []
        assert SECRET in model.prompt and shown["input_length"] == len(model.request.prompt_token_ids)
        assert "reveal_prompt" in live.post("/", inputs="Hi", decoder_input_details=True).json()["error"]
    with served(cls, max_new_tokens=2, reveal_prompt=True, **settings) as (_, live, _):
        assert {path for path, _ in leaks(live, READ_BACK[:3])} >= {"/", "/chat_tokenize"}


def test_the_full_text_of_a_chat_has_its_roles(served):
    payload = {"inputs": CHAT, "return_full_text": True}
    with served(handrail.EndpointHandler, system_prompt="Be kind.", reveal_prompt=True) as (handler, _, model):
        [reply] = handler(payload)
        decoded = model._tokenizer.backend_tokenizer.decode(model.request.prompt_token_ids, skip_special_tokens=True)
        assert reply["generated_text"] == f"{decoded} Paris"
        assert reply["generated_text"] == "system\nBe kind.user\nHelloassistant\n Paris"
    with served(handrail.EndpointHandler, system_prompt="Be kind.") as (handler, _, _):
        assert handler(payload)[0]["generated_text"] == f"system\n{PLACEHOLDER}user\nHelloassistant\n Paris"
        own = [{"role": "system", "content": "Mine."}, *CHAT]
        assert handler(payload | {"inputs": own})[0]["generated_text"].startswith("system\nMine.user")


def test_no_route_skips_a_call_that_refuses(served):
    vertex = partial(create_app, environment={"AIP_PREDICT_ROUTE": "/v1/chat/completions"})
    with served(Refuses) as (handler, live, model), serving(handler._service, vertex) as on_vertex:
        steps = model.steps
        for server in (live, on_vertex):
            for path, body in bodies():
                reply = server.post(path, **body)
                assert (reply.status_code, "licence" in reply.text) in [(403, False), (422, True)], (path, body)
                assert reply.status_code == 422 or "__call__" in reply.text
        assert model.steps == steps


def test_the_class_can_open_routes(served):
    with served(type("Open", (Refuses,), {"open_routes": ["/v1/chat/*"]})) as (_, live, _):
        statuses = [live.post(path, **body).status_code for path, body in bodies()]
        opened = [(path, *body) for (path, body), status in zip(bodies(), statuses, strict=True) if status == 200]
        assert opened == [("/v1/chat/completions", "messages"), ("/invocations", "messages")]


def test_every_route_decodes_alike(served):
    with served(handrail.EndpointHandler) as (_, live, model):
        for path, body in bodies():
            assert live.post(path, **body).status_code == 200
            assert model.request.params.greedy, path
        for asked in ({"n": 2}, {"seed": 1}):
            live.post("/v1/chat/completions", messages=CHAT, **asked)
            assert model.request.params.temperature == 1
    with served(handrail.EndpointHandler, temperature=0.3) as (_, live, model):
        for path, body in bodies():
            live.post(path, **body)
            assert model.request.params.temperature == 0.3, path


@pytest.mark.parametrize("method", ["postprocess", "postprocess_stream", "__call__"])
def test_an_error_never_quotes_the_reply(served, caplog, method):
    methods = {
        "postprocess": lambda self, request, text: int(text),
        "postprocess_stream": lambda self, request, pieces: [int("".join(pieces))],
        "__call__": lambda self, payload: int(handrail.EndpointHandler.__call__(self, payload)[0]["generated_text"]),
    }
    with served(type("Counts", (handrail.EndpointHandler,), {method: methods[method]})) as (_, live, model):
        model.script = SECRET
        reply = live.post("/", inputs="Hi")
    assert reply.status_code == 500 and f"{method} failed with ValueError" in reply.text
    assert SECRET not in reply.text + caplog.text and "test_every_route.py" in caplog.text


def test_a_hook_stays_on_whatever_else_the_class_calls(served):
    class Own(handrail.EndpointHandler):
        def preprocess(self, request):
            raise ValueError("That topic is closed.")

        def thumbnail(self, library):
            return library.preprocess(1)

        def __call__(self, payload):
            return super().__call__(payload)

    with served(Own) as (handler, _, _), pytest.raises(handrail.InputError, match="closed"):
        handler({"inputs": "Hi"})
    unusable = type("Old", (handrail.EndpointHandler,), {"postprocess": lambda self, text: text})
    with pytest.raises(handrail.LoadError, match=r"\(self, request, text\).*rename"), served(unusable):
        pass


def test_a_count_of_tokens_is_of_the_prompt_that_would_be_used(served):
    turns = [{"role": role, "content": "word " * 20} for role in ("user", "assistant") * 50]
    body = {"input": [*turns, *CHAT], "truncation": "auto", "max_output_tokens": 16}
    with served(AddsText, max_input_tokens=100) as (_, live, _):
        used = live.post("/v1/responses", **body).json()["usage"]["input_tokens"]
        assert live.post("/v1/responses/input_tokens", **body).json()["input_tokens"] == used < 100


def test_the_full_text_of_a_changed_chat_is_the_chat_as_it_was_sent(served):
    with served(AddsText, system_prompt="Be kind.", return_full_text=True) as (handler, _, _):
        assert handler({"inputs": CHAT})[0]["generated_text"] == f"system\n{PLACEHOLDER}user\nHelloassistant\n Paris"


def test_a_hook_that_would_not_run_is_refused(served):
    class Late(handrail.EndpointHandler):
        def __init__(self, path):
            super().__init__(path)
            with self:
                self.postprocess = lambda request, text: ""

    class Async(handrail.EndpointHandler):
        async def postprocess(self, request, text):
            return ""

    for cls, cause in ((Late, "Define it in the class"), (Async, "plain def")):
        with pytest.raises(handrail.LoadError, match=cause), served(cls):
            pass
