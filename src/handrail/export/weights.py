"""What both formats do with weights: round them to the type that is written, and show the progress."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import ExportError
from handrail.repo.stored import from_float32

_Item = TypeVar("_Item")
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def rounded(name: str, values: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    """Return a tensor in `dtype`, with bfloat16 as uint16. Raise ExportError if that type cannot hold it."""
    largest = max(-values.min(initial=0), values.max(initial=0))
    if not np.isfinite(largest):
        raise ExportError(f"{name} has NaN or infinite values. Training has diverged, so export an earlier checkpoint.")
    if dtype == "float16" and largest > _LARGEST_FLOAT16:
        raise ExportError(f"{name} has values that are too large for float16. Give --dtype bfloat16.")
    return from_float32(values, dtype)


def with_progress(tensors: Collection[_Item]) -> Iterable[_Item]:
    """Show a progress bar while the tensors are written, if standard error is a terminal."""
    from tqdm import tqdm

    bar: Iterable[_Item] = tqdm(tensors, desc="Writing", unit=" tensors", leave=False, disable=None)
    return bar
