"""What a runner reports about its parts."""

from types import SimpleNamespace

import pytest

from handrail.core.parts import Part
from handrail.runners.packed.kernel_choice import parts
from tests.runners.packed.test_hybrids import hybrid
from tests.support.runners import family, runner_for

pytest.importorskip("triton")
pytestmark = pytest.mark.once


def test_on_a_cpu_nothing_has_stepped_down():
    found = parts(family("llama"), runner_for(family("llama"), runner="packed").eager)
    assert found[0] == Part("attention", "plain torch") and not any(part.stepped_down for part in found)


def test_each_kernel_that_cannot_launch_is_listed_with_the_reason(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr("handrail.runners.packed.kernel_choice.runs_triton", lambda _: True)
    monkeypatch.setattr("triton.JITFunction.run", launch)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=1))
    model = hybrid("qwen3_5_text")
    found = parts(model, runner_for(model, runner="packed", max_adapter_bytes=1 << 20).eager)
    reason = "RuntimeError: no C compiler"
    for name in ("attention", "LoRA", "delta rule"):
        assert Part(name, "plain torch", reason) in found
    assert Part("norms", "transformers' own", reason) in found and Part("projections", "fused") in found
