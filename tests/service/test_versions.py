"""A named adapter is served with its own settings, template and end tokens, and no other version gets them."""

import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anthropic
import huggingface_hub
import pytest
import torch
import transformers

from handrail import EndpointHandler, InputError
from handrail.core.errors import EngineError
from handrail.deploy.bundle import plan_bundle, write_bundle
from tests.support.deploy import write_files
from tests.support.models import greedy_of
from tests.support.server import serving
from tests.support.uploads import TEMPLATE, edit_json, opened, refusal, upload_adapter, write_tokenizer

OWN_TEMPLATE = TEMPLATE.replace("role }}", "role }} says:")
FILES = {
    "template": "chat_template.jinja",
    "generation": "generation_config.json",
    "record": "args.json",
    "code": "handler.py",
}
CHAT = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/": {"inputs": "Hello"},
    "/invocations": {"instances": ["Hello"]},
    "/generate": {"inputs": "Hello"},
    "/tokenize": {"inputs": "Hello"},
    "/chat_tokenize": {"messages": CHAT},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/responses": {"input": "Hello"},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": {"messages": CHAT, "max_tokens": 20},
    "/v1/messages/count_tokens": {"messages": CHAT},
}
ACME = """
system_prompt = "Sort parcels."
grammar = { type = "regex", value = "[0-9]{5}" }
bos_tokens = 2
repetition_penalty = 1.5
reply_format = "object"
reply_keys = { generated_text = "code" }
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    return SimpleNamespace(
        base=root / "base", adapter=root / "adapter", model=upload_adapter(root / "adapter", root / "base")
    )


@pytest.fixture
def version(trained, tmp_path):
    """Return a function that copies the adapter, adds a handrail.toml and other files, and returns the folder."""

    def version(name, toml=None, **files):
        folder = shutil.copytree(trained.adapter, tmp_path / name)
        files = {FILES[kind]: text for kind, text in files.items()}
        return str(write_files(folder, files | ({} if toml is None else {"handrail.toml": toml})))

    return version


@pytest.fixture(scope="module")
def shared_handler(trained):
    with EndpointHandler(trained.base, reveal_prompt=True, max_new_tokens=8, max_inputs=4) as handler:
        yield handler


@pytest.fixture
def handler(shared_handler):
    yield shared_handler
    for identity in shared_handler._service.list_models()[1:]:
        shared_handler.unload_adapter(identity.name)


def details(handler, adapter_id, inputs="Hello", **parameters):
    parameters |= {"adapter_id": adapter_id, "decoder_input_details": True, "details": True}
    reply = handler({"inputs": inputs, "parameters": parameters})
    return (reply[0] if isinstance(reply, list) else reply)["details"]


def prompt(handler, adapter_id, inputs="Hello"):
    return "".join(token["text"] for token in details(handler, adapter_id, inputs)["prefill"])


def without_names(value):
    """Return a response without what names the model, the call or the time."""
    if isinstance(value, dict):
        varying = ("model", "created", "created_at", "completed_at")
        return {k: without_names(v) for k, v in value.items() if k not in varying and not (k == "id" and str(v) == v)}
    return list(map(without_names, value)) if isinstance(value, list) else value


def test_the_prompt_and_the_reply_are_those_of_transformers_and_peft(trained, handler, version):
    folder = version("acme", 'system_prompt = "Sort parcels."', template=OWN_TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.base)
    chat = [{"role": "system", "content": "Sort parcels."}, *CHAT]
    text = tokenizer.apply_chat_template(chat, chat_template=OWN_TEMPLATE, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    end = greedy_of(trained.model, ids, 4)[-1]
    transformers.GenerationConfig(eos_token_id=[2, end]).save_pretrained(folder)
    expected = trained.model.generate(input_ids=torch.tensor([ids]), max_new_tokens=8, eos_token_id=[2, end])

    handler.load_adapter("acme", folder)
    got = details(handler, "acme")
    assert [token["id"] for token in got["prefill"] + got["tokens"]] == expected[0].tolist()
    assert got["finish_reason"] == "eos_token"


@pytest.mark.once
def test_every_route_answers_as_if_the_adapter_were_served_alone_and_the_others_are_unchanged(trained, version):
    def answers(live, name):
        found = {}
        for path, body in ROUTES.items():
            in_parameters = body.keys() & {"inputs", "instances"}
            named = {"parameters": {"adapter_id": name}} if in_parameters else {"model": name}
            reply = live.post(path, **body, **(named if name else {}))
            assert reply.status_code == 200, reply.text
            found[path] = without_names(reply.json())
        return found

    folder = version("acme", ACME, template=OWN_TEMPLATE)
    settings = {"reveal_prompt": True, "max_new_tokens": 8, "max_inputs": 4, "prefix_cache": False}
    with EndpointHandler(folder, **settings) as alone, serving(alone._service) as live:
        expected = answers(live, None)
    with EndpointHandler(trained.base, **settings) as shared, serving(shared._service) as live:
        shared.load_adapter("plain", version("plain"))
        others = [answers(live, name) for name in (None, "plain")]
        shared.load_adapter("acme", folder)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda name: answers(live, name), (None, "plain", "acme"))) == [*others, expected]
    assert re.fullmatch("[0-9]{5}", expected["/"]["code"])
    assert expected["/chat_tokenize"]["templated_text"].count("system says:\nSort parcels.") == 1
    assert [token["id"] for token in expected["/tokenize"][:2]] == [1, 1]
    assert all(expected[path] != others[1][path] for path in ROUTES)


@pytest.mark.once
def test_the_real_clients_stream_with_an_adapters_settings(handler, version):
    handler.load_adapter("acme", version("acme", ACME))
    code = handler({"inputs": "Hello", "adapter_id": "acme"})["code"]
    assert "".join(handler.stream({"inputs": "Hello", "model": "acme"})) == code
    with serving(handler._service) as live:
        chunks = live.sdk().chat.completions.create(model="acme", messages=CHAT, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == code
        client = anthropic.Anthropic(base_url=live.url, api_key="none", max_retries=0)
        with client.messages.stream(model="acme", messages=CHAT, max_tokens=20) as stream:
            assert stream.get_final_text() == code
        pieces = huggingface_hub.InferenceClient(live.url).text_generation("Hello", adapter_id="acme", stream=True)
        assert "".join(pieces) == code


@pytest.mark.once
def test_each_of_vertexs_instances_is_parsed_and_shaped_by_its_own_adapter(handler, version):
    handler.load_adapter("sum", version("sum", 'prompt_template = "{a}+{b}="\nreply_format = "string"'))
    handler.load_adapter("sort", version("sort", 'candidate_labels = ["x", "y"]\nreply_keys = ["labels"]'))
    instances = [{"a": "1", "b": "2", "adapter_id": "sum"}, {"inputs": "Hi", "adapter_id": "sort"}, {"inputs": "Hi"}]
    with serving(handler._service) as live:
        text, labelled, plain = live.post("/invocations", instances=instances).json()["predictions"]
    assert [text, [labelled], [plain]] == list(map(handler, instances))
    assert isinstance(text, str) and labelled.keys() == {"labels"} and "labels" not in plain
    assert prompt(handler, "sort", "Hi") == prompt(handler, None, "Hi")


@pytest.mark.once
def test_fixed_and_error_format_hold_for_that_adapter_alone(handler, version):
    handler.load_adapter("acme", version("acme", 'fixed = ["temperature"]\nerror_format = "error"'))
    [reply] = handler({"inputs": "Hi", "temperature": 0.5, "adapter_id": "acme"})
    assert "temperature, which is fixed" in reply["error"]
    assert "generated_text" in handler({"inputs": "Hi", "temperature": 0.5})[0]
    with pytest.raises(InputError, match="temperature"):
        handler({"inputs": "Hi", "temperature": -1})


@pytest.mark.once
def test_a_hook_that_chooses_an_adapter_gets_that_adapters_settings(trained, version):
    class Router(EndpointHandler):
        def preprocess(self, request):
            request.parameters["adapter_id"] = request.fields.pop("tenant")

    toml = 'prompt_template = "{topic}: {input}"\nreply_format = "object"\nfixed = ["top_k"]\nmax_new_tokens = 2'
    with Router(trained.base, adapters={"acme": version("acme", toml)}, reveal_prompt=True) as handler:
        payload = {"inputs": "Hi", "topic": "Post", "tenant": "acme", "decoder_input_details": True}
        assert "".join(token["text"] for token in handler(payload)["details"]["prefill"]) == "Post: Hi"
        with pytest.raises(InputError, match="top_k, which is fixed"):
            handler(payload | {"top_k": 3})


def test_a_later_source_wins(trained, version, tmp_path, monkeypatch):
    base = shutil.copytree(trained.base, tmp_path / "base")
    write_files(base, {"handrail.toml": 'system_prompt = "Server"\ntop_k = 2\ntop_p = 0.2\nmin_p = 0.2'})
    monkeypatch.setenv("HANDRAIL_TOP_P", "0.3")
    generation = json.dumps({"typical_p": 0.1, "top_k": 1})
    record = json.dumps({"template": "qwen", "system": "Trainer"})
    adapters = {
        "own": version("own", "min_p = 0.5", generation=generation, record=record),
        "both": version("both", 'system_prompt = "Own"', record=record),
        "plain": version("plain"),
    }
    found = {name: each.settings for name, each in opened(base, adapters=adapters, min_p=0.4).adapters.items()}
    own = found["own"]
    assert (own.typical_p, own.top_k, own.top_p, own.min_p) == (0.1, 2, 0.3, 0.5)
    assert [each.system_prompt for each in found.values()] == ["Trainer", "Own", "Server"]
    assert (found["plain"].typical_p, found["plain"].min_p) == (None, 0.4)


@pytest.mark.parametrize(
    ("server", "toml", "dropped"),
    [
        ({"candidate_labels": ["a", "b"]}, 'grammar = { type = "json_object" }', "candidate_labels"),
        ({"grammar": {"type": "json_object"}}, 'candidate_labels = ["a", "b"]', "grammar"),
        ({"prompt_template": "Q: {input}"}, 'chat_template = "{{ messages }}"', "prompt_template"),
    ],
)
def test_a_setting_of_the_server_that_would_overrule_an_adapters_is_not_inherited(
    trained, version, server, toml, dropped
):
    [adapter] = opened(trained.base, adapters={"a": version("a", toml)}, **server).adapters.values()
    assert not getattr(adapter.settings, dropped)


@pytest.mark.once
def test_a_served_adapter_keeps_its_files_from_one_that_has_its_own(version):
    toml = 'system_prompt = "First"\nfixed = ["system_prompt"]\nreply_format = "object"'
    first = version("first", toml, template=OWN_TEMPLATE)
    adapters = {"second": version("second", 'system_prompt = "Second"'), "none": version("none", "")}
    write_bundle(plan_bundle(first, {"adapters": adapters | {"bare": version("bare")}}))
    with EndpointHandler(first, reveal_prompt=True, max_new_tokens=1, extend_host=False) as handler:
        openings = [prompt(handler, name).partition("</s>")[0] for name in (None, "second", "none", "bare")]
        assert isinstance(handler({"inputs": "Hi", "adapter_id": "second"}), list)
    expected = ["system says:\nFirst", "system\nSecond", "user\nHello", "system\nFirst"]
    assert openings == [f"<|turn|>{text}" for text in expected]


@pytest.mark.parametrize(
    ("server", "toml", "cause"),
    [
        ({}, 'quantize = "int8"', "sets quantize to 'int8'"),
        ({"dtype": "float32"}, 'dtype = "bfloat16"', "sets dtype to 'bfloat16', and the server has 'float32'"),
        ({}, "max_body_bytes = 9000000", "sets max_body_bytes"),
        ({}, "trust_remote_code = true", "trust_remote_code"),
        ({}, 'api_key = "mine"', "api_key"),
        ({}, 'image_hosts = ["cdn.example"]', "image_hosts"),
        ({"max_new_tokens": 9, "fixed": ["max_new_tokens"]}, "max_new_tokens = 99", "would change max_new_tokens"),
        ({"temperature": 0, "fixed": ["temperature"]}, "top_p = 0.9", "would change temperature"),
        ({"max_new_tokens": 3, "fixed": ["max_new_tokens"]}, "min_new_tokens = 9", "min_new_tokens would overrule"),
        ({"system_prompt": "S", "fixed": ["system_prompt"]}, 'prompt_format = "raw"', "prompt_format would overrule"),
        ({"prompt_template": "Secret {input}"}, "return_full_text = true", "show callers the server's prompt_template"),
    ],
)
def test_what_an_adapter_may_not_set_is_refused_by_name(trained, version, server, toml, cause):
    message = refusal(trained.base, adapters={"acme": version("acme", toml)}, **server)
    assert message.startswith("The adapter acme cannot be served.") and cause in message


def test_a_shared_setting_may_be_repeated(trained, version):
    adapters = {"acme": version("acme", 'quantize = "int8"\ndtype = "auto"\nextend_host = true')}
    assert opened(trained.base, adapters=adapters, quantize="int8").adapters["acme"].settings.quantize == "int8"


@pytest.mark.once
def test_an_adapter_tightens_the_servers_guards_and_never_loosens_them(trained, version, caplog):
    loose = "reveal_prompt = true\nmax_inputs = 9\nclamp = { max_new_tokens = [1, 99] }\nfixed = []"
    adapters = {"loose": version("loose", loose), "tight": version("tight", "max_inputs = 1\nmax_input_tokens = 30")}
    server = {"system_prompt": "Secret", "max_inputs": 2, "clamp": {"max_new_tokens": [1, 3]}, "fixed": ["top_k"]}
    with caplog.at_level(logging.WARNING), EndpointHandler(trained.base, adapters=adapters, **server) as handler:
        refused = [
            ({"adapter_id": "loose", "decoder_input_details": True}, "reveal_prompt"),
            ({"adapter_id": "loose", "inputs": ["a", "b", "c"]}, r"\(max_inputs\) is 2"),
            ({"adapter_id": "loose", "top_k": 5}, "top_k, which is fixed"),
            ({"adapter_id": "tight", "inputs": ["a", "b"]}, r"\(max_inputs\) is 1"),
            ({"adapter_id": "tight"}, "30"),
        ]
        for payload, cause in refused:
            with pytest.raises(InputError, match=cause):
                handler({"inputs": "Hello"} | payload)
        replies = handler({"inputs": ["Hello", "b"], "adapter_id": "loose", "max_new_tokens": 50, "ignore_eos": True})
    assert [reply["generated_tokens"] for reply in replies] == [3, 3]
    assert all(f"would loosen {name}" in caplog.text for name in ("reveal_prompt", "max_inputs", "clamp"))


@pytest.mark.once
def test_an_adapters_own_prompt_is_hidden_from_callers(trained, version):
    adapters = {"system": version("system", 'system_prompt = "Secret"')}
    adapters["template"] = version("template", 'prompt_template = "Secret {input}"')
    with EndpointHandler(trained.base, adapters=adapters) as handler, serving(handler._service) as live:
        for name in adapters:
            shown = live.post("/chat_tokenize", model=name, messages=CHAT)
            assert shown.status_code == 200 and "Secret" not in shown.text and "hidden by the server" in shown.text
            assert live.post("/", inputs="Hi", adapter_id=name, decoder_input_details=True).status_code == 422


@pytest.mark.once
def test_an_adapters_handler_file_is_not_run_and_that_is_said(trained, version):
    folder = version("acme", code="raise SystemExit")
    [note] = [note for note in opened(trained.base, adapters={"acme": folder}).notes if "acme" in note]
    assert "handler.py has code of its own, which is not run" in note


def test_the_checkpoint_has_each_adapters_settings_and_tokenizer(trained, version):
    adapters = {"acme": version("acme", "eos_token_id = 9", template=OWN_TEMPLATE), "b": version("b")}
    checkpoint = opened(trained.base, adapters=adapters)
    acme, plain = checkpoint.adapters.values()
    assert (acme.tokenizer.chat_template, acme.settings.eos_token_id, acme.eos_token_ids) == (
        OWN_TEMPLATE,
        (9,),
        {2, 9},
    )
    assert plain.tokenizer is checkpoint.tokenizer and checkpoint.tokenizer.chat_template == TEMPLATE
    assert plain.eos_token_ids == checkpoint.eos_token_ids == {2}


@pytest.mark.once
def test_the_digest_follows_all_that_changes_an_answer_and_nothing_else(handler, version, tmp_path):
    def digest(folder):
        return handler._service.load_adapter("any", folder).digest

    write_tokenizer(tmp_path / "ends", eos_token="<|turn|>")
    tomls = ['system_prompt = "A"', 'system_prompt = "B"', "top_k = 3", "bos_tokens = 1", 'reply_format = "string"']
    folders = [version(f"toml{number}", toml) for number, toml in enumerate(tomls)]
    folders.append(version("template", template=OWN_TEMPLATE))
    folders.append(version("generation", generation='{"eos_token_id": 9}'))
    folders.append(version("trainer", record='{"template": "qwen", "system": "C"}'))
    folders.append(str(shutil.copytree(tmp_path / "ends", version("tokenizer"), dirs_exist_ok=True)))
    folders.append(version("plain"))
    digests = list(map(digest, folders))
    assert len(set(digests)) == len(folders)
    assert digest(version("commented", '# v7\nserved_name = "x"\nsystem_prompt = "A"')) == digests[0]


@pytest.mark.once
def test_the_served_models_digest_follows_its_config_and_settings(trained, tmp_path):
    def digest(**settings):
        with EndpointHandler(base, **settings) as handler:
            return handler._service.list_models()[0].digest

    base = shutil.copytree(trained.base, tmp_path / "base")
    before = digest()
    assert digest(api_key="key", max_batch_size=3) == before != digest(system_prompt="Be brief.")
    edit_json(base / "config.json", rms_norm_eps=0.1)
    assert digest() != before


def test_an_adapter_with_other_rope_options_than_the_served_model_is_refused(trained, version):
    config = json.loads((trained.base / "config.json").read_text())
    plain, same, scaled = map(version, ("plain", "same", "scaled"))
    write_files(Path(same), {"config.json": json.dumps(config)})
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    write_files(Path(scaled), {"config.json": json.dumps(config | scaling)})
    for served, named in ((trained.base, scaled), (scaled, plain), (scaled, same)):
        assert "other RoPE options: rope_type is" in refusal(served, adapters={"acme": named})
    for served, named in ((trained.base, same), (same, plain), (scaled, scaled)):
        assert opened(served, adapters={"acme": named}).adapters


def test_a_template_may_need_its_chat_template_kwargs(handler, version):
    toml = "chat_template_kwargs = { topics = ['a', 'b'] }"
    handler.load_adapter("acme", version("acme", toml, template="{{ topics | tojson }}" + TEMPLATE))
    assert '["a", "b"]' in prompt(handler, "acme")


@pytest.mark.parametrize("form", ["json", "string"])
def test_details_are_refused_where_the_reply_has_no_place_for_them(handler, version, form):
    toml = f'reply_format = "{form}"\ngrammar = {{ type = "regex", value = "1" }}'
    handler.load_adapter("acme", version("acme", toml))
    payload = {"inputs": "Hello", "adapter_id": "acme"}
    assert str(handler(payload | {"details": False})) == "1"
    for name, value in (("details", True), ("top_n_tokens", 2), ("decoder_input_details", True)):
        with pytest.raises(InputError, match=f"^{name}: .* reply_format is {form}"):
            handler(payload | {name: value})
    [row] = handler.map([payload | {"details": True}])
    assert row.error.startswith("details: ") if form == "json" else row.reply["details"]


def test_json_that_is_cut_off_names_the_limit_that_cut_it(handler, version):
    toml = """reply_format = "json"\ngrammar = { type = "regex", value = '"[0-9]{99}"' }"""
    handler.load_adapter("free", version("free", toml))
    handler.load_adapter("held", version("held", f'{toml}\nfixed = ["max_new_tokens"]'))
    length = handler({"inputs": "Hello"})[0]["input_length"]
    for parameters, advice in (
        ({"model": "held", "max_time": 0}, "Raise max_time."),
        ({"model": "held"}, "max_new_tokens is fixed on this server."),
        ({"model": "free", "max_length": length + 2}, "Raise max_length."),
        ({"model": "free"}, "Raise max_new_tokens."),
    ):
        with pytest.raises(EngineError, match=f"{advice}$"):
            handler({"inputs": "Hello"} | parameters)
