"""Turns a prompt with images into `ImageInputs`. The tower runs later, in the model's own forward pass."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.places import ModelFiles
from handrail.core import faults
from handrail.core.cancellation import check_cancelled
from handrail.core.engine_request import EngineRequest, ImageInputs
from handrail.core.errors import HandrailError, InputError
from handrail.core.prompt import Image
from handrail.core.resources import available_memory
from handrail.media.generic.processor import DelegatingTokenizer, PromptProcessor
from handrail.media.generic.tower import DetachedTower
from handrail.media.vision import BaseVision, holding
from handrail.planning.option import LoadOption, size
from handrail.prompts.images import Encode, LoadedImage
from handrail.prompts.truncation import TokenizedPrompt
from handrail.runners.sequential.cache_mode import bytes_in

# A rough figure. A usual tower's layer holds 16 times its width of about 1,280 for each patch of about 600 values.
_WORKING_BYTES_PER_BYTE = 32


class GenericVision(BaseVision):
    """The `ImageEncoder` of a family without `ImageFacts`, and of a repo's own code. It caches nothing."""

    def __init__(self, checkpoint: Checkpoint, option: LoadOption) -> None:
        super().__init__(checkpoint, option)
        self._config = checkpoint.config.for_transformers()
        self._tokenizer = DelegatingTokenizer.copy_of(checkpoint.tokenizer)
        self._alive: weakref.WeakValueDictionary[int, ImageInputs] = weakref.WeakValueDictionary()
        # A repo's own model is built with its tower, so it has none here.
        self._tower = DetachedTower(checkpoint, option) if checkpoint.tower else None
        self._adapt(checkpoint.files, shares_base=False)

    def with_salt(self, salt: str) -> Self:
        return self

    def read(self, image: Image) -> LoadedImage:
        return LoadedImage(image.name, "", self.format.placeholder, self._read(image))

    def process(self, text: str, images: Sequence[LoadedImage], encode: Encode, field: str) -> ImageInputs:
        with holding(self._decoding):
            self._check_held(sum(bytes_in(each.values) for each in list(self._alive.values())))
            opened = self._open_together(images, field)
            try:
                values = self._processor(text, opened, encode)
                [ids] = values.pop("input_ids").tolist()
            except HandrailError:
                raise
            except Exception as error:
                problem = f"has {len(images)} image(s), and the model's processor fails on this prompt."
                raise InputError(field, f"{problem} {faults.describe(error)}") from error
            with_tower = partial(self._tower.attached, self._adapter) if self._tower else nullcontext
            inputs = ImageInputs(tuple(ids), values, with_tower)
            self._alive[id(inputs)] = inputs
        return inputs

    def encode(self, request: EngineRequest, prompt: TokenizedPrompt) -> EngineRequest:
        assert prompt.image_inputs
        # Check first on the CPU: a GPU raises an error when its memory runs out, but the kernel kills the process.
        need = _WORKING_BYTES_PER_BYTE * bytes_in(prompt.image_inputs.values)
        if not self._gpus and need > (free := available_memory()):
            problem = f"has images that need about {size(need)} to read, and {size(free)} is free."
            raise InputError(request.field, f"{problem} Send fewer or smaller ones, or lower the resolution.")
        return replace(request, image_inputs=prompt.image_inputs)

    def close(self) -> None:
        if self._tower:
            self._tower.model = None

    def _adapt(self, files: ModelFiles, shares_base: bool) -> None:
        self._processor = PromptProcessor(files.places, self._config, self._tokenizer, self._settings.trust_remote_code)
        self.format, self._processor_digest = self._processor.format, self._processor.digest
        if self._tower:
            with self._tower.lock:
                self._read_adapter(files, self._tower.model, self._tower.layout, shares_base)

    def _open_together(self, images: Sequence[LoadedImage], field: str) -> list[Any]:
        """Decode a prompt's images. The processor needs them all at once, so they share one image's limit on pixels."""
        opened, most = [], self._settings.max_image_pixels
        for loaded in images:
            check_cancelled()
            opened.append(self._open(loaded))
            if sum(image.width * image.height for image in opened) > most:
                problem = f"has images of over {most:,} pixels in all, which is this model's limit (max_image_pixels)."
                raise InputError(field, f"{problem} Send fewer or smaller ones.")
        return opened
