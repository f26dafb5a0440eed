"""Every fact about a family of models. Nothing here imports torch or transformers.

A family is one module, named for its `model_type`. It has one or both of these:

- `ModelArgs` describes its layers by how they differ from `base`, and lets `fused` run it. It may be given config.json
  as it was saved, so its fields' defaults are transformers'. A multimodal wrapper's class describes the text model
  under the names that it has alone, and `checkpoint.layout` moves those into the wrapper.
- `FACTS` holds whatever else is special to it, such as how it takes images. See `facts`.

A module is imported only when its family is asked for, so that more families do not slow the start.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.config import ModelConfig
from handrail.models.facts import Facts, ImageAttention

__all__ = ["MODEL_TYPES", "ModelConfig", "facts_of", "image_attention", "is_described", "model_args", "model_config"]

_SHARED = ("base", "config", "facts", "gguf", "rope")
MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name not in _SHARED)


def facts_of(model_type: object) -> Facts:
    return getattr(_module(model_type), "FACTS", None) or Facts()


def is_described(model_type: object) -> bool:
    """Return whether the family has a `ModelArgs`."""
    return hasattr(_module(model_type), "ModelArgs")


def image_attention(config: Any) -> ImageAttention | None:
    """Return how an image's tokens see each other, given transformers' config, or None if they are causal."""
    images = facts_of(config.model_type).images
    return images.attention(config) if images else None


def model_args(values: Mapping[str, Any]) -> BaseModelArgs | WrapperArgs:
    """Parse config.json's values. Raise ValueError if the family is not described, or cannot take them."""
    family: type[BaseModelArgs | WrapperArgs] | None = getattr(_module(values.get("model_type")), "ModelArgs", None)
    if family is None:
        raise ValueError("the family is not described")
    return family.model_validate(values)


def model_config(values: Mapping[str, Any]) -> ModelConfig | None:
    """Describe a model. Return None if its family is not described, or the values do not tell its tensors' shapes."""
    try:
        return model_args(values).describe()
    except ValueError:
        return None


def _module(model_type: object) -> ModuleType | None:
    return importlib.import_module(f"{__name__}.{model_type}") if model_type in MODEL_TYPES else None
