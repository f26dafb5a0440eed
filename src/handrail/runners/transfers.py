"""Copies between the host and a GPU that make neither wait for the other."""

from typing import Any

import numpy as np
import torch


def staged(values: Any, device: torch.device) -> torch.Tensor:
    """Return `values` as a host tensor that can be copied to `device` without a wait.

    Python's integers and floats become 64-bit. CUDA may wait for all queued work before it copies from pageable memory,
    so the tensor is pinned. torch reuses pinned memory only once the copies from it are done.
    """
    tensor = torch.as_tensor(np.asarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device) -> torch.Tensor:
    return staged(values, device).to(device, non_blocking=True)
