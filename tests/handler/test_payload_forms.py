"""The other spellings of a handler's payload, and the tools that it may offer."""

import json

import pytest

from handrail import EndpointHandler, InputError
from tests.support.deploy import model_folder, witnesses
from tests.support.server import serving
from tests.support.templates import TAGGED_CALLS

pytestmark = pytest.mark.once
USER, SYSTEM = {"role": "user", "content": "Hello"}, {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "dial", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>\n{"name": "dial", "arguments": {"to": "Ann"}}\n</tool_call>'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        made = witnesses(monkeypatch)
        handler = EndpointHandler(model_folder(tmp_path_factory.mktemp("model")), chat_template=TAGGED_CALLS)
    with handler, serving(handler._service) as live:
        yield handler, live, made[-1]


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "Hello", "system": "Be brief."},
        {"messages": [USER], "parameters": {"system": "Be brief."}},
        {"inputs": {"messages": [SYSTEM, USER]}},
        {"inputs": {"messages": [USER], "system": "Be brief.", "max_new_tokens": 3}},
        {"inputs": [{"messages": [SYSTEM, USER]}]},
        {"instances": [{"input": "Hello", "system": "Be brief."}]},
        {"instances": [{"input": "Hello"}], "system": "Be brief."},
    ],
    ids=json.dumps,
)
def test_each_spelling_gives_the_same_prompt(served, body):
    handler, live, model = served
    handler({"inputs": [SYSTEM, USER]})
    expected, model.request = model.prompt, None
    reply = live.post("/invocations" if "instances" in body else "/", **body)
    assert reply.status_code == 200, reply.text
    assert model.prompt == expected


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"inputs": "Hi", "system": "A", "system_prompt": "B"}, "^system: means the same as system_prompt"),
        ({"inputs": "Hi", "system": 3}, "^system: should be a string"),
        ({"inputs": "Hi", "input": "Ho"}, "^input: "),
        ({"inputs": {"messages": [USER], "seed": 1}, "seed": 2}, "^seed: is given both in inputs and beside it"),
        ({"inputs": {"messages": [USER], "colour": 1}}, "^colour: "),
        ({"inputs": "Hi", "tool_choice": "required"}, "^tool_choice: .* there are no tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_contradiction_is_refused_by_name(served, payload, cause):
    with pytest.raises(InputError, match=cause):
        served[0](payload)


@pytest.mark.parametrize(
    "payload", [{"inputs": "Hello", "tools": TOOLS}, {"messages": [USER], "parameters": {"tools": TOOLS}}]
)
def test_tools_give_the_prompt_and_the_call_of_the_chat_route(served, payload):
    handler, live, model = served
    model.script = CALL
    [expected] = (
        live.sdk().chat.completions.create(model="m", messages=[USER], tools=TOOLS).choices[0].message.tool_calls
    )
    prompt, [reply] = model.prompt, handler(payload)
    [call] = reply["tool_calls"]
    assert (model.prompt, call["function"], reply["generated_text"]) == (prompt, expected.function.to_dict(), "")

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Busy"}
    handler({"inputs": [USER, {"role": "assistant", "tool_calls": [call]}, result], "tools": TOOLS})
    assert CALL in model.prompt and "Busy" in model.prompt


def test_tools_are_refused_where_a_call_would_be_lost(served, repo):
    with pytest.raises(InputError, match="^tools: cannot be streamed"):
        served[0].stream({"inputs": "Hello", "tools": TOOLS})
    with EndpointHandler(repo, reply_format="string", system_prompt="A", fixed=["system_prompt"]) as handler:
        with pytest.raises(InputError, match="^tools: .* reply_format is string"):
            handler({"inputs": "Hello", "tools": TOOLS})
        with pytest.raises(InputError, match="system_prompt, which is fixed"):
            handler({"inputs": "Hello", "system": "B"})
