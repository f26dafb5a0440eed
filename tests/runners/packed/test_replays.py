"""Steps with Triton kernels, replayed as a CUDA graph would replay them, and watched for races."""

import copy
from contextlib import contextmanager

import pytest
import torch

from handrail.core.parts import Part
from handrail.runners.packed.kernel_choice import parts
from tests.runners.packed.test_hybrids import OPTIONS, drafting
from tests.support.lora import SHAPES, assert_each_matches, load, trained, using
from tests.support.races import watched_for_races
from tests.support.runners import (
    FAMILIES,
    WINDOW,
    as_on_a_gpu,
    asking,
    assert_matches,
    captured_runner,
    record_and_replay,
    serve,
    small,
    text,
)
from tests.support.triton import interpreted, tl, triton

pytestmark = pytest.mark.once


@triton.jit
def add_to_each(inputs, outputs, amount):
    tl.store(outputs + tl.program_id(0), tl.load(inputs + tl.program_id(0)) + amount)


def test_a_replay_launches_the_same_kernels_on_new_values_and_runs_no_python():
    inputs, amounts = torch.zeros(2), [1.0]

    def step():
        outputs = torch.empty(2)
        add_to_each[(2,)](2 * inputs, outputs, amounts.pop())
        return -outputs

    with interpreted() as launches:
        replay = record_and_replay(step)
        inputs.copy_(torch.tensor([3.0, 4.0]))
        assert replay().tolist() == [-7.0, -9.0]
    assert launches == ["add_to_each"] * 2


@triton.jit
def copy_from(values, step, stride):
    """Each program reads `step` places on from where it writes."""
    at = values + tl.program_id(0) * stride
    tl.store(at, tl.load(at + step) + tl.program_id(0))


@pytest.mark.parametrize(
    ("step", "stride", "kinds"), [(0, 1, []), (2, 1, []), (1, 1, ["a read and a write"]), (2, 0, ["two writes"])]
)
def test_a_planted_race_is_found(step, stride, kinds):
    with interpreted(), watched_for_races() as races:
        copy_from[(2,)](torch.zeros(4), step, stride)
    assert races == {("copy_from", kind) for kind in kinds}


@contextmanager
def replaying(model, monkeypatch, **settings):
    """Yields a runner whose graphs replay their launches, and a list of the kernels that it launches from then on.

    The self-check's runs of the model are left out. The interpreter is slow, and transformers checks the replies.
    """
    monkeypatch.setattr("handrail.runners.packed.self_check.logits_of_texts", lambda *_: ())
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    with as_on_a_gpu() as launches:
        runner = captured_runner(model, record_and_replay, max_batch_size=4, **settings)
        assert runner.graphs
        launches.clear()
        with watched_for_races() as races:
            yield runner, launches
    assert not races


def test_a_fused_model_with_adapters_replays_rightly_and_has_no_race(tmp_path, monkeypatch):
    model = small("gemma3_text", **FAMILIES["gemma3_text"] | {"num_attention_heads": 2, "num_key_value_heads": 1})
    oracle, adapter = trained(model, tmp_path, **SHAPES["dora"])
    oracles = {None: copy.deepcopy(model)}
    with replaying(model, monkeypatch, max_adapter_bytes=1 << 20, speculation=False) as (runner, launches):
        in_use = {part.name: (part.in_use, part.stepped_down) for part in runner.capabilities.parts}
        assert in_use.pop("graphs") == in_use.pop("graphs for named adapters")
        assert runner.adapter_graphs
        oracles[key := load(runner, adapter)] = oracle
        requests = [asking(text(WINDOW + 3), 3), using(key, asking(text(3, 1), 3)), asking(text(2, 2), 2)]
        assert_each_matches(oracles, serve(runner, requests, speculation=False)[0])
    layers = {"add_and_norm", "activate_and_multiply", "turn_and_store"}
    assert set(launches) == layers | {"attend_split", "merge_splits", "shrink", "expand"}
    fusions = (
        "projections",
        "linear layers that can take adapters",
        "norms",
        "activations",
        "RoPE and cache writes",
        "residuals",
    )
    assert in_use == dict.fromkeys(("attention", "LoRA"), ("Triton", None)) | dict.fromkeys(fusions, ("fused", None))


def test_the_delta_rule_replays_drafts_rightly_and_has_no_race(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.build.fuse", lambda *_: None)
    shape = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2, "linear_num_value_heads": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = small("qwen3_5_text", **OPTIONS["qwen3_5_text"] | shape)
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)  # or a state is forgotten before a fault can show
    drafting(monkeypatch, model, text(6), 5)
    with replaying(model, monkeypatch) as (runner, launches):
        assert Part("delta rule", "Triton") in parts(model, runner.eager)
        assert_matches(model, serve(runner, [asking(text(6), 5), asking(text(2, 1), 2)])[0])
    assert "advance_states" in launches
