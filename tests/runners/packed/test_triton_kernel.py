"""Where Triton is installed, its interpreter runs the kernel on a CPU. That checks the arithmetic and no more."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from handrail.runners import UnsupportedError
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams
from handrail.runners.packed.self_check import check_kernel

pytestmark = pytest.mark.once

CPU = torch.device("cpu")


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_interpreted_it_equals_the_portable_kernel():
    """In a process of its own, since Triton chooses between interpreter and compiler when it is imported."""
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=300)


def test_a_kernel_that_is_wrong_only_on_long_histories_is_caught():
    def forgetful(batch):
        return lambda query, keys, values, how: TileKernel(batch)(query, keys, values, how._replace(window=512))

    layers = [AttentionLayer(4, 2, 16, 16, torch.bfloat16, CPU, AttentionParams(0.25))]
    check_kernel(TileKernel, layers)
    with pytest.raises(UnsupportedError, match="differs from the portable kernel"):
        check_kernel(forgetful, layers)


if __name__ == "__main__":
    from handrail.runners.packed.triton_kernel import TritonKernel

    LAYERS = [
        AttentionLayer(4, 2, 16, 16, torch.float32, CPU, AttentionParams(0.25)),
        AttentionLayer(3, 1, 24, 12, torch.float32, CPU, AttentionParams(0.2, 37, 1.5, torch.tensor([0.5, -1.0, 3.0]))),
        AttentionLayer(1, 1, 32, 32, torch.float16, CPU, AttentionParams(0.2)),
    ]
    check_kernel(TritonKernel, LAYERS, [(600,), (1, 2, 16, 17, 32, 33, 40, 41, 200)])
