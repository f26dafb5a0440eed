"""Loading through transformers, from tensors that have been checked and named here."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from handrail.core.errors import LoadError
from handrail.loading import versions
from handrail.loading.layout import model_class
from handrail.loading.plan import Rung
from handrail.loading.tensor_check import refuse_differences
from handrail.loading.weights import Weights


def load_model(config: Any, weights: Weights, trusted: bool, rung: Rung, place: str) -> Any:
    options: dict[str, Any] = {
        versions.DTYPE_ARGUMENT: getattr(torch, rung.dtype),
        "attn_implementation": rung.attention,
        "device_map": "balanced" if len(rung.gpus) > 1 else {"": rung.gpus[0] if rung.gpus else rung.device},
    }
    if len(rung.gpus) > 1:
        # Naming no host memory keeps layers from being offloaded to it unannounced.
        options["max_memory"] = {index: torch.cuda.mem_get_info(index)[0] for index in rung.gpus}
    if rung.quantize != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=rung.quantize == "int8",
            load_in_4bit=rung.quantize == "int4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=getattr(torch, rung.dtype),
        )
    config = copy.deepcopy(config)
    if rung.stored_format == "bitsandbytes":
        # The trainer's choice may be a type that this GPU lacks. The stored weights stay as they are.
        config.quantization_config["bnb_4bit_compute_dtype"] = rung.dtype
    model = _from_tensors(config, weights.state_dict(), trusted, place, options)
    if rung.gpus and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise MemoryError("The layers do not divide among the GPUs.")
    return model


def rehearse(config: Any, weights: Weights, trusted: bool, place: str) -> None:
    """A load of shapes alone. transformers knows which tensors it renames, joins or passes over for each family."""
    options = {"device_map": {"": "meta"}, "attn_implementation": "eager", versions.DTYPE_ARGUMENT: torch.float32}
    try:
        _from_tensors(
            copy.deepcopy(config), weights.placeholders(), trusted, place, {**options, **versions.NO_HUB_KERNELS}
        )
    except RuntimeError as error:
        raise LoadError(
            f"{place} lacks tensors that config.json calls for, or has misshapen ones: transformers cannot join them "
            "into its layers (the experts of a mixture, say). Save the whole model again."
        ) from error


def _from_tensors(
    config: Any, tensors: dict[str, torch.Tensor], trusted: bool, place: str, options: Mapping[str, Any]
) -> Any:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    with quietly():
        model, found = model_class(config, trusted).from_pretrained(
            None, config=config, state_dict=tensors, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    # transformers fills what is missing or misshapen with random numbers, and only warns.
    built = model.state_dict() if found["mismatched_keys"] else {}
    wrong = {
        name: (tuple(each[1]) if name != each else shapes.get(name, ()), tuple(built[name].shape))
        for each in found["mismatched_keys"]
        for name in [each if isinstance(each, str) else each[0]]
    }
    refuse_differences(found["missing_keys"], found["unexpected_keys"], wrong, place)
    if found.get("error_msgs"):
        raise LoadError(f"transformers could not load {place}: {found['error_msgs'][0]}")
    return model.eval().requires_grad_(False)


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries' own load reports would name a folder called None, and what they find is refused here anyway."""
    report = logging.getLogger("transformers.modeling_utils")

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    report.addFilter(is_error)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"peft\.|torch\.nn\.modules")
            yield
    finally:
        report.removeFilter(is_error)
