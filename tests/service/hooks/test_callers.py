"""One caller cannot learn of another's prompts from the prefix cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import handrail
from handrail.core.settings_sources import resolve_settings

pytestmark = pytest.mark.once
QUESTION = {"role": "user", "content": "My account is 4411. " * 10}
SYSTEM = {"role": "system", "content": "s" * 300}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "t" * 300}}]
OPENING = len("?user\n")  # of the template, one token for each character
WHOLE = len(QUESTION["content"])


def cached(live, key=None, path="/v1/chat/completions", **body):
    body = {"max_tokens": 1} | (body if "prompt" in body else {"messages": [QUESTION]} | body)
    usage = live.http.post(path, json=body, headers={"x-api-key": key} if key else {}).json()["usage"]
    return (
        usage["cache_read_input_tokens"] if path == "/v1/messages" else usage["prompt_tokens_details"]["cached_tokens"]
    )


@pytest.mark.parametrize(
    "caller",
    [
        lambda name: {"key": name},
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"path": "/v1/messages", "metadata": {"user_id": name}},
        lambda name: {"path": "/v1/completions", "prompt": QUESTION["content"] * 2, "user": name},
    ],
)
def test_each_caller_finds_only_their_own_prompts(served, caller):
    with served(handrail.EndpointHandler) as (_, live, _):
        _, own, other = (cached(live, **caller(name)) for name in "aab")
        assert own > WHOLE and other <= OPENING
        assert cached(live, **caller(None)) <= OPENING


def test_the_operators_prompt_is_shared_by_all_and_an_opening_within_a_key(served):
    with served(handrail.EndpointHandler, api_key="a, b", system_prompt="o" * 300) as (_, live, _):
        assert live.post("/", inputs="Hi").status_code == 401
        assert all(300 < cached(live, key, user=user) < 330 for key in "ab" for user in "xy")
        for opening in ({"messages": [SYSTEM, QUESTION]}, {"messages": [SYSTEM, QUESTION], "tools": TOOLS}):
            whole = live.http.post("/chat_tokenize", json=opening, headers={"x-api-key": "a"}).json()["input_length"]
            cached(live, "a", user="x", **opening)
            assert whole - WHOLE - 20 < cached(live, "a", user="y", **opening) < whole - WHOLE
            assert cached(live, "a", user="y", **opening) == whole - 1
        assert cached(live, "b", user="x", **opening) == 0


def test_a_guess_at_the_operators_prompt_finds_nothing(served):
    with served(handrail.EndpointHandler, system_prompt="o" * 300) as (_, live, _):
        assert cached(live) > 300
        assert cached(live, "a", path="/v1/completions", prompt="<|turn|>system\n" + "o" * 100) == 0
        assert cached(live, "b", messages=[{"role": "system", "content": "o" * 200}, QUESTION]) == 0


def test_an_overridden_call_keeps_its_callers_apart(served):
    class Own(handrail.EndpointHandler):
        def __call__(self, payload):
            return super().__call__(payload | {"details": True})[0]["details"]["cached_tokens"]

    with served(Own) as (_, live, _):
        for sent in (lambda name: ({}, {"authorization": f"Bearer {name}"}), lambda name: ({"user": name}, {})):
            _, own, other = (
                live.http.post("/", json={"inputs": [QUESTION]} | body, headers=headers).json()
                for body, headers in map(sent, "aab")
            )
            assert own > WHOLE and other <= OPENING


@pytest.mark.parametrize(("given", "keys"), [("a", ["a"]), ("a, b", ["a", "b"]), ('["a,b", "c"]', ["a,b", "c"])])
def test_several_keys(monkeypatch, given, keys):
    monkeypatch.setenv("HANDRAIL_API_KEY", given)
    assert [key.get_secret_value() for key in resolve_settings({}).api_key] == keys


@pytest.mark.parametrize("given", ["sesame,", ["sesame", 1], []])
def test_an_empty_key_is_refused_and_no_key_is_quoted(given):
    with pytest.raises(handrail.LoadError, match="api_key") as refused:
        resolve_settings({"api_key": given})
    assert "sesame" not in str(refused.value)


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_call_that_builds_its_own_payload_keeps_its_callers_apart(served, in_a_thread):
    class Own(handrail.EndpointHandler):
        def __call__(self, payload):
            ask = partial(super().__call__, {"inputs": [QUESTION], "details": True})
            with ThreadPoolExecutor(1) as pool:
                return (pool.submit(ask).result() if in_a_thread else ask())[0]["details"]["cached_tokens"]

    with served(Own) as (_, live, _):
        for names in (lambda name: {"user": name}, lambda name: {"parameters": {"cache_salt": name * 2}}):
            _, own, other = (live.post("/", inputs="Hi", **names(name)).json() for name in "aab")
            assert (own > WHOLE) != in_a_thread and other <= OPENING
