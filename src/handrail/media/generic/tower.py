"""The vision tower as modules that are put back into the text model, which was built without them."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.tower import SOUND
from handrail.core.errors import ClosedError
from handrail.hf.architecture import Absent, empty_model, wrapper_class
from handrail.media.adapter import TowerAdapter
from handrail.media.tower import load_tower, tower_class
from handrail.planning.option import LoadOption
from handrail.runners.gpu.transformers_model import Swap, swapped


class DetachedTower:
    """Holds the modules and parameters that only images reach, under the names that they have in the whole model."""

    def __init__(self, checkpoint: Checkpoint, option: LoadOption) -> None:
        text_model = empty_model(checkpoint.config, trusted=False)
        self._names = tuple(name for name in text_model.towers if not SOUND.search(name))
        self.model, self.layout = load_tower(checkpoint, option, _only(wrapper_class(text_model.config), self._names))
        self.lock = threading.Lock()  # held while an adapter's tensors take the place of the tower's

    @contextmanager
    def attached(self, adapter: TowerAdapter | None, text_model: Any) -> Iterator[None]:
        """Put the tower into the text model during the block, with the adapter's changes."""
        if (tower := self.model) is None:
            raise ClosedError("The model is closed.")
        replaced = adapter.replaced if adapter else {}
        swaps = [_swap(text_model, name, replaced.get(name, attrgetter(name)(tower))) for name in self._names]
        swaps += [_swap(tower, name, tensor) for name, tensor in replaced.items()]
        with self.lock, swapped(swaps), adapter.lora_on(tower) if adapter else nullcontext():
            yield


def _swap(model: Any, name: str, value: Any) -> Swap:
    """Return the swap that makes `value` the model's module, parameter or buffer of that name."""
    outer, _, last = name.rpartition(".")
    owner = model.get_submodule(outer)
    return next(place for place in (owner._modules, owner._parameters, owner._buffers) if last in place), last, value


@functools.cache
def _only(kind: Any, names: tuple[str, ...]) -> Any:
    """Return a subclass of a multimodal model's class that keeps only the modules and parameters in `names`."""

    def prune(module: Any, prefix: str) -> None:
        for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if prefix + name not in names:  # transformers may initialise it, so something must stay
                delattr(module, name)
                module.register_buffer(name, torch.empty(0), persistent=False)
        for name, child in list(module.named_children()):
            if any(kept.startswith(f"{prefix}{name}.") for kept in names):
                prune(child, f"{prefix}{name}.")
            elif prefix + name not in names:
                setattr(module, name, Absent())

    def build(model: Any, config: Any, *arguments: Any, **options: Any) -> None:
        kind.__init__(model, config, *arguments, **options)
        prune(model, "")
        model.get_input_embeddings = Absent

    return tower_class(kind, build)
