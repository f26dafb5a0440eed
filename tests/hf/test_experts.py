"""Rounded stacked experts, on a CPU. The oracle is transformers' own model in float32, with the same rounded values."""

import copy
import weakref
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from handrail.checkpoint.versions import IS_5
from handrail.core.errors import LoadError, SettingsError
from handrail.core.parts import Part
from handrail.hf.experts.forward import rounded_of
from handrail.hf.experts.kernel_check import experts_parts, use_experts_kernel
from handrail.hf.experts.stack import Routing, Stack, looped_product
from handrail.hf.four_bit import dequantize
from handrail.hf.int8.linear import Int8Linear
from handrail.models import llama4_text
from handrail.models.facts import Facts
from handrail.planning.hardware import named_hardware
from handrail.repo.stored import Stored
from handrail.runners.packed.kernel_choice import parts
from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.check.test_verify import verified
from tests.service.test_mixture_adapters import (
    EXPERTS,
    LOCAL_EXPERTS,
    NEMOTRON,
    STACKED,
    adapted,
    assert_each_is_served,
)
from tests.support.models import logits_of
from tests.support.races import watched_for_races
from tests.support.runners import asking, assert_matches, captured_runner, record_and_replay, runner_for, serve, text
from tests.support.triton import interpreted
from tests.support.uploads import IDS, edit_json, opened, small, upload

pytestmark = pytest.mark.skipif(not IS_5, reason="transformers 4 has no common interface for experts")

FAMILIES = {
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS | {"shared_expert_intermediate_size": 24, "layer_types": ["full_attention"] * 2},
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16, "head_dim": 8,
        "global_head_dim": 8, "hidden_size_per_layer_input": 0,
    },  # its router holds a linear layer
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 8},  # transposed and interleaved, with biases
    "mixtral": LOCAL_EXPERTS | {"intermediate_size": 80},  # a row has more than one block of NF4
    "granitemoe": LOCAL_EXPERTS,
    "nemotron_h": NEMOTRON,  # without a gate
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_linear_kernel(monkeypatch):
    monkeypatch.setattr("handrail.hf.model.use_kernel", lambda *_: None)


def mixture(family, **options):
    model = small(family, **FAMILIES[family] | options)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.data.normal_(0, 0.3)
    return model


def planned(checkpoint):
    return plan_for(checkpoint, named_hardware("l4")).usable[0]


def loaded(folder, quantize, dtype="float32"):
    """Load the model on the CPU, with the layers that it would have on a GPU."""
    if quantize == "int4":
        pytest.importorskip("bitsandbytes")
    checkpoint = opened(folder, quantize=quantize, dtype=dtype)
    return load_transformers_model(checkpoint, replace(planned(checkpoint), device="cpu", gpus=()))


def nearest(weights, quantize):
    """Return the nearest values in 8 bits or NF4, for weights whose last axis is the inputs."""
    if quantize == "int8":
        step = weights.abs().amax(-1, keepdim=True) / 127
        return (weights / step).round() * step
    levels = pytest.importorskip("bitsandbytes.functional").get_4bit_type("nf4", device="cpu")
    blocks = [(block, block.abs().amax(-1, keepdim=True)) for block in weights.split(64, -1)]
    return torch.cat([levels[((it / top)[..., None] - levels).abs().argmin(-1)] * top for it, top in blocks], -1)


def oracle(full, model, quantize):
    """Return `full` with its experts rounded here, and with the values of `model`'s other layers, except routers."""
    full = copy.deepcopy(full)
    for name, parameter in full.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim == 3 and ".experts." in name:
            turn = torch.Tensor.mT.__get__ if layer.is_transposed else torch.Tensor.detach
            parameter.data = turn(nearest(turn(parameter.data), quantize)).contiguous()
        elif name.endswith(".weight") and not {"router", "gate"} & set(name.split(".")):
            if isinstance(layer, Int8Linear):
                parameter.data = layer.dequantize()
            elif getattr(layer.weight, "quant_state", None):
                parameter.data = dequantize(layer.weight)
                layer.support_avx512bf16_for_cpu = False  # that kernel rounds the inputs to bfloat16
    return full


