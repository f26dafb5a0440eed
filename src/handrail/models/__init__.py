"""What a model is made of, told from its config's values alone. Nothing here imports torch or transformers.

A family is one module, named for its `model_type`, with a class `ModelArgs` that says how it differs from `base`.
It may be given config.json as it was saved, so its fields' defaults are transformers'. A multimodal wrapper's module
describes the text model, under the names that this has alone; `checkpoint.layout` moves those into the wrapper.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.config import ModelConfig

__all__ = ["MODEL_TYPES", "ModelConfig", "model_args", "model_config"]

_SHARED = ("base", "config", "rope")
MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name not in _SHARED)


def model_args(values: Mapping[str, Any]) -> BaseModelArgs | WrapperArgs:
    """For one of `MODEL_TYPES`. Raises ValueError, as pydantic's errors are, for values that it cannot take."""
    family: type[BaseModelArgs | WrapperArgs] = importlib.import_module(f"{__name__}.{values['model_type']}").ModelArgs
    return family.model_validate(values)


def model_config(values: Mapping[str, Any]) -> ModelConfig | None:
    """None for a family without a module, or when the values do not tell the shapes of the tensors."""
    try:
        return model_args(values).describe() if values.get("model_type") in MODEL_TYPES else None
    except ValueError:
        return None
