import json
import shutil

import pytest

from handrail.checkpoint.best_checkpoint import best_checkpoint_warning
from handrail.opening.checkpoint import open_checkpoint
from tests.support.uploads import assert_holds, edit_json, opened, refusal, small, upload, write_tokenizer


def lay_out(repo, root, *folders):
    for folder in folders:
        shutil.copytree(repo, root / folder, dirs_exist_ok=True)
    return root


@pytest.mark.parametrize(
    ("folders", "found"),
    [
        (["a/b/c"], "a/b/c"),
        (["checkpoint-90", "checkpoint-1000", "checkpoint-500"], "checkpoint-1000"),
        ([".", "checkpoint-10", "other"], "."),
        (["run", "run/checkpoint-10"], "run"),
        (["run/checkpoint-2", "run/checkpoint-10", ".cache/old"], "run/checkpoint-10"),
    ],
)
def test_the_model_is_found(repo, tmp_path, folders, found):
    root = lay_out(repo, tmp_path / "root", *folders)
    assert opened(root).folder == root / found


@pytest.mark.parametrize("folders", [("red", "blue"), ("final", "checkpoint-5"), ("a/checkpoint-1", "b/checkpoint-2")])
def test_unrelated_models_are_refused_by_name_until_one_is_chosen(repo, tmp_path, folders):
    root = lay_out(repo, tmp_path / "root", *folders)
    assert all(word in refusal(root) for word in (*folders, "subfolder"))
    (root / "handrail.toml").write_text(f'subfolder = "{folders[0]}"')
    assert opened(root).folder == root / folders[0]
    assert opened(root, subfolder=folders[1].replace("/", "\\") + "/").folder == root / folders[1]


def test_a_link_to_the_last_checkpoint_is_no_second_model(repo, tmp_path):
    root = lay_out(repo, tmp_path / "root", "checkpoint-2", "checkpoint-4")
    (root / "last-checkpoint").symlink_to("checkpoint-4")
    assert opened(root).folder == root / "checkpoint-4"
    (root / "chosen").symlink_to("checkpoint-2")
    assert all(word in refusal(root) for word in ("several models", "chosen", "checkpoint-4"))


@pytest.mark.parametrize("subfolder", ["absent", "../repo"])
def test_a_subfolder_must_be_in_the_repo(repo, tmp_path, subfolder):
    assert "There are models in: real" in refusal(lay_out(repo, tmp_path / "root", "real"), subfolder=subfolder)


def test_an_unfinished_last_checkpoint_is_not_passed_over(repo, tmp_path):
    root = lay_out(repo, tmp_path / "root", "checkpoint-1", "checkpoint-2")
    (root / "checkpoint-2/model.safetensors").unlink()
    assert "checkpoint-2 has no weights" in refusal(root)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("q4.gguf", "llama.cpp"), ("all.zip", "Unpack"), ("best.safetensors", "Name the"), ("optimizer.pt", "Upload all")],
)
def test_other_formats_are_named(repo, name, advice):
    (repo / "model.safetensors").rename(repo / name)
    assert advice in refusal(repo)


def test_the_path_comes_from_the_environment(repo, monkeypatch):
    monkeypatch.delenv("HF_MODEL_DIR", raising=False)
    monkeypatch.delenv("HF_MODEL_ID", raising=False)
    assert "HF_MODEL_DIR" in refusal("")
    monkeypatch.setenv("HF_MODEL_ID", "/not/there")
    assert "There is no folder /not/there" in refusal("")
    monkeypatch.setenv("HF_MODEL_DIR", str(repo))
    assert open_checkpoint("", {}).folder == repo
    assert "is a file" in refusal(repo / "config.json")
    assert refusal("https://huggingface.co/owner/name/tree/main").endswith("Hub id: owner/name")


def test_a_tokenizer_is_taken_from_above_but_never_from_another_model(model, tmp_path):
    upload(model, tmp_path / "run/checkpoint-5", tokenizer=False)
    upload(model, tmp_path / "other")
    assert "has no tokenizer" in refusal(tmp_path, subfolder="run")
    upload(small(seed=1), tmp_path)
    assert "has no tokenizer" in refusal(tmp_path, subfolder="run")
    write_tokenizer(tmp_path / "run")
    assert f"The tokenizer comes from {tmp_path}/run." in opened(tmp_path, subfolder="run").notes


def test_shards(model, tmp_path):
    upload(model, tmp_path, max_shard_size="50KB")
    index, shards = tmp_path / "model.safetensors.index.json", sorted(tmp_path.glob("model-*"))
    shutil.copy(shards[0], tmp_path / "model-00001-of-00009.safetensors")
    assert_holds(opened(tmp_path), model)

    saved = shards[1].read_bytes()
    shards[1].unlink()
    assert f"lacks 1 of its {len(shards)} shards: {shards[1].name}" in refusal(tmp_path)
    edit_json(index, weight_map={})
    assert "has no weight_map" in refusal(tmp_path)
    index.unlink()
    assert "different saves" in refusal(tmp_path)
    (tmp_path / "model-00001-of-00009.safetensors").unlink()
    assert shards[1].name in refusal(tmp_path)
    shards[1].write_bytes(saved)
    assert_holds(opened(tmp_path), model)

    shutil.copy(shards[0], shards[1])
    assert "is stored twice" in refusal(tmp_path)
    shutil.copy(shards[0], tmp_path / "model.safetensors")
    assert "different saves" in refusal(tmp_path)


@pytest.mark.once
def test_a_best_checkpoint_that_is_not_served_is_pointed_out(repo, tmp_path):
    run = tmp_path / "run"

    def warning(path=run, **settings):
        return best_checkpoint_warning(open_checkpoint(str(path), settings).files.folder)

    lay_out(repo, run, "checkpoint-10", "checkpoint-20", "checkpoint-30")
    assert warning() is None
    for step, best in {10: 10, 20: 20, 30: 20}.items():
        state = {"global_step": step, "best_metric": 0.25, "best_model_checkpoint": f"C:\\out\\checkpoint-{best}"}
        (run / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    assert "checkpoint-30 is served. Set subfolder to checkpoint-20" in warning()
    assert "names checkpoint-20 as the best" in warning(subfolder="checkpoint-10")
    assert warning(subfolder="checkpoint-20") is None and warning(run / "checkpoint-20") is None
    assert "checkpoint-20 is not in this repo" in warning(run / "checkpoint-30")
    lay_out(repo, run, ".")  # as load_best_model_at_end leaves it
    assert warning() is None
    upload(small(seed=1), run)
    assert "differ from its own" in warning()
    (run / "checkpoint-30/trainer_state.json").write_text("{")
    assert warning() is None
