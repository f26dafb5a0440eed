"""Named adapters on the runners that take a transformers model, against peft."""

import copy
import gc
import weakref
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import transformers

from handrail.checkpoint.expert_lora import read_mixture_adapter
from handrail.core.errors import LoadError
from handrail.core.runner import Work
from handrail.hf.architecture import layout_of_model
from handrail.hf.int8.linear import Int8Linear
from handrail.hf.peft_model import replace_lora_layers
from tests.support.lora import SHAPES, assert_each_matches, load, trained, using
from tests.support.runners import Operations, as_on_a_gpu, asking, captured_runner, runner_for, serve, small, text

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def base():
    """It has biases, which DoRA must not scale."""
    return small("qwen2", **ONE_LAYER).requires_grad_(False)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """By name, peft's model and what Handrail reads from its folder."""
    root = tmp_path_factory.mktemp("adapters")
    return {name: trained(base, root / name, **shape) for name, shape in SHAPES.items()}


def with_own(base, **options):
    config = peft.LoraConfig(**{"target_modules": ["k_proj", "up_proj"], "init_lora_weights": False} | options)
    return peft.get_peft_model(copy.deepcopy(base), config).eval().requires_grad_(False)


@pytest.mark.parametrize("own", [None, {}, {"use_dora": True}], ids=["base", "own LoRA", "own DoRA"])
@pytest.mark.parametrize("name", ["packed", "sequential"])
def test_each_request_gets_its_own_adapter(name, own, base, adapters):
    model = copy.deepcopy(base) if own is None else with_own(base, **own)
    oracles = {None: copy.deepcopy(model)}
    if own is not None:
        replace_lora_layers(model)
    runner = runner_for(model, runner=name)
    oracles |= {load(runner, adapter): oracle for oracle, adapter in adapters.values()}
    requests = [
        using(adapter, asking(text(length, seed), 4, decoder_input_details=length == 9))
        for length in (9, 20)
        for seed, adapter in enumerate(oracles)
    ]
    replies, totals = serve(runner, requests)
    assert_each_matches(oracles, replies)
    assert name == "sequential" or totals.steps < 8


@pytest.mark.parametrize("kind", ["int8", "nf4", "Conv1D"])
def test_other_kinds_of_linear_layer(kind, base, tmp_path):
    model = copy.deepcopy(base)
    if kind == "int8":
        for name, layer in list(model.model.named_modules()):
            if type(layer) is torch.nn.Linear:
                model.model.set_submodule(name, Int8Linear.rounded(layer.weight, layer.bias))
    elif kind == "nf4":
        pytest.importorskip("bitsandbytes")
        small("llama", hidden_size=64, intermediate_size=128, num_hidden_layers=1).save_pretrained(tmp_path)
        options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False
    else:
        model = small("gpt2", num_hidden_layers=1)
    oracle, adapter = trained(model, tmp_path / "dora", use_dora=True, target_modules="all-linear")
    runner = runner_for(model)
    loaded = load(runner, adapter)
    if kind == "nf4":
        with (
            mock.patch.object(
                model.model.layers[0].mlp.up_proj.weight.quant_state, "packing_format_for_cpu", True, create=True
            ),
            pytest.raises(LoadError, match="Linear4bit cannot be read"),
        ):
            runner.load_adapter(adapter)
    assert_each_matches({loaded: oracle}, serve(runner, [using(loaded, asking(text(9), 3))])[0])


@pytest.mark.once
def test_graphs_serve_adapters_that_come_after_their_capture(base, adapters, monkeypatch, caplog):
    """A replay runs no Python, so each must launch just what its capture did, with the same addresses and numbers."""
    from handrail.runners.packed.lora_kernel import add_tiles

    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    monkeypatch.setattr("handrail.runners.packed.graphs.GRAPH_RANK", 32)
    monkeypatch.setattr("handrail.runners.packed.graphs._COMMON_RANK", 16)
    monkeypatch.setattr("handrail.runners.packed.graphs._FEW_ADAPTERS", 2)
    model, captures, calls = with_own(base), [], []
    oracles = {None: copy.deepcopy(model)}
    replace_lora_layers(model)

    def kernel(inputs, outputs, columns, tiles, rank):
        calls.append((columns.names, tiles.data_ptr(), len(tiles), rank))
        add_tiles(inputs, outputs, columns, tiles, rank)

    def capture(step):
        def traced():
            calls.clear()
            with Operations() as run:
                logits = step()
            assert not run.waits
            return logits, [*calls, *(operation for operation, *_ in run.calls)]

        def replay():
            logits, again = traced()
            assert again == captured
            return logits

        captures.append(captured := traced()[1])
        return replay

    monkeypatch.setattr("handrail.runners.packed.lora_kernel.add_tiles", kernel)
    with as_on_a_gpu() as launches, mock.patch("handrail.runners.gpu.reference.LENGTHS", (4, 2)):
        runner = captured_runner(model, capture, max_adapter_bytes=1 << 20)
        oracles |= {load(runner, adapter): oracle for oracle, adapter in adapters.values()}
        monkeypatch.setattr(runner.eager, "logits", None)
        launches.clear()
        requests = [using(adapter, asking(text(1, seed), 2)) for seed, adapter in enumerate(oracles)]
        replies, totals = serve(runner, requests, [asking(text(2), 1)], speculation=False)
    assert_each_matches(oracles, replies)
    assert len(captures) == 3 and not [record for record in caplog.records if record.name.startswith("handrail")]
    assert totals.steps == 3 and launches.count("shrink") == launches.count("expand") == 5 + 5 + 2


