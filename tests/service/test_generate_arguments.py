"""The parameters that come from transformers' `generate`, with transformers as the oracle."""

import pytest
import torch
import transformers

from handrail import EndpointHandler, InputError
from tests.support.server import serving
from tests.support.uploads import small, upload

PROMPT = "Once upon a time"
SAMPLED = {"do_sample": True, "seed": 5, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def handler(folder):
    with EndpointHandler(folder, prompt_format="raw", strip_reply=False, max_inputs=6) as handler:
        yield handler


@pytest.fixture(scope="module")
def pipeline(folder):
    return transformers.pipeline("text-generation", str(folder), device="cpu")


def expected_ids(pipeline, **arguments):
    ids = pipeline.tokenizer.encode(PROMPT)
    return pipeline.model.generate(torch.tensor([ids]), do_sample=False, **arguments)[0, len(ids) :].tolist()


def served_ids(handler, **parameters):
    [reply] = handler({"inputs": PROMPT, "parameters": parameters | {"details": True}})
    return [token["id"] for token in reply["details"]["tokens"]]


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_length": len(PROMPT) + 1},
        {"max_length": len(PROMPT) + 9},
        {"max_length": len(PROMPT) + 9, "max_new_tokens": 2},
        {"max_length": 3, "max_new_tokens": 4},
        {"max_time": 0, "max_new_tokens": 9},
        {"max_time": 1e-9, "max_new_tokens": 9, "min_new_tokens": 5},
        {"max_time": 1e6, "max_new_tokens": 9},
    ],
    ids=str,
)
def test_a_reply_ends_where_transformers_ends_it(handler, pipeline, arguments):
    assert served_ids(handler, **arguments) == expected_ids(pipeline, **arguments)


def test_a_max_length_that_the_prompt_fills_is_refused_as_in_transformers(handler, pipeline):
    with pytest.raises(ValueError, match="max_length"):
        expected_ids(pipeline, max_length=len(PROMPT))
    with pytest.raises(InputError, match=r"^max_length: is 16 and counts the prompt, which has 16 tokens"):
        served_ids(handler, max_length=len(PROMPT))


def test_eos_token_id_replaces_the_end_tokens_and_an_ordinary_one_stays_in_the_text(handler, pipeline):
    usual = expected_ids(pipeline, max_new_tokens=30)
    letter = next(token for token in usual[2:] if pipeline.tokenizer.decode([token]).isascii())
    for arguments in ({"eos_token_id": letter}, {"eos_token_id": [letter, 2], "min_new_tokens": 12}):
        arguments |= {"max_new_tokens": 30}
        ids = expected_ids(pipeline, **arguments)
        assert served_ids(handler, **arguments) == ids
        text = pipeline.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text = text.removesuffix("\ufffd")  # half a character at the end of a reply that is cut off is dropped
        assert handler({"inputs": PROMPT, **arguments})[0]["generated_text"] == text
        assert "".join(handler.stream({"inputs": PROMPT, **arguments})) == text
    always_ends = {"logit_bias": {2: 100}, "max_new_tokens": 3}
    assert (served_ids(handler, **always_ends), served_ids(handler, **always_ends, eos_token_id=9)) == ([2], [2] * 3)


def test_num_return_sequences_has_the_pipelines_shape_and_a_seed_for_each_reply(handler, pipeline):
    def shape(replies):
        return [shape(each) for each in replies] if isinstance(replies, list) else "generated_text" in replies

    for inputs in (PROMPT, [PROMPT], [PROMPT, "Hi"]):
        expected = pipeline(inputs, do_sample=True, max_new_tokens=2, num_return_sequences=3)
        assert shape(handler({"inputs": inputs, "num_return_sequences": 3, **SAMPLED})) == shape(expected)
    alone = [handler({"inputs": PROMPT, **SAMPLED, "seed": 5 + number})[0] for number in range(3)]
    assert handler({"inputs": PROMPT, "num_return_sequences": 3, **SAMPLED}) == alone
    assert len({reply["generated_text"] for reply in alone}) == 3
    with pytest.raises(ValueError, match="num_return_sequences"):
        expected_ids(pipeline, num_return_sequences=2)
    with pytest.raises(InputError, match="^num_return_sequences: needs sampling"):
        handler({"inputs": PROMPT, "num_return_sequences": 2})


@pytest.mark.once
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"num_return_sequences": 10**9, "do_sample": True}, r"\(max_inputs\) is 6"),
        ({"num_return_sequences": 0}, "^num_return_sequences"),
        ({"max_time": -1}, "^max_time"),
        ({"max_length": 20, "min_new_tokens": 9}, "^min_new_tokens: is 9, but max_length leaves room for 4"),
        ({"eos_token_id": 10**6}, "^eos_token_id"),
        ({"eos_token_id": 9, "ignore_eos": True}, "^eos_token_id: cannot be combined with ignore_eos"),
        ({"eos_token_id": 9, "grammar": {"type": "json_object"}}, "^eos_token_id: cannot add an end token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(handler, parameters, cause):
    with pytest.raises(InputError, match=cause):
        handler({"inputs": PROMPT, "parameters": parameters})


@pytest.mark.once
def test_the_other_routes_take_them_or_say_where_to_go(handler):
    with serving(handler._service) as live:
        completion = live.sdk().completions.create(model="m", prompt=PROMPT, extra_body={"max_length": 19})
        assert completion.usage.total_tokens == 19
        events = live.events("/generate_stream", inputs=PROMPT, parameters={"max_time": 0, "details": True})
        assert [event["details"]["finish_reason"] for event in events] == ["length"]
        several = {"num_return_sequences": 2, **SAMPLED}
        [replies, _] = live.post("/invocations", instances=[PROMPT, "Hi"], parameters=several).json()["predictions"]
        assert replies == handler({"inputs": PROMPT, **several})
        refusals = [
            live.post("/", inputs=PROMPT, parameters=several, stream=True),
            live.post("/generate", inputs=PROMPT, parameters=several),
            live.post("/v1/completions", prompt=PROMPT, **several),
        ]
    assert all(reply.status_code in (400, 422) and "num_return_sequences" in reply.text for reply in refusals)


@pytest.mark.once
def test_they_are_no_way_around_fixed_and_clamp(folder):
    with EndpointHandler(folder, max_new_tokens=3, fixed=["max_new_tokens", "eos_token_id"]) as handler:
        for name, value in (("max_length", 99), ("eos_token_id", 9), ("ignore_eos", True)):
            with pytest.raises(InputError, match=f"^{name}: .* which is fixed"):
                handler({"inputs": PROMPT, name: value})
        assert handler({"inputs": PROMPT, "eos_token_id": 2}) == handler({"inputs": PROMPT})
    with EndpointHandler(folder, clamp={"max_new_tokens": [1, 3]}, fixed=["ignore_eos"]) as handler:
        assert handler({"inputs": PROMPT, "max_length": 400})[0]["generated_tokens"] == 3
        with pytest.raises(InputError, match="ignore_eos, which is fixed"):
            handler({"inputs": PROMPT, "eos_token_id": 9})
