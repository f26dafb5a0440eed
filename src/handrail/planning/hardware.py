"""Describes a machine as plain data: either this machine, or a kind that can be rented."""

import ctypes
import importlib
import importlib.util
import logging
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from handrail.checkpoint import versions
from handrail.core.errors import SettingsError
from handrail.core.resources import available_memory
from handrail.core.validation import brief
from handrail.planning.devices import Gpu, cuda_gpus, mps_capacity

GB = 10**9
# The modules that a stored format needs, each with its line for requirements.txt.
PACKAGES = {
    "bitsandbytes": {"bitsandbytes": "bitsandbytes"},
    "gptq": {"gptqmodel": "gptqmodel", "optimum": "optimum"},
    "awq": dict([versions.AWQ_PACKAGE]),
    "compressed-tensors": {"compressed_tensors": "compressed-tensors"},
    "hqq": {"hqq": "hqq"},
}
_MODULES = ("triton", *(module for modules in PACKAGES.values() for module in modules))
_DEVICE_FILES = Path("/dev")
# The driver libraries of CUDA on Linux (also under WSL) and on Windows, and of ROCm on Windows.
_DRIVERS = ("libcuda.so.1", "nvcuda.dll", "amdhip64_6.dll", "amdhip64_7.dll")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hardware:
    """A machine's free memory in bytes, its GPUs, and the optional packages that are installed on it."""

    host_memory: int
    gpus: tuple[Gpu, ...] = ()
    packages: frozenset[str] = frozenset()  # by module name
    bitsandbytes_on_cpu: bool = True
    mps_memory: int = 0
    cuda_is_broken: bool = False  # an NVIDIA card is attached, and torch cannot use it

    def __str__(self) -> str:
        gpus = [f"{gpu.name} ({gpu.free / GB:.1f} GB free)" for gpu in self.gpus] or ["no GPU"]
        return f"{', '.join(gpus)}, {self.host_memory / GB:.1f} GB of free host memory"


# Each card's nominal memory less what the driver and a CUDA context take, and the host memory assumed with it.
_RENTED = {
    "t4": (Gpu("T4", 15_500_000_000, (7, 5)), 13 * GB),
    "l4": (Gpu("L4", 23_400_000_000, (8, 9)), 28 * GB),
    "a10g": (Gpu("A10G", 23_400_000_000, (8, 6)), 28 * GB),
    "l40s": (Gpu("L40S", 47_200_000_000, (8, 9)), 28 * GB),
    "a100-40gb": (Gpu("A100 40GB", 41_900_000_000, (8, 0)), 80 * GB),
    "a100": (Gpu("A100 80GB", 84_500_000_000, (8, 0)), 140 * GB),
    "h100": (Gpu("H100", 84_400_000_000, (9, 0)), 230 * GB),
    "h200": (Gpu("H200", 149_500_000_000, (9, 0)), 250 * GB),
}
_PROCESS = 1 * GB  # the memory that Python takes with torch and transformers imported


def named_hardware(name: str) -> Hardware:
    """Describe a machine named like t4, a10gx4 or cpu-32gb. Quantisation packages count as installed on it."""
    packages = frozenset(_MODULES)
    text = name.strip().lower().removeprefix("nvidia-")
    if cpu := re.fullmatch(r"cpu(?:-([1-9]\d{0,3})gb)?", text):
        return Hardware(int(cpu[1] or 16) * GB - _PROCESS, (), packages, versions.BITSANDBYTES_ON_CPU)
    card = re.fullmatch(r"(.+?)(?:-?x([1-8]))?", text)
    if not card or card[1] not in _RENTED:
        raise SettingsError(
            f"Unknown hardware {brief(name)}. Give one of {', '.join(_RENTED)}, with x2 to x8 after it for several "
            "cards; or cpu, which has 16 GB, or a size as in cpu-32gb."
        )
    (gpu, host), count = _RENTED[card[1]], int(card[2] or 1)
    return Hardware(host * count, (gpu,) * count, packages, versions.BITSANDBYTES_ON_CPU)


def this_machine(look_for_gpus: bool = True, look_for_mps: bool = False) -> Hardware:
    """Describe this machine. Asking a GPU for its memory takes some of it, so the caller says whether to ask."""
    gpus = cuda_gpus() if look_for_gpus and ("torch" in sys.modules or _may_have_gpu()) else ()
    packages = set(filter(importlib.util.find_spec, _MODULES))
    if gpus and _imports("flash_attn"):
        packages.add("flash_attn")
    mps = mps_capacity() if look_for_mps else 0
    broken = look_for_gpus and not gpus and _has_card()
    return Hardware(available_memory(), gpus, frozenset(packages), versions.BITSANDBYTES_ON_CPU, mps, broken)


def _may_have_gpu() -> bool:
    """Return whether a GPU driver is present. Without one, the slow import of torch is skipped.

    The device file kfd is ROCm's, and dxg is WSL's.
    """
    if _gpus_are_hidden():
        return False
    for name in _DRIVERS:
        with suppress(OSError):
            return bool(ctypes.CDLL(name))
    return _has_card() or any((_DEVICE_FILES / name).exists() for name in ("kfd", "dxg"))


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_card() -> bool:
    """Return whether the driver's device files show an NVIDIA card that was not hidden on purpose."""
    return not _gpus_are_hidden() and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _imports(module: str) -> bool:
    """Return whether a module imports. A wheel that was built for another torch is found, but fails to import."""
    if not importlib.util.find_spec(module):
        return False
    try:
        importlib.import_module(module)
    except Exception as error:
        logger.warning("%s is installed but cannot be imported, so it is not used: %s", module, error)
        return False
    return True
