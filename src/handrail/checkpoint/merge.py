"""Reads the text model's tensors as they are served, with the adapter merged in, one at a time and without torch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter import Adapter, Lora
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.expert_lora import MixtureAdapter, ParameterLora, as_plain_lora
from handrail.checkpoint.expert_names import renamed, stored_apart, stored_shapes
from handrail.checkpoint.layout import Shape
from handrail.checkpoint.quantized import UnknownFormatError, find_quantized, is_spare
from handrail.checkpoint.versions import DTYPE_ARGUMENT
from handrail.core.errors import ExportError
from handrail.models.config import ExpertLinear, Linear
from handrail.repo.folder import some
from handrail.repo.quantized import QuantizedMatrix
from handrail.repo.stored import FLOATS, Stored, as_float32

MERGE_WITH_PEFT = "Save the result of peft's merge_and_unload(), and give that folder."


def with_lora(weight: NDArray[np.float32], lora: Lora) -> NDArray[np.float32]:
    """Return a matrix of [output, input] with a LoRA or DoRA merged in."""
    merged: NDArray[np.float32] = (lora.b * np.float32(lora.scale)) @ lora.a
    merged += weight
    if lora.magnitude is not None:
        merged *= (lora.magnitude / np.linalg.norm(merged, axis=1))[:, None]
    return merged


class MergedWeights:
    """The tensors of a downloaded checkpoint, with its adapter merged and any quantised matrix expanded.

    Iterating gives the names to save the tensors under. They are the base's, so experts stay stacked or apart, and a
    quantised matrix has the one name that it had before it was quantised. The methods also take a tensor's name in
    `ModelConfig`, where that differs. The output layer is absent if it is tied to the embeddings.

    `config` describes these tensors. It has no quantization_config, and is untied if the adapter changes one end.
    An adapter that is more than LoRA, DoRA or rsLoRA raises ExportError, as does a stored format that is not read.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model, self._layout, config = checkpoint.model_config, checkpoint.layout, checkpoint.config
        self._saved_as = {self._key(name): name for name in checkpoint.weights}
        self._tensors = {self._key(name): stored for name, stored in checkpoint.weights.stored.items()}
        self._apart = stored_apart(self._model, self._tensors) if self._model else set()
        self._shapes = stored_shapes(self._model, self._tensors) if self._model else self._layout.shapes
        self._matrices: dict[str, QuantizedMatrix] = {}
        self._parts: dict[str, dict[str, Stored]] = {}
        self._half = "float16" if config.to_dict().get(DTYPE_ARGUMENT) == "float16" else "bfloat16"
        if config.quantization:
            self._find_matrices(checkpoint)
            config = config.without_quantization()

        self._adapter = adapter = self._plain_adapter(checkpoint)
        self._modules: dict[str, str] = {}  # the adapted linear layers, by the key of their weights
        self._on_parameters = defaultdict[str, list[tuple[ParameterLora, int | None, range]]](list)
        if isinstance(adapter, MixtureAdapter):
            for lora in adapter.on_parameters():
                self._add_parameter(lora)
            self._adapter = adapter = adapter.on_linear_layers()
        if adapter:
            keys = {self._layout.place(name) or key: key for key, name in self._saved_as.items()}
            for module in adapter.lora_modules:
                self._modules[keys.get(f"{module}.weight", self._key(f"{module}.weight"))] = module
        output, embeddings = self._layout.output, self._layout.embeddings
        if output in self._modules and output not in self._tensors:
            self._tensors[output], self._saved_as[output] = self._tensors[embeddings], output
        if output in self._tensors and output in self._modules:
            config = config.untied()
        if lost := self._modules.keys() - self._saved_as.keys():
            problem = f"the base does not store {some(lost, 2)} by itself"
            raise ExportError(f"The adapter cannot be merged, as {problem}. {MERGE_WITH_PEFT}")
        self.config = config

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved_as.values())

    def __len__(self) -> int:
        return len(self._saved_as)

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._saved_as

    def saved_name(self, name: str) -> str:
        """Return the name under which iterating gives a tensor."""
        return self._saved_as[self._key(name)]

    def shape(self, name: str) -> Shape:
        key = self._key(name)
        return self._shapes[key] if key in self._matrices else self._tensors[key].shape

    def dtype(self, name: str) -> str:
        """Return a tensor's stored type. For a quantised matrix, return the 16-bit type that suits the model."""
        key = self._key(name)
        return self._half if key in self._matrices else self._tensors[key].dtype

    def is_adapted(self, name: str) -> bool:
        return (key := self._key(name)) in self._modules or key in self._on_parameters

    def quantized(self, name: str) -> QuantizedMatrix | None:
        """Return the matrix as the base stores it, if that is quantised. It knows nothing of the adapter."""
        return self._matrices.get(self._key(name))

    def stored(self, name: str) -> dict[str, Stored]:
        """Return what the base's files hold for a tensor, by name: the tensor itself, or a quantised matrix's parts."""
        key = self._key(name)
        return self._parts.get(key) or {self._saved_as[key]: self._tensors[key]}

    def read(self, name: str) -> NDArray[np.float32]:
        """Return a tensor's served values, in the shape that `shape` gives."""
        key = self._key(name)
        if matrix := self._matrices.get(key):
            values = self._expanded(key, matrix)
        else:
            values = as_float32(self._tensors[key].read())
        if self._adapter and (module := self._modules.get(key)):
            lora = self._adapter.read_lora(module)
            is_transposed = f"{module}.weight" in self._layout.transposed
            values = with_lora(values.T, lora).T if is_transposed else with_lora(values, lora)
        if changes := self._on_parameters.get(key):
            values = values.copy()
            for change in changes:
                self._add_to(values, *change)
        return np.asarray(values, order="C")

    def matrices(self, linear: Linear) -> NDArray[np.float32]:
        """Return one of `ModelConfig`'s projections as [matrix, output, input]. Only experts have several matrices."""
        if isinstance(linear, ExpertLinear) and linear in self._apart:
            return np.stack([self.read(linear.of_expert(each).weight_name) for each in range(linear.num_experts)])
        is_tied = linear.weight_name == self._layout.output and linear.weight_name not in self
        values = self.read(self._layout.embeddings if is_tied else linear.weight_name)
        values = values.swapaxes(1, 2) if isinstance(linear, ExpertLinear) and linear.transposed else values
        rows = linear.outputs
        return values.reshape(-1, *values.shape[-2:])[:, rows.start : rows.stop : rows.step]

    def _key(self, name: str) -> str:
        return renamed(self._model, name) if self._model else name

    def _is_transposed(self, key: str) -> bool:
        """Return whether stacked experts are stored as [expert, input, output]."""
        linears = self._model.projections if self._model else ()
        return any(isinstance(each, ExpertLinear) and each.transposed and each.name == key for each in linears)

    def _plain_adapter(self, checkpoint: Checkpoint) -> Adapter | None:
        if not (adapter := checkpoint.adapter):
            return None
        if isinstance(adapter, MixtureAdapter) and not self._model:
            adapter = replace(adapter, reason="it adapts the experts of a family that only transformers runs")
        if plain := as_plain_lora(adapter, self._model) if self._model else adapter if adapter.plain else None:
            return plain
        reason = adapter.reason or "it has DoRA on experts or routers"
        raise ExportError(f"The adapter {adapter.file} cannot be merged, as {reason}. {MERGE_WITH_PEFT}")

    def _find_matrices(self, checkpoint: Checkpoint) -> None:
        """Replace the parts of each quantised matrix with one entry."""
        quantization, tensors = checkpoint.config.quantization, dict(self._tensors)
        try:
            for key, shape in self._shapes.items():
                whole = tensors.get(key)
                is_plain = whole and whole.dtype in FLOATS and whole.shape == shape
                if is_plain or len(shape) < 2 or (key == self._layout.output and self._layout.tied and not whole):
                    continue
                sides = (shape[0], shape[2], shape[1]) if self._is_transposed(key) else shape
                if matrix := find_quantized(quantization, tensors, key, sides):
                    self._add_matrix(key, matrix)
            for key in self._tensors.keys() - self._shapes.keys():
                if not is_spare(quantization, key, self._tensors[key]):
                    raise UnknownFormatError(f"the way in which {key} is stored")
                del self._tensors[key], self._saved_as[key]
        except UnknownFormatError as error:
            raise ExportError(
                f"The weights of {checkpoint.files.base} cannot be read, as Handrail does not implement {error}. Give "
                "the weights from before they were quantised: for an adapter, with --base-model."
            ) from None

    def _add_matrix(self, key: str, matrix: QuantizedMatrix) -> None:
        layer, first = key.removesuffix(".weight"), matrix.tensors[0]
        saved = self._saved_as[first].removesuffix(first.removeprefix(layer)) + key.removeprefix(layer)
        self._parts[key] = {self._saved_as.pop(part): self._tensors.pop(part) for part in dict.fromkeys(matrix.tensors)}
        self._matrices[key], self._saved_as[key] = matrix, saved

    def _expanded(self, key: str, matrix: QuantizedMatrix) -> NDArray[np.float32]:
        values, shape = matrix.dequantize(range(matrix.shape[0])), self._shapes[key]
        if self._is_transposed(key):
            return values.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)
        return values.reshape(shape)

    def _add_parameter(self, lora: ParameterLora) -> None:
        """Note which stored tensors a LoRA on a router or on experts changes, and which of its outputs each holds."""
        assert self._model  # `_plain_adapter` refuses such an adapter otherwise
        linears = [each for each in self._model.projections if each.weight_name == lora.parameter]
        a, b = lora.factors(self._is_transposed(lora.parameter))
        if a.shape[2] != linears[0].in_features or lora.start + b.shape[1] > linears[0].out_features:
            raise ExportError(f"The adapter's factors for {lora.parameter} have its inputs and outputs exchanged.")
        changed = range(lora.start, lora.start + b.shape[1])
        if linears[0] not in self._apart:
            self._on_parameters[lora.parameter].append((lora, None, changed))
        for linear in linears:
            if isinstance(linear, ExpertLinear) and linear in self._apart and linear.outputs[0] in changed:
                for expert in range(len(a)):
                    self._on_parameters[linear.of_expert(expert).weight_name].append((lora, expert, linear.outputs))

    def _add_to(self, values: NDArray[np.float32], lora: ParameterLora, expert: int | None, rows: range) -> None:
        """Add a LoRA's outputs `rows` to a whole parameter, or to the matrix of one `expert` that is stored apart."""
        is_transposed = self._is_transposed(lora.parameter)
        a, b = lora.factors(is_transposed)
        if expert is not None:
            values += b[expert, rows.start - lora.start : rows.stop - lora.start : rows.step] @ a[expert]
            return
        stack = values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])
        for each, matrix in enumerate((stack.swapaxes(1, 2) if is_transposed else stack)[: len(a)]):
            matrix[rows.start : rows.stop] += b[each] @ a[each]
