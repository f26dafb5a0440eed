"""A model's packed matrices as one entry of the `DiskCache`, under a name that follows from all that shaped them."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import xxhash

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.repo.stored import require_unchanged
from handrail.runners.fused.disk_cache import DiskCache, Mapper, digest
from handrail.runners.fused.formats import BFLOAT16, FLOAT32, TIGHT, WeightFormat
from handrail.runners.fused.kernels.tight import EXCEPTION
from handrail.runners.fused.packer import Matrix, Pieces

Packed = list[Pieces]  # one projection's matrices, or one table
# Returns the next of a model's `Packed`, given the format that was asked for.
Unpacker = Callable[[WeightFormat], Packed]

_SHARE, _READ = 16 << 20, 1 << 19  # how many bytes of a file one thread hashes, and reads at a time
_SETTLED_SECONDS = 2
_CHOSEN_BY_PACKER = {format.name: format for format in (TIGHT, BFLOAT16, FLOAT32)}

logger = logging.getLogger(__name__)


class WeightCache:
    """The entry of one checkpoint, packed in the way that `recipe`'s `repr` describes.

    Its name has two hashes. The first covers everything but the values in the files, and the second those. So a start
    does not read the files for their hash unless some entry could be theirs.
    """

    def __init__(self, disk: DiskCache, checkpoint: Checkpoint, recipe: object) -> None:
        named = checkpoint.weights.stored.items()
        tensors = [(name, stored.fetch() if stored.fetch else stored) for name, stored in named]
        self._disk, self._stamps = disk, {stored.file: stored.stamp for _, stored in tensors}
        # Some tensors of old pickle files are not a plain range of bytes.
        self._is_usable = bool(disk) and all(stored.offset is not None and stored.stamp for _, stored in tensors)
        numbers = {file: number for number, file in enumerate(self._stamps)}
        places = [(name, numbers[each.file], each.offset, each.shape, each.dtype) for name, each in tensors]
        configs = checkpoint.model_config, checkpoint.config.quantization
        self._outline = digest(recipe, configs, places) if self._is_usable else ""

    def load(self, mapper: Mapper) -> Unpacker | None:
        """Return the reader of the entry's matrices, or None if there is no entry."""
        if not (self._is_usable and self._disk.has_any(self._outline)):
            return None
        try:
            name = self._name([self._known_hash(file) or self._hash(file, mapper) for file in self._stamps])
        except OSError:  # reading the weights will tell the cause
            return None
        if (strings := self._disk.read(name, mapper)) is None:
            return None
        logger.info("The weights are mapped from %s.", self._disk.folder)
        self._disk.later(self._remember_hashes)
        layouts, arrays = iter(json.loads(strings[0].tobytes())), iter(strings[1:])

        def matrix(asked: WeightFormat, name: str, inputs: int, shape: list[int], by_panel: bool) -> Matrix:
            data, scales, exceptions, starts = (next(arrays) for _ in range(4))
            format = asked if name == asked.name else _CHOSEN_BY_PACKER[name]
            typed = scales.view(np.float32), exceptions.view(EXCEPTION), starts.view(np.int64)
            return Matrix(format, inputs, data.reshape(shape), by_panel, *typed)

        return lambda asked: [[matrix(asked, *each) for each in pieces] for pieces in next(layouts)]

    def save_later(self, packed: Sequence[Packed]) -> None:
        """Write the entry in the background. `packed` is in the order in which `load`'s reader will be asked."""
        matrices = [matrix for each in packed for pieces in each for matrix in pieces]

        def save() -> None:
            self._disk.check_accepts(sum(matrix.nbytes for matrix in matrices))
            layouts = [[list(map(_layout, pieces)) for pieces in each] for each in packed]
            arrays = [each for m in matrices for each in (m.stored, m.scales, m.exceptions, m.exception_starts)]
            hashes = [self._remembered_hash(file) or self._hash(file, self._when_quiet) for file in self._stamps]
            self._disk.write(self._name(hashes), [json.dumps(layouts).encode(), *arrays])

        if self._is_usable:
            self._disk.later(save)

    def _name(self, hashes: list[bytes]) -> str:
        return f"{self._outline}-{digest(hashes)}"

    def _hash(self, file: Path, mapper: Mapper) -> bytes:
        shares = mapper(partial(_hash_share, file), range(0, file.stat().st_size, _SHARE))
        found = xxhash.xxh3_128_digest(b"".join(shares))
        require_unchanged(file, self._stamps[file])
        return found

    def _hash_entry(self, file: Path) -> str:
        """Return the name of the entry that has a file's hash, for as long as the file keeps its stamp."""
        return f"file-{digest(file.resolve(), file.stat().st_ino, self._stamps[file])}"

    def _known_hash(self, file: Path) -> bytes | None:
        require_unchanged(file, self._stamps[file])
        return known[0].tobytes() if (known := self._disk.read(self._hash_entry(file))) else None

    def _remembered_hash(self, file: Path) -> bytes | None:
        """Return a file's hash, kept in an entry. Return None if a later change might not show in the stamp."""
        if known := self._known_hash(file):
            return known
        self._disk.check_accepts(0)
        if not _arm_stamp(file):
            return None
        self._disk.write(self._hash_entry(file), [found := self._hash(file, self._when_quiet)])
        return found

    def _remember_hashes(self) -> None:
        for file in self._stamps:
            self._remembered_hash(file)

    def _when_quiet(self, function: Callable[[int], bytes], starts: range) -> Iterator[bytes]:
        for start in starts:
            self._disk.wait_for_quiet()
            yield function(start)


def _arm_stamp(file: Path) -> bool:
    """Try to make sure that the next change to a file changes its times, and return whether it will.

    A second change within one tick of the clock does not. Nor does a write through a memory map to a page that is dirty
    already, and the pages of a file system in memory always are.
    """
    if time.time() - file.stat().st_ctime < _SETTLED_SECONDS:
        return False
    mounts = [each for each in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(each.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return False
    with file.open("rb") as stream, contextlib.suppress(OSError):  # a file system that cannot sync has no dirty pages
        os.fsync(stream.fileno())
    return True


def _layout(matrix: Matrix) -> tuple[str, int, tuple[int, ...], bool]:
    return matrix.format.name, matrix.inputs, matrix.stored.shape, matrix.by_panel


def _hash_share(file: Path, start: int) -> bytes:
    found, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ))
    with file.open("rb") as stream:
        stream.seek(start)
        for _ in range(_SHARE // _READ):
            found.update(buffer[: stream.readinto(buffer)])
    return found.digest()
