"""Reads an adapter's tensors, matches them to its base, and checks a plain LoRA without peft."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter_config import FILE, AdapterConfig
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.tensor_check import note_unused
from handrail.checkpoint.weights import Weights, read_headers
from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, some
from handrail.repo.stored import Stored, as_float32
from handrail.repo.weight_files import adapter_file

_MAGNITUDE = "lora_magnitude_vector"
_LORA_TENSOR = re.compile(rf"(.+)\.(lora_A\.weight|lora_B\.weight|{_MAGNITUDE})")
_LORA_PART = re.compile(r"\.lora_\w+(\.\w+)?$")
_ADAPTER_NAME = re.compile(r"(\.(?:lora_\w+|modules_to_save))\.default(?=\.|$)")
_FROZEN_COPY = re.compile(r"(\.token_adapter)?\.(base_layer|original_module)(?=\.)")
_CONVOLUTION = re.compile(r"\.(linear_attn\.conv1d|conv\.conv)\.")  # Gated DeltaNet's, and LFM2's
_WRONG_BASE = "Set base_model to the model that it was trained on, or for a named adapter, serve that model."


@dataclass(frozen=True, slots=True)
class Lora:
    """One layer's LoRA, which adds `scale * b @ (a @ x)` to its output. `a` is [rank, in] and `b` is [out, rank]."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]
    scale: float
    magnitude: NDArray[np.float32] | None = None  # DoRA then scales each row of the adapted weights to this length


@dataclass(frozen=True, slots=True)
class SavedLora:
    """The tensors that a file holds for one module's LoRA, by name. `find_loras` makes these."""

    module: str
    names: Mapping[str, str]  # by part: lora_A, lora_B or lora_magnitude_vector

    def lacking(self, config: AdapterConfig) -> list[str]:
        """Return the parts that the config calls for and the file lacks."""
        return [part for part in _parts(config) if part not in self.names]

    def shapes(self, weights: Weights) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of the two factors, as they were saved."""
        return weights.shape(self.names["lora_A"]), weights.shape(self.names["lora_B"])

    def read(self, weights: Weights, config: AdapterConfig) -> Lora:
        """Read the tensors in float32. A convolution's factors are flattened to matrices."""
        a, b, *magnitude = (as_float32(weights.read(self.names[part])) for part in _parts(config))
        a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        return Lora(a, b, config.scale(self.module), magnitude[0].reshape(-1) if magnitude else None)


def find_loras(names: Iterable[str]) -> dict[str, SavedLora]:
    """Group the names of LoRA and DoRA tensors by the module that they adapt. Other names are left out."""
    modules: dict[str, dict[str, str]] = {}
    for name in names:
        if found := _LORA_TENSOR.fullmatch(_as_peft_saves(name)):
            modules.setdefault(found[1], {})[found[2].removesuffix(".weight")] = name
    return {module: SavedLora(module, parts) for module, parts in modules.items()}


def _parts(config: AdapterConfig) -> tuple[str, ...]:
    return ("lora_A", "lora_B", _MAGNITUDE) if config.use_dora else ("lora_A", "lora_B")


@dataclass(frozen=True)
class Adapter:
    """An adapter's config and tensors.

    `weights` holds only the adapter's own tensors. Whole tensors that replace the base's are in the checkpoint's
    weights.
    """

    file: Path
    base: str
    config: AdapterConfig
    weights: Weights
    reason: str | None  # why it is more than a plain LoRA or DoRA, or None if it is plain

    @property
    def plain(self) -> bool:
        """Whether the adapter is only a LoRA or DoRA on linear layers, so that `lora` describes all that it does."""
        return self.reason is None

    @cached_property
    def lora_modules(self) -> Mapping[str, SavedLora]:
        """The modules that a plain adapter changes, which may include "lm_head". It is empty for other adapters."""
        return find_loras(self.weights) if self.plain else {}

    @cached_property
    def lora(self) -> Mapping[str, Lora]:
        """The LoRA of each of `lora_modules`, read once and kept."""
        return {module: self.read_lora(module) for module in self.lora_modules}

    def read_lora(self, module: str) -> Lora:
        return self.lora_modules[module].read(self.weights, self.config)

    def digest(self) -> str:
        """Return a hash of the adapter's values and of the scales that its config gives them."""
        scales = [self.config.scale(module) for module in sorted(self.lora_modules)]
        strengths = scales if self.plain else self.config.lora_alpha
        return hashlib.sha256(f"{self.weights.digest()} {strengths}".encode()).hexdigest()


