"""What torch reports of this machine's GPUs.

Each function imports torch itself, because that takes seconds and a machine without a GPU never calls one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from handrail.core.resources import available_memory


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    free: int
    capability: tuple[int, int]


def cuda_gpus() -> tuple[Gpu, ...]:
    import torch

    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        try:
            free = torch.cuda.mem_get_info(index)[0]
        except RuntimeError:  # the GPU is too full even to create a CUDA context
            free = 0
        gpus.append(Gpu(torch.cuda.get_device_name(index), free, torch.cuda.get_device_capability(index)))
    return tuple(gpus)


def mps_capacity() -> int:
    """Return the bytes that an Apple GPU may use, or 0 if there is none."""
    import torch

    return min(available_memory(), torch.mps.recommended_max_memory()) if torch.backends.mps.is_available() else 0


def gpu_memory(device: str) -> tuple[int, int]:
    """Return the free bytes on a device such as "cuda:0" or "mps", and the bytes that torch has reserved there."""
    import torch

    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), available_memory()), 0


def gpu_reader(device: str, nbytes: int, passes: int) -> Callable[[], object]:
    """Return a function that reads a buffer of `nbytes` on a GPU `passes` times, and waits until that is done."""
    import torch

    block = torch.ones(nbytes // 4, device=device)
    return lambda: torch.stack([block.sum() for _ in range(passes)]).cpu()
