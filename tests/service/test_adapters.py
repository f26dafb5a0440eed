"""Named adapters through the handler and the server. The runners' tests compare each kind with peft."""

import gc
import json
import logging
import shutil
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import peft
import pytest
import torch
from typer.testing import CliRunner

from handrail import EndpointHandler, InputError, LoadError
from handrail.cli.app import app
from handrail.core.errors import BundleError, SettingsError
from handrail.deploy.bundle import plan_bundle, write_bundle
from handrail.repo.folder import LocalRepo
from tests.support.models import logits_of
from tests.support.server import serving
from tests.support.uploads import (
    ROWS,
    TEMPLATE,
    edit_json,
    edit_tensors,
    opened,
    refusal,
    small,
    upload,
    upload_adapter,
    write_tokenizer,
)

pytestmark = pytest.mark.once

PROMPT = "A prompt that fills more than two blocks of the cache."
ADMIN = {"authorization": "Bearer root"}
SHAPES = {"acme": {}, "globex": {"r": 5, "target_modules": "all-linear"}, "newer": {"r": 3}}


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    models = {name: upload_adapter(root / name, root / "base", **shape) for name, shape in SHAPES.items()}
    named = {name: str(root / name) for name in ("acme", "globex")}
    ids = opened(root / "base").tokenizer.encode(PROMPT)
    return SimpleNamespace(root=root, base=root / "base", named=named, models=models | {None: small()}, ids=ids)


@pytest.fixture(scope="module")
def shared_handler(uploads):
    with EndpointHandler(uploads.base, adapters=uploads.named, served_name="support", prompt_format="raw") as handler:
        yield handler


@pytest.fixture
def handler(shared_handler, uploads):
    yield shared_handler
    for identity in shared_handler._service.list_models()[1:]:
        shared_handler.unload_adapter(identity.name)
    for name, path in uploads.named.items():
        shared_handler.load_adapter(name, path)


@pytest.fixture
def live(handler, uploads):
    with serving(handler._service, api_key="caller", admin_key="root", adapter_sources=[str(uploads.root)]) as live:
        live.http.headers["authorization"] = "Bearer caller"
        yield live


@pytest.fixture
def copy(uploads, tmp_path):
    return shutil.copytree(uploads.root / "acme", tmp_path / "acme")


def payload(name, tokens=6):
    parameters = {"max_new_tokens": tokens, "ignore_eos": True, "details": True, "adapter_id": name}
    return {"inputs": PROMPT, "parameters": parameters}


def author(uploads, replies):
    """Return the name of the uploaded model whose logprobs match those of the first reply."""
    tokens = replies[0]["details"]["tokens"]
    ids, served = [token["id"] for token in tokens], torch.tensor([token["logprob"] for token in tokens])

    def agrees(model):
        rows = torch.from_numpy(logits_of(model, uploads.ids + ids[:-1]))[-len(ids) :]
        return torch.allclose(rows.log_softmax(-1).amax(-1), served, atol=1e-3)

    [name] = [name for name, model in uploads.models.items() if agrees(model)]
    return name


def test_each_request_gets_its_own_adapter_and_the_same_bits_as_alone(handler, uploads):
    names = ["acme", None, "globex"]
    alone = [handler(payload(name)) for name in names]
    assert [author(uploads, replies) for replies in alone] == names
    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(handler, map(payload, names * 3)))
    assert [each["details"]["tokens"] for [each] in together] == [each["details"]["tokens"] for [each] in alone * 3]


def test_a_named_adapter_takes_the_place_of_the_models_own(uploads):
    with EndpointHandler(uploads.root / "newer", adapters=uploads.named, prompt_format="raw") as handler:
        assert [author(uploads, handler(payload(name))) for name in (None, "acme")] == ["newer", "acme"]


def test_a_request_ends_on_the_version_that_it_began_with_which_is_then_freed(handler, uploads):
    before = "".join(handler.stream(payload("acme", 40)))
    old = weakref.ref(handler._service.find_version("acme").loaded.adapter)
    under_way = handler.stream(payload("acme", 40))
    handler.load_adapter("acme", uploads.root / "newer")
    assert author(uploads, handler(payload("acme"))) == "newer"
    handler.unload_adapter("acme")
    assert "".join(under_way) == before
    with pytest.raises(InputError, match="'acme', which is not served here"):
        handler(payload("acme"))
    gc.collect()
    assert old() is None


