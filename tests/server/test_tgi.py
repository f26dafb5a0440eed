import json
from contextlib import closing

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from tests.support.models import small_tokenizer
from tests.support.server import CONTEXT, parrot_service, say, serving


def generate(live, inputs, **parameters):
    """Return the reply, after checking that the stream agrees with it."""
    whole = live.post("/generate", inputs=inputs, parameters=parameters | {"details": True}).json()
    *others, last = events = live.events("/generate_stream", inputs=inputs, parameters=parameters | {"details": True})
    echo = inputs if parameters.get("return_full_text") else ""
    assert echo + "".join(event["token"]["text"] for event in events) == last["generated_text"]
    assert last["generated_text"] == whole["generated_text"]
    assert [event["token"]["id"] for event in events] == [token["id"] for token in whole["details"]["tokens"]]
    assert last["details"]["finish_reason"] == whole["details"]["finish_reason"]
    assert all(event["generated_text"] is event["details"] is None for event in others)
    return whole


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({}, " a 🦜 ENDING ", "eos_token"),
        ({"max_new_tokens": 1}, " a", "length"),
        ({"stop": ["END"]}, " a 🦜 END", "stop_sequence"),
        ({"stop": "ING x", "temperature": 0, "top_p": 1, "watermark": False}, " a 🦜 ENDING ", "eos_token"),
        ({"return_full_text": True, "max_new_tokens": 1}, "say: a 🦜 ENDING  a", "length"),
    ],
)
def test_generate_continues_raw_text_and_keeps_the_stop_string(live, parameters, text, reason):
    reply = generate(live, "say: a 🦜 ENDING ", **parameters)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"do_sample": True}, True),
        ({"do_sample": False, "temperature": 0.7}, True),
        ({"do_sample": False, "top_k": 5}, True),
        ({"temperature": 1, "top_p": 1}, False),
        ({"do_sample": True, "temperature": 0}, False),
    ],
)
def test_sampling_is_turned_on_by_tgis_rule(live, parameters, samples):
    assert (generate(live, "say:a", seed=7, **parameters)["details"]["seed"] == 7) is samples


def test_details_and_timing_headers_come_on_request(live):
    assert live.post("/generate", inputs="say:a").json() == {"generated_text": "a"}
    parameters = {"decoder_input_details": True, "top_n_tokens": 2, "best_of": 2, "do_sample": True}
    reply = live.post("/generate", inputs="say:a", parameters=parameters)
    details = reply.json()["details"]
    assert "".join(token["text"] for token in details["prefill"]) == "say:a"
    assert (len(details["top_tokens"][0]), len(details["best_of_sequences"])) == (2, 1)
    assert (reply.headers["x-prompt-tokens"], reply.headers["x-generated-tokens"]) == ("3", "2")
    assert int(reply.headers["x-total-time"]) >= int(reply.headers["x-inference-time"])


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/generate", {"inputs": ""}, "inputs: is missing"),
        ("/generate", {"inputs": ["a"]}, "inputs: should be a string"),
        ("/generate", {"inputs": "a", "max_new_tokens": 2}, "inside parameters"),
        ("/generate", {"inputs": "a", "stream": True}, "/generate_stream"),
        ("/generate", {"inputs": "a", "parameters": {"watermark": True}}, "watermark"),
        ("/generate_stream", {"inputs": "a", "parameters": {"best_of": 2}}, "best_of"),
        ("/generate_stream", {"inputs": "a", "parameters": {"decoder_input_details": True}}, "decoder_input_details"),
        ("/", {"inputs": ["a", "b"], "stream": True}, "a stream takes one"),
        ("/", {"inputs": ["a"] * 257}, "max_inputs"),
    ],
)
def test_bad_input_is_422(live, path, body, words):
    reply = live.post(path, **body)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert words in reply.json()["error"]


@pytest.mark.parametrize("path", ["/", "/predict"])
def test_the_root_is_the_handler(live, path):
    replies = live.post(path, inputs=["say: a END b", say("c")], parameters={"stop": ["END"]}).json()
    assert [(reply["generated_text"], reply["finish_reason"]) for reply in replies] == [
        ("a", "stop_sequence"),
        ("c", "eos_token"),
    ]
    assert live.post(f"{path}?max_new_tokens=1&temperature=0.5", inputs="say:a b").json()[0]["generated_text"] == "a"


