import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from fnmatch import fnmatch

import pytest
import transformers
from typer.testing import CliRunner

from handrail import EndpointHandler
from handrail.check.report import check_model
from handrail.cli.app import app
from handrail.core.errors import HandrailError
from handrail.core.settings_sources import resolve_settings
from handrail.deploy import container
from handrail.deploy.bundle import HANDLER, plan_bundle, write_bundle
from handrail.deploy.settings_file import STARTER, presets
from tests.support.deploy import contents, write_files
from tests.support.uploads import edit_json, mark_as_8_bit, upload_adapter, write_tokenizer

FILES = {"handler.py", "handrail.toml", "requirements.txt", "handrail.zip"}
# As hf-serve loads a handler: the folder is not on sys.path, and the module is not in sys.modules.
ALONE = """
import asyncio, importlib.util, inspect, json, sys
sys.modules.update(dict.fromkeys(["tomlkit", "uvicorn"]))
spec = importlib.util.spec_from_file_location("handler", sys.argv[1] + "/handler.py")
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
assert not {"starlette", "torch"} & set(sys.modules)
handler = module.EndpointHandler(sys.argv[1])
async def call():
    return handler({"inputs": "Hi", "parameters": {"max_new_tokens": 4}})
import handrail.server.mount
assert "<script" in handrail.server.playground.render_page()
assert "def mount" in inspect.getsource(handrail.server.mount.mount)  # Triton compiles kernels from their source
print(json.dumps([handrail.__file__, asyncio.run(call())]))
"""


def bundle(folder, **options):
    return write_bundle(plan_bundle(str(folder), **options))


def settings_of(folder):
    return tomllib.loads((folder / "handrail.toml").read_text())


def as_hub_cache(folder, cache):
    """Return a Hub-cache snapshot of the files that the host would download, each a link to a blob."""
    (cache / "blobs").mkdir(parents=True)
    (snapshot := cache / "snapshot").mkdir()
    for number, (name, data) in enumerate(contents(folder).items()):
        if not any(fnmatch(name, pattern) for pattern in container.SKIPPED):
            (cache / f"blobs/{number}").write_bytes(data)
            (snapshot / name).symlink_to(f"../blobs/{number}")
    return snapshot


def test_a_bundle_runs_on_its_own_code_from_a_read_only_hub_cache(folder, tmp_path):
    with EndpointHandler(folder, runner="sequential") as handler:
        expected = handler({"inputs": "Hi", "parameters": {"max_new_tokens": 4}})
    assert bundle(folder) == dict.fromkeys(FILES, "written")
    snapshot = as_hub_cache(folder, tmp_path / "cache")
    before = contents(tmp_path / "cache")  # root may write anywhere, so the mode alone would prove nothing
    snapshot.chmod(0o555)
    run = subprocess.run([sys.executable, "-B", "-c", ALONE, snapshot], capture_output=True, text=True, timeout=120)
    snapshot.chmod(0o755)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [f"{snapshot}/handrail.zip/handrail/__init__.py", expected]
    assert contents(tmp_path / "cache") == before


def test_a_second_run_upgrades_the_code_and_keeps_the_rest(folder):
    bundle(folder, preset="inst_chat")
    assert set(bundle(folder).values()) == {"unchanged"}
    current = (folder / "handrail.zip").read_bytes()
    with zipfile.ZipFile(folder / "handrail.zip", "a") as archive:
        archive.writestr("handrail/stale.py", "")
    (folder / "handler.py").write_text(HANDLER + "    mine = True\n")
    (folder / "handrail.toml").write_text(presets()["inst_chat"].replace("256", "99"), "utf-16", newline="\r\n")
    expected = contents(folder) | {"handrail.zip": current}
    assert bundle(folder, preset="inst_chat")["handrail.zip"] == "updated"
    assert contents(folder) == expected


@pytest.mark.parametrize("name", ["handler.py", "handrail.zip", "handrail.toml"])
def test_the_users_file_is_replaced_only_by_force_and_never_lost(folder, name):
    (folder / name).write_text("top_k = 5\n")
    (folder / f"{name}.bak").write_text("older")
    before = contents(folder)
    with pytest.raises(HandrailError, match=f"own {name}.*--force"):
        bundle(folder, preset="inst_chat")
    assert contents(folder) == before
    bundle(folder, preset="inst_chat", force=True)
    assert [(folder / f"{name}{end}").read_text() for end in (".bak", ".1.bak")] == ["older", "top_k = 5\n"]
    assert (folder / "handrail.toml").read_text() == presets()["inst_chat"]


