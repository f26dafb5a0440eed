"""What both routes for images share: reading an image within the limits, and the tower's adapter."""

import copy
import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.tower import tower_test
from handrail.core import faults
from handrail.core.cancellation import check_cancelled
from handrail.core.errors import HandrailError, InputError, LoadError, OverloadedError
from handrail.core.prompt import Image
from handrail.core.resources import available_memory
from handrail.media.adapter import TowerAdapter, read_tower_adapter
from handrail.media.files import open_image, read_image
from handrail.planning.memory import TOWER_WORKING_BYTES
from handrail.planning.option import LoadOption, size
from handrail.prompts.images import ImageFormat, LoadedImage
from handrail.repo.folder import Folder

MAX_ASPECT_RATIO = 200  # a processor that scales the shorter side up would make gigabytes of a thin strip
_DECODED_AT_ONCE = 2
_LEAST_ALIVE_BYTES = 512 << 20


class BaseVision(ABC):
    """The base of a loaded model's `ImageEncoder`: its image processor, its vision tower and any adapter of that."""

    format: ImageFormat
    _processor_digest: bytes

    def __init__(self, checkpoint: Checkpoint, option: LoadOption) -> None:
        self._settings, self._base = checkpoint.settings, checkpoint.files.base
        self._in_tower = tower_test(checkpoint.config, checkpoint.layout, checkpoint.settings)
        self._gpus = option.gpus
        self._adapter: TowerAdapter | None = None
        self._max_alive_bytes = max(_LEAST_ALIVE_BYTES, available_memory() // 4)
        self._decoding = threading.Semaphore(_DECODED_AT_ONCE)

    @property
    def digest(self) -> str:
        """A digest of the processor's options and of the tower's adapter."""
        return digest_of(self._processor_digest, self._adapter.digest if self._adapter else b"")

    @property
    def nbytes(self) -> int:
        """The bytes that the tower's adapter takes."""
        return self._adapter.nbytes if self._adapter else 0

    def with_adapter(self, folder: Folder, config: AdapterConfig) -> Self:
        """Return a copy that uses a named adapter's processor and tower weights in place of the checkpoint's own.

        The copy does not keep the adapter's files open.
        """
        adapted = copy.copy(self)
        try:
            adapted._adapt(ModelFiles(folder, self._base, config), shares_base=True)
        except HandrailError:
            raise
        except Exception as error:
            raise LoadError(
                f"The image processor or the tower's part of {folder} failed. {faults.describe(error)}"
            ) from error
        return adapted

    @contextmanager
    def reserve_memory(self) -> Iterator[None]:
        """Hold the tower's working memory during the block, so that a KV cache sized from free GPU memory spares it."""
        held = [torch.empty(TOWER_WORKING_BYTES, dtype=torch.uint8, device=gpu) for gpu in self._gpus[:1]]
        yield
        del held
        faults.free_memory()

    @abstractmethod
    def _adapt(self, files: ModelFiles, shares_base: bool) -> None:
        """Build the processor that `files` describe, set `format` and `_processor_digest`, and read the adapter."""

    def _read_adapter(self, files: ModelFiles, tower: Any, layout: Layout, shares_base: bool) -> None:
        if config := files.adapter_config:
            trusted = self._settings.trust_remote_code
            self._adapter = read_tower_adapter(
                files.folder, config, tower, layout, self._in_tower, trusted, shares_base
            )

    def _read(self, image: Image) -> Any:
        """Return the bytes of an image's file, or a checked copy of a Pillow image, which its owner may change."""
        data = read_image(image, self._settings)
        if isinstance(data, bytes):
            return data
        with holding(self._decoding):
            return open_image(data, image.name, self._settings)

    def _open(self, loaded: LoadedImage) -> Any:
        """Decode and check an image. The caller must hold `_decoding` for as long as it keeps the result."""
        image = open_image(loaded.data, loaded.name, self._settings)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            problem = f"and one side may be at most {MAX_ASPECT_RATIO} times the other."
            raise InputError(loaded.name, f"is an image of {sides_of(image)}, {problem} Crop it.")
        return image

    def _check_held(self, nbytes: int) -> None:
        """Raise OverloadedError if unfinished requests may not hold this many bytes for their images."""
        if nbytes > self._max_alive_bytes:
            raise OverloadedError(
                f"The images of unfinished requests take over {size(self._max_alive_bytes)}. Try again "
                "shortly, or send fewer images in one call."
            )


@contextmanager
def holding(semaphore: threading.Semaphore) -> Iterator[None]:
    """Hold the semaphore during the block. The wait for it can be cancelled."""
    while not semaphore.acquire(timeout=0.1):
        check_cancelled()
    try:
        yield
    finally:
        semaphore.release()


def sides_of(image: Any) -> str:
    return "{:,} by {:,} pixels".format(*image.size)


def digest_of(prefix: bytes, data: Any) -> str:
    """Return the SHA-256 of `prefix` and `data`, which is either bytes or an upright RGB Pillow image."""
    digest = hashlib.sha256(prefix + bytes([isinstance(data, bytes)]))
    digest.update(data if isinstance(data, bytes) else repr(data.size).encode() + data.tobytes())
    return digest.hexdigest()
