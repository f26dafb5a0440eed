import json
import re

import jsonschema
import numpy as np
import pytest

from handrail.core.errors import EngineError, InputError
from handrail.core.query import Grammar
from handrail.runners.grammar import trial
from handrail.runners.grammar.compiler import Compiler

pytestmark = pytest.mark.once

# Every byte, some longer tokens, one of padding, and two end tokens of which one looks like text.
SPELLINGS = [*(bytes([byte]) for byte in range(256)), b"temp", b"temperature", b'":', b"\n\n", b"", b"", b"end"]
ENDS = {len(SPELLINGS) - 2, len(SPELLINGS) - 1}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


NODE = record(["n"], n={"type": "integer", "minimum": -3, "maximum": 40}, next={"$ref": "#/$defs/node"})
SCHEMAS = [
    record(name={"type": "string", "minLength": 2, "maxLength": 5}, ok={"type": ["boolean", "null"]}),
    record(kind={"enum": ["é", 'a"b', 3, {"x": None}]}, day={"type": "string", "format": "date"}),
    {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
    {"type": "array", "items": {"type": "string", "pattern": r"^[A-Z]\d{2}$"}, "minItems": 1, "maxItems": 3},
    {"allOf": [record(a={"type": "null"}), record(b={"type": "boolean"})]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n={"multipleOf": 7, "type": "integer"})]},
    record(["a", "unlisted"], a={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    {"type": "integer"},
]


@pytest.fixture(scope="module")
def compiler():
    return Compiler(SPELLINGS.__getitem__, len(SPELLINGS), ENDS)


def walk(constraint, seed, liked=b'"}],'):
    """A random reply that leans towards some bytes, and that ends as soon as it may."""
    random, text = np.random.default_rng(seed), b""
    weights = np.array([40.0 if spelling and spelling[0] in liked else 1.0 for spelling in SPELLINGS])
    for _ in range(3000):
        chances = weights * constraint.allowed()
        if (token := int(random.choice(len(chances), p=chances / chances.sum()))) in ENDS:
            return text.decode()
        constraint.advance(token)
        text += SPELLINGS[token]
    raise AssertionError(f"No end: {text[:200]}")


def follow(constraint, text):
    for byte in text.encode():
        if not constraint.allowed()[byte]:
            return False
        constraint.advance(byte)
    return True


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_finished_reply_validates(compiler, schema):
    for seed in range(12):
        jsonschema.validate(json.loads(walk(compiler.compile(Grammar("json_schema", schema)), seed)), schema)


@pytest.mark.parametrize("pattern", [r"^\d{3}-[a-c]+$", r"(yes|no)/\n?", r" é\.{2} ", r"a\\"])
def test_a_pattern_is_matched_in_full(compiler, pattern):
    assert all(re.fullmatch(pattern, walk(compiler.compile(Grammar("regex", pattern)), seed)) for seed in range(8))


def test_every_choice_can_be_made_and_nothing_else(compiler):
    choices = ("a", "ab", 'q"\\', "é\n\x7f", "a|b")
    assert {walk(compiler.compile(Grammar("choice", choices)), seed, b"") for seed in range(80)} == set(choices)


def test_whitespace_is_bounded_and_the_closing_brace_ends_the_reply(compiler):
    constraint = compiler.compile(
        Grammar("json_schema", record(a={"type": "null"}) | {"x-guidance": {"lenient": True}})
    )
    text = walk(constraint, 0, liked=b" \n\t")
    assert text[0] + text[-1] == "{}" and text.count("\n") <= 4 and len(text) < 100
    assert constraint.finished and set(np.flatnonzero(constraint.allowed())) == ENDS


def test_end_tokens_and_padding_are_no_text(compiler):
    constraint = compiler.compile(Grammar("json_object"))
    assert follow(constraint, '{"')
    assert len(constraint.allowed()) == len(SPELLINGS) and not constraint.allowed()[-3:].any()


@pytest.mark.parametrize(("extra", "allowed"), [({}, False), ({"additionalProperties": True}, True)])
def test_unlisted_properties_have_to_be_asked_for(compiler, extra, allowed):
    constraint = compiler.compile(Grammar("json_schema", record(a={"type": "null"}) | extra))
    assert follow(constraint, '{"a":null,"b":1}') == allowed


def test_a_tagged_union_is_closed_but_closing_never_hides_an_overlap(compiler):
    options = {"a": record(kind={"const": "a"}), "b": record(kind={"const": "b"})}
    tagged = Grammar("json_schema", {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": options})
    assert follow(compiler.compile(tagged), '{"kind":"b"}') and not follow(compiler.compile(tagged), '{"kind":"b",')
    overlapping = [record(a={"type": "null"}), record([], b={"type": "null"})]
    with pytest.raises(InputError, match="oneOf"):
        compiler.compile(Grammar("json_schema", {"oneOf": overlapping}))


def test_a_draft_spells_the_forced_text_and_changes_nothing(compiler):
    grammar = Grammar("regex", "temperature!(a|b)")
    drafting, other = compiler.compile(grammar), compiler.compile(grammar)
    assert [SPELLINGS[token] for token in drafting.forced()] == [b"temperature", b"!"]
    for byte in b"temperature!":  # the model may spell it otherwise
        assert drafting.forced() and (drafting.allowed() == other.allowed()).all()
        drafting.advance(byte)
        other.advance(byte)
    assert drafting.forced() == []
    assert len(compiler.compile(Grammar("regex", "a{100000000}")).forced()) == 8


def test_a_fork_goes_its_own_way_and_a_broken_constraint_never_looks_finished(compiler):
    first = compiler.compile(Grammar("choice", ("ab", "cd")))
    second = first.fork()
    assert follow(first, "ab") and follow(second, "c")
    with pytest.raises(EngineError):
        second.advance(ord("x"))
    assert first.finished and not second.finished and second.forced() == []
    with pytest.raises(EngineError):
        second.allowed()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, "empty"),
        ({"name": "string"}, "empty"),
        ({"type": "strng"}, "strng"),
        ({"type": "object", "properties": [], "required": 3}, "properties"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (record(a={"not": {"type": "null"}}), '"not"'),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf.*anyOf"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        (record(child={"$ref": "#"}), "requires itself"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "other.json"}, "other.json"),
        ("(", "unclosed"),
        ("(?=a)b", "look-around"),
        (r"[^\s\S]", "nothing satisfies"),
        ("a\\", "backslash"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(compiler, value, cause):
    with pytest.raises(InputError, match=f"^format: .*{cause}"):
        compiler.compile(Grammar("regex" if isinstance(value, str) else "json_schema", value, "format"))


def test_a_large_grammar_is_tried_where_its_crash_or_delay_does_no_harm(compiler, monkeypatch):
    def chain(length):
        links = {str(at): record(a={"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
        return Grammar("json_schema", {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})

    assert follow(compiler.compile(chain(100)), '{"a":{"a":')
    with pytest.raises(InputError, match="too deep"):
        compiler.compile(chain(2500))
    monkeypatch.setattr(trial, "SECONDS", 0.1)
    with pytest.raises(InputError, match="takes over"):
        compiler.compile(Grammar("regex", "a?" * 100_000))


def test_the_vocabulary_is_read_once_and_only_when_needed():
    asked = []
    compiler = Compiler(lambda token: asked.append(token) or SPELLINGS[token], len(SPELLINGS), ENDS)
    assert not asked
    for count in range(20):
        compiler.compile(Grammar("regex", f"a{{{count + 1}}}"))
    assert len(asked) == len(SPELLINGS) - len(ENDS)
