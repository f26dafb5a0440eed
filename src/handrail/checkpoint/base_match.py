"""Checks that a named adapter was trained on the served base, by samples of the weights that it was trained on.

Another base of the same shapes would load without a fault, and answer wrongly. No file of weights is downloaded.
"""

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter_config import FILE, AdapterConfig
from handrail.checkpoint.find import find_other
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.shards import weight_files
from handrail.checkpoint.weights import read_headers
from handrail.core import faults
from handrail.core.errors import LoadError
from handrail.repo.folder import Folder
from handrail.repo.locate import ID_AND_REVISION
from handrail.repo.stored import FLOATS, as_float32, dtype_named, numpy_dtype
from handrail.repo.tensor_files import MAX_HEADER
from handrail.repo.weight_files import has_full_weights

# Saving a model again in a 16-bit type changes each value by up to this share.
ROUNDING = 2.0**-8
# In the config.json of weights that `tune` rounded, this key has the digest of the adapter that was merged into them.
MERGED_ADAPTER = "handrail_merged_adapter"
_SAMPLE_VALUES = 1 << 14
_REQUESTS_AT_ONCE = 8

logger = logging.getLogger(__name__)


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[range], NDArray[Any]]  # reads a range of the tensor's rows


class BaseMatcher:
    """A check of the bases that adapters name against the served base. It remembers the names that have passed."""

    def __init__(self, base: Folder, layout: Layout, trusted: bool) -> None:
        self._base, self._layout, self._trusted = base, layout, trusted
        self._passed: set[str] = set()

    def check(self, folder: Folder, config: AdapterConfig) -> None:
        """Raise LoadError if the adapter in `folder` names another base than the served one.

        If the named base cannot be read, the adapter is accepted with a warning.
        """
        base, named = self._base, config.base_model_name_or_path or ""
        hub_id = None if os.path.isdir(named) else ID_AND_REVISION.fullmatch(named)  # noqa: PTH112
        if hub_id and config.revision and not hub_id[2]:
            named = f"{named}@{config.revision}"
        if named in ("", base.repo.name, f"{base.repo.name}@{base.repo.revision}") or named in self._passed:
            return
        if hub_id and base.repo.revision and _bare_name(hub_id[1]) != _bare_name(base.repo.name):
            raise self._refusal(folder, named, "")
        try:
            theirs = find_other(folder, named)
            comparable = has_full_weights(theirs) and theirs.path.resolve() != base.path.resolve()
            tensor = _first_difference(base, theirs, self._layout, self._trusted) if comparable else None
        except LoadError as error:
            message = "%s was trained on %s, which cannot be compared with the base here, so only shapes are. %s"
            logger.warning(message, folder, named, error)
            tensor = None
        if tensor:
            raise self._refusal(folder, named, f", which has another {tensor}")
        self._passed.add(named)

    def forget(self) -> None:
        """Forget which bases have passed, since a model may have changed or the Hub may be reachable again."""
        self._passed.clear()

    def _refusal(self, folder: Folder, named: str, difference: str) -> LoadError:
        return LoadError(
            f"{folder} was trained on {named}, by its {FILE}, and the base here is {self._base}{difference}. Serve "
            f"that base, or if the two are one model, set base_model to {self._base}."
        )


def _bare_name(hub_id: str) -> str:
    """Return a Hub id without its owner, and without what the usual mirrors add to the name of a 4-bit copy."""
    return hub_id.rpartition("/")[2].casefold().removesuffix("-bnb-4bit").removesuffix("-unsloth").removeprefix("meta-")


