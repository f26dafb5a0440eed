"""`map` and `imap` on Python's own objects."""

import gc
import io
import itertools
import json
import sys
import weakref
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from handrail import EndpointHandler, EngineError, InputError
from tests.support.batch import mixed_rows
from tests.support.templates import OPENS_THINKING, TAGGED_CALLS

USER = {"role": "user", "content": "Hello"}
DIAL = {"type": "function", "function": {"name": "dial", "parameters": {"properties": {"to": {"type": "string"}}}}}
CALL = '<tool_call>\n{"name": "dial", "arguments": {"to": "Ann"}}\n</tool_call>'


class Person(BaseModel):
    name: str


class Ticket(BaseModel):
    topic: Literal["billing", "other"]
    sender: Person

    @field_validator("sender")
    @classmethod
    def is_known(cls, sender):
        if sender.name == "Nobody":
            raise ValueError("is not a customer")
        return {"Ann": sender}[sender.name]


class Tags(BaseModel):
    tags: set[str]


def ticket(name):
    return json.dumps({"topic": "billing", "sender": {"name": name}})


def alone(handler, inputs, **parameters):
    return handler({"inputs": inputs, "parameters": parameters})[0]


def test_more_rows_than_the_queue_holds_get_their_own_replies_in_order(handler):
    prompts = [f"{number} is my question {'?' * (number % 7)}" for number in range(60)]
    results = handler.map(iter(prompts), repetition_penalty=3)
    assert [each.reply for each in results] == [alone(handler, each, repetition_penalty=3) for each in prompts]
    assert len({each.text for each in results}) > 1
    assert all(each.text == each.reply["generated_text"] and each.finish_reason == "length" for each in results)
    assert handler.map([]) == []


def test_a_bad_row_fails_alone(handler):
    cycle = {"inputs": "Hi"}
    cycle["self"] = cycle
    bad = [None, float("nan"), "", 7, object(), b"Hi", "long " * 3000, {"id": 3}, [], cycle, [{"role": "user"}]]
    first, *results, last = handler.map(["Hello", *bad, [USER]])
    assert first.error is None and first.text == last.text == alone(handler, "Hello")["generated_text"]
    assert [(each.text, each.reply) for each in results] == [(None, {"error": each.error}) for each in results]
    assert results[1].error == "inputs: is missing or empty in this row. Give it a prompt."
    assert results[3].error == "row: should be a string, a chat or a dict of columns; got 7."
    assert results[7].columns == {"id": 3}


