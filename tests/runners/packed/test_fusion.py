"""Whole tiny models on the path that `packed` takes on CUDA, with every Triton kernel in the interpreter."""

import copy
import logging
import pkgutil
from collections import Counter

import peft
import pytest
import torch

from handrail.core.runner import Work
from handrail.hf.int8.linear import Int8Linear, use_kernel
from handrail.hf.peft_model import replace_lora_layers
from tests.support.runners import (
    CONTEXT,
    FAMILIES,
    WINDOW,
    Operations,
    as_on_a_gpu,
    asking,
    assert_matches,
    captured_runner,
    runner_for,
    serve,
    small,
    text,
)

pytest.importorskip("triton")

PIECES = {"projections", "norms", "activations", "RoPE and cache writes", "residuals"}
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
FREE = {"empty", "empty_like", "new_empty", "_unsafe_view"}  # like views, these launch nothing


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.INFO, "handrail")


def model_of(name="llama", **options):
    return small(name, **FAMILIES.get(name, {}) | SHAPE | options)


def adapted(model, **options):
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 5} | options)
    model = peft.get_peft_model(model, config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.mul_(1 + torch.randn_like(parameter) / 8)
    return model


def fused_pieces(caplog):
    [line] = (message for message in caplog.messages if message.startswith("Fused: "))
    return set(line.removeprefix("Fused: ").removesuffix(".").split(", "))


def assert_served(model, oracle=None):
    """Two prompts share a step, and one passes the window. The oracle is a copy, as fusion moves the weights."""
    oracle = oracle or copy.deepcopy(model)
    with as_on_a_gpu() as launches:
        runner = runner_for(model, runner="packed")
        launches.clear()
        assert_matches(oracle, serve(runner, [asking(text(WINDOW + 3), 2), asking(text(3, 1), 3)])[0])
    return Counter(launches)


@pytest.mark.parametrize(
    ("name", "options", "lacks"),
    [
        ("llama", {"num_hidden_layers": 2}, set()),
        ("qwen2", {}, set()),  # biases
        ("qwen3", {}, set()),  # a norm of each head
        ("gemma2", {}, set()),  # norms after the layers too, and soft caps
        ("gemma3_text", {"num_hidden_layers": 2}, set()),  # two sets of angles
        ("phi3", {"partial_rotary_factor": 0.5}, {"projections"}),  # they are stored joined
        ("phi", {}, {"norms", "residuals"}),  # torch's layer norm is one launch already
        ("olmo2", {}, set()),  # a norm of all heads together
        ("glm", {}, set()),  # interleaved pairs
        ("gpt_oss", {}, {"activations"}),  # sinks and experts
    ],
)
def test_a_family_matches_transformers(name, options, lacks, caplog):
    launches = assert_served(model_of(name, **options))
    assert fused_pieces(caplog) == PIECES - lacks
    layers = options.get("num_hidden_layers", 1)
    assert launches["turn_and_store"] == 3 * layers
    assert launches["attend_split"] == 4 * layers  # the first of the three steps has a launch for prompts too
    assert launches["merge_splits"]
    assert not [record for record in caplog.records if record.name.startswith("handrail") and record.levelno > 20]


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 3}}]
)
def test_an_adapter_matches_peft(options, caplog):
    model = adapted(model_of("qwen2"), **options)
    oracle = copy.deepcopy(model)
    replace_lora_layers(model)
    assert_served(model, oracle)
    assert fused_pieces(caplog) == PIECES | {"LoRA"}


def test_8_bit_layers_are_joined_and_take_an_adapter(caplog):
    model = model_of("qwen2").requires_grad_(False)
    for name, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear:
            model.model.set_submodule(name, Int8Linear.rounded(layer.weight, layer.bias))
    oracle = copy.deepcopy(model := adapted(model))
    replace_lora_layers(model)
    with as_on_a_gpu():
        use_kernel(model, torch.float32)
    assert assert_served(model, oracle)["multiply_int8"] == 3 * 4  # steps, and products in each
    assert fused_pieces(caplog) == PIECES | {"LoRA"}


@pytest.mark.once
def test_the_fused_step_suits_a_graph(monkeypatch):
    """It never waits for the device, and its operations and their shapes are the same whatever the works."""
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (2, 12))
    model, traces = model_of("mistral"), {}

    def capture(step):
        def replay():
            with Operations() as run:
                logits = step()
            assert not run.waits
            trace = [(operation, getattr(result, "shape", None)) for operation, _, _, result in run.calls]
            assert traces.setdefault(step, trace) == trace
            return logits

        return replay

    with as_on_a_gpu():
        runner = captured_runner(model, capture)
        assert [(it.size, it.batch.prefill) for it in runner.graphs.captured] == [(2, False), (12, False), (12, True)]
        monkeypatch.setattr(runner.eager, "logits", None)
        assert_matches(model, serve(runner, [asking(text(10), 2)], [asking(text(3, 1), 2), asking(text(2, 2), 3)])[0])


