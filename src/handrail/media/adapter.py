"""What an adapter changes in the vision tower. It is kept apart from the weights, which all adapters share."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.checkpoint.extra_weights import trained_tower
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.tower import in_tower
from handrail.checkpoint.weights import read_headers
from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, some
from handrail.repo.torch_tensors import read_tensor, to_numpy
from handrail.repo.weight_files import adapter_file

_PEFT_PARTS = re.compile(r"\.(default|modules_to_save|base_layer)(?=\.|$)")
_LORA = re.compile(r"(.+)\.lora_(A|B|magnitude_vector)(\.weight)?")


@dataclass(frozen=True, slots=True)
class Lora:
    """A forward hook for a linear layer. As in peft, its factors stay in float32."""

    a: torch.Tensor
    b: torch.Tensor  # with the scale applied
    gain: torch.Tensor | None = None  # DoRA's, for each output

    def __call__(self, layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        adapted = output + inputs[0].float() @ self.a.T @ self.b.T
        if self.gain is not None:
            bias = 0 if layer.bias is None else layer.bias
            adapted = (adapted - bias) * self.gain + bias
        return adapted.to(output.dtype)


@dataclass(frozen=True, slots=True)
class TowerAdapter:
    digest: bytes
    nbytes: int
    lora: Mapping[str, Lora]  # by module
    replaced: Mapping[str, torch.Tensor]  # whole tensors, by name


def spelled_for(name: str, layout: Layout) -> str:
    """transformers 4 keeps a SigLIP or CLIP tower's layers in `vision_model`, and 5 does not."""
    bare = name.replace("vision_tower.vision_model.", "vision_tower.")
    spellings = map(layout.loadable, (name, bare, bare.replace("vision_tower.", "vision_tower.vision_model.")))
    return next(filter(layout.place, spellings), name)


@torch.no_grad()
def read_tower_adapter(
    folder: Folder, config: AdapterConfig, model: Any, layout: Layout, trusted: bool, shares_base: bool
) -> TowerAdapter | None:
    """Return None for an adapter that leaves the tower as it is.

    A tower that was trained in full beside the served adapter is in `model` already. One that `shares_base` with
    others must bring those tensors itself.
    """
    trained = trained_tower(folder, trusted) if shares_base else {}
    file = adapter_file(folder) or ""
    saved = {
        _PEFT_PARTS.sub("", name): read_tensor(stored)
        for name, stored in sorted((trained | read_headers(folder, [file], trusted)[0]).items())
        if in_tower(name) and ".original_module." not in name
    }
    if not saved:
        return None
    place, digest = f"{folder}/{file}", hashlib.sha256()
    factors: dict[str, dict[str, torch.Tensor]] = {}
    replaced = {}
    for name, tensor in saved.items():
        digest.update(name.encode() + to_numpy(tensor).tobytes())
        if found := _LORA.fullmatch(name):
            factors.setdefault(found[1], {})[found[2]] = tensor.to(model.device, torch.float32)
        elif (own := layout.place(spelled_for(name, layout))) and layout.shapes.get(own) == tensor.shape:
            replaced[own] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        elif name in trained:
            raise _misfit(str(trained[name].file), name)
        else:
            raise _unsupported(place, config) if config.needs_peft else _misfit(place, name)
    if factors and config.needs_peft and not _only_adapts_text(config):
        raise _unsupported(place, config)
    lora = {}
    for module, parts in factors.items():
        weight = layout.place(spelled_for(f"{module}.weight", layout)) or ""
        if lacking := {"A", "B", *(["magnitude_vector"] if config.use_dora else [])} - parts.keys():
            raise LoadError(f"{place} lacks lora_{some(lacking)} for {module}. Save the adapter again.")
        a, b, rank = parts["A"], parts["B"], config.rank(module)
        if layout.shapes.get(weight) != (len(b), *a.shape[1:]) or (len(a), b[0].numel()) != (rank, rank):
            raise _misfit(place, module)
        digest.update(repr(scale := config.scale(module)).encode())
        a, b, name = a.flatten(1), b.flatten(1) * scale, weight.removesuffix(".weight")
        layer, gain = model.get_submodule(name), None
        if config.use_dora:
            gain = parts["magnitude_vector"].flatten() / (_matrix(layer, model.dtype) + b @ a).norm(dim=1)
        if name in layout.linears:
            lora[name] = Lora(a, b, gain)
        else:  # the convolution that cuts patches, which is small
            merged = (_matrix(layer, model.dtype) + b @ a) * (1 if gain is None else gain[:, None])
            replaced[weight] = merged.view_as(layer.weight).to(layer.weight.dtype)
    nbytes = sum(each.a.nbytes + each.b.nbytes for each in lora.values()) + sum(t.nbytes for t in replaced.values())
    return TowerAdapter(digest.digest(), nbytes, lora, replaced)


def _only_adapts_text(config: AdapterConfig) -> bool:
    """Whether all that goes beyond plain LoRA is for the text model's embeddings or experts."""
    beyond = config.other_options.keys() - {"trainable_token_indices", "target_parameters"}
    return config.peft_type == "LORA" and not config.changes_base and not beyond


def _matrix(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """A layer's weights as [out, in]. A quantised layer tells them only by what it computes."""
    if layer.weight.is_floating_point():
        return torch.flatten(layer.weight, 1).float()
    identity = torch.eye(layer.in_features, dtype=dtype, device=layer.weight.device)
    return torch.t(layer(identity).float() - layer(identity[:1] * 0).float())


def _misfit(place: str, name: str) -> LoadError:
    return LoadError(
        f"{place} has {name}, which fits no layer of the vision tower. Set base_model to the model that it was "
        "trained on, and upload the adapter_config.json that was saved with it."
    )


def _unsupported(place: str, config: AdapterConfig) -> LoadError:
    return LoadError(
        f"{place} adapts the vision tower, where only LoRA, DoRA and whole modules are served, and "
        f"{config.needs_peft}. Upload the result of merge_and_unload()."
    )
