"""Finds the tensors that together hold one quantised matrix, and checks their shapes and types."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from handrail.core.errors import LoadError
from handrail.core.validation import brief
from handrail.repo.stored import Stored

SCALE_DTYPES = ("float32", "float16", "bfloat16")
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")


class UnknownFormatError(ValueError):
    """A variant of a format is not understood. The message completes the sentence "It does not implement ..."."""


class Parts:
    """The tensors of one matrix. Each is named by what follows the layer's name, such as ".qweight"."""

    def __init__(self, tensors: Mapping[str, Stored], name: str, shape: tuple[int, ...]) -> None:
        self.tensors, self.name, self.shape = tensors, name, shape
        self.layer = name.removesuffix(".weight")
        self.weight = name.removeprefix(self.layer)  # ".weight", or nothing for most stacked experts
        self.outputs, self.inputs = shape[-2:]
        self.taken: list[str] = []

    def get(self, suffix: str) -> Stored | None:
        return self.tensors.get(self.layer + suffix)

    def take(self, suffix: str, dtypes: Collection[str] | None, *shapes: tuple[int, ...]) -> Stored:
        """Return a tensor that the matrix needs. It must have one of `dtypes` and one of `shapes`, if any are given."""
        name, stored = self.layer + suffix, self.get(suffix)
        if stored is None:
            raise UnknownFormatError(f"a quantised {self.name} without {name}")
        if (dtypes and stored.dtype not in dtypes) or (shapes and stored.shape not in shapes):
            raise self.unfit(suffix)
        self.taken.append(name)
        return stored

    def pass_over(self, *suffixes: str) -> None:
        """Count these tensors as the matrix's own if they exist, although the weights do not depend on them."""
        self.taken += [self.layer + suffix for suffix in suffixes if self.get(suffix)]

    def refuse_stacked(self, format: str) -> None:
        if len(self.shape) != 2:
            raise UnknownFormatError(f"stacked experts in the format of {format}")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.inputs

    def unfit(self, suffix: str) -> UnknownFormatError:
        """Return the error for a tensor whose type or shape is not what the config calls for."""
        name = self.layer + suffix
        stored = self.tensors[name]
        return UnknownFormatError(f"{name} stored as {stored.dtype} with the shape {list(stored.shape)}")

    def damaged(self, stored: Stored, fault: str) -> LoadError:
        """Return the error for a value that contradicts what the config and the headers said."""
        return LoadError(
            f"{self.name} in {stored.file} cannot be read: {fault}. Quantise the model again, or set runner to "
            "sequential so that the format's own package loads it."
        )


def require_option(options: Mapping[str, Any], name: str, *known: object) -> None:
    """Raise UnknownFormatError unless an option is missing, null or one of the `known` values."""
    value = options.get(name)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in known:
        raise UnknownFormatError(f"a quantised format whose {name} is {brief(value)}")


def block_option(options: Mapping[str, Any], name: str) -> tuple[int, int] | None:
    """Return an option that gives the two sides of a block, or None if it is missing."""
    match options.get(name):
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
    require_option(options, name)
    return None


def count_blocks(size: int, block: int) -> int:
    """Return how many blocks cover `size` items, if the last one may be short."""
    return -(-size // block)
