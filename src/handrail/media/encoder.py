"""Turns a request's images into the embeddings that the engine takes.

An image is read and preprocessed while its prompt is tokenised. The vision tower encodes it only once that prompt is
known to fit. Both results are cached by the image's content. Only a few images are decoded at a time, and one is
encoded, so that memory does not grow with the number of callers.
"""

import contextvars
import copy
import hashlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.places import ModelFiles
from handrail.core import faults
from handrail.core.cancellation import check_cancelled
from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.errors import ClosedError, EngineError, InputError
from handrail.core.prompt import Image
from handrail.core.resources import available_cores, available_memory
from handrail.media.cache import LruCache
from handrail.media.processor import Processed, Processor, RecordingTokenizer
from handrail.media.tower import Encoding, Tower
from handrail.media.vision import BaseVision, digest_of, holding, sides_of
from handrail.planning.option import LoadOption, size
from handrail.prompts.images import Encode, LoadedImage
from handrail.prompts.truncation import TokenizedPrompt
from handrail.runners.gpu.transformers_model import use_threads

ENCODING_BYTES = 256 << 20
_PIXEL_BYTES = 256 << 20  # the size of the cache of preprocessed images that wait for the tower
_TEXT_BYTES = 16 << 20

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Vision(BaseVision):
    """The `ImageEncoder` of a family with `ImageFacts`, whose vision tower runs apart from the text model.

    The copies that `with_adapter` and `with_salt` return share the tower and the caches.
    """

    def __init__(self, checkpoint: Checkpoint, option: LoadOption) -> None:
        super().__init__(checkpoint, option)
        self._threads = (self._settings.threads or available_cores()) if option.device == "cpu" else None
        self._tower = Tower(checkpoint, option)
        self._tokenizer = RecordingTokenizer.copy_of(checkpoint.tokenizer)
        self._executor = ThreadPoolExecutor(1, "handrail-vision")
        self._adapt(checkpoint.files, shares_base=False)
        self._salt = bytes(32)
        self._texts = LruCache[str](_TEXT_BYTES, lambda text: len(text) + 256)
        self._pixels = LruCache[Processed](_PIXEL_BYTES, lambda processed: processed.nbytes)
        self._encodings = LruCache[Encoding](ENCODING_BYTES, lambda encoding: encoding.nbytes)
        self._alive: weakref.WeakValueDictionary[int, NDArray[np.float32]] = weakref.WeakValueDictionary()

    def with_salt(self, salt: str) -> Self:
        """Return a copy that shares cached images only with copies that have the same salt."""
        salted = copy.copy(self)
        salted._salt = hashlib.sha256(salt.encode(errors="replace")).digest()
        return salted

    def read(self, image: Image) -> LoadedImage:
        data = self._read(image)
        loaded = LoadedImage(image.name, digest_of(self._processor.digest + self._salt, data), "", data)
        return replace(loaded, text=self._texts.get(loaded.digest, lambda: self._processed(loaded).text))

    def process(self, text: str, images: Sequence[LoadedImage], encode: Encode, field: str) -> None:
        return None

    def encode(self, request: EngineRequest, prompt: TokenizedPrompt) -> EngineRequest:
        """Return the request with the embeddings and the positions of the images that its prompt holds."""
        images = prompt.images
        is_image = np.array(request.prompt_token_ids) == self._processor.token_id
        token = self._tokenizer.convert_ids_to_tokens(self._processor.token_id)
        if (count := sum(loaded.text.count(token) for loaded in images)) != is_image.sum() or not count:
            problem = f"has {is_image.sum():,} of the token {token}, and its images fill {count:,}."
            raise InputError(request.field, f"{problem} Leave it to Handrail to write that token.")
        places, spans, grids = np.flatnonzero(is_image), list[ImageSpan](), []
        for loaded in images:
            digest = digest_of(self._adapter.digest if self._adapter else b"", loaded.digest.encode())
            encoding = self._encodings.get(digest, partial(self._on_tower_thread, partial(self._encode, loaded)))
            own, places = np.split(places, [encoding.features.shape[1]])
            spans += _spans(digest, encoding.features, own, self._tower.bidirectional)
            if encoding.positions is not None:
                grids.append((int(own[0]), encoding.positions))
        positions = _rope_positions(len(is_image), grids) if grids else None
        return replace(request, image_spans=tuple(spans), rope_positions=positions)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for cache in (self._texts, self._pixels, self._encodings):
            cache.clear()
        self._tower.close()

    def _adapt(self, files: ModelFiles, shares_base: bool) -> None:
        self._processor = Processor(files.places, self._tower.config, self._tokenizer)
        self.format, self._processor_digest = self._processor.format, self._processor.digest
        # This runs on the tower's thread, because the tower holds an adapter's tensors while it encodes an image.
        self._on_tower_thread(partial(self._read_adapter, files, self._tower.model, self._tower.layout, shares_base))

    def _processed(self, loaded: LoadedImage) -> Processed:
        return self._pixels.get(loaded.digest, lambda: self._process(loaded))

    def _process(self, loaded: LoadedImage) -> Processed:
        with holding(self._decoding):
            image = self._open(loaded)
            try:
                return self._processor(image)
            except Exception as error:
                problem = f"is an image of {sides_of(image)}, on which the model's processor fails."
                raise InputError(loaded.name, f"{problem} {faults.describe(error)}") from error

    def _on_tower_thread(self, work: Callable[[], T]) -> T:
        """Run `work` on the tower's single thread, and return its result. The wait can be cancelled."""
        try:
            future = self._executor.submit(contextvars.copy_context().run, work)
        except RuntimeError:
            raise ClosedError("The model is closed.") from None
        while not future.done():
            check_cancelled()
            wait([future], timeout=0.1)
        try:
            return future.result()
        except CancelledError:
            raise ClosedError("The model is closed.") from None

    def _encode(self, loaded: LoadedImage) -> Encoding:
        check_cancelled()
        self._check_embedding_memory()
        use_threads(self._threads)
        inputs = self._processed(loaded).inputs
        self._pixels.discard(loaded.digest)
        # Check first on the CPU: a GPU raises an error when its memory runs out, but the kernel kills the process.
        if self._tower.device.type == "cpu" and (need := self._tower.working_bytes(inputs)) > (
            free := available_memory()
        ):
            problem = f"is an image that needs about {size(need)} to encode, and {size(free)} is free."
            raise InputError(loaded.name, f"{problem} Send a smaller one, or lower the processor's resolution.")
        try:
            encoding = self._tower.encode(inputs, self._processor.token_id, self._adapter)
        except Exception as error:
            logger.error("The vision tower failed.", exc_info=error)
            fix = " Send a smaller image." if faults.is_out_of_memory(error) else ""
            raise EngineError(f"The vision tower failed on {loaded.name}. {faults.describe(error)}{fix}") from None
        self._alive[id(encoding.features)] = encoding.features
        return encoding

    def _check_embedding_memory(self) -> None:
        """Raise OverloadedError if the embeddings in memory exceed their limit even after the cache is cleared.

        Unfinished requests keep their images' embeddings alive, whether or not the cache holds them.
        """

        def held() -> int:
            return sum(features.nbytes for features in list(self._alive.values()))

        if held() > self._max_alive_bytes:
            self._encodings.clear()
        self._check_held(held())


def _spans(
    digest: str, features: NDArray[np.float32], places: NDArray[np.intp], bidirectional: bool
) -> Iterator[ImageSpan]:
    """Yield an ImageSpan for each run of consecutive positions in `places`, which are those of one image's tokens."""
    done = 0
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        own = features[:, done : done + len(run)]
        yield ImageSpan(f"{digest}:{done}", int(run[0]), own[0], own[1:] if len(own) > 1 else None, bidirectional)
        done += len(run)


def _rope_positions(length: int, grids: Sequence[tuple[int, NDArray[np.int64]]]) -> NDArray[np.int64]:
    """Return the multi-axis RoPE positions of a prompt, with the shape [axes, length].

    `grids` holds each image's first token index and its positions relative to that. Text has the same position on every
    axis, and continues from the highest position of the image before it.
    """
    positions = np.tile(np.arange(length, dtype=np.int64), (len(grids[0][1]), 1))
    for start, grid in grids:
        stop = start + grid.shape[1]
        positions[:, start:stop] = positions[0, start] + grid
        positions[:, stop:] += grid.max() + 1 - grid.shape[1]
    return positions
