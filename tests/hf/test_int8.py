"""A GPU's 8-bit layers, on a CPU. The oracle is transformers' own model with the same rounded weights."""

import copy
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

from handrail.checkpoint.versions import BITSANDBYTES_ON_CPU
from handrail.core.parts import Part
from handrail.hf.int8 import linear
from handrail.hf.int8.linear import Int8Linear, dense_product, int8_parts, use_kernel
from handrail.planning.hardware import named_hardware
from handrail.repo.stored import Stored
from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.models import logits_of
from tests.support.races import watched_for_races
from tests.support.runners import (
    asking,
    assert_matches,
    captured_runner,
    record_and_replay,
    runner_for,
    serve,
    text,
)
from tests.support.triton import interpreted
from tests.support.uploads import IDS, opened, small, upload, upload_adapter


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr("handrail.hf.model.use_kernel", lambda *_: None)


def planned_for_a_t4(checkpoint):
    return plan_for(checkpoint, named_hardware("t4")).usable[0]


def loaded(folder, dtype="float32", **settings):
    checkpoint = opened(folder, **{"quantize": "int8", "dtype": dtype} | settings)
    return load_transformers_model(checkpoint, replace(planned_for_a_t4(checkpoint), device="cpu", gpus=()))


def rounded(model):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        kind, is_ours = type(layer).__name__, layer is not model.get_output_embeddings() and "lora_" not in name
        if is_ours and kind.endswith(("Linear", "Conv1D")) and not hasattr(layer, "base_layer"):
            step = layer.weight.abs().amax(0 if kind == "Conv1D" else 1, keepdim=True) / 127
            layer.weight.data = ((layer.weight / step).round() * step).detach()
    return model


def int8_layers(model):
    return [module for module in model.modules() if isinstance(module, Int8Linear)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "falcon", "gpt_neox"])
def test_weights_are_rounded_at_load(tmp_path, no_kernel, family):
    full = upload(small(family), tmp_path)
    found = logits_of(loaded(tmp_path), IDS)
    np.testing.assert_allclose(found, logits_of(rounded(full), IDS), atol=2e-4)
    assert np.abs(found - logits_of(full, IDS)).max() > 1e-3


def test_the_load_holds_few_weights_unrounded_and_takes_what_the_plan_says(tmp_path, no_kernel, monkeypatch):
    upload(small(hidden_size=512, intermediate_size=512, num_hidden_layers=3).half(), tmp_path)
    read, alive, most = Stored.read, [], []

    def watched(stored):
        most.append(sum(array() is not None for array in alive))
        values = read(stored)
        if stored.shape == (512, 512):
            alive.append(weakref.ref(values))
        return values

    monkeypatch.setattr(Stored, "read", watched)
    model = loaded(tmp_path, "float16")
    assert len(alive) >= 15 and max(most) <= 2
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert planned_for_a_t4(opened(tmp_path, quantize="int8")).weight_bytes == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_applies_on_top_inside_a_graph(tmp_path, no_kernel, dora):
    config = peft.LoraConfig(r=2, target_modules="all-linear", use_dora=dora)
    adapted = upload_adapter(tmp_path / "adapter", tmp_path / "base", config, model=small("qwen2"))
    model = loaded(tmp_path / "adapter")
    assert len(int8_layers(model)) == 14
    runner = captured_runner(model, record_and_replay, max_batch_size=2, speculation=False)
    assert runner.graphs
    assert_matches(rounded(adapted), serve(runner, [asking(text(30), 3), asking(text(5), 3)], speculation=False)[0])


@pytest.mark.skipif(not BITSANDBYTES_ON_CPU, reason="needs bitsandbytes on a CPU")
def test_a_stored_llm_int8_keeps_its_integers(tmp_path, no_kernel):
    pytest.importorskip("bitsandbytes")
    full, config = upload(small("qwen2"), tmp_path / "full"), transformers.BitsAndBytesConfig(load_in_8bit=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "full", quantization_config=config)
    upload(theirs, tmp_path / "stored")
    model = loaded(tmp_path / "stored")
    assert len(int8_layers(model)) == 14
    for name, tensor in theirs.state_dict().items():
        if tensor.dtype == torch.int8:
            full.get_parameter(name).data = tensor * theirs.state_dict()[name.replace("weight", "SCB")][:, None] / 127
    np.testing.assert_allclose(logits_of(model, IDS), logits_of(full, IDS), atol=2e-4)


@pytest.mark.once
def test_a_whole_model_decodes_through_the_kernel(tmp_path):
    full = upload(small("qwen2", num_hidden_layers=1), tmp_path)
    with interpreted() as launches:
        model = loaded(tmp_path)
        launches.clear()
        logits_of(model, text(70))
        assert not launches  # a long prompt goes through the dense product
        runner = runner_for(model, runner="packed")
        launches.clear()
        replies, _ = serve(runner, [asking(text(3), 3), asking(text(9), 2)])
    assert "multiply_int8" in launches
    assert_matches(rounded(full), replies)


@pytest.mark.once
@pytest.mark.parametrize(
    ("rows", "tensor_cores"), [(1, True), (2, True), (17, True), (70, True), (2, False), (7, False), (17, False)]
)
def test_the_kernel_in_float16_on_ragged_shapes(rows, tensor_cores, monkeypatch):
    from handrail.hf.int8.kernel import int8_product

    monkeypatch.setattr("handrail.hf.int8.kernel.has_tensor_cores", lambda *_: tensor_cores)
    torch.manual_seed(0)
    layer = Int8Linear.rounded(torch.randn(37, 1100) / 30, torch.randn(37).half())
    inputs = (300 * torch.randn(rows, 1100)).half()  # the sums of integers are far beyond float16
    expected = inputs.float() @ layer.dequantize().T + layer.bias
    with interpreted(), watched_for_races() as races:
        for product in (int8_product, dense_product):
            found = product(inputs, layer.weight, layer.scale, layer.bias)
            torch.testing.assert_close(found.float(), expected, atol=1, rtol=1e-3)
    assert not races