def launches_at_decode(model):
    """Triton's, and every operation of torch's that computes or copies. Two sequences, so that slices are strided."""
    with as_on_a_gpu() as launches:
        runner = runner_for(model, runner="packed")
        for slots in (*runner.eager.cache.keys, *runner.eager.cache.values):
            slots.zero_()
        launches.clear()
        with Operations() as run, torch.no_grad():
            works = [Work(n, asking((3,)), text(70), 69, 70, range(5 * n, 5 * n + 5)) for n in range(2)]
            runner.eager.logits.__wrapped__(runner.eager, works)  # inference mode would hide what `reshape` copies
    assert not run.waits
    computing = (operation for operation, *_ in run.calls if not operation.is_view)
    return Counter(launches) + Counter(name for it in computing if (name := it.overloadpacket.__name__) not in FREE)


@pytest.mark.once
@pytest.mark.parametrize(
    ("adapter", "launches"), [(None, 10), ({}, 18), ({"use_dora": True}, 18)], ids=["plain", "LoRA", "DoRA"]
)
def test_the_launches_of_a_llama_layer(adapter, launches, monkeypatch):
    for module in ("build", "graph_choice", "fusion"):  # the self-checks would take most of the time
        monkeypatch.setattr(f"handrail.runners.packed.{module}.check", lambda *_: None)

    def count(layers):
        model = model_of(num_hidden_layers=layers).half()
        if adapter is not None:
            replace_lora_layers(model := adapted(model, **adapter))
        return launches_at_decode(model)

    layer = count(2) - count(1)
    assert layer.total() == launches <= (16 if adapter is None else 28), layer
    assert layer["merge_splits"] == 1


@pytest.mark.once
def test_joined_weights_are_held_once():
    model = model_of()
    with as_on_a_gpu():
        runner = runner_for(model)
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    for layers in ([attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]):
        whole = runner.eager.model.fused[layers[0]].joined.product.product.weight
        assert whole.nbytes == sum(layer.weight.nbytes for layer in layers)
        assert {layer.weight.untyped_storage().data_ptr() for layer in layers} == {whole.data_ptr()}


@pytest.mark.once
def test_joining_stops_if_the_old_weights_memory_does_not_come_back(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "memory_reserved", iter([0, 0, 1 << 30]).__next__)
    model = model_of()
    with as_on_a_gpu():
        fused = runner_for(model).eager.model.fused
    layer = model.model.layers[0]
    assert [hasattr(fused[it], "joined") for it in (layer.self_attn.q_proj, layer.mlp.up_proj)] == [True, False]
    assert "Some projections stay apart" in caplog.text


@pytest.mark.once
@pytest.mark.parametrize(
    ("piece", "function", "lost"),
    [
        ("projections", "linear._joined_linear", set()),
        ("LoRA", "linear.Adapted.__call__", set()),
        ("norms", "norm.Norm.__call__", {"residuals"}),
        ("residuals", "norm.Norm.add", set()),
        ("activations", "activation.activate", set()),
        ("RoPE and cache writes", "rope.rope_and_store", set()),
    ],
)
def test_a_piece_that_is_slightly_wrong_steps_down_alone(piece, function, lost, monkeypatch, caplog):
    function = f"handrail.runners.packed.fusion.{function}"
    right = pkgutil.resolve_name(function)

    def wrong(*args):
        result = right(*args)
        return result * 1.01 if torch.is_tensor(result) else lambda inputs: result(inputs) * 1.01

    monkeypatch.setattr(function, wrong)
    oracle = copy.deepcopy(model := adapted(model_of(), target_modules=["v_proj"]))
    replace_lora_layers(model)
    noted = []
    monkeypatch.setattr("handrail.runners.packed.model.PackedModel.record", lambda _, part: noted.append(part))
    assert_served(model, oracle)
    assert f"Stepping down from fused {piece}: it differs from what it replaces by 1.0%" in caplog.text
    [down] = (part for part in noted if part.stepped_down)
    assert down.name == ("linear layers that can take adapters" if piece == "LoRA" else piece)
    assert down.in_use == "transformers' own" and "by 1.0%" in down.stepped_down
    assert fused_pieces(caplog) == (PIECES | {"LoRA"}) - {piece} - lost


@pytest.mark.once
def test_a_piece_that_is_wrong_only_within_the_model_steps_down(monkeypatch, caplog):
    monkeypatch.setattr("handrail.runners.packed.fusion.norm.PendingResidual.__radd__", lambda _, residual: residual)
    assert_served(model_of())
    assert "Stepping down from fused residuals: its logits differ" in caplog.text


@pytest.mark.once
def test_what_differs_only_at_extremes_is_left_alone(caplog):
    """No comparison of logits would show either clamp."""
    model = model_of("olmo", clip_qkv=500.0)
    model.model.layers[0].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-500, 500))
    assert_served(model)
    assert fused_pieces(caplog) == {"projections"}
    assert "Stepping down" not in caplog.text


@pytest.mark.once
def test_queries_that_are_scaled_only_late_in_the_context_are_left_alone(caplog):
    model = model_of("ministral3")
    model.config.rope_parameters["original_max_position_embeddings"] = CONTEXT - 8
    with as_on_a_gpu():
        runner_for(model, runner="packed")
    assert fused_pieces(caplog) == PIECES - {"RoPE and cache writes"}
