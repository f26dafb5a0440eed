"""Chooses the type of each tensor in a GGUF file, and makes its bytes."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.weights import Weights
from handrail.export.gguf import blocks
from handrail.export.gguf.architecture import Architecture
from handrail.export.gguf.tensors import TensorSource, tensor_sources
from handrail.export.weights import rounded
from handrail.models import facts_of
from handrail.repo.stored import Stored

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGERS = {4: "Q4_0", 8: "Q8_0"}


class EncodedWeights:
    """A downloaded checkpoint's weights, in the types of a GGUF file. `types` has GGUF's name for each tensor's.

    Stored integers are kept if no adapter changes them and Q4_0 or Q8_0 can hold them all. The embeddings and the
    output layer of such a model are rounded to Q8_0. Any other model is written in floating point.
    """

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._checkpoint, self._model = checkpoint, architecture.model
        self._weights = weights = MergedWeights(checkpoint)
        self.sources = tensor_sources(architecture.model, architecture.facts, weights)
        dtype: str = checkpoint.settings.dtype
        if dtype == "auto":  # llama.cpp rounds the activations to the weights' type
            dtype = "bfloat16" if facts_of(checkpoint.config.model_type).overflows_float16 else "float16"
        self.float_type = next(name for name, each in _FLOATS.items() if each == dtype)
        matrices = [matrix for name in weights if (matrix := weights.quantized(name))]
        orders = [source.columns for source in self.sources if source.columns is not None]
        fits = all(map(blocks.fits_blocks, matrices)) and all(map(blocks.keeps_blocks, orders))
        self.keeps_integers = bool(matrices) and fits and not checkpoint.adapter
        self.types = {source.name: self._type_of(source) for source in self.sources}
        self.rounded_scales = False  # whether a stored scale that `encode` has met was no float16

    def _type_of(self, source: TensorSource) -> str:
        if source.is_exact:
            return "F32"
        if not self.keeps_integers:
            return self.float_type
        bits = [matrix.coding.bits for part in source.parts if (matrix := self._weights.quantized(part))]
        if len(bits) == len(source.parts):
            return _INTEGERS[max(bits)]
        is_end = source.parts[0] in (self._model.embeddings, self._model.output)
        return "Q8_0" if is_end and source.shape[-1] % blocks.BLOCK == 0 else self.float_type

    def encode(self, source: TensorSource) -> NDArray[Any]:
        """Return a tensor's data, with bfloat16 as uint16 and blocks as bytes."""
        kind, name = self.types[source.name], source.parts[0]
        if kind in _FLOATS:
            values = source.select([self._weights.read(part) for part in source.parts])
            return rounded(name, source.change(values) if source.change else values, _FLOATS[kind])
        pairs = [self._integers(part) for part in source.parts]
        integers = source.select([pair[0] for pair in pairs])
        scales = source.select([pair[1] for pair in pairs], blocks.BLOCK)
        halves = rounded(name, scales, "float16")
        self.rounded_scales |= not np.array_equal(halves, scales)
        return blocks.packed(integers, halves, 4 if kind == "Q4_0" else 8)

    def as_checkpoint(self) -> Checkpoint:
        """Return a checkpoint for Handrail to run, whose weights are rounded as the file's are when they are read."""
        checkpoint, weights, tensors = self._checkpoint, self._weights, dict[str, Stored]()
        kinds = {
            key: self.types[source.name] for source in self.sources for key in map(weights.saved_name, source.parts)
        }
        for name, kind in kinds.items():
            if self.keeps_integers and weights.quantized(name):
                tensors |= weights.stored(name)
            else:
                file, load = next(iter(weights.stored(name).values())).file, partial(self._as_written, name, kind)
                tensors[name] = Stored(file, weights.shape(name), _FLOATS.get(kind, "float32"), None, load=load)
        config = checkpoint.config if self.keeps_integers else weights.config
        layout = replace(checkpoint.layout, tied=checkpoint.layout.output not in weights)
        return replace(checkpoint, adapter=None, config=config, layout=layout, weights=Weights(tensors))

    def _integers(self, name: str) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        if matrix := self._weights.quantized(name):
            return blocks.integers_of(matrix)
        return blocks.rounded_to_8_bits(rounded(name, self._weights.read(name), "float32"))

    def _as_written(self, name: str, kind: str) -> NDArray[Any]:
        if kind in _FLOATS:
            return rounded(name, self._weights.read(name), _FLOATS[kind])
        integers, scales = self._integers(name)
        return integers * scales.repeat(blocks.BLOCK, axis=1)
