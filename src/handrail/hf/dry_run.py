"""Checks of a checkpoint against a transformers model whose tensors have shapes and no values."""

import torch

from handrail.checkpoint import versions
from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout, Shape
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.hf.architecture import class_and_config, empty_model, layout_of_model, wrapper_class
from handrail.hf.model import from_tensors


def check_weights(config: CheckpointConfig, weights: Weights, layout: Layout, trusted: bool, place: str) -> None:
    """Raise LoadError unless the tensors fit the model, by having transformers load their shapes without values.

    Only transformers knows which tensors it renames, joins or skips for each family.
    """
    options = {"device_map": {"": "meta"}, "attn_implementation": "eager", versions.DTYPE_ARGUMENT: torch.float32}
    try:
        kind, hf_config = class_and_config(config, trusted)
        from_tensors(kind, hf_config, weights, layout, place, options)
    except RuntimeError as error:
        raise LoadError(
            f"{place} lacks tensors that config.json calls for, or has misshapen ones: transformers cannot join them "
            "into its layers (the experts of a mixture, say). Save the whole model again."
        ) from error


def check_adapter(config: CheckpointConfig, adapter: Adapter, trusted: bool) -> None:
    """Have peft put an adapter on the empty model, and raise LoadError if it does not fit."""
    from handrail.hf.peft_model import with_adapter  # imported here, so that only an adapter needs peft

    with_adapter(empty_model(config, trusted), adapter)


def built_layout(config: CheckpointConfig, trusted: bool) -> Layout:
    """Return the layout of the model that transformers builds from a config."""
    return layout_of_model(empty_model(config, trusted))


def shapes_with_towers(config: CheckpointConfig) -> dict[str, Shape]:
    """Return the shape of each tensor of a multimodal model, with those of its towers."""
    hf_config = config.for_transformers()
    with torch.device("meta"):
        model = wrapper_class(hf_config)._from_config(hf_config, attn_implementation="eager")
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
