"""Files of weights that trainers leave beside a model or an adapter."""

import json
import pickle
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from handrail.checkpoint.trainer import read_trainer_record
from handrail.core.classifier import Classification
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.service.assembly import load_service
from tests.repo.test_hub import downloads, hub  # noqa: F401
from tests.support.uploads import (
    IDS,
    assert_loads,
    assert_serves,
    edit_json,
    edit_tensors,
    opened,
    refusal,
    save_value_head,
    small,
    train_in_full,
    upload_adapter,
    write_tensors,
)
from tests.support.vision import Oracle, random_image, serving

HEAD = {"head.weight": torch.ones(2, 32)}


@pytest.mark.parametrize(
    "file", ["non_lora_state_dict.bin", "non_lora_trainables.bin", "non_lora_state_dict.safetensors"]
)
@pytest.mark.parametrize("tied", [False, True])
def test_text_tensors_that_were_trained_beside_an_adapter_are_applied(tmp_path, file, tied):
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", model=small(tie_word_embeddings=tied))
    write_tensors(train_in_full(model, "norm|embed_tokens|q_proj.base_layer"), tmp_path / "adapter" / file)
    assert file in " ".join(assert_loads(tmp_path / "adapter", model).notes)


def test_a_file_with_every_tensor_of_pefts_model_is_applied_without_its_copies(tmp_path):
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", modules_to_save=["lm_head"])
    train_in_full(model, "layernorm")
    everything = {name: each.data for name, each in model.named_parameters() if "lora_" not in name}
    everything["base_model.model.model.layers.0.mlp.up_proj.weight"] = torch.zeros(1280, 1, dtype=torch.uint8)  # QLoRA
    torch.save(everything, tmp_path / "adapter/non_lora_state_dict.bin")
    assert_serves(tmp_path / "adapter", model)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "base")
    shutil.copy(tmp_path / "adapter/non_lora_state_dict.bin", tmp_path / "base")
    assert_loads(tmp_path / "base", merged)


def test_the_files_of_an_adapter_that_is_not_served_are_not_applied(tmp_path):
    torch.save(train_in_full(upload_adapter(tmp_path, tmp_path), "norm"), tmp_path / "non_lora_state_dict.bin")
    assert_loads(tmp_path, small(), use_adapter=False)


@pytest.mark.parametrize(("family", "file"), [("llava", "vit.safetensors"), ("qwen2_5_vl", "non_lora_state_dict.bin")])
def test_a_tower_that_was_trained_beside_an_adapter_is_applied(tmp_path, family, file):
    oracle, folder = Oracle(family, tmp_path / "base"), tmp_path / "adapter"
    model = oracle.adapted(folder, target_modules=["o_proj"])
    write_tensors(train_in_full(model, "vision_tower|visual|projector"), folder / file)
    chat = [[random_image(0), "What is it?"]]
    with serving(folder) as service:
        oracle.assert_matches(service, chat, model=model)
    with serving(oracle.folder, adapters={"acme": str(folder)}) as service:
        oracle.assert_matches(service, chat, model=model, adapter_id="acme")
        oracle.assert_matches(service, chat)


@pytest.mark.once
@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.mm_projector.0.weight": torch.ones(32, 8)}, "no place for"),
        ({"model.layers.7.input_layernorm.weight": torch.ones(32)}, "no place for"),
        ({"model.norm.weight": torch.ones(33)}, "[33]"),
    ],
)
def test_trained_tensors_that_do_not_fit_are_refused(repo, tensors, cause):
    torch.save(tensors, repo / "non_lora_trainables.bin")
    assert all(part in refusal(repo) for part in ("non_lora_trainables.bin", cause))


