"""A bundle's safetensors copies of weights that torch.save wrote."""

import errno
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from handrail.checkpoint import conversion
from handrail.core.errors import BundleError
from handrail.deploy.bundle import plan_bundle, write_bundle
from tests.support.deploy import contents
from tests.support.uploads import assert_holds, assert_loads, opened, refusal, small, upload, upload_adapter
from tests.support.vision import Oracle

pytestmark = pytest.mark.once


def as_pickle(file, name):
    torch.save({key: value.clone() for key, value in load_file(file).items()}, file.with_name(name))
    file.unlink()


def upload_pickled(model, folder, shards=1):
    upload(model, folder)
    (folder / "model.safetensors").unlink()
    state = model.state_dict()
    names = [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)] if shards > 1 else None
    places = {key: names[n % shards] if names else "pytorch_model.bin" for n, key in enumerate(state)}
    for name in set(places.values()):
        torch.save({key: state[key] for key in state if places[key] == name}, folder / name)
    if names:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return model


@pytest.mark.parametrize(("shards", "dtype", "tied"), [(1, torch.float32, True), (3, torch.bfloat16, False)])
def test_the_copy_has_the_same_tensors_and_the_original_stays(tmp_path, shards, dtype, tied):
    model = upload_pickled(small(tie_word_embeddings=tied).to(dtype), tmp_path, shards)
    before = contents(tmp_path)
    write_bundle(planned := plan_bundle(str(tmp_path)))
    assert contents(tmp_path).items() >= before.items() and planned.warnings == []
    assert {file.suffix for file in opened(tmp_path).weights.files} == {".safetensors"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_safetensors=True).to(dtype)
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in loaded.state_dict().items())
    again = plan_bundle(str(tmp_path))
    assert set(write_bundle(again).values()) == {"unchanged"} and again.warnings == []


def test_adapters_and_a_base_at_the_root_are_converted(tmp_path):
    """The default container skips pytorch_model.bin as soon as the repo has any safetensors."""
    model = upload_adapter(tmp_path / "repo/lora", repo := tmp_path / "repo")
    upload_adapter(tmp_path / "acme", repo)
    as_pickle(repo / "model.safetensors", "pytorch_model.bin")
    for folder in (repo / "lora", tmp_path / "acme"):
        as_pickle(folder / "adapter_model.safetensors", "adapter_model.bin")
    write_bundle(plan_bundle(str(repo), {"subfolder": "lora", "adapters": {"acme": str(tmp_path / "acme")}}))
    for file in tmp_path.rglob("*.bin"):
        file.unlink()
    assert list(assert_loads(repo, model).adapters) == ["acme"]


def test_a_named_adapter_is_copied_with_its_trained_tower_and_never_with_an_earlier_one(tmp_path):
    oracle = Oracle("llava", repo := tmp_path / "repo")
    oracle.adapted(acme := tmp_path / "acme", target_modules="all-linear")
    tower = {name: value + 1 for name, value in load_file(repo / "model.safetensors").items() if "vision" in name}
    torch.save(tower, acme / "vit.bin")
    write_bundle(plan_bundle(str(repo), settings := {"adapters": {"acme": str(acme)}}))
    torch.testing.assert_close(load_file(repo / "adapters/acme/vit.safetensors"), tower)
    (acme / "vit.bin").unlink()
    with pytest.raises(BundleError, match="vit.safetensors belongs to an earlier adapter acme"):
        plan_bundle(str(repo), settings, force=True)


def test_a_copy_is_not_served_once_its_original_is_saved_again(tmp_path):
    upload_pickled(small(), tmp_path)
    write_bundle(plan_bundle(str(tmp_path)))
    (tmp_path / "pytorch_model.bin").touch()
    opened(tmp_path)
    torch.save((model := small(seed=1)).state_dict(), tmp_path / "pytorch_model.bin")
    assert "was saved again" in refusal(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    write_bundle(plan_bundle(str(tmp_path)))
    assert_holds(opened(tmp_path), model)


def test_a_pickle_beside_the_trainers_own_safetensors_is_pointed_out(folder):
    torch.save(small(seed=1).state_dict(), folder / "pytorch_model.bin")
    planned = plan_bundle(str(folder))
    assert not planned.pickles and "pytorch_model.bin is neither served nor uploaded" in planned.warnings[0]


def test_a_full_disk_leaves_no_half_of_a_model(tmp_path, monkeypatch):
    upload_pickled(small(), tmp_path, shards=2)
    before = contents(tmp_path)

    def full():
        yield b"the start"
        raise OSError(errno.ENOSPC, "No space left on device")

    outputs = iter([[b"a whole shard"], full()])
    monkeypatch.setattr(conversion, "encode", lambda *_: next(outputs))
    with pytest.raises(BundleError, match="cannot be converted to safetensors: No space"):
        write_bundle(plan_bundle(str(tmp_path)))
    assert contents(tmp_path) == before