def timer_with(monkeypatch, kernel_seconds):
    """The dense product takes a second, and the kernel `kernel_seconds(rows)`. Also returns the products that ran."""
    ran = []

    def noted(name, inputs, weight, *rest):
        ran.append((name, len(inputs), weight))
        return dense_product(inputs, weight, *rest)

    def timer(action, device):
        ran.clear()
        action()
        name, rows, _ = ran[0]
        return kernel_seconds(rows) if name == "kernel" else 1.0

    monkeypatch.setattr("handrail.hf.int8.kernel.int8_product", partial(noted, "kernel"))
    monkeypatch.setattr(linear, "dense_product", partial(noted, "dense"))
    return timer, ran


@pytest.mark.once
@pytest.mark.parametrize(
    ("seconds", "wins", "words"),
    [
        (lambda rows: rows / 20, range(1, 17), "1 to 16 rows"),
        (lambda rows: 0.3, range(1, 257), "1 to 256 rows"),
        (lambda rows: 0.5 if rows in (1, 32) else 5, [1, *range(17, 33)], "1 and 17 to 32 rows"),
        (lambda rows: 2, [], None),
    ],
)
def test_the_kernel_serves_the_rows_for_which_it_was_timed_faster(monkeypatch, seconds, wins, words):
    layers = torch.nn.ModuleList(Int8Linear.rounded(torch.randn(16, 32)) for _ in range(2))
    timer, ran = timer_with(monkeypatch, seconds)
    use_kernel(layers, torch.float32, timer)
    in_use = f"Triton for {words}, otherwise plain torch" if words else "plain torch"
    assert int8_parts(layers) == [Part("int8 product", in_use)]
    for layer in (layers[0], Int8Linear.joined(layers)):
        ran.clear()
        for rows in range(300):
            layer(torch.zeros(rows, 32))
        assert [rows for name, rows, _ in ran if name == "kernel"] == list(wins)


@pytest.mark.once
def test_the_timing_reads_enough_different_weights_to_miss_the_cache_and_no_more(monkeypatch):
    monkeypatch.setattr("handrail.hf.int8.timing._TIMED_BYTES", 3 * 16 * 32)
    layers = torch.nn.ModuleList(Int8Linear.rounded(torch.randn(16, 32)) for _ in range(9))
    timer, ran = timer_with(monkeypatch, lambda rows: 0.5)
    use_kernel(layers, torch.float32, timer)
    assert sorted(id(weight) for *_, weight in ran) == sorted(id(layer.weight) for layer in layers[-3:])


@pytest.mark.once
def test_a_kernel_that_cannot_be_timed_serves_small_steps_and_says_so(monkeypatch):
    monkeypatch.setattr("handrail.hf.int8.kernel.int8_product", dense_product)
    use_kernel(layer := Int8Linear.rounded(torch.randn(16, 32)), torch.float32)
    [part] = int8_parts(layer)
    assert "Triton for 1 to 64 rows" in part.in_use and "could not be timed" in part.stepped_down


@pytest.mark.once
def test_a_wrong_kernel_is_dropped_with_a_warning(monkeypatch, caplog):
    def wrong_for_one_row(inputs, *rest):
        return dense_product(inputs, *rest) * (1.02 if len(inputs) == 1 else 1)

    monkeypatch.setattr("handrail.hf.int8.kernel.int8_product", wrong_for_one_row)
    layer = Int8Linear.rounded(torch.randn(16, 32))
    use_kernel(layer, torch.float32)
    assert layer.kernel is None and "differs from the dense product by 2.0%" in caplog.text
    [part] = int8_parts(layer)
    assert part.in_use == "plain torch" and "by 2.0%" in part.stepped_down


@pytest.mark.once
def test_joined_layers_share_their_memory_and_widen_in_slabs(monkeypatch):
    layers = [Int8Linear.rounded(torch.randn(6, 8), torch.randn(6)), Int8Linear.rounded(torch.zeros(3, 8))]
    inputs = torch.randn(2, 5, 8)
    expected = torch.cat([layer(inputs) for layer in layers], -1)
    whole = Int8Linear.joined(layers)
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 32)
    torch.testing.assert_close(whole(inputs), expected)
    assert layers[1].weight.data_ptr() == whole.weight[6].data_ptr()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_on_a_gpu_both_formats_decode_in_graphs_with_dora(tmp_path, quantize, caplog):
    if quantize == "int4":
        pytest.importorskip("bitsandbytes")
    base = small(hidden_size=256, intermediate_size=1088, initializer_range=0.05)
    upload_adapter(tmp_path / "adapter", tmp_path / "base", model=base, use_dora=True)
    checkpoint = opened(tmp_path / "adapter", quantize=quantize, dtype="float16")
    model = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    runner = runner_for(model, runner="packed")
    assert runner.graphs and "unusable" not in caplog.text
    assert quantize == "int4" or all(layer.kernel and not layer.stepped_down for layer in int8_layers(model))
    assert all(reply.ending.error is None for reply in serve(runner, [asking(text(100)), asking(text(3))])[0])
