import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from openai import pydantic_function_tool

from handrail.core.errors import EngineError, InputError
from handrail.core.request import Grammar
from handrail.outputs.grammar import GrammarCompiler

pytestmark = pytest.mark.once

# Every byte, some longer tokens, one of padding, and two end tokens of which one looks like text.
SPELLINGS = [*(bytes([byte]) for byte in range(256)), b"temp", b"temperature", b'":', b"\n\n", b"", b"", b"end"]
ENDS = {len(SPELLINGS) - 2, len(SPELLINGS) - 1}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def optional(count, prefix="p"):
    return record([], **{f"{prefix}{at}": {"type": "integer"} for at in range(count)})


def keyed(**names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    size: Literal[1] = 1


class Lion(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    size: Literal[2] = 2


class Box(pydantic.BaseModel):
    kind: Literal["box", "crate"] = "box"
    holds: "Thing | None" = None


Thing = Annotated[
    Annotated[Cat | Lion, pydantic.Field(discriminator="size")] | Box, pydantic.Field(discriminator="kind")
]
Box.model_rebuild()
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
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
    return GrammarCompiler(SPELLINGS.__getitem__, len(SPELLINGS), ENDS)


def walk(constraint, seed, liked=b'"}],'):
    """Return a random reply that the constraint allows, favouring the tokens that start with a byte in `liked`."""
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


@pytest.mark.parametrize("strict", [False, True], ids=["pydantic", "openai"])
@pytest.mark.parametrize(
    "kind",
    [Path, bytes, pydantic.SecretStr, dict[Colour, bool], dict[Literal["x", "y"], bool], tuple[bool, Colour], Thing],
)
def test_a_reply_to_a_pydantic_model_parses_as_it(compiler, kind, strict):
    model = pydantic.create_model("Reply", value=(kind, ...))
    schema = pydantic_function_tool(model)["function"]["parameters"] if strict else model.model_json_schema()
    sent = json.dumps(schema)
    for seed in range(6):
        reply = walk(compiler.compile(Grammar("json_schema", schema)), seed)
        model.model_validate_json(reply)
        jsonschema.validate(json.loads(reply), schema)
    assert json.dumps(schema) == sent


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (keyed(type="string"), [{}, {"a": 1, "": 2}], [{"a": "1"}]),
        (keyed(type="string", enum=["a", "b"]), [{"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "1"}]),
        (keyed(enum=["a", "b"]) | {"required": ["a", "b"]}, [{"a": 1, "b": 2}], [{"a": 1}, {"a": 1, "b": 2, "c": 3}]),
        (keyed(pattern="^[a-z]+$"), [{"ab": 1, "c": 2}], [{"A": 1}, {"a": "1"}]),
        (keyed(minLength=1, maxLength=2), [{"é\n": 1}], [{"": 1}, {"abc": 1}]),
        (keyed(minLength=2) | {"properties": {"a": {}, "bb": {}}}, [{"bb": None, "cc": 1}], [{"a": 1}]),
        (record(a=keyed(const="k"), b={"$ref": "#/properties/a/additionalProperties"}), [{"a": {}, "b": 1}], []),
        ({"type": "string", "format": "starts_with", "pattern": "^a.*"}, ["ab"], ["b"]),
        (record(format={"type": "string", "format": "path"}), [{"format": "?"}], [{}, {"format": 1}]),
        ({"type": "string", "format": "date"}, ["2024-01-31"], ["soon"]),
        ({"type": "string", "pattern": ZOD_EMAIL}, ["a.b'c@d.org"], [".a@d.org", "a..b@d.org", "a.@d.org"]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        (record([], a={"$ref": "#", "deprecated": True}), [{"a": {}}], [{"a": 1}]),
        (DECIMAL, [1.5], ["+"]),
        ({"$schema": DRAFT_7} | record(a={"$id": "#/properties/a", "type": "null"}), [{"a": None}], [{"a": 1}]),
        ({"$schema": DRAFT_7, "type": "array", "items": [{}], "additionalItems": False}, [[1]], [[1, 2]]),
        ({"oneOf": [record([], ok={"const": True}), record([], ok={"const": False})]}, [{"ok": False}], [{}]),
        (optional(520), [{"p0": 1, "p1": 2, "p519": 3}], [{"p520": 1}]),
        (record(a=optional(1000) | {"additionalProperties": True}), [{"a": {"p0": 1, "p1": 2, "x": 3}}], []),
    ],
)
def test_an_everyday_schema_is_taken_and_enforced(compiler, schema, good, bad):
    def fits(value):
        constraint = compiler.compile(Grammar("json_schema", schema))
        return follow(constraint, json.dumps(value, ensure_ascii=False)) and constraint.allowed()[min(ENDS)]

    assert [value for value in good + bad if fits(value)] == good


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
        ({"type": "object", "propertyNames": {"format": "uuid"}}, "propertyNames"),
        ({"type": "object", "propertyNames": {"enum": ["a", "bb"], "minLength": 2}}, "propertyNames"),
        ({"$schema": DRAFT_7, "type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"oneOf": [record([], kind={"enum": ["a", "b"]}), record([], kind={"const": "b"})]}, "oneOf.*anyOf"),
        (optional(1001), "1,001 optional properties.*limit of 1,000"),
        (record(a={"anyOf": [optional(600, "a"), optional(600, "b")]}), "1,200 optional properties"),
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
    monkeypatch.setattr("handrail.outputs.grammar.MAX_COMPILE_SECONDS", 0.1)
    with pytest.raises(InputError, match="takes over"):
        compiler.compile(Grammar("regex", "a?" * 100_000))


def test_the_vocabulary_is_read_once_and_only_when_needed():
    asked = []
    compiler = GrammarCompiler(lambda token: asked.append(token) or SPELLINGS[token], len(SPELLINGS), ENDS)
    assert not asked
    for count in range(20):
        compiler.compile(Grammar("regex", f"a{{{count + 1}}}"))
    assert len(asked) == len(SPELLINGS) - len(ENDS)
