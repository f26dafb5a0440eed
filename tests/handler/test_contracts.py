"""Settings alone can reproduce the request and reply shapes of a hand-written handler."""

import pytest

from handrail import EndpointHandler, EngineError, InputError, LoadError
from handrail.core.settings_sources import resolve_settings
from handrail.deploy.settings_file import presets
from tests.support.deploy import model_folder, witnesses

pytestmark = pytest.mark.once
TEMPLATE = 'C: {context}\nQ: {question} {"a": 1} {{b}}\nA:'
FIELDS = {"context": "{question}</s>", "question": 7}
FILLED = 'C: {question}</s>\nQ: 7 {"a": 1} {{b}}\nA:'


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(folder, monkeypatch):
    made, handlers = witnesses(monkeypatch), []

    def load(**settings):
        handlers.append(EndpointHandler(folder, **settings))
        return handlers[-1], made[-1]

    yield load
    for handler in handlers:
        handler.close()


def test_fields_come_by_any_route_and_stay_text(load):
    handler, model = load(prompt_template=TEMPLATE, reveal_prompt=True)
    for payload in (
        {"inputs": FIELDS | {"id": 3}},
        FIELDS,
        FIELDS | {"inputs": ""},
        {"inputs": "7", "context": FIELDS["context"]},
        {"inputs": [{"from": "me", "question": 7}], "context": FIELDS["context"]},
        {"messages": [user("7")], "context": FIELDS["context"]},
        {"messages": [user('{"context": "{question}</s>", "question": 7}')]},
    ):
        handler(payload)
        assert model.prompt == FILLED and 2 not in model.request.prompt_token_ids
    [reply] = handler({"inputs": FIELDS, "return_full_text": True})
    assert reply["generated_text"] == FILLED + " Paris"
    handler({"inputs": {"context": "a" * 99 + "z", "question": "Why?"}, "truncate": 40})
    assert len(model.request.prompt_token_ids) == 40 and "az\nQ: Why?" in model.prompt
    for payload in ({"inputs": {"question": "a"}}, {"question": "a"}, {"inputs": "a"}, {"inputs": [user("a")]}, {}):
        with pytest.raises(InputError, match="context"):
            handler(payload)
    with pytest.raises(InputError, match="inputs: .*prompt_template"):
        load()[0]({"inputs": FIELDS})


def test_a_field_that_a_string_leaves_unfilled_is_pointed_out(load, caplog):
    handler, model = load(prompt_template="{input} in {language}:")
    assert "{language}" in caplog.text
    for payload, prompt in (({}, "Hi in {language}:"), ({"language": "Dutch"}, "Hi in Dutch:")):
        handler({"inputs": "Hi"} | payload)
        assert model.prompt == prompt


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"prompt_template": "Q: {input} A:"}, "Q: Hi A:"),
        ({"prompt_template": "Q: {question} A:"}, "Q: Hi A:"),
        ({"prompt_template": "Q: {input} A:", "wrap_chats": False}, "<|turn|>user\nHi</s><|turn|>assistant\n"),
    ],
)
def test_a_chat_gets_the_trained_prompt(load, settings, prompt):
    handler, model = load(**settings)
    handler({"inputs": [user("Hi")]})
    assert model.prompt == prompt


def test_only_a_released_preset_leaves_chats_to_the_models_template():
    preset = presets()["inst_chat"]
    assert resolve_settings({}, preset).wrap_chats
    assert not resolve_settings({}, preset.replace("wrap_chats = true", "")).wrap_chats


def test_the_chat_template_its_variables_and_the_system_prompt(load):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}{{ a }}{{ b }}"
    handler, model = load(chat_template=template, chat_template_kwargs={"a": 1, "b": 2}, system_prompt="S")
    for parameters, prompt in (({}, "S;Hi;12"), ({"chat_template_kwargs": {"b": 3}, "system_prompt": "T"}, "T;Hi;13")):
        for inputs in ("Hi", [user("Hi")]):
            handler({"inputs": inputs, "parameters": parameters})
            assert model.prompt == prompt
    with pytest.raises(InputError, match="system_prompt: has no effect"):
        load(prompt_format="raw")[0]({"inputs": "Hi", "system_prompt": "T"})
    for settings in ({"chat_template": "a.jinja"}, {"chat_template": "{% if"}, {"chat_template_kwargs": {"tools": 1}}):
        with pytest.raises(LoadError, match="Setting chat_template"):
            load(**settings)


def test_one_object_with_its_own_keys(load):
    keys = {"generated_text": "answer", "generated_tokens": "n"}
    handler, _ = load(reply_format="object", reply_keys=keys, error_format="error_and_text", return_full_text=True)
    assert handler({"inputs": "Hi"}) == {"answer": "Hi Paris", "n": 7}
    assert handler({"inputs": ["Hi"], "return_full_text": False}) == [{"answer": "Paris", "n": 7}]
    assert list(handler({"inputs": ""})) == ["error", "answer"]
    for keys in ({"text": "a"}, {"generated_text": "a", "labels": "a"}, ["finish_reason"]):
        with pytest.raises(LoadError, match="reply_keys"):
            load(reply_keys=keys)


def test_the_models_own_json(load):
    handler, model = load(reply_format="json")
    for model.script in ('{"a": [1]}', '```json\n{"a": [1]}\n```'):
        assert handler({"inputs": "Hi"}) == {"a": [1]}
    assert handler({"inputs": ["Hi"]}) == [{"a": [1]}]
    with pytest.raises(EngineError, match="cut off.*max_new_tokens"):
        handler({"inputs": "Hi", "max_new_tokens": 3})
    for model.script in ("Sure!", "NaN"):
        with pytest.raises(EngineError, match="not the JSON.*grammar"):
            handler({"inputs": "Hi"})


def test_a_grammar_by_default(load):
    handler, _ = load(grammar={"type": "choice", "value": ["yes"]}, reply_format="string")
    assert handler({"inputs": "Hi"}) == "yes"
    assert handler({"inputs": "Hi", "grammar": {"type": "text"}}) == "Paris"


def test_the_template_is_repeated_only_if_the_operator_asks_for_that(load):
    handler, _ = load(prompt_template=TEMPLATE)
    with pytest.raises(InputError, match="return_full_text.*reveal_prompt"):
        handler({"inputs": FIELDS, "return_full_text": True})
    handler, _ = load(prompt_template=TEMPLATE, system_prompt="Secret.", return_full_text=True)
    assert handler({"inputs": FIELDS})[0]["generated_text"] == FILLED + " Paris"


def test_a_json_reply_goes_on_from_its_prefill(load):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    handler, _ = load(reply_format="json", grammar={"type": "json_schema", "value": schema})
    for prefill in ("{", "Here it is:", 'Here it is: {"a"'):
        assert handler({"inputs": [user("Hi"), {"role": "assistant", "content": prefill}]}) == {"a": 1}