async def nothing():
    yield


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ("Hello", {}, "^rows: .* For one prompt, put it in a list"),
        ({"inputs": "Hello"}, {}, "^rows: .* Put one row in a list"),
        ([USER], {}, "^rows: is one chat"),
        (None, {}, "^rows: .* got an object of type NoneType"),
        (nothing(), {}, "Collect its items in a list"),
        ([{"review": "Hi"}], {}, "^rows: the list has no column .* It has 'review'. Give `column` or `template`"),
        ([{"review": "Hi"}], {"column": "reveiw"}, "Did you mean review"),
        (["Hi"], {"column": "a", "template": "{a}"}, "`column` and `template` both"),
        (["Hi"], {"max_new_token": 3}, "max_new_token: .* Did you mean max_new_tokens"),
        (["Hi"], {"temperature": -1}, "temperature: "),
        (["Hi"], {"adapter_id": "acme"}, "^adapter_id: "),
        (["Hi"], {"schema": Person(name="Ann")}, "^schema: should be a pydantic model's class"),
        (["Hi"], {"schema": Tags}, "^schema: .*uniqueItems"),
        (["Hi"], {"schema": Person, "grammar": {"type": "json_object"}}, "^schema: and grammar"),
        (["Hi"], {"tools": [ticket]}, "^tools: .*get_json_schema"),
        (["Hi"], {"image_root": "."}, "^image_root: .* takes none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_the_call_is_refused_before_any_work(handler, rows, options, cause):
    steps = handler._service.engine_status().stats.steps
    with pytest.raises(InputError, match=cause):
        handler.imap(rows, **options)
    assert handler._service.engine_status().stats.steps == steps


def test_a_rows_own_parameters_win_under_any_name(handler):
    rows = ["Hi", {"inputs": "Hi", "max_tokens": 1}, {"inputs": "Hi", "parameters": {"max_new_tokens": 3}}]
    assert [each.reply["generated_tokens"] for each in handler.map(rows, max_new_tokens=2)] == [2, 1, 3]
    assert rows[2] == {"inputs": "Hi", "parameters": {"max_new_tokens": 3}}


def test_sampled_rows_differ_and_repeat_with_the_seed(handler):
    first, again, other = ([r.text for r in handler.map(["Hi"] * 4, temperature=2, seed=seed)] for seed in (0, 0, 1))
    assert first == again != other and len(set(first)) == 4


def test_several_replies_for_a_row(handler):
    [result] = handler.map(["Hi"], temperature=2, num_return_sequences=3)
    first, _, _ = result.reply["replies"]
    assert result.text == first["generated_text"]


def test_a_template_takes_columns_or_a_bare_prompt(scripted):
    handler, model = scripted()
    for row in ("Ann", {"name": "Ann"}):
        assert handler.map([row], template="Who is {name}?")[0].text == "Paris"
        assert "Who is Ann?" in model.prompt


def test_an_endless_generator_is_read_only_a_little_ahead_and_nothing_is_kept(handler):
    numbers, results = itertools.count(), []
    stream = handler.imap(({"inputs": "Hi", "id": number} for number in numbers), max_new_tokens=1)
    for number, result in enumerate(itertools.islice(stream, 500)):
        assert result.columns == {"id": number}
        results.append(weakref.ref(result))
    assert next(numbers) <= 500 + 32 * 4
    assert sum(each() is not None for each in results) <= 2


def test_the_rows_before_a_failure_of_the_iterable_are_still_answered(handler):
    def rows():
        yield from ["Hi"] * 150
        raise OSError("The disk is gone.")

    results = []
    with pytest.raises(OSError, match="The disk is gone"):
        for result in handler.imap(rows(), max_new_tokens=1):
            results.append(result.error)
    assert results == [None] * 150


def test_imap_keeps_its_handler_alive_and_a_closed_handler_refuses(folder):
    results = EndpointHandler(folder, max_new_tokens=1).imap(mixed_rows(3))
    gc.collect()
    assert [each.error for each in results] == [None] * 3
    with EndpointHandler(folder) as handler:
        pass
    with pytest.raises(EngineError):
        handler.map(["Hi"])


def test_a_pydantic_class_shapes_the_reply_and_parses_it(scripted):
    handler, model = scripted(ticket("Ann"))
    [typed], [plain] = (handler.map(["Hi"], schema=schema) for schema in (Ticket, Ticket.model_json_schema()))
    assert typed.parsed == Ticket(topic="billing", sender=Person(name="Ann"))
    assert plain.parsed == json.loads(typed.text) == json.loads(ticket("Ann"))

    class Flag(BaseModel):
        is_spam: bool

    model.script = "No JSON at all."
    assert isinstance(handler.map(["Hi"], schema=Flag, max_new_tokens=200)[0].parsed, Flag)


def test_a_model_may_think_before_it_follows_the_schema(scripted):
    handler, _ = scripted(f"It is about money.</think>{ticket('Ann')}", chat_template=OPENS_THINKING)
    [result] = handler.map(["Hi"], schema=Ticket)
    assert result.parsed.topic == "billing" and result.reply["reasoning"] == "It is about money."


def test_a_reply_that_is_cut_off_fails_alone_and_keeps_its_text(scripted):
    handler, _ = scripted(ticket("Ann"))
    cut, whole = handler.map([{"inputs": "Hi", "max_new_tokens": 9}, "Hi"], schema=Ticket)
    assert (cut.parsed, cut.text, cut.finish_reason) == (None, '{"topic":', "length")
    assert cut.error == "The reply was cut off before its JSON was complete. Raise max_new_tokens."
    assert whole.parsed.sender.name == "Ann"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Nobody", "no valid Ticket. sender: Value error, is not a customer"), ("Bo", "failed with KeyError")],
)
def test_a_reply_that_a_validator_rejects_is_the_rows_error(scripted, name, cause):
    [result] = scripted(ticket(name))[0].map(["Hi"], schema=Ticket)
    assert cause in result.error and (result.parsed, result.text) == (None, ticket(name))


def test_the_settings_that_shape_a_reply_leave_text_in_place(scripted):
    [renamed] = scripted(reply_keys={"generated_text": "city"})[0].map(["Hi"])
    assert (renamed.text, renamed.reply) == ("Paris", {"city": "Paris"})
    [parsed] = scripted('{"error": "E42"}', reply_format="json")[0].map(["Hi"])
    assert (parsed.parsed, parsed.text, parsed.error) == ({"error": "E42"}, '{"error": "E42"}', None)