def test_the_same_files_share_a_cached_prefix_under_any_name_and_another_strength_does_not(live, handler, copy):
    def cached(name):
        usage = live.post("/v1/completions", model=name, prompt=f"Cached. {PROMPT}", max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached("acme")
    handler.load_adapter("twin", copy)
    assert cached("twin") > 32
    edit_json(copy / "adapter_config.json", lora_alpha=3)
    handler.load_adapter("twin", copy)
    assert cached("twin") == 0


def other_base(folder):
    upload(small(seed=1), folder.with_name("other"))
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder.with_name("other")))


def renamed_token(folder):
    write_tokenizer(folder)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|turn|>", "<|mine|>"))


def broken_template(folder):
    (folder / "chat_template.jinja").write_text("{% if %}")
    (folder / "handrail.toml").write_text('prompt_format = "auto"')


def replaced_by(**options):
    return lambda folder: upload_adapter(folder, folder.with_name("twin"), **options)


BAD_UPLOADS = {
    "cut short": lambda f: (file := f / "adapter_model.safetensors").write_bytes(file.read_bytes()[:-8]),
    "no adapter_config.json": lambda f: (f / "adapter_config.json").unlink(),
    "There is no folder": shutil.rmtree,
    "NaN or infinite": lambda f: edit_tensors(f / "adapter_model.safetensors", lambda ts: {n: ts[n] / 0 for n in ts}),
    "was made for a": replaced_by(model=small(hidden_size=64)),
    "was trained on": other_base,
    "its own lm_head.weight": replaced_by(modules_to_save=["lm_head"]),
    "its own lm_head.weight, model.embed_tokens.weight": replaced_by(rows=ROWS + 4),
    "of the kind IA3": replaced_by(config=peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
    "another tokenizer: see <|mine|>": renamed_token,
    "The chat template cannot be used": broken_template,
    "sets quantize to 'int4', and the server has 'auto'": lambda f: (f / "handrail.toml").write_text(
        'quantize = "int4"'
    ),
    "Setting grammar": lambda f: (f / "handrail.toml").write_text('grammar = {type = "regex", value = "("}'),
    "Unknown setting 'temprature'": lambda f: (f / "handrail.toml").write_text("temprature = 1"),
}


@pytest.mark.parametrize("cause", BAD_UPLOADS)
def test_a_bad_upload_is_refused_by_cause_and_leaves_the_old_one(handler, uploads, copy, cause):
    BAD_UPLOADS[cause](copy)
    with pytest.raises(LoadError) as caught:
        handler.load_adapter("acme", copy)
    assert cause in str(caught.value)
    assert author(uploads, handler(payload("acme"))) == "acme"


def test_what_trainers_save_beside_an_adapter_is_no_obstacle(handler, uploads, tmp_path):
    """The base's tokenizer with a pad token, a copy of the embeddings, and earlier checkpoints."""
    model = upload_adapter(tmp_path / "run/checkpoint-20", tmp_path / "twin", target_modules=["q_proj", "lm_head"])
    shutil.copytree(uploads.root / "acme", tmp_path / "run/checkpoint-3")
    write_tokenizer(tmp_path / "run", added=["<pad>"], chat_template=TEMPLATE + "\r\n")
    handler.load_adapter("trained", tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert author(SimpleNamespace(ids=uploads.ids, models={"it": model}), handler(payload("trained"))) == "it"


@pytest.mark.parametrize(
    ("named", "served"), [("unsloth/Tiny-Instruct-bnb-4bit", True), ("/content/base", True), ("owner/Tiny", False)]
)
def test_on_the_hub_a_base_is_known_by_its_name(uploads, copy, monkeypatch, named, served):
    monkeypatch.setattr("handrail.repo.hub.open_on_hub", lambda name, _: LocalRepo(name, uploads.base, "0" * 40))
    edit_json(copy / "adapter_config.json", base_model_name_or_path=named)
    if not served:
        assert "set base_model to" in refusal("owner/Tiny-Instruct", adapters={"a": str(copy)})
    settings = {} if served else {"base_model": "owner/Tiny-Instruct"}
    assert list(opened("owner/Tiny-Instruct", adapters={"a": str(copy)}, **settings).adapters) == ["a"]


def test_the_cap_leaves_room_to_swap(uploads):
    size = opened(uploads.root / "acme").adapter.weights.nbytes
    with EndpointHandler(uploads.base, max_adapter_bytes=size) as handler:
        handler.load_adapter("acme", uploads.root / "acme")
        handler.load_adapter("acme", uploads.root / "acme")
        with pytest.raises(LoadError, match="max_adapter_bytes"):
            handler.load_adapter("second", uploads.root / "acme")


def test_a_repos_own_file_names_only_its_own_folders(uploads, tmp_path):
    repo = shutil.copytree(uploads.base, tmp_path / "repo")
    shutil.copytree(uploads.root / "acme", repo / "customers/acme")
    shutil.copytree(uploads.root / "acme", tmp_path / "outside")
    (repo / "link").symlink_to(tmp_path / "outside")
    for path in (str(tmp_path / "outside"), "../outside", "link", "owner/name"):
        (repo / "handrail.toml").write_text(f'adapters = {{acme = "{path}"}}')
        assert "its own handrail.toml may" in refusal(repo)
    (repo / "handrail.toml").write_text('[adapters]\nacme = "customers/acme"')
    assert opened(repo).adapters["acme"].folder.path == repo / "customers/acme"


def test_the_setting_as_people_type_it(uploads, monkeypatch):
    monkeypatch.setenv("HANDRAIL_ADAPTERS", ", ".join(f"{name} = {path}" for name, path in uploads.named.items()))
    assert opened(uploads.base).settings.adapters == uploads.named
    for wrong, cause in ((["folder"], "for each name"), ({"a\nb": "folder"}, "letters, digits")):
        with pytest.raises(SettingsError, match=cause):
            opened(uploads.base, adapters=wrong)
    with pytest.raises(SettingsError, match="same as api_key"):
        opened(uploads.base, api_key="key", admin_key="key")


def test_the_flag_may_be_repeated_but_not_a_name(uploads):
    def check(*pairs):
        flags = [part for pair in pairs for part in ("--adapters", pair)]
        arguments = ["check", str(uploads.base), "--json", "--no-generate", *flags]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    pairs = [f"{name}={path}" for name, path in uploads.named.items()]
    assert [each["name"] for each in check(*pairs)["model"]["adapters"]] == ["acme", "globex"]
    with pytest.raises(SettingsError, match="only once"):
        check(*pairs, "acme=elsewhere")


def test_model_beside_inputs_chooses_too(handler, uploads):
    assert [author(uploads, handler(payload(None) | {"model": name})) for name in ("acme", "tgi")] == ["acme", None]
    with pytest.raises(InputError, match="Did you mean globex"):
        handler(payload(None) | {"model": "globex-v7"})


def test_a_count_of_tokens_is_for_a_model_that_is_served(live):
    chat = [{"role": "user", "content": "Hi"}]
    replies = [live.post("/v1/messages/count_tokens", model=name, messages=chat) for name in ("acme", "nobody")]
    assert [reply.status_code for reply in replies] == [200, 404]


def test_v1_chooses_by_model_and_says_what_answered(live, uploads, caplog):
    client = live.sdk("caller")
    cards = {card.id: card for card in client.models.list()}
    assert [(name, card.parent) for name, card in cards.items()] == [
        ("support", None), ("acme", "support"), ("globex", "support"),
    ]  # fmt: skip
    assert len({card.digest for card in cards.values()}) == 3
    info, digest = live.http.get("/info").json(), cards["globex"].digest
    assert (info["model_id"], info["base_model"], info["adapters"]["globex"]) == ("support", str(uploads.base), digest)
    with caplog.at_level(logging.INFO, "handrail"):
        reply = client.completions.create(model="globex", prompt=PROMPT, max_tokens=3, temperature=0)
        metrics = live.http.get("/metrics").text
    assert reply.model == "globex" and reply.system_fingerprint.endswith(digest[:12])
    assert any(r.request_fields["digest"] == digest[:12] for r in caplog.records if "model=globex" in r.getMessage())
    assert f'handrail_model_info{{base="{uploads.base}",digest="{digest}",model="globex"}} 1' in metrics
    assert 'handrail_model_generated_tokens_total{model="globex"} 3' in metrics
    assert client.completions.create(model="tgi", prompt=PROMPT, max_tokens=1).model == "support"
    with pytest.raises(openai.NotFoundError, match="Did you mean globex"):
        client.completions.create(model="globex-v7", prompt=PROMPT)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("nobody")


def test_a_digest_follows_the_weights_and_not_their_folder(uploads, tmp_path):
    def digest():
        return opened(repo).weights.digest(sampled=True)

    repo = shutil.copytree(uploads.base, tmp_path / "repo")
    assert digest() == (before := opened(uploads.base).weights.digest(sampled=True))
    edit_tensors(repo / "model.safetensors", lambda all: all | {"model.norm.weight": all["model.norm.weight"] + 1e-3})
    assert digest() != before


def test_only_the_admin_key_swaps_and_only_from_the_listed_sources(live, uploads, copy):
    def load(path, headers=ADMIN, **more):
        body = {"lora_name": "acme", "lora_path": str(path)} | more
        return live.http.post("/v1/load_lora_adapter", json=body, headers=headers)

    newer, link = uploads.root / "newer", uploads.root / "link"
    link.symlink_to(copy)
    assert load(newer, headers={}).status_code == 401
    assert live.http.get("/v1/models", headers=ADMIN).status_code == 401
    for path in (copy, link, f"{uploads.root}/../x", f"{uploads.root}-x", "owner/name", "newer", "/\0"):
        assert "adapter_sources" in load(path).json()["error"]["message"]
    assert [load(uploads.base).status_code, load(newer, load_inplace=False).status_code] == [400, 400]
    assert author(uploads, live.post("/", **payload("acme")).json()) == "acme"
    assert load(newer).json()["digest"] == live.http.get("/v1/models/acme").json()["digest"]
    assert author(uploads, live.post("/", **payload("acme")).json()) == "newer"
    unload = [live.http.post("/v1/unload_lora_adapter", json={"lora_name": "acme"}, headers=ADMIN) for _ in range(2)]
    assert [reply.status_code for reply in unload] == [200, 404]
    error = live.http.post("/v1/unload_lora_adapter", json={"lora_name": "support"}, headers=ADMIN).json()["error"]
    assert error["message"].startswith("lora_name: is that of the model itself")
    assert 'model="acme"' not in live.http.get("/metrics").text


def test_an_owners_id_is_never_a_local_folder(handler, uploads, tmp_path, monkeypatch):
    asked = []
    shutil.copytree(uploads.root / "acme", tmp_path / "owner/name@v2")
    monkeypatch.chdir(tmp_path)
    hub = LocalRepo("owner/name", uploads.root / "newer")
    monkeypatch.setattr("handrail.repo.hub.open_on_hub", lambda *given: asked.append(given) or hub)
    with serving(handler._service, admin_key="root", adapter_sources=["Owner"]) as live:
        for path, status in (("owner/name@v2", 200), ("owner/../other/name", 400), ("owner/name@../../x", 400)):
            body = {"lora_name": "acme", "lora_path": path}
            assert live.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN).status_code == status
    assert asked == [("owner/name", "v2")]
    assert author(uploads, handler(payload("acme"))) == "newer"


def test_the_routes_are_off_without_their_key(handler):
    with serving(handler._service) as live:
        reply = live.post("/v1/unload_lora_adapter", lora_name="acme")
    assert reply.status_code == 403 and "admin_key" in reply.text


def test_a_bundle_carries_its_adapters(uploads, tmp_path):
    repo = tmp_path / "repo"
    shutil.copytree(uploads.base, repo / "final")
    write_bundle(plan_bundle(str(repo), {"adapters": uploads.named}))
    shutil.copytree(uploads.root / "newer", repo / "checkpoint-9")
    named = {"acme": uploads.named["globex"], "own": "checkpoint-9"}
    with pytest.raises(BundleError, match="--force"):
        plan_bundle(str(repo), {"adapters": named})
    write_bundle(plan_bundle(str(repo), {"adapters": named}, force=True))
    assert (repo / "adapters/acme/adapter_model.safetensors.bak").exists()
    saved = tomllib.loads((repo / "handrail.toml").read_text())
    assert saved["adapters"] == {"acme": "adapters/acme", "own": "checkpoint-9"}
    with EndpointHandler(shutil.move(repo, tmp_path / "moved"), prompt_format="raw", extend_host=False) as handler:
        assert [author(uploads, handler(payload(name))) for name in named] == ["globex", "newer"]
