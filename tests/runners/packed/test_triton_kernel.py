"""Where Triton is installed, its interpreter runs the kernel on a CPU. That checks the arithmetic and no more."""

import pytest
import torch

from handrail.runners import UnsupportedError
from handrail.runners.packed.kernels import TileKernel
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams
from handrail.runners.packed.self_check import check_kernel
from tests.support.triton import compiled_for, interpreted

pytestmark = pytest.mark.once

CPU = torch.device("cpu")


def test_interpreted_it_equals_the_portable_kernel():
    from handrail.runners.packed.triton_kernel import TritonKernel

    layers = [
        AttentionLayer(4, 2, 16, 16, torch.float32, CPU, AttentionParams(0.25)),
        AttentionLayer(1, 1, 32, 32, torch.float16, CPU, AttentionParams(0.2)),
    ]
    with interpreted() as launches:
        check_kernel(TritonKernel, layers, [(1, 17, 200)])
    assert launches == ["attend_split"] * 2
    with compiled_for(75) as kernels, pytest.raises(UnsupportedError):  # nothing runs
        check_kernel(TritonKernel, layers[1:], [(17,)])
    assert len(kernels) == 1


def test_a_kernel_that_is_wrong_only_on_long_histories_is_caught():
    def forgetful(batch):
        return lambda query, keys, values, how: TileKernel(batch)(query, keys, values, how._replace(window=512))

    layers = [AttentionLayer(4, 2, 16, 16, torch.bfloat16, CPU, AttentionParams(0.25))]
    check_kernel(TileKernel, layers)
    with pytest.raises(UnsupportedError, match="differs from the portable kernel"):
        check_kernel(forgetful, layers)
