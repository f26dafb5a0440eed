"""Mixtures of experts on `fused`. test_model.py compares each family's plain logits with transformers'."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from handrail import LoadError
from handrail.checkpoint.expert_names import renamed
from handrail.checkpoint.versions import IS_5
from handrail.runners.fused.machine import Target
from handrail.runners.fused.support import decline_reason
from tests.runners.fused.test_model import IDS, MIXTURES, Wide, assert_same_bits_however_cut, built, fused, saved, work
from tests.support.models import logits_of
from tests.support.runners import assert_starts_without_torch
from tests.support.uploads import edit_tensors, opened, upload_adapter

ROUTERS = {"granitemoe": "router.weight", "gpt_oss": "router.weight"}


def adapted(tmp_path, family, name="adapter", **options):
    """Save a LoRA on attention, the routers and the experts, as the installed peft can. Return peft's model."""
    if family == "gemma4 with experts":
        targets = {"target_modules": ["q_proj", "router.proj"], "target_parameters": []}
    else:
        targets = {"target_modules": ["q_proj"], "target_parameters": [ROUTERS.get(family, "mlp.gate.weight")]}
    targets["target_parameters"] += ["experts.gate_up_proj", "experts.down_proj"]
    options = (targets if IS_5 else {"target_modules": "all-linear"}) | {"r": 3, "lora_alpha": 1} | options
    return upload_adapter(tmp_path / name, tmp_path / "base", model=built(family), **options)


@pytest.mark.once
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_stacked_in_the_file_give_the_same_bits(tmp_path, family):
    model = saved(tmp_path, family)
    names = set(opened(tmp_path).weights)
    with fused(tmp_path) as apart:
        expected = apart.forward([work()])[0].copy()
    state = {name: tensor.to(MIXTURES[family][1]) for name, tensor in model.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert set(opened(tmp_path).weights) != names
    with fused(tmp_path) as stacked:
        np.testing.assert_array_equal(stacked.forward([work()])[0], expected)


@pytest.mark.once
@pytest.mark.parametrize("family", MIXTURES)
def test_the_layout_is_that_of_transformers(tmp_path, family):
    from handrail.hf.dry_run import built_layout

    saved(tmp_path, family)
    checkpoint = opened(tmp_path)
    ours, theirs = checkpoint.layout, built_layout(checkpoint.config, trusted=False)
    assert (ours.shapes, ours.linears, ours.attention) == (theirs.shapes, theirs.linears, theirs.attention)
    assert list(map(ours.renamer, checkpoint.weights)) == list(map(theirs.renamer, checkpoint.weights))
    assert [name for name in ours.shapes if ".experts." in name] == [n for n in theirs.shapes if ".experts." in n]


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    saved(tmp_path, "mixtral")
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    shown = renamed(opened(tmp_path).model_config, name)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: torch.ones(3, 32)})
    with pytest.raises(LoadError, match=f"(?:{shown}|{name}) in .* has the shape"):
        opened(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: {n: t for n, t in tensors.items() if n != name})
    with pytest.raises(LoadError, match=f"lacks tensors .*{shown}"):
        opened(tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
def test_lora_on_attention_routers_and_experts_equals_peft(tmp_path, family):
    reference = adapted(tmp_path, family)
    with fused(tmp_path / "adapter") as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=5e-4)


@pytest.mark.parametrize("family", ["qwen3_moe"])
def test_named_adapters_in_one_step_each_get_their_own_bits(tmp_path, family):
    references = {"a": adapted(tmp_path, family, "a"), "b": adapted(tmp_path, family, "b", r=6)}
    references["c"] = adapted(
        tmp_path, family, "c", target_modules=["v_proj"], **{"target_parameters": None} if IS_5 else {}
    )
    checkpoint = opened(tmp_path / "base", adapters={name: str(tmp_path / name) for name in references})
    assert decline_reason(checkpoint) is None
    with fused(tmp_path / "base") as model:
        loaded = {name: model.load_adapter(each.adapter) for name, each in checkpoint.adapters.items()}

        def asking(name, place):
            own = work(0, 55, 18 * place)
            adapter = name and type("Adapter", (), {"weights": loaded[name]})
            return replace(own, request=replace(own.request, adapter=adapter))

        names = ["b", None, "a", "c"]
        together = [each.copy() for each in model.forward([asking(name, place) for place, name in enumerate(names)])]
        for name, logits in zip(names, together, strict=True):
            np.testing.assert_array_equal(model.forward([asking(name, 0)])[0], logits)
            np.testing.assert_allclose(logits, logits_of(references.get(name) or built(family), IDS[:55]), atol=5e-4)


@pytest.mark.once
@pytest.mark.parametrize(("quantize", "least", "most"), [("int8", 1e-3, 0.05), ("int4", 0.03, 0.45)])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_rounded_experts_are_close_and_repeatable(tmp_path, family, quantize, least, most):
    expected = logits_of(saved(tmp_path, family), IDS)
    with fused(tmp_path, quantize) as model:
        logits = assert_same_bits_however_cut(model)
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert least < np.median(errors) < most  # a few tokens take another expert


@pytest.mark.once
def test_experts_in_twelve_bits_give_the_same_model(tmp_path):
    host, reference = Target.host(), saved(tmp_path, "granitemoe")
    with fused(tmp_path, threads=1, target=Wide(host.triple, host.cpu, host.features | {"avx512f"})) as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=2e-4)


@pytest.mark.once
def test_an_expert_that_no_row_takes_is_not_read_and_a_broken_router_is_not_hidden(tmp_path):
    saved(tmp_path, "gpt_oss")

    def spoil(tensors):
        tensors["model.layers.0.mlp.router.bias"][4] = -1e4
        tensors["model.layers.0.mlp.experts.down_proj"][4] = torch.nan
        return tensors

    edit_tensors(tmp_path / "model.safetensors", spoil)
    with fused(tmp_path) as model:
        assert np.isfinite(model.forward([work()])[0]).all()
    nan = {"model.layers.0.mlp.router.bias": torch.tensor([0, 0, 0, 0, torch.nan])}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | nan)
    with fused(tmp_path) as model:
        assert np.isnan(model.forward([work()])[0]).all()


@pytest.mark.once
def test_an_adapter_on_a_mixture_starts_without_torch(tmp_path):
    adapted(tmp_path, "granitemoe")
    assert_starts_without_torch(tmp_path / "adapter")
