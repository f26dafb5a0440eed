import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import InputError
from handrail.core.json_values import MAX_DEPTH
from handrail.protocols.base import encode_json
from handrail.server.body import parse_json

pytestmark = pytest.mark.once


@given(st.text('[]{}"\\a', max_size=12), st.integers(MAX_DEPTH - 2, MAX_DEPTH + 2))
def test_depth_is_measured_outside_strings_alone(text, depth):
    value = text
    for _ in range(depth):
        value = {text: value}
    if depth <= MAX_DEPTH:
        assert parse_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(InputError, match="nested"):
            parse_json(json.dumps(value).encode())


@given(st.binary(max_size=20) | st.text('[]{}":,\\a1', max_size=12).map(str.encode))
def test_any_body_is_an_object_or_an_input_error(body):
    try:
        assert isinstance(parse_json(body), dict)
    except InputError as error:
        assert error.field == "body"


def test_a_prompt_of_token_ids_may_be_longer_than_other_lists():
    body = {"prompt": [[1] * 131_072], "stop": ["," * 400_000]}
    assert parse_json(json.dumps(body).encode()) == body


def test_what_is_sent_is_ascii_and_strict_json():
    assert encode_json(["\u2028", float("-inf")]) == b'["\\u2028",null]'


def test_a_form_with_a_file_is_told_what_to_send():
    form = httpx.Request("POST", "/", files={"image": b"\xff\xd8\xff"}).read()
    with pytest.raises(InputError, match=r"multipart form.*base64"):
        parse_json(form)
