"""A named adapter's base is compared with the served one by its weights, through a small Hub on loopback."""

import shutil

import pytest
import torch

from handrail import EndpointHandler
from handrail.core.errors import LoadError
from tests.repo.test_hub import downloads, hub  # noqa: F401
from tests.support.uploads import edit_json, edit_tensors, mark_as_8_bit, opened, refusal, small, upload, upload_adapter

# ruff: noqa: F811


@pytest.fixture
def trained_on(tmp_path):
    """Returns the setting for an adapter that names this base."""
    upload_adapter(folder := tmp_path / "adapter", tmp_path / "unused")

    def setting(name, **more):
        edit_json(folder / "adapter_config.json", base_model_name_or_path=name, **more)
        return {"adapters": {"acme": str(folder)}}

    return setting


def weights_downloaded(hub):
    return [file for file in downloads(hub) if file.endswith((".safetensors", ".bin"))]


@pytest.mark.parametrize("changed", ["model.layers.1.self_attn.v_proj.weight", "model.norm.weight"])
def test_another_base_on_the_hub_is_refused_without_a_download(hub, repo, trained_on, changed):
    edit_tensors(hub.root / "me/model/model.safetensors", lambda tensors: tensors | {changed: tensors[changed] + 0.01})
    message = refusal(repo, **trained_on("me/model"))
    assert f"trained on me/model, by its adapter_config.json, and the base here is {repo}" in message
    assert f"has another {changed}" in message and not weights_downloaded(hub)
    assert opened(repo, base_model=str(repo), **trained_on("me/model")).adapters


def test_the_same_model_in_other_shards_and_another_type_or_quantised(hub, repo, trained_on, caplog):
    upload(small().half(), hub.root / "me/half", max_shard_size="20KB")
    mark_as_8_bit(shutil.copytree(repo, hub.root / "me/rounded"))
    for name in ("me/model", "me/half", "me/rounded"):
        assert opened(repo, **trained_on(name, revision="v1")).adapters
    assert "cannot be compared" not in caplog.text and not weights_downloaded(hub)


def test_a_quantised_copy_of_another_model(hub, repo, trained_on):
    upload(small(seed=1), hub.root / "me/other")
    mark_as_8_bit(hub.root / "me/other")
    assert "has another" in refusal(repo, **trained_on("me/other"))


def test_a_served_base_on_the_hub_against_a_folder_and_a_namesake(hub, trained_on):
    upload(small(seed=1), namesake := hub.root / "other/model")
    for name in (str(namesake), "other/model"):
        assert "has another" in refusal("me/model", **trained_on(name))
    assert not weights_downloaded(hub)


def test_a_base_that_cannot_be_read_is_let_pass_with_a_warning(hub, repo, trained_on, caplog):
    shutil.copytree(repo, hub.root / "gated/model")
    (pickled := hub.root / "me/pickled").mkdir()
    torch.save(small(seed=1).state_dict(), pickled / "pytorch_model.bin")
    for name in ("gated/model", "me/absent", "me/pickled"):
        assert opened(repo, **trained_on(name)).adapters
        assert f"trained on {name}, which cannot be compared" in caplog.text
    assert not weights_downloaded(hub)


@pytest.mark.once
def test_a_swap_compares_again_once_the_hub_is_back(hub, repo, trained_on):
    upload(small(seed=1), hub.root / "me/other")
    folder, hub.down = trained_on("me/other")["adapters"]["acme"], True
    with EndpointHandler(repo) as handler:
        handler.load_adapter("acme", folder)
        hub.down = False
        with pytest.raises(LoadError, match="was trained on me/other"):
            handler.load_adapter("acme", folder)
