"""What a model is made of, told from its config's values alone. Nothing here imports torch or transformers.

A family is one module, named for its `model_type`, with a class `ModelArgs` that says how it differs from `base`.
It may be given config.json as it was saved, so its fields' defaults are transformers'. A multimodal wrapper's module
describes the text model, under the names that this has alone; `loading.layout` moves those into the wrapper.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.config import ModelConfig

__all__ = ["MODEL_TYPES", "ModelConfig", "model_config"]

_SHARED = ("base", "config", "rope")
MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name not in _SHARED)


def model_config(values: Mapping[str, Any]) -> ModelConfig | None:
    """None for a family without a module, or when the values do not tell the shapes of the tensors."""
    if values.get("model_type") not in MODEL_TYPES:
        return None
    module = importlib.import_module(f"{__name__}.{values['model_type']}")
    family: type[BaseModelArgs | WrapperArgs] = module.ModelArgs
    try:
        return family.model_validate(values).describe()
    except ValueError:  # as pydantic's errors are
        return None
