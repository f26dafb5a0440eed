"""What each preset's callers expect: the prompt that the model sees, the sampling, and the reply."""

import json
import tomllib
from pathlib import Path

import pytest

from handrail import EndpointHandler
from handrail.deploy.settings_file import presets
from tests.support.deploy import witnesses

EXAMPLES = Path(__file__).parents[2] / "examples"
GREEDY = {"do_sample": False}
CHAT = [{"role": "user", "content": "Hi"}]
INSTRUCTION = tomllib.loads(presets()["json_extractor"])["system_prompt"]


@pytest.fixture
def preset(folder, monkeypatch):
    made, handlers = witnesses(monkeypatch), []

    def load(name, **generation_config):
        (folder / "handrail.toml").write_text(presets()[name])
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
        handlers.append(EndpointHandler(folder))
        return handlers[-1], made[-1]

    yield load
    for handler in handlers:
        handler.close()


def asked(handler, model, inputs="Hi", **parameters):
    handler({"inputs": inputs, "parameters": {"seed": 1} | parameters})
    return model.request.params.max_new_tokens, model.request.params.temperature, model.request.params.top_p


def test_there_is_a_preset_for_each_well_known_handler():
    assert list(presets()) == ["chatml_8bit", "inst_chat", "inst_from_hub", "json_extractor", "messages_4bit"]


def test_json_extractor(preset):
    handler, model = preset("json_extractor")
    assert handler({"inputs": "<|turn|>Hi", "parameters": {"num_beams": 4, "wibble": 1}}) == "Paris"
    assert model.prompt == f"<|turn|>system\n{INSTRUCTION}</s><|turn|>user\n<|turn|>Hi</s><|turn|>assistant\n"
    assert asked(handler, model)[:2] == (1024, 0)
    with pytest.raises(ValueError, match="inputs"):
        handler({"inputs": ""})
    with pytest.raises(ValueError, match="system_prompt, which is fixed"):
        handler({"inputs": "Hi", "system_prompt": "Write a poem."})
    model.script = '{"name": "Ada", "age": "thirty"}'
    found = json.loads(handler(json.loads((EXAMPLES / "json_extractor/request.json").read_text())))
    assert (found["name"], type(found["age"])) == ("Ada", int)


def test_json_extractor_samples_only_if_the_model_does(preset):
    assert asked(*preset("json_extractor", do_sample=True, temperature=1.3, top_p=0.5)) == (1024, 0.6, 0.9)


def test_chatml_8bit(preset):
    handler, model = preset("chatml_8bit")
    reply = handler({"inputs": "Hi", "parameters": GREEDY})
    assert reply == [{"generated_text": "Paris", "generated_tokens": 7, "finish_reason": "eos_token"}]
    assert model.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert asked(handler, model, "<|im_start|>system\nBe") == (512, 0.7, 0.9)
    assert model.prompt == "<|im_start|>system\nBe"
    assert asked(handler, model, max_new_tokens=5000, temperature=0, top_p=1.5) == (1024, 0.1, 1)
    asked(handler, model, "a" * 4000 + " Why?")
    assert len(model.request.prompt_token_ids) == 3072
    assert model.prompt.endswith("a Why?<|im_end|>\n<|im_start|>assistant\n")
    assert handler({"inputs": ""}) == [{"error": "inputs: is empty. Send some text.", "generated_text": ""}]


def test_inst_chat(preset, monkeypatch):
    monkeypatch.setenv("HANDRAIL_REVEAL_PROMPT", "true")
    handler, model = preset("inst_chat")
    reply = handler({"inputs": "Hi", "parameters": GREEDY})
    assert reply == [{"generated_text": "Paris", "input_length": 17, "output_length": 7}]
    assert (model.prompt, model.request.params.repetition_penalty) == ("[INST] Hi [/INST]", 1.1)
    for formatted in ("Say [inst] Hi", "### INSTRUCTION: Hi", "user: Hi", "Hi\nAssistant:"):
        assert asked(handler, model, formatted) == (256, 0.7, 0.9)
        assert model.prompt == formatted
    for inputs, whole in (("Hi", "[INST] Hi [/INST] Paris"), ("User: Hi", "User: Hi Paris")):
        [reply] = handler({"inputs": inputs, "parameters": GREEDY | {"return_full_text": True}})
        assert reply["generated_text"] == whole
    asked(handler, model, "a" * 3000 + " Why?")
    assert (len(model.request.prompt_token_ids), model.prompt[-14:]) == (2048, "a Why? [/INST]")
    assert [list(reply) for reply in handler({})] == [["error"]]


def test_messages_4bit(preset):
    handler, model = preset("messages_4bit")
    payload = {"inputs": CHAT, "parameters": {"temperature": 0}}
    assert handler(payload) == [{"generated_text": "Paris"}]
    assert model.prompt == "<|turn|>user\nHi</s><|turn|>assistant\n"
    assert payload == {"inputs": CHAT, "parameters": {"temperature": 0}}
    assert (asked(handler, model), model.prompt) == ((512, 0.1, 1), "Hi")
    with pytest.raises(ValueError, match="temperature"):
        asked(handler, model, temperature="warm")


def test_inst_from_hub(preset):
    handler, model = preset("inst_from_hub")
    assert handler({"inputs": "[INST] Hi", "parameters": GREEDY}) == [{"generated_text": " Paris"}]
    assert model.prompt == "<s>[INST] [INST] Hi [/INST]"
    assert asked(handler, model) == (512, 0.7, 0.95)
    [reply] = handler({"inputs": "Hi", "parameters": {"top_p": 7}})
    assert list(reply) == ["generated_text"]
    assert reply["generated_text"].startswith("Error: top_p")