def read_adapter(
    folder: Folder, config: AdapterConfig, base: str, layout: Layout, notes: list[str], trusted: bool = False
) -> tuple[Adapter | None, dict[str, Stored]]:
    """Return the adapter in `folder`, and the whole tensors with which it replaces the base's.

    The adapter is None if its own tensors are all for parts that text does not reach, such as a vision tower.
    """
    saved = adapter_file(folder) or ""
    file = folder.file(saved)
    tensors = {_as_peft_saves(name): stored for name, stored in read_headers(folder, [saved], trusted)[0].items()}
    if not tensors or any(0 in stored.shape for stored in tensors.values() if config.peft_type == "LORA"):
        raise LoadError(
            f"{file} holds no values for the adapter. It was saved while split among processes, or with a patched "
            "state_dict. Save it again, or upload the adapter from a checkpoint folder."
        )
    config = config.respelled(_names_in_training(tensors, layout))
    frozen, trained, own = (dict[str, Stored]() for _ in range(3))
    unused = {}
    for name, stored in tensors.items():
        whole = layout.loadable(_FROZEN_COPY.sub("", name).replace(".modules_to_save.", "."))
        if (place := layout.place(whole)) in layout.shapes:
            is_trained = config.saves_whole(place) and not _FROZEN_COPY.search(name)
            (trained if is_trained else frozen)[whole if layout.is_converted(whole) else place] = stored
        elif not layout.place(_model_name(name, layout)) and (reason := layout.why_unused(_as_base_tensor(name))):
            unused[name] = reason
        elif own.setdefault(_model_name(name, layout), stored) is not stored:
            raise LoadError(f"{name} is stored twice in {file}, under two spellings. Save the adapter again.")
    note_unused(unused, "the adapter's", notes)
    ends = (layout.embeddings, layout.output)
    if layout.tied:
        # peft trains a copy of a module in modules_to_save, and the other end keeps the matrix that they shared.
        for group in (frozen, trained) if config.ensure_weight_tying else (frozen,):
            if shared := next((group[name] for name in ends if name in group), None):
                group |= dict.fromkeys(ends, shared) | group
    filled = {name if name in layout.shapes else layout.place(name) for name in trained}
    if lacking := [name for name in layout.shapes if config.saves_whole(name) and name not in filled]:
        raise LoadError(f"{file} lacks tensors that {FILE} calls for: {some(lacking)}. Save the adapter again.")
    for name, stored in (frozen | trained).items():
        skip = 1 if name in ends or name == layout.output.replace(".weight", ".bias") else 0
        if name in layout.shapes and stored.shape[skip:] != layout.shapes[name][skip:]:
            raise _misfit(file, base, name, stored.shape, layout.shapes[name])
    if unused and not own:
        return None, frozen | trained
    reason = config.needs_peft
    if not reason and any(".lora_embedding_" in name for name in own):
        reason = "it adapts the embeddings"
    # Of the tensors with more dimensions, only these layers' convolutions are known to be left as they are.
    stacked = [name for name, shape in layout.shapes.items() if len(shape) > 2 and not _CONVOLUTION.search(name)]
    beyond_linear = stacked and not all(map(layout.linear_of, own))
    if not reason and (beyond_linear or any(len(stored.shape) > 2 for stored in own.values())):
        reason = "it adapts layers that are not linear"
    return Adapter(file, base, config, Weights(own), reason), frozen | trained


def _as_peft_saves(name: str) -> str:
    """Return a tensor's name as `save_pretrained` writes it, given a name that may come from a raw state_dict."""
    return _ADAPTER_NAME.sub(r"\1", name).replace(f".{_MAGNITUDE}.weight", f".{_MAGNITUDE}")


