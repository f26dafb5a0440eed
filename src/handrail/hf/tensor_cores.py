"""Tells the Triton kernels whether their products run on tensor cores. Importing this needs Triton."""

import torch
import triton
from packaging.version import Version

_OLDEST_MAJOR = 8 if Version(triton.__version__).release >= (3, 3) else 7  # 3.3 dropped those of cards before Ampere

# Without tensor cores a thread holds its operands' whole depth in registers, and a deeper product spills them.
DEPTH_WITHOUT_TENSOR_CORES = 32


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `tl.dot` uses tensor cores for this type. On a CPU, Triton's interpreter plays a recent card."""
    recent = device.type == "cpu" or torch.cuda.get_device_properties(device).major >= _OLDEST_MAJOR
    return recent and dtype != torch.float32
