"""What a model is made of, told from its config's values alone. Nothing here imports torch or transformers.

A family is one module, named for its `model_type`, with a class `ModelArgs` that says how it differs from `base`.
It may be given config.json as it was saved, so its fields' defaults are transformers'. A multimodal wrapper's module
describes the text model, under the names that this has alone; `loading.layout` moves those into the wrapper.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from handrail.models.base import BaseModelArgs
from handrail.models.config import ModelConfig

__all__ = ["MODEL_TYPES", "ModelConfig", "model_config"]

MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name not in ("base", "config"))


def model_config(values: Mapping[str, Any]) -> ModelConfig | None:
    """None for a family without a module, or when the values do not tell the shapes of the tensors."""
    if values.get("model_type") not in MODEL_TYPES or values.get("per_layer_config"):
        return None
    family: type[BaseModelArgs] = importlib.import_module(f"{__name__}.{values['model_type']}").ModelArgs
    try:
        return family.model_validate(values).describe()
    except ValidationError:
        return None