def test_a_faulty_model_is_refused_before_anything_is_written(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(HandrailError, match="Nothing was written.*no weights"):
        bundle(folder)
    assert not FILES & set(contents(folder))


def test_the_bundles_files_do_not_mislead_the_check(folder):
    before = check_model(str(folder), {}, "t4", generate=False)
    bundle(folder)
    assert check_model(str(folder), {}, "t4", generate=False) == before
    (folder / "model.safetensors").unlink()
    assert "zip" not in check_model(str(folder), {}, generate=False).fault


def test_links_into_a_cache_are_replaced_and_not_written_through(folder, tmp_path):
    (folder / "requirements.txt").write_bytes(b"einops\r\n")
    snapshot = as_hub_cache(folder, tmp_path / "cache")
    blobs = contents(tmp_path / "cache/blobs")
    bundle(snapshot)
    assert contents(tmp_path / "cache/blobs") == blobs
    assert (snapshot / "requirements.txt").read_bytes().startswith(b"einops\r\n# Handrail")


def test_flags_go_into_the_file_among_its_comments(folder):
    (folder / "handrail.toml").write_text("top_k = 5  # mine\n")
    prompt = 'Say "hi" \\ é\n'
    flags = ["--system-prompt", prompt, "--clamp", '{"top_p": [0.1, 1]}', "--stop", "A", "--trust-remote-code"]
    result = CliRunner().invoke(app, ["bundle", str(folder), "--top-k", "6", *flags])
    assert result.exit_code == 0, result.exception
    assert settings_of(folder) == {"top_k": 6, "system_prompt": prompt, "clamp": {"top_p": [0.1, 1]}, "stop": ["A"]}
    assert "# mine" in (folder / "handrail.toml").read_text()
    assert "HANDRAIL_TRUST_REMOTE_CODE" in result.stdout
    assert "Add extend_host" in result.stdout


def test_the_starters_suggestions_are_real_settings(tmp_path):
    lines = [line.removeprefix("# ") if " = " in line else line for line in STARTER.splitlines()]
    (file := tmp_path / "handrail.toml").write_text("\n".join(lines))
    assert resolve_settings({}, file).prompt_template.endswith("{input}\n\n### Response:\n")


@pytest.mark.parametrize(
    ("options", "stored", "needed"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"preset": "messages_4bit"}, False, True),
        ({"preset": "messages_4bit", "hardware": "cpu"}, False, False),
    ],
)
def test_bitsandbytes_is_added_where_it_is_needed(folder, options, stored, needed):
    if stored:
        mark_as_8_bit(folder)
    assert (b"bitsandbytes" in plan_bundle(str(folder), **options).files["requirements.txt"]) == needed


def test_a_change_of_preset_drops_the_old_one_and_keeps_the_model(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "other")
    bundle(tmp_path, preset="chatml_8bit", settings={"subfolder": "other"}, hardware="cpu")
    bundle(tmp_path, preset="inst_chat", force=True)
    assert settings_of(tmp_path) == tomllib.loads(presets()["inst_chat"]) | {"subfolder": "other"}
    assert "bitsandbytes" not in (tmp_path / "requirements.txt").read_text()