def test_tools_are_offered_to_all_rows_or_come_with_a_row(scripted):
    handler, model = scripted(CALL, chat_template=TAGGED_CALLS)
    calls = [{"type": "function", "function": {"name": "dial", "arguments": {"to": "Ann"}}}]
    assert [each.tool_calls for each in handler.map(["Hi", [USER]], tools=[DIAL])] == [calls, calls]
    assert '"dial"' in model.prompt
    other = {"type": "function", "function": {"name": "mail"}}
    [own] = handler.map([{"messages": [USER], "tools": [DIAL]}], tools=[other], tool_choice="required")
    assert own.tool_calls == calls and "mail" not in model.prompt


def test_openai_batch_requests_get_their_responses_and_take_no_parameters(scripted):
    handler, _ = scripted()
    rows = [{"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [USER]}}]
    [result] = handler.map(rows)
    assert result.text == result.reply["body"]["choices"][0]["message"]["content"]
    with pytest.raises(InputError, match="hold their own parameters"):
        handler.map(rows, max_new_tokens=1)


def test_hooks_see_every_row_with_its_columns_and_nothing_else(scripted):
    seen = []

    class Hooked(EndpointHandler):
        def preprocess(self, request):
            seen.append(request.text)
            if request.text == "bad":
                raise ValueError("Not that one.")

        def postprocess(self, request, text):
            return {"name": f"{text} {request.fields['id']}"}

    rows = [{"inputs": text, "id": number} for number, text in enumerate(["a", "bad", "c"])]
    first, bad, last = scripted(kind=Hooked)[0].map(rows, max_new_tokens=20)
    assert (first.text, last.text) == ('{"name": "Paris 0"}', '{"name": "Paris 2"}')
    assert "Not that one." in bad.error and sorted(seen) == ["a", "bad", "c"]


def test_a_subclasss_own_call_answers_each_row(scripted):
    class Own(EndpointHandler):
        def __call__(self, payload):
            if payload["inputs"] == "bad":
                return {"error": "Not that one."}
            [reply] = super().__call__({"inputs": payload["inputs"]})
            return {"name": reply["generated_text"] + payload["parameters"]["mark"]}

    good, bad = scripted(kind=Own)[0].map(["Hi", "bad"], mark="!", schema=Person)
    assert (good.reply, good.parsed, bad.error) == ({"name": "Paris!"}, Person(name="Paris!"), "Not that one.")


def test_map_inside_an_own_call_names_the_fix_and_does_not_recurse(scripted):
    class Own(EndpointHandler):
        def __call__(self, payload):
            return self.map([payload["inputs"]])[0].error

    assert "Inside it, use super().__call__" in scripted(kind=Own)[0]({"inputs": "Hi"})


def test_a_subclass_may_use_the_new_names_for_its_own_ends(scripted):
    class Own(EndpointHandler):
        def __init__(self, path):
            super().__init__(path)
            self.map = self.model = self._results = {"Paris": "France"}

        def postprocess(self, request, text):
            return self.map[text]

    handler, _ = scripted(kind=Own)
    assert alone(handler, "Hi")["generated_text"] == next(handler.imap(["Hi"])).text == "France"


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "progress", "is_shown"),
    [
        (io.StringIO, None, False),
        (io.StringIO, True, True),
        (Terminal, None, True),
        (Notebook, None, True),
        (Terminal, False, False),
    ],
)
def test_the_bar_is_on_stderr_if_somebody_watches(handler, capsys, monkeypatch, stream, progress, is_shown):
    monkeypatch.setattr(sys, "stderr", stderr := stream())
    handler.map(["Hi", None, "Ho"], progress=progress)
    last = stderr.getvalue().rpartition("\r")[2]
    assert ("3/3" in last and "1 failed" in last) if is_shown else stderr.getvalue() == ""
    assert capsys.readouterr().out == ""


def test_a_keyword_does_not_overrule_what_a_row_sets_in_another_way(handler):
    length = handler({"inputs": "Hi"})[0]["input_length"]
    for own, shared in (
        ({"parameters": {"max_length": length + 2}}, {"max_new_tokens": 3}),
        ({"temperature": 50.0, "seed": 1}, {"do_sample": False}),
        ({"do_sample": True, "seed": 1}, {"temperature": 0}),
        ({"candidate_labels": ["a", "b"]}, {"grammar": {"type": "regex", "value": "x"}}),
        ({"inputs": {"messages": [{"role": "user", "content": "Hi"}], "system": "A"}}, {"system_prompt": "Be long."}),
    ):
        row = {"inputs": "Hi"} | own
        assert handler.map([row], **shared)[0].reply == handler(row)[0]


def test_input_is_another_name_for_inputs(handler):
    row = {"input": "Hi", "system": "Be brief."}
    assert handler.map([row])[0].reply == handler.map(["Ho", row])[1].reply == handler(row)[0]