def _as_base_tensor(name: str) -> str:
    """Return the name of the weight of the layer that a LoRA's tensor belongs to."""
    return _LORA_PART.sub(".weight", name)


def _model_name(name: str, layout: Layout) -> str:
    """Return the name of an adapter's tensor with its module spelled as in the loaded model.

    peft follows transformers' renamings only in some families and versions, so it is given the model's own names.
    """
    if (part := _LORA_PART.search(name)) is None:
        return layout.respell(name)
    weight = layout.loadable(_as_base_tensor(name))
    place = None if layout.is_converted(weight) else layout.place(weight)
    return place.removesuffix(".weight") + part[0] if place else layout.respell(name)


def _names_in_training(saved: Collection[str], layout: Layout) -> dict[str, str]:
    """Return the name that each of the model's modules had in training, as the names in `saved` show it."""
    names = {module: module for module in layout.modules}
    for name in saved:
        theirs, ours = name.split("."), _model_name(name, layout).split(".")
        for back in range(1, min(len(theirs), len(ours))):
            if (module := ".".join(ours[:-back])) in names:
                names[module] = ".".join(theirs[:-back])
    return names


def check_lora(adapter: Adapter, layout: Layout) -> None:
    """Raise LoadError unless a plain adapter has exactly the tensors that its config calls for, in the right shapes.

    peft would ignore a tensor that it has no place for, and leave untrained a layer that it has no tensor for.
    """
    file, config = adapter.file, adapter.config
    modules = {module: saved for module, saved in find_loras(adapter.weights).items() if {*saved.names} != {_MAGNITUDE}}
    layers = {name.removesuffix(".weight") for name, shape in layout.shapes.items() if len(shape) == 2}
    placed = {modules[module].names.get(part) for module in modules.keys() & layers for part in _parts(config)}
    strays = {name for name in adapter.weights if name not in placed}
    if strays or not modules:
        raise LoadError(
            f"The adapter {file} has tensors that match no layer of {adapter.base}: "
            f"{some(strays or adapter.weights, 2) or 'it has no LoRA tensors'}. {_WRONG_BASE}"
        )
    if untargeted := [module for module in modules if config.targets(module) is False]:
        raise LoadError(
            f"The adapter {file} has tensors for layers that {FILE} does not target: {some(untargeted, 2)}. Upload "
            f"the {FILE} that was saved with it."
        )
    wanted = {layer: SavedLora(layer, {}) for layer in layers if config.targets(layer)} | modules
    lacking = [f"{module}.{part}" for module, saved in wanted.items() for part in saved.lacking(config)]
    if lacking := [name for name in lacking if not name.endswith(_MAGNITUDE)] or lacking:
        raise LoadError(
            f"{file} lacks tensors that {FILE} calls for: {some(lacking)}. Save it again. Or: {_WRONG_BASE}"
        )
    for module in sorted(modules):
        weight, rank = f"{module}.weight", config.rank(module)
        a, b = modules[module].shapes(adapter.weights)
        if a[:1] != (rank,) or b[1:] != (rank,):
            raise LoadError(
                f"The adapter {file} has the shapes {list(a)} and {list(b)} for {module}, and {FILE} gives it rank "
                f"{rank}. Upload the {FILE} that was saved with it."
            )
        shape = (*a[1:], b[0]) if weight in layout.transposed else (b[0], *a[1:])
        if shape != layout.shapes[weight]:
            raise _misfit(file, adapter.base, weight, shape, layout.shapes[weight])
        if (name := modules[module].names.get(_MAGNITUDE)) and adapter.weights.shape(name) != b[:1]:
            raise _misfit(file, adapter.base, name, adapter.weights.shape(name), b[:1])


def _misfit(file: Path, base: str, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> LoadError:
    return LoadError(
        f"The adapter {file} was made for a {name} of shape {list(shape)}, and that of {base} is {list(expected)}. "
        + _WRONG_BASE
    )
