"""Grammars, tools and reasoning, from a request to its outputs."""

import json
from dataclasses import replace

import jsonschema
import pytest

from handrail.core.errors import InputError
from handrail.core.output import join_outputs
from handrail.core.prompt import Chat, Message, Tool, ToolUse
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.outputs.formats import answer_in
from handrail.outputs.regions import COMMON_MARKS
from tests.support import templates
from tests.support.scripted import scripted
from tests.support.tokenizers import CONTROLS, build, ids_of

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/c"}}, "required": ["city"]}
CITY["$defs"] = {"c": {"enum": ["Oslo", "Paris", "<tool_call>"]}}
SCHEMA = Grammar("json_schema", CITY)
TOOLS = (Tool("weather", "Looks it up.", CITY), Tool("time"))
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'


@pytest.fixture(params=["bytes", "metaspace"])
def serve(request):
    """Markup is plain text on one kind of tokenizer, and special tokens on the other."""
    services = []

    def start(template=templates.PLAIN):
        marks = () if request.param == "bytes" else sorted(COMMON_MARKS)
        tokenizer = build(request.param, template, special=(*CONTROLS, *marks))
        service, runner = scripted(tokenizer)
        services.append(service)

        def ask(script="", grammar=None, use=None, split=True, arguments=None, begun=None, **parameters):
            runner.script = script
            prefill = [Message(role="assistant", content=begun)] if begun else []
            chat = Chat((Message(role="user", content="Hi"), *prefill), use, arguments or {})
            params = SamplingParams(**{"max_new_tokens": 400, "seed": 0} | parameters)
            request = Request(chat, params, grammar, split_reasoning=split)
            [whole] = service.generate([request])
            [ask.prepared] = service.prepare([replace(request, stream=True)])
            deltas = list(service.outputs([ask.prepared]))
            ask.parts = [part for delta in deltas for part in delta.tool_calls]
            assert "".join(delta.text for delta in deltas) == whole.text
            assert "".join(delta.reasoning for delta in deltas) == whole.reasoning
            whole = join_outputs(deltas)
            assert [part.id for part in ask.parts if part.id or part.name] == [call.id for call in whole.tool_calls]
            return whole

        ask.runner, ask.tokenizer, ask.config = runner, tokenizer, service.prompter.parser_config
        return ask

    yield start
    for service in services:
        service.close()


def calls_of(completion):
    return [(call.name, call.arguments) for call in completion.tool_calls]


def test_a_model_that_prefers_newlines_still_finishes_its_json(serve):
    ask = serve()
    ask.runner.favourites = list(ids_of(ask.tokenizer, "\n \t"))
    reply = ask(grammar=SCHEMA, stop=["city", "\n"])
    jsonschema.validate(json.loads(reply.text), CITY)
    assert reply.finish_reason == "eos_token"


def test_a_grammar_leaves_alone_a_reply_that_follows_it(serve):
    ask = serve()
    assert ask(" " + OSLO, SCHEMA).text == OSLO
    assert ask(" no", Grammar("choice", ("yes", "no"))).text == "no"
    assert ask(" a \n", Grammar("regex", r" a\s+")).text == " a \n"
    assert ask('{"city":"<tool_call>"}', SCHEMA).text == '{"city":"<tool_call>"}'


def test_each_candidate_has_its_own_place_in_the_grammar(serve):
    best = serve()(grammar=SCHEMA, split=False, best_of=3, temperature=1, seed=0)
    for reply in (best, *best.runners_up):
        jsonschema.validate(json.loads(reply.text), CITY)


@pytest.mark.parametrize("name", ["PLAIN", "TAGGED_CALLS", "LISTED_CALLS", "BARE_CALLS"])
def test_a_required_call_is_made_whatever_the_model_would_rather_say(serve, name):
    ask = serve(getattr(templates, name))
    for seed in range(3):
        reply = ask("Hello", use=ToolUse(TOOLS, "required"), split=False, temperature=1, seed=seed)
        assert reply.tool_calls and (reply.text, reply.finish_reason) == ("", "eos_token")
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), CITY if call.name == "weather" else {"const": {}})
    assert calls_of(ask("Hello", use=ToolUse(TOOLS, "required", "time"), split=False)) == [("time", "{}")]
    assert "".join(part.arguments for part in ask.parts) == "{}"


def test_required_calls_stream_and_may_be_several(serve):
    ask, twice = serve(templates.TAGGED_CALLS), f"{CALL}\n{CALL}"
    assert calls_of(ask(twice, use=ToolUse(TOOLS, "required"))) == [("weather", OSLO)] * 2
    assert len(ask.parts) > 4
    assert calls_of(ask(twice, use=ToolUse(TOOLS, "required", parallel=False))) == [("weather", OSLO)]
    untrained = serve(templates.PLAIN)
    assert calls_of(untrained(twice, use=ToolUse(TOOLS, "required"))) == [("weather", OSLO)]


def test_a_free_model_may_call_or_answer(serve):
    ask, twice = serve(), f"I will look.\n{CALL}\n{CALL}"
    reply = ask(twice, use=ToolUse(TOOLS), stop=["Oslo"])
    assert (reply.text, calls_of(reply)) == ("I will look.", [("weather", OSLO)] * 2)
    assert len(ask(twice, use=ToolUse(TOOLS, parallel=False)).tool_calls) == 1
    assert ask("It rains.", use=ToolUse(TOOLS)).text == "It rains."
    assert not ask(twice, use=ToolUse(TOOLS, "none")).tool_calls


