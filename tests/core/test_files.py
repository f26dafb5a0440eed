import math

import pytest

from handrail.core.files import parse_json

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('// mine\n{"a": [1, /* two */ 2,], "b": "//,]",}', {"a": [1, 2], "b": "//,]"}),
        ("[Infinity, -Infinity, 1e400]", [math.inf, -math.inf, math.inf]),
        (str(10**30 + 1), 10**30 + 1),
        ('"\\ud800"', "\ud800"),
        ('"a\n\tb"', "a\n\tb"),
        ("{}\n\x1a\0\0", {}),
    ],
    ids=["comments", "infinities", "big", "surrogate", "line break", "padding"],
)
def test_json_is_read_as_people_and_tools_write_it(text, value):
    assert parse_json(text) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{\n"a": 1\n"b": 2}', "line 3"), ('// mine\n{\n"a": 1\n"b": 2}', '"b": 2'), ("[" * 100_000, "recursion")],
    ids=["plain", "commented", "deep"],
)
def test_bad_json_is_a_value_error_that_says_where(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_json(text)