@pytest.mark.once
def test_an_adapter_that_was_not_expected_shares_eager_steps_with_a_long_prompt(base, adapters, monkeypatch, caplog):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    monkeypatch.setattr("handrail.runners.packed.adapters._LONGEST_TILED", 4)
    with as_on_a_gpu(check_lora=True) as launches:
        runner = captured_runner(copy.deepcopy(base), lambda step: step)
        assert runner.graphs and not runner.adapter_graphs and "shrink" not in launches
        oracles = {load(runner, adapter): oracle for oracle, adapter in adapters.values()} | {None: base}
        requests = [using(adapter, asking(text(n, n), 2)) for n, adapter in zip((2, 6, 3, 1), oracles, strict=True)]
        launches.clear()
        assert_each_matches(oracles, serve(runner, requests)[0])
    assert "shrink" in launches and "run without CUDA graphs" in caplog.text


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernel_with_a_split_depth_odd_widths_and_a_high_rank(dtype):
    from handrail.runners.packed.adapters import Adapters, Run, add_runs, tiles_of
    from handrail.runners.packed.lora_kernel import add_tiles
    from handrail.runners.packed.self_check import kernel_tolerance, largest_error, random_factors
    from tests.support.triton import interpreted

    adapters = Adapters(
        small("llama", hidden_size=132, intermediate_size=2100, num_hidden_layers=1, head_dim=2).to(dtype)
    )
    name = "model.layers.0.mlp.down_proj"
    weights = adapters.tabled({name: random_factors(adapters.layers[name], 70, 1.0, dora=True)})
    inputs, found = torch.randn(4, 2100).to(dtype), torch.randn(4, 132).to(dtype)
    runs, columns = [Run(weights, 1, 3)], adapters.columns([name])
    add_runs(inputs, expected := found.clone(), columns, runs)
    with interpreted():
        add_tiles(inputs, found, columns, tiles_of(runs, 2), weights.rank)
    assert largest_error(found, expected) < (1e-5 if dtype == torch.float32 else kernel_tolerance(dtype))


@pytest.mark.once
def test_a_wrong_kernel_leaves_plain_torch(base, adapters, monkeypatch, caplog):
    monkeypatch.setattr("handrail.runners.packed.lora_kernel.add_tiles", lambda _, outputs, *__: outputs.mul_(1.01))
    with as_on_a_gpu(check_lora=True):
        runner = runner_for(copy.deepcopy(base), max_adapter_bytes=1 << 20)
        assert "Adapters use plain torch" in caplog.text
        oracle, adapter = adapters["dora"]
        adapter = load(runner, adapter)
        assert_each_matches({adapter: oracle}, serve(runner, [using(adapter, asking(text(3), 1))])[0])


@pytest.mark.once
@pytest.mark.parametrize("name", ["packed", "sequential"])
def test_an_adapter_takes_its_own_size_until_its_last_request_has_gone(name, base, adapters):
    runner, (_, adapter) = runner_for(copy.deepcopy(base), runner=name), adapters["wide"]
    loaded = load(runner, adapter)
    assert loaded.weights.nbytes == adapter.weights.nbytes
    runner.run([Work(0, using(loaded, asking(text(5))), text(5), 0, 5, [0])])
    held = weakref.ref(loaded.weights.factors["lm_head"].b)
    del loaded
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("name", ["packed", "sequential"])
@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"target_modules": ["embed_tokens"]}, "adapts more than linear layers"),
    ],
)
def test_a_checkpoint_whose_base_is_not_bare_refuses(name, own, cause, base, adapters):
    with pytest.raises(LoadError, match=cause):
        runner_for(with_own(base, **own), runner=name).load_adapter(adapters["narrow"][1])


def test_a_towers_layers_are_passed_over_and_no_others(base, adapters):
    runner, (_, adapter) = runner_for(copy.deepcopy(base)), adapters["narrow"]
    factors = next(iter(adapter.lora.values()))

    def extended(name):
        vars(more := replace(adapter))["lora"] = adapter.lora | {name: factors}
        return more

    assert runner.load_adapter(extended("model.vision_tower.fc1")).factors.keys() == adapter.lora.keys()
    with pytest.raises(LoadError, match=r"model\.other, which is no linear layer"):
        runner.load_adapter(extended("model.other"))


@pytest.mark.once
def test_an_adapter_on_experts_gets_its_own_pass_beside_graphs_and_fused_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    model = small("mixtral", num_local_experts=2, **ONE_LAYER).requires_grad_(False)
    targets = {"experts": ["q_proj", "w1", "w2", "w3", "gate"], "attention": ["k_proj"]}
    saved = [trained(model, tmp_path / name, r=2, target_modules=layers) for name, layers in targets.items()]
    oracles, layout = {None: copy.deepcopy(model)}, layout_of_model(model)
    with as_on_a_gpu():
        runner = captured_runner(model, lambda step: step, max_adapter_bytes=1 << 20)
        oracles |= {load(runner, it if it.plain else read_mixture_adapter(it, layout)): oracle for oracle, it in saved}
        assert runner.adapter_graphs and [it.weights.alone for it in oracles if it] == [True, False]
        requests = [using(adapter, asking(text(1, seed), 2)) for seed, adapter in enumerate(oracles)]
        assert_each_matches(oracles, serve(runner, requests, speculation=False)[0])
