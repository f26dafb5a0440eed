"""Whatever transformers and peft do to names, a tensor of the user's is in the built model, or the load stops."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers

from handrail.checkpoint import tensor_check
from handrail.checkpoint.versions import IS_5
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.service.assembly import load_service, plan_for, start
from tests.support.uploads import assert_loads, edit_json, edit_tensors, opened, small, upload, upload_adapter

needs_5 = pytest.mark.skipif(not IS_5, reason="needs fused experts")


def load(folder, **settings):
    load_service(str(folder), {"runner": "sequential"} | settings).close()


def mixtral(**options):
    return small("mixtral", num_local_experts=2, **options)


def test_a_trained_router_is_served(tmp_path):
    model = upload_adapter(
        tmp_path / "adapter", tmp_path / "base", model=mixtral(), target_modules=["q_proj"], modules_to_save=["gate"]
    )
    assert_loads(tmp_path / "adapter", model)
    names = (".mlp.gate", ".block_sparse_moe.gate")
    if IS_5:  # as transformers 4 spelt it
        edit_tensors(
            tmp_path / "adapter/adapter_model.safetensors",
            lambda found: {n.replace(*names): t for n, t in found.items()},
        )
        assert_loads(tmp_path / "adapter", model)


@needs_5
def test_a_renaming_that_we_do_not_know_of_stops_the_load(tmp_path, monkeypatch):
    """The base's router goes in under its old name and the trained one under the new, and transformers keeps one."""
    upload_adapter(
        tmp_path / "adapter", tmp_path / "base", model=mixtral(), target_modules=["q_proj"], modules_to_save=["gate"]
    )
    monkeypatch.setattr(tensor_check, "with_replaced", lambda tensors, whole, layout: tensors | whole)
    with pytest.raises(LoadError, match=r"does not hold these tensors.*gate\.weight"):
        load(tmp_path / "adapter")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_tensor_that_transformers_initialises_again_stops_the_load(tmp_path, monkeypatch, family, dtype):
    upload(mixtral() if family == "mixtral" else small(dtype=torch.float32), tmp_path)
    load(tmp_path, dtype=dtype)
    real = transformers.PreTrainedModel.from_pretrained.__func__

    def forgetful(*arguments, **options):
        model, report = real(*arguments, **options)
        list(model.model.layers[1].parameters())[-3].data.normal_()
        return model, report

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(forgetful))
    with pytest.raises(LoadError, match="does not hold these tensors"):
        load(tmp_path, dtype=dtype)


def test_a_tensor_that_fused_has_no_operation_for_stops_the_load(repo):
    found = opened(repo)
    extra = {"model.layers.0.self_attn.sinks": found.weights.stored["model.norm.weight"]}
    with pytest.raises(LoadError, match=r"does not implement the tensors model\.layers\.0\.self_attn\.sinks"):
        start(replace(found, weights=Weights({**found.weights.stored, **extra})), plan_for(found))


def test_a_tensor_that_peft_drops_stops_the_load(tmp_path, monkeypatch):
    upload_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=["embed_tokens", "down_proj"])
    real = peft.set_peft_model_state_dict

    def forgetful(model, tensors):
        report = real(model, tensors)
        model.model.model.layers[1].mlp.down_proj.lora_B["default"].weight.data.zero_()
        return report

    monkeypatch.setattr(peft, "set_peft_model_state_dict", forgetful)
    with pytest.raises(LoadError, match=r"does not hold these tensors.*layers\.1\.mlp\.down_proj\.lora_B"):
        load(tmp_path / "adapter")


@needs_5
def test_an_adapter_on_the_shared_experts_alone(tmp_path):
    """Its config names them by endings that the routed experts have too."""
    base = small("qwen2_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    names = ["gate_proj", "up_proj", "down_proj"]
    targets = [f"shared_expert.{name}" for name in names]
    model = upload_adapter(tmp_path / "adapter", tmp_path / "base", model=base, target_modules=targets)
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=names)
    assert_loads(tmp_path / "adapter", model)


@needs_5
@pytest.mark.parametrize("inner", [16, 24], ids=["square", "oblong"])
@pytest.mark.parametrize("version", ["0.18.1", None])
def test_fused_experts_adapted_by_an_older_peft(tmp_path, inner, version):
    folder, experts, rank = tmp_path / "adapter", 2, 3
    config = peft.LoraConfig(r=rank, target_modules=[], target_parameters=["mlp.experts.gate_up_proj"])
    model = upload_adapter(folder, tmp_path / "base", config, model=mixtral(intermediate_size=inner))
    assert_loads(folder, model)

    def as_it_was_saved(tensors):
        """A held each expert's [rank, rows] one after another, and B the [columns, rank, experts] of all."""
        for a in [name for name in tensors if "lora_A" in name]:
            b = a.replace("lora_A", "lora_B")
            columns, rows = tensors[a].view(experts, rank, -1), tensors[b].view(-1, rank, experts)
            tensors[a] = torch.cat([rows[..., expert].T for expert in range(experts)])
            tensors[b] = torch.stack([columns[expert].T for expert in range(experts)], dim=-1).flatten(1)
        return tensors

    edit_tensors(folder / "adapter_model.safetensors", as_it_was_saved)
    edit_json(folder / "adapter_config.json", peft_version=version)
    assert_loads(folder, model)
