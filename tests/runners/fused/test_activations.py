from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from handrail.runners.fused.jit import compile_kernel
from handrail.runners.fused.kernels import activations
from handrail.runners.fused.language.arguments import F32Ptr
from handrail.runners.fused.machine import Target


@pytest.mark.once
@pytest.mark.parametrize(
    ("ours", "theirs", "atol"),
    [
        (activations.sigmoid, torch.sigmoid, 1e-20),
        (activations.silu, functional.silu, 1e-20),
        (activations.gelu, partial(functional.gelu, approximate="tanh"), 1e-7),
        (activations.softplus, functional.softplus, 1e-20),
        (partial(activations.soft_cap, cap=30.0), lambda x: 30 * torch.tanh(x / 30), 6e-6),
    ],
)
def test_an_activation_is_as_exact_as_float32(ours, theirs, atol):
    values = np.append(np.linspace(-100, 100, 20_001), [-1e4, 1e4, np.nan]).astype(np.float32)
    results = np.zeros_like(values)

    def kernel(code, *, source: F32Ptr, target: F32Ptr):
        for offset, width in code.vectors(len(values), code.target.lanes):
            target[offset] = ours(code, (source + offset).load(width))

    compile_kernel(Target.host(), kernel)(source=values, target=results)
    np.testing.assert_allclose(results, theirs(torch.from_numpy(values).double()), rtol=5e-7, atol=atol)
