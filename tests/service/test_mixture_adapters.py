"""Named adapters on mixtures of experts and on Mamba hybrids, against peft."""

import copy
import warnings
from contextlib import closing

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from handrail.checkpoint.versions import IS_5
from handrail.core.errors import LoadError
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.models import is_described
from handrail.service.assembly import load_service
from tests.support.models import logits_of
from tests.support.uploads import IDS, edit_json, edit_tensors, refusal, small, upload

ATTENTION = ["q_proj", "v_proj"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}  # gate_up_proj is then square
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
NEMOTRON = {
    "num_hidden_layers": 4, "hybrid_override_pattern": "M*E-", "head_dim": 8, "mamba_num_heads": 4, "chunk_size": 8,
    "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "use_mamba_kernels": False, "n_routed_experts": 4,
    "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24,
}  # fmt: skip
ALL_LINEAR = {"target_modules": "all-linear"}
STACKED = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# For each family: its options, its runner, and the adapters beside one on attention alone.
FAMILIES = {
    "qwen3_moe": (EXPERTS, "packed", [ALL_LINEAR]),
    "qwen2_moe": (
        EXPERTS | {"shared_expert_intermediate_size": 24},
        "packed",
        [{"target_modules": ["shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert_gate"]}],
    ),
    "granitemoe": (LOCAL_EXPERTS, "packed", [ALL_LINEAR, *[STACKED] * IS_5]),
    "gpt_oss": (LOCAL_EXPERTS | {"head_dim": 8}, "packed", [STACKED]),  # transposed, with biases
    "nemotron_h": (
        NEMOTRON,
        "sequential",
        [ALL_LINEAR, {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj", "gate.weight"]}],
    ),
    "falcon_h1": (MAMBA | {"mamba_d_ssm": 64}, "sequential", [ALL_LINEAR | {"use_dora": True}]),
    "bamba": (MAMBA | {"attn_layer_indices": [1]}, "sequential", [ALL_LINEAR]),
}
needs_stacked_experts = pytest.mark.skipif(not IS_5, reason="transformers 4 has a linear layer for each expert")


def base_of(family, folder):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return upload(small(family, **FAMILIES[family][0]), folder)


def adapted(base, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 5 if parameter.requires_grad else 0
        model.save_pretrained(folder, save_embedding_layers=False)
    return model


def assert_each_is_served(base, models, **settings):
    """Request all adapters at once, assert that each matches its oracle, and return the runner's name.

    `models` holds the oracles, keyed by the name of each adapter's folder beside `base`.
    """
    adapters = {name: str(base.with_name(name)) for name in models if name}
    params = SamplingParams.parse({"max_new_tokens": 3, "do_sample": False, "details": True, "ignore_eos": True})
    requests = [Request(TokenIds(IDS[: 12 - at]), params, adapter_id=name) for at, name in enumerate(models)]
    with closing(load_service(str(base), {"adapters": adapters, "cache_tokens": 512} | settings)) as service:
        replies, runner = service.generate(requests), service.info.plan["runner"]
    for request, reply in zip(requests, replies, strict=True):
        ids = [*request.prompt.ids, *(token.id for token in reply.tokens)]
        best = torch.from_numpy(logits_of(models[request.adapter_id], ids[:-1]))[-3:].log_softmax(-1).amax(-1)
        np.testing.assert_allclose([token.logprob for token in reply.tokens], best, atol=5e-4)
    return runner


@pytest.mark.parametrize("family", FAMILIES)
def test_named_adapters_give_pefts_answers(family, tmp_path, monkeypatch):
    # Older pefts adapted the output projection of these families' Mamba layers, which later ones refuse.
    monkeypatch.setattr("peft.tuners.tuners_utils._check_lora_target_modules_mamba", lambda *_: None, raising=False)
    _, runner, others = FAMILIES[family]
    base = base_of(family, tmp_path / "base")
    shapes = {"attention": {"target_modules": ATTENTION}} | {f"other{at}": each for at, each in enumerate(others)}
    models = {name: adapted(base, tmp_path / name, **options) for name, options in shapes.items()}
    runner = runner if IS_5 or family == "qwen3_moe" else "sequential"
    named = {"runner": runner} if is_described(family) else {}  # or `fused`, which has its own tests, would take it
    assert assert_each_is_served(tmp_path / "base", dict(reversed(models.items())) | {None: base}, **named) == runner


@pytest.mark.parametrize("runner", ["packed", "sequential"])
def test_an_adapter_on_experts_takes_the_place_of_the_models_own(runner, tmp_path):
    base = base_of("qwen3_moe", tmp_path / "base")
    own = adapted(base, tmp_path / "own", target_modules=ATTENTION if IS_5 else "all-linear")
    edit_json(tmp_path / "own/adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    named = adapted(base, tmp_path / "named", target_modules=["k_proj", "down_proj"])
    assert_each_is_served(tmp_path / "own", {"named": named, None: own}, runner=runner)


def save_as_under_transformers_4(base, folder):
    """Give each expert and router factors of its own. Returns the base with them merged in."""
    merged, tensors = copy.deepcopy(base), {}
    for number, layer in enumerate(merged.model.layers):
        weights = {"gate": layer.mlp.gate.weight}
        for expert, (both, down) in enumerate(zip(layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj)):  # noqa: B905
            parts = zip(("gate", "up", "down"), (*both.detach().chunk(2), down), strict=True)
            weights |= {f"experts.{expert}.{name}_proj": weight for name, weight in parts}
        for name, weight in weights.items():
            rank = 3 if name.endswith("1.up_proj") else 2
            a, b = torch.randn(rank, weight.shape[1]) / 4, torch.randn(len(weight), rank) / 4
            weight.data += 4 / rank * b @ a
            prefix = f"base_model.model.model.layers.{number}.mlp.{name}"
            tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    targets = ["gate", "gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, rank_pattern={"1.up_proj": 3}).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", drop=["peft_version"])
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


@needs_stacked_experts
def test_experts_adapted_under_older_libraries(tmp_path):
    base = base_of("qwen3_moe", tmp_path / "base")
    merged, stacked = save_as_under_transformers_4(base, tmp_path / "each"), adapted(base, tmp_path / "old", **STACKED)

    def exchange_sides(tensors):
        for a, b in [(name, name.replace("_A", "_B")) for name in tensors if "experts" in name and "_A" in name]:
            new_a, new_b = tensors[b].unflatten(1, (2, 4)), tensors[a].unflatten(0, (4, 2))
            tensors |= {a: new_a.permute(2, 1, 0).flatten(0, 1), b: new_b.permute(2, 1, 0).flatten(1, 2)}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    edit_tensors(tmp_path / "old/adapter_model.safetensors", exchange_sides)
    edit_json(tmp_path / "old/adapter_config.json", peft_version="0.18.1")
    assert_each_is_served(tmp_path / "base", {"each": merged, "old": stacked}, runner="sequential")


@needs_stacked_experts
@pytest.mark.parametrize(
    ("lost", "changes", "cause"),
    [
        ("layers.1.mlp.experts.2.up_proj", {}, "lacks tensors that adapter_config.json calls for: model.layers.1"),
        ("layers.1.mlp.gate.", {}, "lacks tensors that adapter_config.json calls for: model.layers.1.mlp.gate"),
        (None, {"target_modules": ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]}, "0.self_attn.q_proj"),
        (None, {"rank_pattern": {}}, "which at rank 2 do not fit model.layers.0.mlp.experts.gate_up_proj"),
        (None, {"use_dora": True}, "cannot share a base, as it has DoRA on experts or routers"),
    ],
)
def test_an_adapter_on_experts_is_accounted_for(tmp_path, lost, changes, cause):
    save_as_under_transformers_4(base_of("qwen3_moe", tmp_path / "base"), folder := tmp_path / "named")
    edit_tensors(folder / "adapter_model.safetensors", lambda ts: {n: ts[n] for n in ts if not (lost and lost in n)})
    edit_json(folder / "adapter_config.json", **changes)
    assert cause in refusal(tmp_path / "base", adapters={"named": str(folder)})


@needs_stacked_experts
def test_experts_that_compute_in_their_own_way_are_refused(tmp_path, monkeypatch):
    base = base_of("qwen3_moe", tmp_path / "base")
    adapted(base, tmp_path / "named", **STACKED)
    kind = type(base.model.layers[0].mlp.experts)
    monkeypatch.setattr(kind, "forward", lambda *given, forward=kind.forward: 2 * forward(*given))
    with pytest.raises(LoadError, match="experts.down_proj, which is in experts that compute in a way of their own"):
        load_service(str(tmp_path / "base"), {"adapters": {"named": str(tmp_path / "named")}, "runner": "sequential"})


def test_a_convolution_is_refused_by_name(tmp_path):
    adapted(base_of("bamba", tmp_path / "base"), tmp_path / "named", target_modules=["in_proj"])
    conv = "base_model.model.model.layers.0.mamba.conv1d"
    more = {f"{conv}.lora_A.weight": torch.ones(2, 80, 4), f"{conv}.lora_B.weight": torch.ones(80, 2, 1)}
    edit_tensors(tmp_path / "named/adapter_model.safetensors", lambda tensors: tensors | more)
    assert "layers that are not linear" in refusal(tmp_path / "base", adapters={"named": str(tmp_path / "named")})
