"""Steps with Triton kernels, replayed as a CUDA graph would replay them, and watched for races."""

import pytest
import torch

from tests.support.runners import record_and_replay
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
