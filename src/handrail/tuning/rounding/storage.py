"""Stores rounded matrices as compressed-tensors' pack-quantized format does."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from handrail.repo.quantized import INTEGER_GROUP as GROUP
from handrail.repo.stored import Stored, stamp_of
from handrail.repo.torch_tensors import to_numpy
from handrail.tuning.rounding.gptq import Rounded

_FORMAT = "pack-quantized"


class RoundedTensors:
    """The tensors of the matrices that have been rounded so far. They wait in `file`, so that they take no memory."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._places: dict[str, tuple[tuple[int, ...], str, int]] = {}  # each tensor's shape, type and offset

    def add(self, layer: str, matrix: Rounded | Tensor) -> None:
        """Add a layer's matrix, which is rounded or in bfloat16."""
        if isinstance(matrix, Rounded):
            parts = {
                "weight_packed": (_packed(matrix.levels.cpu().numpy(), matrix.bits), "int32"),
                "weight_scale": (to_numpy(matrix.scales.cpu()), "bfloat16"),
                "weight_shape": (np.array(matrix.levels.shape, np.int64), "int64"),
            }
        else:
            parts = {"weight": (to_numpy(matrix.cpu()), "bfloat16")}
        with self._file.open("ab") as stream:
            for part, (values, dtype) in parts.items():
                self._places[f"{layer}.{part}"] = values.shape, dtype, stream.tell()
                stream.write(values.data)

    def __iter__(self) -> Iterator[tuple[str, Stored]]:
        stamp = stamp_of(self._file)
        return ((name, Stored(self._file, *place, stamp=stamp)) for name, place in self._places.items())


def _packed(levels: NDArray[np.int8], bits: int) -> NDArray[np.int32]:
    """Shift levels to be unsigned, and pack them into words, with the first in the lowest bits."""
    codes = levels.view(np.uint8) + np.uint8(2 ** (bits - 1))
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)


def quantization_config(bits: int, unrounded: Sequence[str], towers: Sequence[str]) -> dict[str, Any]:
    """Return config.json's quantization_config, given the linear layers and the towers that are not rounded."""
    weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    group = {"targets": ["Linear"], "weights": weights | {"dynamic": False}, "format": _FORMAT}
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*(f"{_pattern(name)}$" for name in unrounded), *(rf"{_pattern(name)}(\.|$)" for name in towers)],
    }


def _pattern(name: str) -> str:
    """Return a pattern for a module under any wrapper's prefix, as those differ among libraries and versions."""
    return r"re:(.*\.)?" + re.escape(re.sub(r"^((language_|text_)?model\.)+", "", name))
