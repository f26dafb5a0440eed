"""Chooses where calibration runs, and sets that device up."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from handrail.core.errors import ExportError
from handrail.core.resources import available_memory
from handrail.core.settings import Settings
from handrail.models import ModelConfig
from handrail.planning.devices import cuda_gpus
from handrail.planning.option import size


def working_bytes(config: ModelConfig, tokens: int) -> int:
    """Estimate the most memory that calibration takes, which is in the widest MLP, however many layers there are."""
    linears = [linear for linear in config.projections if linear != config.lm_head]
    activations = 2 * tokens * (3 * max(len(each.outputs) for each in linears) + 4 * config.hidden_size)
    weights = 4 * max(each.num_matrices * each.in_features * len(each.outputs) for each in linears)
    return 4 * (activations + weights + max(each.in_features for each in linears) ** 2)


def choose_device(settings: Settings, needed: int) -> torch.device:
    """Return the GPU with the most free memory, if the settings allow one and it has room, or else the CPU."""
    free = [gpu.free for gpu in cuda_gpus()] if settings.device in ("auto", "cuda") else []
    if free and max(free) >= needed:
        return torch.device("cuda", free.index(max(free)))
    if settings.device == "cuda":
        raise ExportError(f"device is cuda, but no GPU has the {size(needed)} free that rounding needs. Unset device.")
    if (room := available_memory()) < needed:
        raise ExportError(
            f"Rounding this model needs {size(needed)} of memory, and {size(room)} is free. Close other programs, or "
            "use a machine with more memory."
        )
    return torch.device("cpu")


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Take the quickest products that are still in float32, and explain a GPU's lack of memory.

    Allowing less precision moves a CPU's products from MKL to oneDNN, which is twice as fast on AMD's processors. Only
    some processors then really lose precision, so a trial decides.
    """
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        if device.type != "cpu" or not _multiplies_exactly():
            torch.set_float32_matmul_precision("highest")
        yield
    except torch.OutOfMemoryError as error:
        raise ExportError(f"{device} ran out of memory while rounding. Free some, or set device to cpu.") from error
    finally:
        torch.set_float32_matmul_precision(before)


def _multiplies_exactly() -> bool:
    values = torch.full((512, 512), 1 + 2.0**-20)
    return torch.equal(values @ torch.eye(512), values)
