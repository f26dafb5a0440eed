"""Copies between the host and a GPU that make neither wait for the other."""

import time
from typing import Any, Self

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


class Mark:
    """The present end of a device's queue of work. A CPU has no queue, so there it is the present moment."""

    def __init__(self, device: torch.device) -> None:
        self._moment, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """Wait until the device has done all that was queued before the mark, and for nothing that came later."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: Self) -> float:
        """Wait for the mark, and return how long the device took to reach it from an `earlier` one."""
        self.wait()
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._moment - earlier._moment
