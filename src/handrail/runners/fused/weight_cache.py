"""A model's packed matrices as one entry of the `DiskCache`, under a name that follows from all that shaped them."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.repo.stored import Stamp, require_unchanged
from handrail.runners.fused.disk_cache import DiskCache, Mapper, digest
from handrail.runners.fused.formats import BFLOAT16, FLOAT32, TIGHT, WeightFormat
from handrail.runners.fused.kernels.tight import EXCEPTION
from handrail.runners.fused.packer import Matrix, Pieces

Packed = list[Pieces]  # one projection's matrices, or one table
# Returns the next of a model's `Packed`, given the format that was asked for.
Unpacker = Callable[[WeightFormat], Packed]

_SHARE, _READ = 16 << 20, 1 << 19  # how many bytes of a file one thread hashes, and reads at a time
# A file's stamp vouches for its hash only if it was this old, as a second change within one clock tick leaves no trace.
_SETTLED_SECONDS = 2
_CHOSEN_BY_PACKER = {format.name: format for format in (TIGHT, BFLOAT16, FLOAT32)}


class WeightCache:
    """The entry of one checkpoint, packed in the way that `recipe`'s `repr` describes.

    Its name has two hashes. The first covers everything but the values in the files, and the second those. So a start
    does not read the files for their hash unless some entry could be theirs. With `with_adapter`, the checkpoint's own
    adapter counts too.
    """

    def __init__(self, disk: DiskCache, checkpoint: Checkpoint, recipe: object, with_adapter: bool) -> None:
        adapter = checkpoint.adapter if with_adapter else None
        named = [*checkpoint.weights.stored.items(), *(adapter.weights.stored.items() if adapter else ())]
        tensors = [(name, stored.fetch() if stored.fetch else stored) for name, stored in named]
        self._disk, self._stamps = disk, {stored.file: stored.stamp for _, stored in tensors}
        # Some tensors of old pickle files are not a plain range of bytes.
        self._is_usable = bool(disk) and all(stored.offset is not None and stored.stamp for _, stored in tensors)
        numbers = {file: number for number, file in enumerate(self._stamps)}
        places = [(name, numbers[each.file], each.offset, each.shape, each.dtype) for name, each in tensors]
        scales = adapter and adapter.config.model_dump_json()
        self._outline = digest(recipe, checkpoint.model_config, checkpoint.config.quantization, places, scales)
        self._name: str | None = None

    def load(self, mapper: Mapper) -> Unpacker | None:
        """Return the reader of the entry's matrices, or None if there is no entry."""
        if not (self._is_usable and self._disk.has_any(self._outline)):
            return None
        try:
            self._name = self._full_name(mapper)
        except OSError:  # reading the weights will tell the cause
            return None
        if (strings := self._disk.read(self._name, mapper)) is None:
            return None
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

        def when_quiet(function: Callable[[int], bytes], starts: range) -> Iterator[bytes]:
            for start in starts:
                self._disk.wait_for_quiet()
                yield function(start)

        def save() -> None:
            if self._disk.accepts(sum(matrix.nbytes for matrix in matrices)):
                layouts = [[list(map(_layout, pieces)) for pieces in each] for each in packed]
                arrays = [each for m in matrices for each in (m.stored, m.scales, m.exceptions, m.exception_starts)]
                self._disk.write(self._name or self._full_name(when_quiet), [json.dumps(layouts).encode(), *arrays])

        if self._is_usable:
            self._disk.later(save)

    def _full_name(self, mapper: Mapper) -> str:
        hashes = [self._file_hash(file, stamp, mapper) for file, stamp in self._stamps.items() if stamp]
        return f"{self._outline}-{digest(hashes)}"

    def _file_hash(self, file: Path, stamp: Stamp, mapper: Mapper) -> bytes:
        """Return the hash of a file's contents, which is kept in an entry of its own for as long as its stamp holds."""
        name = f"file-{digest(file.resolve(), file.stat().st_ino, stamp)}"
        is_settled = time.time_ns() - max(stamp[1:]) > _SETTLED_SECONDS * 10**9
        if known := self._disk.read(name):
            found = known[0].tobytes()
        else:
            found = xxhash.xxh3_128_digest(b"".join(mapper(partial(_hash_share, file), range(0, stamp[0], _SHARE))))
        require_unchanged(file, stamp)
        if is_settled and not known:
            self._disk.later(partial(self._disk.write, name, [found]))
        return found


def _layout(matrix: Matrix) -> tuple[str, int, tuple[int, ...], bool]:
    return matrix.format.name, matrix.inputs, matrix.stored.shape, matrix.by_panel


def _hash_share(file: Path, start: int) -> bytes:
    found, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ))
    with file.open("rb") as stream:
        stream.seek(start)
        for _ in range(_SHARE // _READ):
            found.update(buffer[: stream.readinto(buffer)])
    return found.digest()
