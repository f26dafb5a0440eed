"""Thoughts and calls in the text of a model that is free to write anything."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.output import ToolCall
from handrail.core.output_format import OutputFormat
from handrail.core.prompt import Tool, ToolUse
from handrail.outputs.regions import COMMON_CALLS, FORMATS, from_response_template
from handrail.outputs.response_parser import ResponseParser, Thought

pytestmark = pytest.mark.once

USE = ToolUse((Tool("f"), Tool("g")))
ARGUMENTS = {"a": 'x}"\\ </tool_call> é', "b": {"c": [1]}}
F, G = json.dumps({"name": "f", "arguments": ARGUMENTS}), '{"name": "g"}'
BOTH = [("f", ARGUMENTS), ("g", {})]


def parse(chunks, regions, use=USE, cut_off=False):
    parser = ResponseParser(OutputFormat(regions=regions, tool_use=use))
    parts = [*(part for chunk in chunks for part in parser.push(chunk)), *parser.finish(cut_off)]
    calls = [part for part in parts if isinstance(part, ToolCall)]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return (
        "".join(part.text for part in parts if isinstance(part, Thought)),
        "".join(part for part in parts if isinstance(part, str)),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def read(chunks, sign=None, **options):
    return parse(chunks, (*FORMATS.get(sign, ()), *COMMON_CALLS), **options)[1:]


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", "", BOTH),
        (f"One.<tool_call>{F}</tool_call> Two.<tool_call>{G}</tool_call> <b>", "One. Two. <b>", BOTH),
        (f"<tool_call>{F}", "", BOTH[:1]),
        (f"<tool_call>{F}\n</tool_", "", BOTH[:1]),
        (f"<tool_call>[{F}]", "", BOTH[:1]),
        (f"<tool_call>[{F}", "", BOTH[:1]),
        (f"So.<tool_call>\n[\n  {F},\n  {G}\n]\n</tool_call> Done.", "So. Done.", BOTH),
        (f" [{F}, {G}]", "", BOTH),
        (f"[TOOL_CALLS] [{F}, {G}] Done.", " Done.", BOTH),
        (f"[TOOL_CALLS][{F}]", "", BOTH[:1]),
        (F.replace("arguments", "parameters"), "", BOTH[:1]),
        (f"<|python_tag|>{F}; {G}", "", BOTH),
        (
            "[f(a='it\\'s\\n', b={'c': [True, None, -1.5]}), g()]",
            "",
            [("f", {"a": "it's\n", "b": {"c": [True, None, -1.5]}}), BOTH[1]],
        ),
        (' {"arguments": "{\\"a\\": 1}", "name": "f"}', "", [("f", {"a": 1})]),
        (f"<tool_call>{G}</tool_call><tool_call>{{bad}}</tool_call>", "<tool_call>{bad}</tool_call>", BOTH[1:]),
    ],
)
def test_calls_are_found_however_the_text_is_split(reply, text, calls):
    assert read([reply]) == read(reply) == (text, calls)


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "age": 36}',
        f"Like this: {F}",
        '<tool_call>{"name": "unknown"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "cut',
        "<tool_call> is a tag",
        '<tool_call>[{"name": "unknown"}]',
        '[{"name": "Ada"}, {"name": "f"}]',
        "[TOOL_CALLS] []",
        "<tool_",
        "[f(a=1)] is a call",
        "[f(a=b)]",
        "[f(a=1), unknown()]",
    ],
)
def test_what_is_no_call_comes_back_unchanged(reply):
    assert read([reply]) == read(reply) == (reply, [])


XML = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
ONE = [("f", {"a": "x"})]
CALLS = [
    ("<parameter=", XML.format("x")),
    ("<parameter=", "<function=f><parameter=a>x</parameter></function>"),
    ("<arg_key>", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>"),
    ("<arg_key>", "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>"),
    ("<tool_call|>", '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>'),
    ("<|channel|>", ' to=functions.f<|channel|>commentary json<|message|>{"a": "x"}'),
    ("<|channel|>", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"x"}'),
    ("[ARGS]", '[TOOL_CALLS]f[ARGS]{"a": "x"}'),
    ("[ARGS]", '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "x"}'),
    ("<|tool_call_start|>", "<|tool_call_start|>[f(a='x')]<|tool_call_end|>"),
    ("<|python_start|>", '<|python_start|>[f(a="x")]<|python_end|>'),
    ("<|python_start|>", '<|python_end|>{"name": "f", "parameters": {"a": "x"}}'),
    ("<｜tool▁sep｜>", '<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": "x"}\n```<｜tool▁call▁end｜>'),
    ("<｜tool▁sep｜>", '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": "x"}<｜tool▁call▁end｜>'),
    ("<|START_ACTION|>", '<|START_ACTION|>[{"tool_name": "f", "parameters": {"a": "x"}}]<|END_ACTION|>'),
    ("<|tool_call|>", '<|tool_call|>[{"arguments": {"a": "x"}, "name": "f"}]'),
    ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}]<|/tool_call|>'),
    ("</TOOLCALL>", '<TOOLCALL>[{"name": "f", "arguments": {"a": "x"}}]</TOOLCALL>'),
    ("</tool_calls>", '<tool_calls>[\n{"name": "f", "arguments": {"a": "x"}}\n]</tool_calls>'),
]


@pytest.mark.parametrize(("sign", "reply"), CALLS)
def test_a_call_is_read_whole_or_comes_back_as_it_was_written(sign, reply):
    assert read([reply], sign) == read(reply, sign) == ("", ONE)
    assert read([reply], sign, use=ToolUse((Tool("g"),)))[0].startswith(reply.removesuffix("<|python_end|>"))
    for end in range(len(reply)):
        text, calls = read([reply[:end]], sign, cut_off=True)
        # Marks that open no call are all that may go.
        assert (
            calls == ONE
            if calls
            else text == reply[:end] or reply[:end].removesuffix(text) in ("<|python_start|>", "<|python_end|>")
        )


@pytest.mark.parametrize(
    "reply",
    [
        "<tool_call>\n<function=f>\nI forgot the tags.\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>",
        XML.format("x\n</parameter>\n<parameter=a>\ny"),
    ],
)
def test_a_call_that_would_lose_text_is_no_call(reply):
    assert read([reply], "<parameter=") == (reply, [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "8001", "8001"),
        ({"type": "string"}, '  "a"\n', '  "a"\n'),
        ({"type": "string"}, "null", "null"),
        ({"type": "number"}, "3", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", "7"),
        ({"type": "array"}, "['a', 1]", ["a", 1]),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, "1e999", "1e999"),
        ("not a schema", "3", 3),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_gives(schema, written, value):
    use = ToolUse((Tool("f", None, {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}),))
    [(_, arguments)] = read([XML.format(written)], "<parameter=", use=use)[1]
    assert repr(arguments) == repr({"a": value})


def test_a_value_in_json_is_changed_only_if_its_type_is_not_allowed():
    kinds = {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"type": ["integer", "string"]}}
    call = json.dumps({"name": "f", "arguments": {"a": "3", "b": 8001, "c": "3", "d": "3"}})
    use = ToolUse((Tool("f", None, {"properties": kinds}),))
    assert read([call], use=use)[1] == [("f", {"a": 3, "b": "8001", "c": "3", "d": "3"})]


def test_channels_become_a_thought_text_and_a_call():
    reply = "<|end|><|start|>assistant".join(
        ["<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>I will look.", CALLS[5][1]]
    )
    assert parse(reply, FORMATS["<|channel|>"]) == ("Hm.", "I will look.", ONE)


def test_text_is_held_back_only_while_a_mark_may_be_coming():
    parser = ResponseParser(OutputFormat(regions=(*FORMATS["<parameter="], *COMMON_CALLS), tool_use=USE))
    assert ["".join(parser.push(text)) for text in ("So", " a <", "b", " <tool_call>", "!")] == [
        *("So", " a ", "<b", " ", "<tool_call>!")
    ]


_SIGNED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_TAGS = {"tag_pattern": r"<(?P<key>\w+) (?P<as>\w+)>(?P<value>.*?)</>"}
_BY = {"value_parser_by": {"group": "as", "parsers": {"json": {"name": "json"}}}}
OWN = [
    ({"content": "kv-lines", "content_args": {"value_parser": {"name": "int"}}}, "do f:\na: 1\nb: 2;"),
    ({"content": "xml-inline", "content_args": _TAGS | _BY}, "do f:<a raw>1</> <b json>[2]</>;"),
    ({"content": "xml-inline", "content_args": _TAGS | {"merge_duplicates": True}}, "do f:<a b>x</><a b>y</>;"),
    ({"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}}, "do f:{a: «}»};"),
    ({"content": "json", "open_pattern": "do ", "close_pattern": r" by (?P<name>\w);"}, 'do {"a": 1} by f;'),
    (
        {
            "content": "python-call-list",
            "open_pattern": "do ",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "do [f(a=1), g()];",
    ),
]


def own_template(calls):
    fields = {
        "thinking": {"open": ["<hm>", "<hmm>"], "close_pattern": r"</hm>\s*"},
        "tool_calls": {"open_pattern": r"do (?P<name>\w):", "close_pattern": ";", "transform": _SIGNED} | calls,
        "content": {"close_pattern": r"<end>|$"},
    }
    return {"start_anchor": "<bot>", "fields": fields}


@pytest.mark.skipif(not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"), reason="no oracle")
@pytest.mark.parametrize(("field", "calls"), OWN)
def test_a_models_own_template_is_read_as_transformers_reads_it(field, calls):
    from transformers.utils.chat_parsing import parse_response

    template, reply = own_template(field), f"<hmm> Well. </hm> Look.{calls}<end>"
    message = parse_response(reply, template, prefix="")
    made = message["tool_calls"] if isinstance(message["tool_calls"], list) else [message["tool_calls"]]
    expected = (message["thinking"], message["content"], [tuple(call["function"].values()) for call in made])
    assert parse([reply], from_response_template(template)) == expected
    assert parse(reply, from_response_template(template)) == expected


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("text", "shape"),
        ({"fields": {"thinking": 3}}, "shape"),
        ({"version": 2}, "version"),
        (own_template({"content": "yaml"}), "yaml"),
        (own_template({"content": "json", "open_pattern": "("}), "not valid"),
        (own_template({"content": "xml-inline", "content_args": {"tag_pattern": 3}}), "shape"),
        (own_template({"content": "json", "content_args": {"string_delims": ["'"]}}), "string_delims"),
    ],
)
def test_a_faulty_template_is_named(template, fault):
    with pytest.raises(ValueError, match=fault):
        from_response_template(template)


SAMPLES = [
    *(((*FORMATS[sign], *FORMATS["</think>"], *COMMON_CALLS), reply) for sign, reply in CALLS),
    *((from_response_template(own_template(field)), f"<hm>a</hm>{reply}") for field, reply in OWN),
]
SCRAPS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    G,
    F,
    *'[],;{}"\\ \n<',
]


@settings(max_examples=200)
@given(st.sampled_from(SAMPLES), st.data(), st.booleans())
def test_any_reply_reads_the_same_streamed_and_loses_no_text(sample, data, cut_off):
    regions, whole = sample
    places = st.integers(0, len(whole))
    slices = st.builds(lambda start, stop: whole[start:stop], st.just(0) | places, st.just(len(whole)) | places)
    chunks = data.draw(st.lists(slices | st.sampled_from(SCRAPS) | st.just("Ж"), max_size=8))
    reply = "".join(chunks)
    thought, text, calls = found = parse([reply], regions, cut_off=cut_off)
    assert parse(chunks, regions, cut_off=cut_off) == parse(reply, regions, cut_off=cut_off) == found
    assert f"{thought}{text}{calls}".count("Ж") == reply.count("Ж")
    if not calls and "<think>" not in reply and all(region.kind != "mark" for region in regions):
        assert text == reply
