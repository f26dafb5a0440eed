"""`bundle --push` with the real huggingface_hub client, against a small Hub on loopback."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.repocard import RepoCard
from typer.testing import CliRunner

from handrail.check.report import check_model
from handrail.checkpoint.draft_file import DRAFT_FILE, encode_draft_file, model_digest
from handrail.cli.app import app
from handrail.core.draft_table import DraftTable
from handrail.core.errors import HandrailError
from handrail.core.prompt import Text
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.deploy import push as pushing
from handrail.deploy.bundle import HANDLER
from handrail.deploy.card import without_local_paths
from handrail.service.assembly import load_service
from tests.checkpoint.test_tokenizer_versions import write_base
from tests.support.deploy import contents, hub_stand_in, write_files
from tests.support.uploads import assert_holds, assert_loads, edit_json, opened, small, upload, upload_adapter

BUNDLE = {"handler.py", "handrail.toml", "requirements.txt", "handrail.zip"}
TOKEN = "hf_" + "x" * 34
OLD_TEMPLATE = "OLD{{ messages[0].content }}"
once = pytest.mark.once


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("handrail.repo.hub.time", SimpleNamespace(sleep=lambda _: None))
    with hub_stand_in(monkeypatch) as hub:
        monkeypatch.setenv("HF_TOKEN", "hf_write")
        yield hub


def push(folder, *flags):
    command = ["bundle", str(folder), "--push", "me/model", *map(str, flags)]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def prompt_of(folder):
    report = check_model(str(folder), {}, generate=False)
    assert not report.fault
    return report.prompt["text"]


def test_the_served_checkpoint_goes_up_in_one_private_commit(folder, tmp_path, hub, monkeypatch):
    run = tmp_path / "run"
    model = {f"checkpoint-20/{name}" for name in contents(folder)}
    for name in ("checkpoint-10", "checkpoint-20"):
        shutil.copytree(folder, run / name)
    write_files(run, dict.fromkeys([".env", "handler.py", "checkpoint-20/optimizer.pt", "LICENSE"], "mine"))
    monkeypatch.setenv("HF_TOKEN", "hf_read")
    with pytest.raises(HandrailError, match="Set HF_TOKEN"):
        push(run, "--force")
    monkeypatch.setenv("HF_TOKEN", "hf_write")
    assert "me/model is private" in push(run)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    sent = {name: data for name, data in contents(run).items() if name in {*BUNDLE, *model, "LICENSE"}}
    assert hub.commits == [("/api/models/me/model/commit/main", sent)]


@once
def test_data_secrets_and_links_stay_at_home_and_are_listed(folder, tmp_path, hub):
    needed = {*contents(folder), *BUNDLE, "README.md"}
    private = ["train.jsonl", "prod.env", "service-account.json", "train.py", "training_args.bin", "license_key.txt"]
    write_files(folder, dict.fromkeys([*private, "mlruns/0/meta.yaml", "README.md", "../outside"], "{}"))
    for name in ("notes.txt", "LICENSE"):
        (folder / name).symlink_to(tmp_path / "outside")
    hub.private = False
    shown = push(folder)
    assert hub.files.keys() == needed
    assert shown.index("me/model is PUBLIC") < shown.index("Upload ")
    assert all(name in shown.partition("Left out")[2] for name in (*private, "mlruns/", "notes.txt", "LICENSE"))


@once
def test_include_adds_files_but_a_secret_or_a_link_only_by_its_name(folder, tmp_path, hub):
    needed = {*contents(folder), *BUNDLE}
    write_files(folder, dict.fromkeys(["a.png", "docs/b.md", "docs/.git/c", "docs/prod.env", "d.pem", "../out"], "x"))
    (folder / "docs/link").symlink_to(tmp_path / "out")
    push(folder, "--include", "*.png", "--include", "docs", "--include", "d.pem")
    assert hub.files.keys() == needed | {"a.png", "docs/b.md", "d.pem"}
    for pattern in ("*.jpg", "../out", tmp_path / "out"):
        with pytest.raises(HandrailError, match="names nothing inside"):
            push(folder, "--include", pattern)
    assert len(hub.commits) == 1


@once
def test_a_snapshot_in_the_hubs_cache_goes_up_though_it_is_all_links(folder, tmp_path, hub):
    files = contents(write_files(folder, {"README.md": "Mine", "LICENSE": "MIT"}))
    (snapshot := tmp_path / "cache/snapshots/abc").mkdir(parents=True)
    for number, (name, data) in enumerate(files.items()):
        write_files(tmp_path / "cache/blobs", {str(number): data})
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    push(snapshot)
    assert hub.files.items() >= files.items()


@once
def test_code_goes_up_with_what_it_imports_and_reads(folder, hub):
    needed = {*contents(folder), *BUNDLE}
    code = {
        "handler.py": f"{HANDLER}\nimport credentials, rules\n",
        "rules.py": "FILES = 'data/labels.json', 'service-account.json', 'tfidf.json', 'train.jsonl'",
        "modeling_mine.py": "from .layers import Layer",
        "requirements.txt": "-r more.txt\n",
    }
    rest = dict.fromkeys(["layers.py", "data/labels.json", "more.txt", "tfidf.json"], "")
    withheld = ["service-account.json", "credentials.py", "train.jsonl"]
    write_files(folder, code | rest | dict.fromkeys(["train.py", "data/customers.csv", *withheld], ""))
    hub.files = {"rules/__init__.py": b"old"}
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.Model"})
    shown = push(folder)
    assert hub.files.keys() == {*needed, *code, *rest}
    assert all(f"--include {name}" in shown for name in withheld) and "Rename tfidf.json" in shown


@once
def test_no_token_goes_up_in_a_file_that_serving_needs(folder, tmp_path, hub):
    arguments = {"template": "qwen", "system": "Be brief.", "hub_token": TOKEN, "dataset": "/home/me/private.jsonl"}
    write_files(folder, {"args.json": json.dumps(arguments), "handler.py": f"{HANDLER}\nlogin('{TOKEN}')\n"})
    edit_json(folder / "tokenizer_config.json", token=TOKEN)
    with pytest.raises(HandrailError, match="nothing was uploaded: handler.py holds an access token"):
        push(folder)
    write_files(folder, {"handler.py": HANDLER})
    push(folder)
    assert not any(text.encode() in data for data in hub.files.values() for text in (TOKEN, "private.jsonl"))
    assert "Be brief." in prompt_of(write_files(tmp_path / "clone", hub.files))


@once
@pytest.mark.parametrize("home", ["outside", "base/inside"])
def test_a_named_adapter_keeps_its_version_on_the_host(tmp_path, hub, home):
    base, folder = tmp_path / "base", tmp_path / home
    upload_adapter(folder, base)
    arguments = {"template": "qwen", "system": "Sort parcels.", "hub_token": TOKEN}
    files = {"args.json": json.dumps(arguments), "handrail.toml": "bos_tokens = 2\neos_token_id = 7"}
    write_files(folder, files | {"chat_template.jinja": "{% for m in messages %}[{{ m.content }}]{% endfor %}"})

    def version(path, **settings):
        with closing(load_service(str(path), settings)) as service:
            [prepared] = service.prepare([Request(Text("Hi"), SamplingParams(), adapter_id="acme")])
            return prepared.prompt_text, prepared.engine_request.eos_token_ids, prepared.identity.digest

    before = version(base, adapters={"acme": str(folder)})
    push(base, "--adapters", f"acme={folder}")
    assert not any(TOKEN.encode() in data for data in hub.files.values())
    assert version(write_files(tmp_path / "clone", hub.files)) == before
    assert "[Sort parcels.][Hi]" in before[0] and 7 in before[1]


@once
def test_a_base_adapters_and_a_draft_in_the_folder_are_found_on_the_host(tmp_path, hub):
    run = tmp_path / "run"
    upload_adapter(run / "acme/checkpoint-3", run / "base")
    model = upload_adapter(run / "lora", run / "base")  # which names its base by an absolute path
    upload(small(seed=2), run / "draft")
    upload(small(seed=3), run / "unused")
    write_files(run, {"handrail.toml": 'subfolder = "lora"\nadapters = {acme = "acme"}\n'})
    hub.files = {f"acme/checkpoint-9/{name}": data for name, data in contents(run / "lora").items()}
    push(run, "--draft-model", run / "draft")
    shutil.rmtree(run)
    served = assert_loads(clone := write_files(tmp_path / "clone", hub.files), model)
    assert (served.adapters["acme"].folder.path, served.draft.folder) == (clone / "acme/checkpoint-3", clone / "draft")
    assert not (clone / "unused").exists()
    assert not [path for path, data in hub.commits[0][1].items() if "adapter_config" in path and bytes(run) in data]


@once
def test_a_named_adapter_on_full_weights_goes_up_without_the_path_of_its_base(tmp_path, hub):
    upload_adapter(tmp_path / "run/acme", run := tmp_path / "run")
    assert bytes(run) in (run / "acme/adapter_config.json").read_bytes()
    write_files(run, {"handrail.toml": 'adapters = {acme = "acme"}\n'})
    push(run)
    shutil.rmtree(run)
    assert bytes(run) not in hub.files["acme/adapter_config.json"]
    assert opened(write_files(tmp_path / "clone", hub.files)).adapters.keys() == {"acme"}


@once
def test_weights_that_were_trained_beside_an_adapter_go_up_as_safetensors(tmp_path, hub):
    model = upload_adapter(run := tmp_path / "run", tmp_path / "base")
    (norm := model.base_model.model.model.norm.weight).data += 1
    torch.save({"base_model.model.model.norm.weight": norm.data}, run / "non_lora_state_dict.bin")
    push(run)
    assert not [name for name in hub.files if name.endswith(".bin")]
    assert_loads(write_files(tmp_path / "clone", hub.files), model)


@once
@pytest.mark.parametrize("where", ["run/acme", "elsewhere"])
@pytest.mark.parametrize(
    ("file", "text"), [("README.md", "- Transformers 5.1.0"), ("config.json", '{"transformers_version": "5.1.0"}')]
)
def test_a_named_adapter_keeps_the_token_ids_of_its_training(tmp_path, hub, where, file, text):
    upload_adapter(adapter := tmp_path / where / "checkpoint-3", run := tmp_path / "run", model=small(vocab_size=262))
    write_base(run, "SmolLM2")
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    write_files(adapter.parent, {file: text})
    named = "acme" if where == "run/acme" else adapter.parent
    expected = opened(run, adapters={"acme": str(named)}).adapters["acme"].tokenizer.encode("a  12")
    push(run, "--adapters", f"acme={named}")
    served = opened(write_files(tmp_path / "clone", hub.files))
    assert served.adapters["acme"].tokenizer.encode("a  12") == expected != served.tokenizer.encode("a  12")


@once
@pytest.mark.parametrize("card", ["README.md", "readme.md"])
def test_an_old_card_does_not_change_an_adapters_token_ids(tmp_path, hub, card):
    upload_adapter(run := tmp_path / "run", base := tmp_path / "base", model=small(vocab_size=262))
    write_base(base, "SmolLM2")
    edit_json(run / "adapter_config.json", peft_version="0.19.0")
    (run / "README.md").unlink()
    hub.files = {card: b"- Transformers 4.51.3\n"}
    push(run)
    served = opened(write_files(tmp_path / "clone", hub.files)).tokenizer
    assert served.encode("a  12") == opened(run).tokenizer.encode("a  12") != opened(base).tokenizer.encode("a  12")


@once
def test_the_card_of_weights_that_stay_behind_does_not_change_token_ids(tmp_path, hub):
    for each in (run := tmp_path / "run", run / "v2"):
        upload(small(vocab_size=262), each)
        write_base(each, "SmolLM2")
    write_files(run, {"README.md": "- Transformers 5.1.0\n"})
    push(run, "--subfolder", "v2")
    served = opened(write_files(tmp_path / "clone", hub.files)).tokenizer
    assert served.encode("a  12") == opened(run).tokenizer.encode("a  12")


@once
def test_a_copied_adapter_takes_no_files_from_the_folders_above_it(tmp_path, hub):
    run, adapter = tmp_path / "run", tmp_path / "acme"
    upload_adapter(adapter, run / "base", model=small(vocab_size=262))
    write_base(run / "base", "SmolLM2")
    edit_json(adapter / "adapter_config.json", peft_version="0.17.0")
    edit_json(shutil.copyfile(run / "base/tokenizer_config.json", run / "tokenizer_config.json"), backend="tokenizers")
    checked = opened(run, adapters={"acme": str(adapter)})
    push(run, "--adapters", f"acme={adapter}")
    for bundle in (run, write_files(tmp_path / "clone", hub.files)):
        own = opened(bundle).adapters["acme"].tokenizer
        assert own.encode("a  12") == checked.adapters["acme"].tokenizer.encode("a  12")
        assert own.encode("a  12") != checked.tokenizer.encode("a  12")


@once
def test_a_url_with_a_password_is_a_secret_unless_that_is_a_placeholder(folder, hub):
    secret = "postgres://me:s3cr%40t@db.example/x"
    blanks = ["${PASSWORD}", "$PASSWORD", "{password}", "%s", "<password>", "8080/a", "8080?to=a"]
    harmless = "".join(f"# https://me:{each}@db.example\n" for each in blanks)
    files = {"handler.py": f"{HANDLER}\nimport rules\n", "rules.py": f"{harmless}A = 'db.json'", "db.json": secret}
    for name, text in {"requirements.txt": f"--extra-index-url {secret}\n", "rules.py": f"A = '{secret}'"}.items():
        write_files(folder, files | {"requirements.txt": harmless, name: text})
        with pytest.raises(HandrailError, match=f"nothing was uploaded: {name} holds .* a password"):
            push(folder)
    write_files(folder, files)
    assert "db.json seems to hold a secret" in push(folder)
    assert "rules.py" in hub.files and "db.json" not in hub.files


def an_adapter(folder):
    upload_adapter(folder, folder.parent / "base")


def shards(folder):
    upload(small(seed=1), folder, max_shard_size="20KB")


def a_template(folder):
    write_files(folder, {"chat_template.jinja": OLD_TEMPLATE, "args.json": '{"template": "a", "system": "OLD"}'})


def a_model_with_extras(folder):
    upload(small(seed=1), folder)
    a_template(folder)
    extras = ["vit.safetensors", "vit.bin", "joint_head.safetensors", "additional_chat_templates/default.jinja"]
    write_files(folder, dict.fromkeys(extras, "old"))


@once
@pytest.mark.parametrize(
    ("write_old", "old", "new", "is_kept"),
    [
        (shards, "checkpoint-1000", "checkpoint-600", True),
        (shards, "v1", "v2", True),
        (shards, "v1", ".", True),
        (shards, ".", ".", False),
        (shards, ".", "checkpoint-600", False),
        (an_adapter, ".", ".", False),
        (an_adapter, ".", "final", False),
        (a_template, ".", ".", False),
        (a_model_with_extras, ".", ".", False),
        (a_model_with_extras, ".", "final", False),
    ],
)
def test_one_commit_makes_the_repo_serve_what_was_checked(tmp_path, hub, write_old, old, new, is_kept):
    write_old(tmp_path / "old" / old)
    unrelated = dict.fromkeys([".gitattributes", "README.md", "plot.png", "model.gguf", "evals/config.json"], b"x")
    hub.files = dict(before := contents(tmp_path / "old") | unrelated)
    model = upload(small(), (run := tmp_path / "run") / new)
    shown = push(run)
    clone = write_files(tmp_path / "clone", hub.files)
    assert_holds(opened(clone), model)
    assert prompt_of(clone) == prompt_of(run) and len(hub.commits) == 1
    assert hub.files.items() >= (before if is_kept else unrelated).items()
    assert all(path in shown.partition("Delete")[2] for path in before.keys() - hub.files.keys())
    assert "subfolder" not in (run / "handrail.toml").read_text()


@once
def test_a_template_that_other_weights_hid_from_the_check_is_not_served(folder, tmp_path, hub):
    model = upload(small(), folder / "v2")
    edit_json(folder / "v2/tokenizer_config.json", drop=["chat_template"])
    hub.files = {"chat_template.jinja": OLD_TEMPLATE.encode(), "tokenizer_config.json": b'{"chat_template": "{{ 1 }}"}'}
    push(folder, "--subfolder", "v2")
    assert_holds(opened(clone := write_files(tmp_path / "clone", hub.files)), model)
    assert prompt_of(clone) == prompt_of(folder)


def test_an_old_card_is_kept_but_does_not_choose_the_tokenizers_rules(folder, hub):
    hub.files = {"README.md": b"# Mine\n- Transformers 5.1.0\n- Datasets 4.0\n"}
    push(folder)
    assert hub.files["README.md"] == b"# Mine\n- Datasets 4.0\n"


def test_the_repos_gitignore_drops_no_file(folder, hub):
    hub.files = {".gitignore": b"*.safetensors"}
    push(folder)
    assert hub.files.keys() == {*contents(folder), ".gitignore"}


def test_a_commit_made_meanwhile_stops_the_push(folder, hub, monkeypatch):
    def late(commit, push=pushing.push):
        hub.head = "b" * 40
        push(commit)

    monkeypatch.setattr(pushing, "push", late)
    with pytest.raises(HandrailError, match="changed meanwhile"):
        push(folder)
    assert not hub.commits


def test_the_card_that_peft_wrote_goes_up_without_its_local_base(tmp_path, hub):
    upload_adapter(repo := tmp_path / "repo", base := tmp_path / "base")
    card = f"---\nbase_model: {base}\nlibrary_name: peft\ntags:\n- base_model:adapter:{base}\n- lora\n---\n# Mine é\n"
    (repo / "README.md").write_text(card)
    push(repo)
    assert hub.files["README.md"].decode() == "---\nlibrary_name: peft\ntags:\n- lora\n---\n# Mine é\n"
    assert (repo / "README.md").read_text() == card


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("base_model: ./base", {"base_model": "org/base"}),
        ("base_model: ''", {"base_model": "org/base"}),
        ("base_model: ['C:\\base', a/b]", {"base_model": ["a/b"]}),
        ("datasets: [/data/train.jsonl]\nlicense: mit", {"license": "mit"}),
        ("base_model:   a/b  # mine", None),
    ],
)
def test_only_paths_are_corrected_in_a_card(tmp_path, written, sent):
    (card := tmp_path / "README.md").write_text(f"---\n{written}\n---\nText")
    text = without_local_paths(card, "org/base").decode()
    assert RepoCard(text).data.to_dict() == sent if sent else text == card.read_text()


@pytest.mark.parametrize(
    ("licence", "status", "words"),
    [
        ("my own", 200, '"license".*\n.*Correct'),
        ("mit", 400, "Correct"),
        ("mit", 403, "HF_TOKEN"),
        ("mit", 500, "again"),
    ],
)
def test_only_an_upload_that_may_work_later_is_to_be_run_again(folder, hub, licence, status, words):
    (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    hub.commit_status = status
    with pytest.raises(HandrailError, match=words) as caught:
        push(folder)
    assert ("again" in str(caught.value)) == (status == 500)


@once
@pytest.mark.parametrize(
    ("private", "typed", "flags", "goes_up"),
    [
        (True, "", (), True),
        (False, "y\n", (), True),
        (False, "", ("--include", DRAFT_FILE), True),
        (False, "\n", (), False),
        (False, "", ("--include", "*.json"), False),
    ],
)
def test_a_draft_table_goes_to_a_public_repo_only_with_consent(folder, hub, private, typed, flags, goes_up):
    checkpoint = opened(folder)
    (folder / DRAFT_FILE).write_bytes(encode_draft_file(DraftTable(), model_digest(checkpoint.weights, None)))
    push(folder)
    hub.private, hub.files[DRAFT_FILE] = private, b"that of an earlier model"
    command = ["bundle", str(folder), "--push", "me/model", *flags]
    shown = CliRunner().invoke(app, command, typed, catch_exceptions=False).stdout
    assert hub.files.get(DRAFT_FILE) == ((folder / DRAFT_FILE).read_bytes() if goes_up else None)
    assert ("Upload that too?" in shown) == (not private and DRAFT_FILE not in flags)