@pytest.mark.once
def test_a_checkpoint_without_the_tensors_that_its_run_saved_apart_is_refused(tmp_path):
    run = tmp_path / "run"
    model = upload_adapter(run, tmp_path / "base")
    shutil.copytree(shutil.copytree(run, tmp_path / "copy"), run / "checkpoint-5")
    torch.save({}, run / "non_lora_trainables.bin")
    assert opened(run).adapter and opened(run / "checkpoint-5").adapter
    torch.save(train_in_full(model, "norm"), run / "non_lora_trainables.bin")
    assert "lacks non_lora_trainables.bin" in refusal(run / "checkpoint-5")


@pytest.mark.once
@pytest.mark.parametrize(
    "file",
    [
        "joint_head.safetensors",
        "mm_projector.bin",
        "Head.PT",
        "ema.pth",
        "last.ckpt",
        "model (1).safetensors",
        "optimized.pt",
    ],
)
def test_weights_of_an_unknown_purpose_stop_the_load(repo, tmp_path, file):
    write_tensors(HEAD, repo / file)
    assert f"{file} holds weights" in refusal(repo)
    upload_adapter(tmp_path / "adapter", repo)
    assert file in " ".join(opened(tmp_path / "adapter").notes)  # training did not load it either
    shutil.move(repo / file, tmp_path / "adapter")
    assert f"{file} holds weights" in refusal(tmp_path / "adapter")
    assert f"{file} holds weights" in refusal(repo, adapters={"acme": str(tmp_path / "adapter")})


@pytest.mark.once
def test_unknown_weights_are_found_in_any_container_and_never_unpickled(repo, monkeypatch):
    writers = {
        "a.pkl": lambda file: file.write_bytes(pickle.dumps(HEAD)),
        "b.bin": lambda file: torch.save(HEAD, file, _use_new_zipfile_serialization=False),
        "c.bin": lambda file: save_file(HEAD, file),
        "d.npz": lambda file: np.savez(file, lora_a=np.ones(3)),
        "e.safetensors": lambda file: save_file({"visual.merger.weight": torch.ones(3)}, file),
    }
    monkeypatch.delattr(torch, "load")
    for name, write in writers.items():
        write(repo / name)
        assert f"{name} holds weights" in refusal(repo)
        (repo / name).unlink()


@pytest.mark.once
def test_files_with_a_known_purpose_are_passed_over_and_named(repo, model):
    unopened = (
        "optimizer.pt training_args.bin rng_state_3.pth random_states_0.pkl optim_world_size_2_rank_0.pt model.pt "
        "pytorch_model.bin consolidated.safetensors model-q4_k_m.gguf tf_model.h5 pytorch_model_fsdp.bin "
        "model.fp16.safetensors mtp.safetensors"
    )
    for name in unopened.split():
        (repo / name).write_text("never opened")
    torch.save({"input_ids": torch.arange(9)}, repo / "tokenized.pt")
    (repo / "train.bin").write_bytes(np.arange(99, dtype=np.uint16).tobytes())
    save_file({"mtp.fc.weight": torch.ones(3)}, repo / "extra.safetensors")
    notes = " ".join(assert_loads(repo, model).notes)
    assert all(name in notes for name in ("optimizer.pt", "model.pt", "tokenized.pt", "train.bin", "extra.safetensors"))


def assert_rewards(folder, model, head, **settings):
    ids = (*IDS, 2)  # it ends in the padding token, as a chat often does
    with torch.no_grad():
        hidden = model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    with closing(load_service(str(folder), settings)) as service:
        [reply] = service.generate([Request(TokenIds(ids), classification=Classification())])
    assert reply.labels[0]["score"] == pytest.approx(float(head(hidden).detach()), abs=2e-4)


@pytest.mark.parametrize("runner", ["fused", "packed", "sequential"])
def test_a_reward_models_value_head_gives_rewards(tmp_path, runner):
    folder = tmp_path / "adapter"
    model = upload_adapter(folder, tmp_path / "base", model=small(tie_word_embeddings=True))
    head = save_value_head(folder / "value_head.safetensors")
    (folder / "training_args.yaml").write_text("stage: rm\ntemplate: qwen\n")
    assert_rewards(folder, model, head, runner=runner)