def all_rounded(model):
    return list(filter(None, map(rounded_of, model.modules())))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_rounded_from_both_layouts(tmp_path, family, quantize):
    full = mixture(family)
    for original in (True, False):
        upload(full, tmp_path / str(original), save_original_format=original)
        model = loaded(tmp_path / str(original), quantize)
        expected = logits_of(oracle(full, model, quantize), IDS)
        np.testing.assert_allclose(logits_of(model, IDS), expected, atol=3e-4)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_load_holds_one_stack_unrounded_and_takes_what_the_plan_says(tmp_path, monkeypatch, quantize, original):
    full = mixture("mixtral", hidden_size=192, intermediate_size=384, num_hidden_layers=3).half()
    upload(full, tmp_path, save_original_format=original)
    read, alive, most = Stored.read, [], []

    def watched(stored):
        values = read(stored)
        alive.append(weakref.ref(values))
        most.append(sum(array().nbytes for array in alive if array() is not None and 384 in array().shape[-2:]))
        return values

    monkeypatch.setattr(Stored, "read", watched)
    model, stack = loaded(tmp_path, quantize, "float16"), full.model.layers[0].mlp.experts.gate_up_proj.nbytes
    assert 0 < max(most) <= stack
    stacks = [stack for layer in all_rounded(model) for stack in layer.stacks.values()]
    tensors = [*model.state_dict().values(), *(part for it in stacks for part in (it.weights, it.scales))]
    option = planned(opened(tmp_path, quantize=quantize, dtype="float16", cache_tokens=16))
    assert option.weight_bytes == pytest.approx(sum(it.untyped_storage().nbytes() for it in tensors), rel=0.02)
    unrounded = planned(opened(tmp_path, quantize="none", dtype="float16", cache_tokens=16))
    rounding, plain = (each.need_bytes - each.weight_bytes - each.step_bytes for each in (option, unrounded))
    assert stack < rounding - plain <= 2 * stack


def test_a_step_widens_only_the_experts_in_use(tmp_path, monkeypatch):
    upload(mixture("qwen3_moe", num_experts=16), tmp_path)
    model, matrix, widened = loaded(tmp_path, "int8"), Stack.matrix, []
    monkeypatch.setattr(Stack, "matrix", lambda *given: widened.append(given) or matrix(*given))
    logits_of(model, IDS[:1])
    assert len(widened) == 2 * 2 * 2  # layers, chosen experts and matrices


@pytest.mark.parametrize(("family", "runner"), [("qwen3_moe", "packed"), ("gpt_oss", "sequential")])
def test_named_adapters_on_rounded_experts_and_routers(tmp_path, family, runner):
    full = upload(mixture(family), tmp_path / "base")
    base = oracle(full, loaded(tmp_path / "base", "int4"), "int4")
    router = "gate.weight" if family == "qwen3_moe" else "router.weight"
    options = STACKED | {"target_parameters": [*STACKED["target_parameters"], router]}
    models = {"named": adapted(base, tmp_path / "named", **options), None: base}
    assert assert_each_is_served(tmp_path / "base", models, quantize="int4", dtype="float32", runner=runner) == runner


def with_own_adapter(folder, family, quantize, **options):
    """Save a base and an adapter for it in `folder`, and return peft's model on the rounded values."""
    full = upload(mixture(family), folder / "base")
    expected = adapted(oracle(full, loaded(folder / "base", quantize), quantize), folder / "own", **options)
    edit_json(folder / "own/adapter_config.json", base_model_name_or_path=str(folder / "base"))
    return expected


@pytest.mark.parametrize(
    ("family", "quantize", "options"),
    [("qwen3_moe", "int4", {"target_modules": "all-linear"}), ("gpt_oss", "int8", STACKED)],
)
def test_the_models_own_adapter_on_rounded_experts(tmp_path, monkeypatch, family, quantize, options):
    expected = logits_of(with_own_adapter(tmp_path, family, quantize, **options), IDS)
    model = loaded(tmp_path / "own", quantize)
    monkeypatch.delattr(peft.tuners.lora.layer.ParamWrapper, "get_delta_factors")  # it would change every expert
    np.testing.assert_allclose(logits_of(model, IDS), expected, atol=5e-4)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_verify_runs_pefts_own_wrappers_on_rounded_experts(tmp_path, quantize):
    with_own_adapter(tmp_path, "qwen3_moe", quantize, **STACKED)
    found, fault = verified(tmp_path / "own", "--runner", "sequential", "--quantize", quantize)
    assert (fault, found["agrees"], found["reference_faults"]) == (None, True, [])
    assert quantize == "int8" or found["largest_difference"] < 1e-2  # LLM.int8 rounds its inputs too


def test_an_adapter_on_the_biases_of_rounded_experts_is_refused(tmp_path):
    with_own_adapter(tmp_path, "gpt_oss", "int8", target_modules=[], target_parameters=["experts.down_proj_bias"])
    with pytest.raises(LoadError, match="changes down_proj_bias of the experts"):
        loaded(tmp_path / "own", "int8")


