"""Reads an adapter's changes to the vision tower, and keeps them apart from the weights that all adapters share."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from handrail.checkpoint.adapter import find_loras
from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.checkpoint.extra_weights import trained_tower
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.weights import Weights, read_headers
from handrail.core.errors import LoadError
from handrail.hf.lora import Factors, dora_gain, tensors_of
from handrail.repo.folder import Folder, some
from handrail.repo.torch_tensors import read_tensor, to_numpy
from handrail.repo.weight_files import adapter_file

_PEFT_PARTS = re.compile(r"\.(default|modules_to_save|base_layer)(?=\.|$)")


@dataclass(frozen=True, slots=True)
class TowerAdapter:
    """One adapter's changes to the vision tower."""

    digest: bytes
    nbytes: int
    lora: Mapping[str, Factors]  # by module, in float32 as in peft
    replaced: Mapping[str, torch.Tensor]  # whole tensors, by name

    @contextmanager
    def lora_on(self, model: Any) -> Iterator[None]:
        """Add the LoRA to the tower's layers during the block. The caller puts in the `replaced` tensors."""
        with ExitStack() as hooks:
            for name, factors in self.lora.items():
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_add_lora, factors)))
            yield


def _add_lora(factors: Factors, _: object, inputs: tuple[torch.Tensor, ...], outputs: torch.Tensor) -> torch.Tensor:
    return factors.adapted(inputs[0], outputs)


def spelled_for(name: str, layout: Layout) -> str:
    """Return a tower tensor's name as this version of transformers spells it, or unchanged if it has no place.

    transformers 4 keeps a SigLIP or CLIP tower's layers in `vision_model`, and 5 does not.
    """
    bare = name.replace("vision_tower.vision_model.", "vision_tower.")
    spellings = map(layout.loadable, (name, bare, bare.replace("vision_tower.", "vision_tower.vision_model.")))
    return next(filter(layout.place, spellings), name)


@torch.no_grad()
def read_tower_adapter(
    folder: Folder,
    config: AdapterConfig,
    model: Any,
    layout: Layout,
    in_tower: Callable[[str], bool],
    trusted: bool,
    shares_base: bool,
) -> TowerAdapter | None:
    """Return the changes that the adapter in `folder` makes to the tower, or None if it makes none.

    A tower that was trained in full beside the checkpoint's own adapter is in `model` already. An adapter that
    `shares_base` with others must bring those tensors itself.
    """
    trained = trained_tower(folder, trusted) if shares_base else {}
    file = adapter_file(folder) or ""
    saved = {
        _PEFT_PARTS.sub("", name): stored
        for name, stored in sorted((trained | read_headers(folder, [file], trusted)[0]).items())
        if in_tower(name) and ".original_module." not in name
    }
    if not saved:
        return None
    place, digest = f"{folder}/{file}", hashlib.sha256()
    weights, saved_loras = Weights(saved), find_loras(saved)
    factor_names = {name for each in saved_loras.values() for name in each.names.values()}
    replaced = {}
    for name, stored in saved.items():
        tensor = read_tensor(stored)
        digest.update(name.encode() + to_numpy(tensor).tobytes())
        if name in factor_names:
            continue
        if (own := layout.place(spelled_for(name, layout))) and layout.shapes.get(own) == tensor.shape:
            replaced[own] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        elif name in trained:
            raise _misfit(str(trained[name].file), name)
        else:
            raise _unsupported(place, config) if config.needs_peft else _misfit(place, name)
    if saved_loras and not config.is_plain_in_towers:
        raise _unsupported(place, config)
    lora = {}
    for module, saved_lora in saved_loras.items():
        weight = layout.place(spelled_for(f"{module}.weight", layout)) or ""
        if lacking := [part.removeprefix("lora_") for part in saved_lora.lacking(config)]:
            raise LoadError(f"{place} lacks lora_{some(lacking)} for {module}. Save the adapter again.")
        (rank, *inputs), (outputs, *ranks) = saved_lora.shapes(weights)
        if layout.shapes.get(weight) != (outputs, *inputs) or not rank == math.prod(ranks) == config.rank(module):
            raise _misfit(place, module)
        digest.update(repr(config.scale(module)).encode())
        a, b, magnitude = tensors_of(saved_lora.read(weights, config))
        a, b, name = a.to(model.device), b.to(model.device), weight.removesuffix(".weight")
        layer = model.get_submodule(name)
        gain = None if magnitude is None else dora_gain(_matrix(layer, model.dtype), a, b, magnitude.to(model.device))
        if name in layout.linears:
            lora[name] = Factors.of(a, b, gain, replaced.get(f"{name}.bias", layer.bias))
        else:  # the convolution that cuts the image into patches is small, so its LoRA is merged into a copy
            merged = (_matrix(layer, model.dtype) + b @ a) * (1 if gain is None else gain[:, None])
            replaced[weight] = merged.view_as(layer.weight).to(layer.weight.dtype)
    nbytes = sum(each.a.nbytes + each.b.nbytes for each in lora.values()) + sum(t.nbytes for t in replaced.values())
    return TowerAdapter(digest.digest(), nbytes, lora, replaced)


def _matrix(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a layer's weights as [out, in] in float32. A quantised layer's are found by running it on an identity."""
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