def test_a_change_of_preset_is_checked_without_the_old_settings(folder, tmp_path):
    write_tokenizer(folder, chat_template="{{ raise_exception('Broken') }}")
    bundle(folder, preset="inst_chat")  # which has a template of its own
    before = contents(tmp_path)
    with pytest.raises(HandrailError, match="Nothing was written.*Broken"):
        bundle(folder, preset="json_extractor", force=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [folder]


def test_the_check_before_a_change_of_preset_is_the_check_after_it(tmp_path):
    upload_adapter(repo := tmp_path / "repo", tmp_path / "base")
    edit_json(repo / "adapter_config.json", base_model_name_or_path="../base")
    bundle(repo, preset="inst_chat")
    planned = plan_bundle(str(repo), preset="json_extractor", force=True)
    write_bundle(planned)
    assert planned.report == plan_bundle(str(repo)).report


def test_what_would_fail_only_on_the_endpoint_is_pointed_out(folder, tmp_path):
    assert plan_bundle(str(folder)).warnings == []
    upload_adapter(tmp_path / "repo/rust-coder", tmp_path / "base")
    outside, skipped = plan_bundle(str(tmp_path / "repo")).warnings
    assert "--base-model" in outside
    assert "Rename the folder rust-coder" in skipped
    [family] = container.model_warnings(folder, plan_bundle(str(folder)).report.model | {"family": "smollm3"}, False)
    assert "smollm3" in family


@pytest.mark.skipif(transformers.__version__ != container.PINS["transformers"], reason="needs the container's pins")
def test_the_families_are_the_containers():
    tables = transformers.models.auto.modeling_auto
    causal, vision = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    assert container.FAMILIES.split() == sorted(causal)
    assert container.VISION_FAMILIES.split() == sorted(vision.keys() - causal.keys())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no/such"], "hf download"),
        (["{}", "--preset", "inst-chat"], "Did you mean inst_chat"),
        (["{}", "--push", "a/b/c"], "owner/name"),
        (["{}", "--top-p", "7"], "top_p"),
        (["{}", "--hardware", "t5"], "Unknown hardware"),
    ],
)
def test_bad_arguments_write_nothing(folder, arguments, words):
    result = CliRunner().invoke(app, ["bundle", *(argument.format(folder) for argument in arguments)])
    assert isinstance(result.exception, HandrailError)
    assert words in str(result.exception)
    assert not FILES & set(contents(folder))


def test_a_bundle_of_one_checkpoint_takes_along_what_it_reads_in_its_run(folder, tmp_path):
    checkpoint = shutil.copytree(folder, tmp_path / "run/checkpoint-20")
    edit_json(checkpoint / "tokenizer_config.json", drop=["chat_template"])
    arguments = json.dumps({"template": "qwen", "system": "Be brief.", "hub_token": "private"})
    template = "RUN{% for m in messages %}{{ m.content }}{% endfor %}"
    write_files(checkpoint.parent, {"chat_template.jinja": template, "args.json": arguments, "train.jsonl": "{}"})
    write_files(checkpoint.parent, {"README.md": "The run\n- Transformers 5.1.0\n", "checkpoint-20/README.md": "Mine"})
    assert bundle(checkpoint).keys() == FILES | {"chat_template.jinja", "args.json", "README.md"}
    assert (checkpoint / "README.md").read_text() == "Mine\n- Transformers 5.1.0\n"
    moved = shutil.move(checkpoint, tmp_path / "moved")
    assert check_model(str(moved), {}, generate=False).prompt["text"].startswith("RUNBe brief.")
    assert "private" not in (moved / "args.json").read_text()


def test_a_checkpoint_has_the_settings_of_its_run_and_its_bundle_keeps_them(folder, tmp_path):
    checkpoint = shutil.copytree(folder, tmp_path / "run/checkpoint-2")
    text = 'subfolder = "final"\nsystem_prompt = "Be brief."\nfixed = ["system_prompt"]\n[adapters]\nacme = "acme"\n'
    write_files(checkpoint.parent, {"handrail.toml": text, "handler.py": "import mine"})
    report = check_model(str(checkpoint), {}, generate=False)
    assert "Be brief." in report.prompt["text"] and "apart from adapters, subfolder" in " ".join(report.notes)
    with pytest.raises(HandrailError, match="run/handrail.toml.*--force"):
        plan_bundle(str(checkpoint), preset="inst_chat")
    write_bundle(planned := plan_bundle(str(checkpoint)))
    assert any("handler.py has code of its own" in warning for warning in planned.warnings)
    assert settings_of(checkpoint) == {"system_prompt": "Be brief.", "fixed": ["system_prompt"]}
    write_files(checkpoint, {"handrail.toml": ""})
    assert "Be brief." not in check_model(str(checkpoint), {}, generate=False).prompt["text"]


def test_variables_that_choose_the_model_are_written_down_and_others_are_named(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "other")
    monkeypatch.setenv("HANDRAIL_SUBFOLDER", "other")
    monkeypatch.setenv("HANDRAIL_SYSTEM_PROMPT", "Be brief.")
    write_bundle(planned := plan_bundle(str(tmp_path)))
    assert settings_of(tmp_path) == {"format_version": 1, "extend_host": True, "subfolder": "other"}
    assert [warning.split()[0] for warning in planned.warnings] == ["HANDRAIL_SYSTEM_PROMPT"]