def test_with_a_schema_and_tools_the_reply_is_one_or_the_other(serve):
    ask = serve()
    assert calls_of(ask(CALL, SCHEMA, ToolUse(TOOLS))) == [("weather", OSLO)]
    for answer in (OSLO, '{"city":"<tool_call>"}'):
        assert ask(answer, SCHEMA, ToolUse(TOOLS)).text == answer
    assert ask("<", Grammar("choice", ("<", ">")), ToolUse(TOOLS)).text == "<"


@pytest.mark.parametrize(("name", "start"), [("THINKING", "<think>\n"), ("OPENS_THINKING", "")])
def test_reasoning_comes_before_any_form_of_answer(serve, name, start):
    ask, thought = serve(getattr(templates, name)), f"{start}Hm {{.\n</think>\n\n"
    free, formed = ask(thought + "Yes"), ask(thought + OSLO, SCHEMA)
    called = ask(thought + CALL, use=ToolUse(TOOLS, "required"))
    assert free.reasoning == formed.reasoning == called.reasoning == "Hm {."
    assert (free.text, formed.text, calls_of(called)) == ("Yes", OSLO, [("weather", OSLO)])
    assert ask(thought + "12", Grammar("regex", r"\d+")).text == "12"
    jsonschema.validate(json.loads(ask(thought + OSLO, SCHEMA, split=False).text), CITY)


def test_a_reply_that_ends_in_the_thought_that_the_template_opened_is_the_answer(serve):
    ask = serve(templates.OPENS_THINKING)
    for script, most, answer in [
        ("It rains.", 99, "It rains."),
        ("It rains.", 2, ""),
        ("<think>It rains.", 99, ""),
        ("Hm.</think>It rains.", 99, "It rains."),
    ]:
        chat, plain = (ask(script, split=split, max_new_tokens=most) for split in (True, False))
        asked = ask.prepared.request, ask.prepared.prompt_text, ask.config.regions
        assert chat.text == answer_in(plain.text, *asked, plain.finish_reason == "length") == answer
        assert chat.reasoning
    assert ask("It rains. END So", stop=["END"]).text == "It rains."
    for script in (OSLO, '\n{"a": "</think>"}'):
        formed = ask(script, Grammar("json_object"))
        assert (formed.reasoning, formed.text) == ("", script.strip())
    for choice in ("auto", "required"):
        reply = ask(CALL, use=ToolUse(TOOLS, choice))
        assert (reply.text, calls_of(reply)) == ("", [("weather", OSLO)])


def test_a_grammar_goes_on_from_a_final_assistant_turn(serve):
    ask = serve(templates.THINKING)
    for begun in ("{", '{"city": "Os', OSLO, "Here [1]: {", "<think>{ hm</think>\n\n{", "As JSON:", "Not {}, but"):
        started = begun[begun.rfind("{") :] if begun.endswith("{") or begun.startswith("{") else ""
        assert started + ask(OSLO.removeprefix(started), SCHEMA, begun=begun).text == OSLO
    jsonschema.validate(json.loads("{" + ask(OSLO, SCHEMA, begun="{").text), CITY)  # the model wants a second bracket
    assert ask("", Grammar("choice", ("Oslo", "Paris")), begun="Pa").text == "ris"
    assert ask("34567", Grammar("regex", r"\d{4}"), begun="12").text == "34"
    assert serve(templates.TRIMMING)(' "Oslo"}', SCHEMA, begun='{"city": ').text == '"Oslo"}'
    with pytest.raises(InputError, match="grammar: allows no answer that starts with .*town"):
        ask(grammar=SCHEMA, begun='{"town": "}')


def test_a_grammar_leaves_no_room_for_reasoning_that_is_switched_off(serve):
    reply = serve(templates.THINKING)("<think>Hm</think>" + OSLO, SCHEMA, arguments={"think": False})
    assert reply.reasoning == "" and "city" in json.loads(reply.text)


def test_what_cannot_be_combined_is_refused_and_the_service_goes_on(serve):
    ask = serve()
    with pytest.raises(InputError, match="ignore_eos"):
        ask(grammar=SCHEMA, ignore_eos=True)
    with pytest.raises(InputError, match="grammar: .*required tool call"):
        ask(grammar=SCHEMA, use=ToolUse(TOOLS, "required"))
    with pytest.raises(InputError, match="tools: .*strng"):
        ask(use=ToolUse((Tool("f", None, {"properties": {"a": {"type": "strng"}}}),), "required"))
    assert ask("Fine").text == "Fine"


def test_the_handler_takes_a_grammar(smol):
    payload = {"inputs": "The capital of France, as JSON?", "parameters": {"grammar": {"type": "json", "value": CITY}}}
    payload["parameters"]["do_sample"] = False
    [reply] = smol(payload)
    assert (json.loads(reply["generated_text"]), reply["finish_reason"]) == ({"city": "Paris"}, "eos_token")
    assert "".join(smol.stream(payload)) == reply["generated_text"]