def _first_difference(one: Folder, other: Folder, layout: Layout, trusted: bool) -> str | None:
    """Return the name of a tensor in which the models differ, or None. Raises LoadError if they cannot be compared.

    Copies of one model may differ in their shards and their type. A quantised copy is compared by its embeddings and
    output layer alone, as some formats rescale even the layers that they leave unrounded.
    """
    if one.json("config.json").get(MERGED_ADAPTER) != other.json("config.json").get(MERGED_ADAPTER):
        return "adapter merged into its weights"
    ours, theirs = (_tensors(folder, layout, trusted) for folder in (one, other))
    names = [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]
    if any(folder.json("config.json").get("quantization_config") for folder in (one, other)):
        names = [name for name in names if name in (layout.embeddings, layout.output)]
    if not names:
        raise LoadError("They have no tensor of the same name and shape.")
    if one.repo.revision or other.repo.revision:  # each tensor may then cost a request
        names = list(_spread(names))

    def differs(name: str) -> bool:
        count, *row = ours[name].shape
        size = min(count, max(1, _SAMPLE_VALUES // math.prod(row)))
        rows = range(start := (count - size) // 2, start + size)
        return not nearly_equal(ours[name].read(rows), theirs[name].read(rows), ROUNDING)

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return next((name for name, found in zip(names, pool.map(differs, names), strict=True) if found), None)


def nearly_equal(one: NDArray[Any], other: NDArray[Any], rounding: float) -> bool:
    """Return whether two arrays, as read from their files, differ by at most the share `rounding` of each value."""
    return np.allclose(as_float32(one), as_float32(other), rounding, rounding * 1e-4)


def _spread(names: Iterable[str]) -> Iterator[str]:
    """Yield each kind of tensor from the first, the middle and the last layer, since training may change only some."""
    kinds = defaultdict[str, list[str]](list)
    for name in sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        kinds[re.sub(r"\d+", "", name)].append(name)
    for alike in kinds.values():
        yield from dict.fromkeys((alike[0], alike[len(alike) // 2], alike[-1]))


def _tensors(folder: Folder, layout: Layout, trusted: bool) -> dict[str, _Tensor]:
    """Return a model's vectors and matrices that are not quantised, under the names that `layout` has for them."""
    files = weight_files(folder, [])
    if folder.repo.revision is None or all((folder.path / name).exists() for name in files):
        stored = read_headers(folder, files, trusted)[0]
        found = {name: _Tensor(each.shape, each.dtype, each.read) for name, each in stored.items()}
    elif all(name.endswith(".safetensors") for name in files):
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            found = dict(pair for file in pool.map(partial(_on_the_hub, folder), files) for pair in file.items())
    else:
        raise LoadError(f"{folder} has no safetensors, and a pickle cannot be read in part.")
    return {
        _model_name(name, layout): tensor
        for name, tensor in found.items()
        if tensor.dtype in FLOATS and len(tensor.shape) in (1, 2) and all(tensor.shape)
    }


def _model_name(saved: str, layout: Layout) -> str:
    name = layout.loadable(saved)
    return name if layout.is_converted(name) else layout.place(name) or name


def _on_the_hub(folder: Folder, file: str) -> dict[str, _Tensor]:
    """Describe the tensors of a safetensors file on the Hub, whose rows can then be read without a download."""

    def read_rows(shape: tuple[int, ...], dtype: str, offset: int, rows: range) -> NDArray[Any]:
        width = math.prod(shape[1:]) * numpy_dtype(dtype).itemsize
        data = _read_range(folder, file, offset + rows.start * width, len(rows) * width)
        return np.frombuffer(data, numpy_dtype(dtype)).reshape(len(rows), *shape[1:])

    size, tensors = int.from_bytes(_read_range(folder, file, 0, 8), "little"), {}
    try:
        if size > MAX_HEADER:
            raise ValueError("its header is too long")
        header = json.loads(_read_range(folder, file, 8, size))
        for name in header.keys() - {"__metadata__"}:
            entry = header[name]
            shape, dtype = tuple(map(int, entry["shape"])), dtype_named(entry["dtype"], folder.path / file)
            tensors[name] = _Tensor(shape, dtype, partial(read_rows, shape, dtype, 8 + size + entry["data_offsets"][0]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{folder}/{file} is damaged ({error}).") from None
    return tensors


def _read_range(folder: Folder, file: str, start: int, count: int) -> bytes:
    from handrail.repo import hub  # imported here, so that a local model needs no HTTP client

    if not isinstance(repo := folder.repo, hub.HubRepo) or repo.cut_off:
        raise LoadError(f"{folder}/{file} is not in the download cache, and the Hub cannot be reached.")
    try:
        data = hub.retried(partial(repo.read_range, folder.inside / file, start, count))
    except Exception as error:  # the class of a network error differs between versions of huggingface_hub
        raise LoadError(f"{folder}/{file} cannot be read on the Hub ({faults.describe(error)}).") from error
    if len(data) != count:
        raise LoadError(f"The Hub does not serve parts of {folder}/{file}.")
    return data
