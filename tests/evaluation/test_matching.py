import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.evaluation.matching import Rule

pytestmark = pytest.mark.once

ALL, LENIENT = "exact loose contains number", "loose contains number"
TEXT = st.lists(st.sampled_from('aAß1-.,"`{}[]\\ \r\né\u0301北'), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("reply", "expected", "rules"),
    [
        (" caf\u00e9\n", "cafe\u0301", ALL),
        ("3", "3.0", ALL),
        ("true", "TRUE", ALL),
        ("7", "007", "number"),
        ("-5", "5", "contains"),
        ('"Positive".', "positive", LENIENT),
        ("It is New  York!", "new york", "contains"),
        ("nonsense", "no", ""),
        ("答案是北京。", "北京", "contains"),
        ("3.5", "3", ""),
        ("?", "!", ""),
        ("", "yes", ""),
        ("yes", "", ""),
        ("So 3 cost $1,200.50.", "400.1666 * 3\n#### 1200.5", "number"),
        ("10-4", "-4", ""),
        ('```json\n{"b": [1.0], "a": "x"}\n```', '{"a": "x", "b": [1]}', ALL),
        ('{"a": "X", "b": "1"}', '{"a": "x", "b": 1, "c": null}', LENIENT),
        ('Here: {"a": 1} Done.', '{"a": 1}', "contains"),
        ('{"a": 1}', '{"a": true}', ""),
        ('{"a": 1, "b": 2}', '{"a": 1}', ""),
        ('{"a": NaN}', '{"a": null}', ""),
        ("[2, 1]", "[1, 2]", ""),
        pytest.param("[" * 5000, "[]", "", id="deep"),
    ],
)
def test_which_rules_take_a_reply(reply, expected, rules):
    assert [rule for rule in Rule if rule.matches(reply, expected)] == rules.split()


@given(VALUES, TEXT)
def test_a_value_matches_itself_however_it_is_written_and_exact_is_the_strictest(value, other):
    written, again = json.dumps([value]), json.dumps([value], indent=1, sort_keys=True, ensure_ascii=False)
    for rule in Rule:
        assert rule.matches(again, written) and rule.matches(f" {other}\n", other)
        assert rule.matches(other, written) >= Rule.EXACT.matches(other, written)


def test_fields_go_by_their_paths():
    wanted = {"a": 1, "b": {"c": [1], "d": None}}
    assert dict(Rule.EXACT.fields({"a": 1, "b": {"c": [2]}}, wanted)) == {"a": True, "b.c": False, "b.d": False}
    assert dict(Rule.LOOSE.fields({"b": {"c": [1]}}, wanted)) == {"a": False, "b.c": True, "b.d": True}
    assert not any(dict(Rule.LOOSE.fields(None, wanted)).values())