def test_a_value_head_among_the_weights_gives_rewards(repo, model):
    head = torch.nn.Linear(32, 1)
    edit_tensors(repo / "model.safetensors", lambda saved: saved | head.state_dict(prefix="v_head.summary."))
    (repo / "args.json").write_text('{"rlhf_type": "rm"}')
    assert_rewards(repo, model, head, runner="sequential")


@pytest.mark.once
@pytest.mark.parametrize(
    ("file", "text", "rewards"),
    [
        ("llamaboard_config.yaml", "train.training_stage: Reward Modeling", True),
        ("trainer_state.json", json.dumps({"log_history": [{"loss": 1}, {"eval_accuracy": 0.7}]}), True),
        ("trainer_state.json", json.dumps({"log_history": [{"loss": 1, "reward": 0.2}]}), False),
        ("training_args.yaml", "stage: ppo", False),
        ("README.md", "", False),
    ],
)
def test_the_trainer_says_whether_a_value_head_is_a_reward_models(repo, file, text, rewards):
    save_value_head(repo / "value_head.bin")
    (repo / file).write_text(text)
    checkpoint = opened(repo)
    assert bool(checkpoint.classifier) == rewards
    assert ("value head in value_head.bin is not used" in " ".join(checkpoint.notes)) != rewards
    summary = read_trainer_record(checkpoint.files.folder).as_file()
    (repo / file).unlink()
    (repo / "args.json").write_bytes(summary or b"{}")
    assert bool(opened(repo).classifier) == rewards


@pytest.mark.once
def test_a_named_adapter_brings_no_text_tensors_and_no_reward_model(tmp_path):
    folder, base = tmp_path / "acme", tmp_path / "base"
    model, adapters = upload_adapter(folder, base, model=small(tie_word_embeddings=True)), {"acme": str(folder)}
    torch.save(
        {name: each.data for name, each in model.named_parameters() if "lora_" not in name},
        folder / "non_lora_trainables.bin",
    )
    save_value_head(folder / "value_head.safetensors")
    assert "value head beside the adapter acme" in " ".join(opened(base, adapters=adapters).notes)
    torch.save(train_in_full(model, "model.norm"), folder / "non_lora_trainables.bin")
    assert "its own model.norm.weight" in refusal(base, adapters=adapters)
    assert "changes its base with the weights in non_lora_trainables.bin" in refusal(folder, adapters=adapters)
    (folder / "training_args.yaml").write_text("stage: rm")
    assert "reward model" in refusal(base, adapters=adapters)


@pytest.mark.once
def test_a_reward_model_needs_its_own_head(repo):
    (repo / "training_args.yaml").write_text("stage: rm")
    assert "has no value head" in refusal(repo)
    save_file({"v_head.summary.weight": torch.ones(1, 8)}, repo / "value_head.safetensors")
    assert "[1, 8]" in refusal(repo)
    save_file({"v_head.0.weight": torch.ones(8, 32)}, repo / "value_head.safetensors")
    assert "v_head.0.weight" in refusal(repo)


@pytest.mark.once
def test_a_hub_repos_files_are_accounted_for_as_a_folders_are(hub):  # noqa: F811
    folder = hub.root / "me/tuned"
    model = upload_adapter(folder, hub.root / "me/base")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="me/base")
    save_file(train_in_full(model, "norm"), folder / "non_lora_state_dict.safetensors")
    for name in ("optimizer.pt", "non_lora_state_dict.bin"):
        (folder / name).write_text("never opened")
    save_file({"mtp.fc.weight": torch.ones(3)}, folder / "extra.safetensors")
    assert_loads("me/tuned", model)
    hub.down = True
    assert_loads("me/tuned", model)
    hub.down = False
    save_file(HEAD, folder / "joint_head.safetensors")
    assert "me/tuned/joint_head.safetensors holds weights" in refusal("me/tuned")
    assert not downloads(hub) & {"optimizer.pt", "non_lora_state_dict.bin", "joint_head.safetensors"}