@pytest.fixture(scope="module")
def compat(checkpoint):
    with closing(parrot_service(checkpoint, tgi_compat=True)[0]) as service, serving(service) as live:
        yield live


def test_tgi_compat_makes_the_root_tgis(compat):
    assert compat.post("/", inputs="say: a", parameters={"new": 1}).json() == [{"generated_text": "say: a a"}]
    events = compat.events("/", inputs="say: a", parameters={"return_full_text": False}, stream=True)
    assert events[-1]["generated_text"] == " a"


@pytest.mark.parametrize("path", ["/", "/generate", "/generate_stream"])
def test_tgi_compat_refuses_more_tokens_than_the_context_has_room_for(service, live, compat, path):
    room = service.info.context_length - len(live.post("/tokenize", inputs="say:a").json())
    assert live.post(path, inputs="say:a", parameters={"max_new_tokens": room + 1}).status_code == 200
    replies = [compat.post(path, inputs="say:a", parameters={"max_new_tokens": n}) for n in (None, room, room + 1)]
    assert [reply.status_code for reply in replies] == [200, 200, 422]
    assert replies[2].json()["error"].startswith("max_new_tokens: ")


def test_the_hub_client_generates_and_streams(live):
    client, words = InferenceClient(live.url, token="none"), "a\u2028b\x85 🦜 EN"
    assert client.text_generation(f"say:{words}") == words
    assert "".join(client.text_generation(f"say:{words}", stream=True, stop=["END"])) == words
    assert client.text_generation("say:a", details=True).details.finish_reason == "eos_token"
    *_, last = events = list(client.text_generation("say:a EN", stream=True, details=True, stop=["END"]))
    assert "".join(event.token.text for event in events if not event.token.special) == last.generated_text == "a EN"
    assert client.text_generation("say:no", grammar={"type": "regex", "value": "yes"}) == "yes"


def test_the_hub_client_chats_with_a_schema(live):
    client = InferenceClient(base_url=live.url, api_key="none")
    assert client.chat_completion(say("a b")).choices[0].message.content == "a b"
    chunks = client.chat_completion(say("a\u2028b"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a\u2028b"
    schema = {"type": "object", "properties": {"k": {"const": 1}}, "required": ["k"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    reply = client.chat_completion(say("no"), response_format=form, temperature=0)
    assert json.loads(reply.choices[0].message.content) == {"k": 1}


def test_the_hub_client_raises_its_own_errors(live):
    client = InferenceClient(live.url, token="none")
    with pytest.raises(ValidationError, match="top_p"):
        client.text_generation("a", top_p=9)
    with pytest.raises(GenerationError, match="choked"):
        client.text_generation("say:a boom")
    with pytest.raises(GenerationError, match="choked"):
        list(client.text_generation("say:a boom", stream=True))


def test_tokenize_gives_byte_offsets_even_beyond_the_context(live):
    text = "Héllo 🦜<|im_end|>"
    spans = live.post("/tokenize", inputs=text).json()
    assert [span["id"] for span in spans] == small_tokenizer().encode(text)
    assert b"".join(text.encode()[span["start"] : span["stop"]] for span in spans).decode() == text
    assert len(live.post("/tokenize", inputs=" a" * (CONTEXT + 1)).json()) == CONTEXT + 1
    assert len(live.post("/tokenize", inputs=" a" * 9, parameters={"truncate": 4}).json()) == 4


def test_chat_tokenize_shows_the_prompt_that_a_chat_gets(live):
    reply = live.post("/chat_tokenize", messages=say("a")).json()
    wanted = small_tokenizer().apply_chat_template(say("a"), add_generation_prompt=True, tokenize=False)
    usage = live.post("/v1/chat/completions", messages=say("a")).json()["usage"]
    assert (reply["templated_text"], len(reply["tokenize_response"])) == (wanted, usage["prompt_tokens"])


def test_info_has_the_limits_and_the_plan(live):
    info = live.http.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (CONTEXT - 1, CONTEXT)
    assert (info["model_id"], info["plan"]) == ("parrot", {"runner": "parrot"})
