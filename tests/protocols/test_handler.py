import contextlib
import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, Text
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.tgi import PARAMETER_NAMES
from tests.support.requests import parse_payload, tool_call

pytestmark = pytest.mark.once

HI = Chat((Message(role="user", content="Hi"),))
USER = {"role": "user", "content": "Hi"}


def requests(payload):
    return parse_payload(payload, Settings())


@pytest.mark.parametrize(
    ("payload", "prompts"),
    [
        ({"inputs": "Hi", "parameters": None, "options": {"wait_for_model": True}}, [Text("Hi")]),
        ({"inputs": [USER]}, [HI]),
        ({"messages": [USER], "inputs": "", "model": "any"}, [HI]),
        ({"inputs": [{"from": "Human", "value": "Hi"}]}, [HI]),
        ({"inputs": [{"role": "user", "content": [{"type": "text", "text": "H"}, "i"]}]}, [HI]),
        ({"inputs": ["Hi", [USER]]}, [Text("Hi"), HI]),
        (
            {
                "inputs": [
                    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": ""}}]}
                ]
            },
            [Chat((Message(role="assistant", content="", tool_calls=[tool_call("c", "f", {})]),))],
        ),
    ],
)
def test_every_form_of_input(payload, prompts):
    assert [request.prompt for request in requests(payload)] == prompts


def test_parameters_may_be_strings_aliases_nulls_neutral_or_beside_the_inputs():
    given = {"max_tokens": "12", "do_sample": "false", "stop_sequences": "x", "stop": [], "top_k": None}
    neutral = {
        "watermark": "false",
        "num_beams": "1",
        "pad_token_id": 0,
        "truncate": False,
        "tools": [],
        "grammar": None,
        "whatever": None,
    }
    [request] = requests({"inputs": "Hi", "temperature": "0.5", "parameters": given | neutral})
    assert request.params == SamplingParams(max_new_tokens=12, do_sample=False, stop=("x",), temperature=0.5)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"temprature": 1}, "temprature: .*Did you mean temperature"),
        ({"num_beams": 4}, "num_beams: 4 is not supported"),
        ({"watermark": True}, "watermark"),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"max_tokens": 1, "max_new_tokens": 2}, "same as max_tokens"),
        ({"max_new_tokens": True}, "max_new_tokens"),
        ({"max_new_tokens": 1.5}, "max_new_tokens"),
        ({"temperature": "inf"}, "temperature"),
        ({"top_p": 90}, "top_p.*90"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"stop": "\ud83d"}, "stop.*surrogate"),
        ({"seed": 10**5000}, "seed"),
        ("greedy", "parameters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_is_refused_by_name(parameters, cause):
    with pytest.raises(ValueError, match=cause):
        requests({"inputs": "Hi", "parameters": parameters})


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ("Hi", "payload"),
        ({"prompt": "Hi"}, "inputs: is missing"),
        ({"inputs": " \n"}, "inputs: is empty"),
        ({"inputs": []}, "inputs: is empty"),
        ({"inputs": ["Hi", 3]}, r"inputs\[1\]"),
        ({"inputs": "a\ud83d"}, "surrogate"),
        ({"inputs": "Hi", "messages": [USER]}, "together with messages"),
        ({"inputs": "Hi", "params": {"top_k": 1}}, "^params: "),
        ({"inputs": "Hi", "parameters": {"params": {"top_k": 1}}}, "^params: is not a parameter"),
        ({"inputs": "Hi", "a\ud83d": 1}, "is not a parameter"),
        ({"inputs": "Hi", 3: 1}, "^3: is not a parameter"),
        ({"inputs": "Hi", "paramters": {}}, "Did you mean parameters"),
        ({"inputs": [{"role": "usr", "content": "Hi"}]}, r"inputs\[0\].role: .*Did you mean user"),
        ({"inputs": [USER | {"audio": ["abc"]}]}, r"inputs\[0\].audio"),
        ({"inputs": "Hi", "response_format": {"type": "json_object"}}, "as grammar"),
        ({"inputs": [{"role": "user"}]}, r"inputs\[0\].content"),
        ({"inputs": [{"role": "user", "content": [{"type": "video", "video": "x"}]}]}, "video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_inputs_are_refused_by_field(payload, cause):
    with pytest.raises(InputError, match=cause):
        requests(payload)


WORDS = st.sampled_from(
    ["role", "content", "user", "assistant", "type", "text", "tool_calls", "function", "arguments", "1"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=200)
@given(
    st.just("Hi") | JSON, st.dictionaries(st.sampled_from([*sorted(PARAMETER_NAMES), "num_beams"]), JSON, max_size=2)
)
def test_any_json_is_parsed_or_refused_and_left_alone(inputs, parameters):
    payload = {"inputs": inputs, "parameters": parameters}
    before = copy.deepcopy(payload)
    with contextlib.suppress(InputError):
        assert requests(payload)
    assert payload == before