def test_experts_that_only_look_the_part_are_refused(tmp_path, monkeypatch):
    upload(small("llama4_text", **LOCAL_EXPERTS, head_dim=8, intermediate_size_mlp=24), tmp_path / "llama4")
    with pytest.raises(SettingsError, match="cannot be rounded"):  # by the plan, before any weight is read
        planned(opened(tmp_path / "llama4", quantize="int8"))
    monkeypatch.setattr(llama4_text, "FACTS", Facts())
    with pytest.raises(LoadError, match=r"experts \(Llama4TextExperts\) .* cannot be rounded"):
        loaded(tmp_path / "llama4", "int8")
    kind = type(upload(mixture("qwen3_moe"), tmp_path / "own").model.layers[0].mlp.experts)
    monkeypatch.setattr(kind, "forward", lambda *given, forward=kind.forward: 2 * forward(*given))
    with pytest.raises(LoadError, match="compute in a way of their own"):
        loaded(tmp_path / "own", "int4")


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_layer_whose_inputs_take_its_weights_type_is_kept_or_refused(tmp_path, monkeypatch, quantize):
    full = upload(mixture("qwen3_moe"), tmp_path)
    kind = type(full.model.layers[0].self_attn)

    def converting(layer, hidden_states, forward=kind.forward, **options):
        layer.q_proj(hidden_states.to(layer.q_proj.weight.dtype))
        return forward(layer, hidden_states, **options)

    monkeypatch.setattr(kind, "forward", converting)
    with pytest.raises(LoadError, match="gives model.layers.0.self_attn.q_proj inputs of its weight's type"):
        logits_of(loaded(tmp_path, quantize), IDS)
    monkeypatch.setattr(type(full), "_keep_in_fp32_modules_strict", ["self_attn.q_proj"])
    model = loaded(tmp_path, quantize)
    np.testing.assert_allclose(logits_of(model, IDS), logits_of(oracle(full, model, quantize), IDS), atol=3e-4)


def test_a_graph_holds_rounded_experts_and_their_adapter_only_with_the_kernel(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(FAMILIES, "qwen3_moe", EXPERTS | {"num_hidden_layers": 1})
    monkeypatch.setattr("handrail.runners.gpu.reference.LENGTHS", (9, 3))  # the interpreter is slow
    expected = with_own_adapter(tmp_path, "qwen3_moe", "int8", **STACKED | {"target_parameters": ["experts.down_proj"]})
    model, settings = loaded(tmp_path / "own", "int8"), {"max_batch_size": 1, "speculation": False}
    assert not captured_runner(model, record_and_replay, **settings).graphs
    assert "its rounded experts need their Triton kernel" in caplog.text

    with interpreted(), monkeypatch.context() as patch:
        use_experts_kernel(model, torch.float32)
        patch.delattr(Routing, "used")  # which waits for the GPU
        runner = captured_runner(model, record_and_replay, **settings)
        assert runner.graphs and parts(model, runner.eager)[-1] == Part("rounded experts", "Triton")
        replies, _ = serve(runner, [asking(text(5), 4)], speculation=False)
    assert_matches(expected, replies)


@pytest.mark.parametrize(("rows", "tensor_cores"), [(4, True), (30, True), (150, True), (6, False)])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_the_kernel_in_float16_on_ragged_shapes(quantize, rows, tensor_cores, monkeypatch):
    from handrail.hf.experts.kernel import grouped_product

    monkeypatch.setattr("handrail.hf.experts.kernel.has_tensor_cores", lambda *_: tensor_cores)
    torch.manual_seed(0)
    weights, inputs = (torch.randn(5, 70, 530) / 30).half(), (300 * torch.randn(rows, 530)).half()
    stack = Stack.plain(weights) if quantize == "none" else Stack.rounded(weights, int(quantize[-1]))
    routing = Routing(torch.tensor([3, 1, 3, 4, 3, 3]).repeat(rows)[:rows], 5)  # two experts get no row
    values = weights.float() if quantize == "none" else nearest(weights.float(), quantize)
    expected = torch.einsum("ri,roi->ro", inputs.float(), values[routing.experts])
    with interpreted(), watched_for_races() as races:
        for product in (grouped_product, looped_product):
            torch.testing.assert_close(product(inputs, stack, routing).float(), expected, atol=1, rtol=1e-3)
    assert not races


def test_a_wrong_kernel_is_dropped_with_a_warning(tmp_path, monkeypatch, caplog):
    def wrong_for_factors(rows, stack, routing):
        return looped_product(rows, stack, routing) * (1.02 if stack.scales is None else 1)

    monkeypatch.setattr("handrail.hf.experts.kernel.grouped_product", wrong_for_factors)
    upload(mixture("qwen3_moe"), tmp_path)
    use_experts_kernel(model := loaded(tmp_path, "int8"), torch.float32)
    assert not any(layer.kernel for layer in all_rounded(model)) and "by 2.0%" in caplog.text
    [part] = experts_parts(model)
    assert part.in_use == "plain torch" and "by 2.0%" in part.stepped_down


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_a_gpu_rounded_experts_decode_in_graphs_with_an_adapter(tmp_path, family, quantize, caplog):
    expected = with_own_adapter(tmp_path, family, quantize, **STACKED)
    checkpoint = opened(tmp_path / "own", quantize=quantize, dtype="float32")
    model = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    assert model.device.type == "cuda" and all(layer.kernel for layer in all_rounded(model))
    runner = runner_for(model, runner="packed")
    assert runner.graphs and "unusable" not in caplog.text
    assert_matches(expected, serve(runner, [asking(text(100)), asking(text(3))])[0])
