"""Loads a model through transformers, from tensors that Handrail has already checked and named."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.tensor_check import refuse_differences
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.hf.accounting import Ledger
from handrail.hf.architecture import class_and_config
from handrail.hf.delta_rule import check_delta_rules
from handrail.hf.experts.forward import rounded_of
from handrail.hf.experts.kernel_check import use_experts_kernel
from handrail.hf.experts.quantizer import BitsAndBytesWithExperts, Int8Config
from handrail.hf.four_bit import avoid_unfit_cpu_kernel
from handrail.hf.int8.linear import use_kernel
from handrail.hf.int8.quantizer import replace_llm_int8
from handrail.planning.option import LoadOption, Quantize
from handrail.repo.folder import some
from handrail.repo.stored import FLOATS
from handrail.repo.torch_tensors import dtype_name


def load_model(
    config: CheckpointConfig, weights: Weights, layout: Layout, trusted: bool, option: LoadOption, place: str
) -> Any:
    """Load the weights into a transformers model, with the device, type and quantisation of `option`.

    `place` names the model in error messages.
    """
    dtype = getattr(torch, option.dtype)
    options: dict[str, Any] = {
        versions.DTYPE_ARGUMENT: dtype,
        "attn_implementation": option.attention,
        "device_map": "balanced" if len(option.gpus) > 1 else {"": option.gpus[0] if option.gpus else option.device},
    }
    if len(option.gpus) > 1:
        # Listing only the GPUs keeps transformers from silently offloading layers to the host's memory.
        options["max_memory"] = {index: torch.cuda.mem_get_info(index)[0] for index in option.gpus}
    if option.quantize != "none":
        options["quantization_config"] = quantization_config(option.quantize, option.weight_only_int8, dtype)
    if option.stored_format == "bitsandbytes":
        # The trainer may have computed in a type that this GPU lacks. The stored weights stay as they are.
        config = config.with_quantization({"bnb_4bit_compute_dtype": option.dtype})
    kind, hf_config = class_and_config(config, trusted)
    with _weights_apart() if option.quantize == "none" or option.weight_only_int8 else nullcontext():
        model = from_tensors(kind, hf_config, weights, layout, place, options)
    if option.gpus and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise MemoryError("The layers do not divide among the GPUs.")
    if option.gpus:
        check_delta_rules(model)
        use_experts_kernel(model, dtype)
    if option.stored_format == "compressed-tensors":
        with torch.no_grad():  # its layers unpack their weights at the first pass, and peft needs them before that
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    if option.weight_only_int8:
        replace_llm_int8(model)
        use_kernel(model, dtype)
    return model


def quantization_config(quantize: Quantize, weight_only_int8: bool, dtype: torch.dtype) -> Any:
    """Return the config with which transformers quantises weights as it loads them."""
    if weight_only_int8:
        return Int8Config()
    options = {
        "load_in_8bit": quantize == "int8",
        "load_in_4bit": quantize == "int4",
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype_name(dtype),
    }
    if versions.IS_5:
        return BitsAndBytesWithExperts(f"handrail_bitsandbytes_{quantize}", options)
    return transformers.BitsAndBytesConfig(**options)


def from_tensors(
    kind: Any, hf_config: Any, weights: Weights, layout: Layout, place: str, options: Mapping[str, Any]
) -> Any:
    """Load `weights` into the model class `kind`. Raise LoadError if any tensor is missing, misshapen or dropped."""
    ledger = Ledger(weights, options[versions.DTYPE_ARGUMENT], dry_run=options["device_map"] == {"": "meta"})
    tensors, shapes = ledger.state_dict(), {name: weights.shape(name) for name in weights}
    # Have transformers list misshapen tensors, for the error below. For a quantised model, 4.51 must not be asked to:
    # it would also list 4-bit weights that are stored in 16-bit words.
    listed = versions.IS_5 or not getattr(hf_config, "quantization_config", None)
    options = {**options, **versions.NO_HUB_KERNELS, "ignore_mismatched_sizes": listed}
    with quietly():
        model, found = kind.from_pretrained(
            None, config=hf_config, state_dict=tensors, output_loading_info=True, **options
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
    if dropped := _unaccounted(model, ledger, weights, layout):
        dropped = [name for name in dropped if not layout.is_converted(name)] or dropped
        raise LoadError(
            f"The model that transformers {versions.VERSION} built does not hold these tensors of {place}: "
            f"{some(dropped)}. It would not be the model that was trained. Install the version of transformers that "
            "saved it, or load it with that version and save it again."
        )
    avoid_unfit_cpu_kernel(model)
    return model.eval().requires_grad_(False)


def _unaccounted(model: Any, ledger: Ledger, weights: Weights, layout: Layout) -> list[str]:
    """Return the names of the checkpoint's tensors whose values are not in the loaded model."""
    held = model.state_dict(keep_vars=True)
    if not getattr(model, "is_quantized", False):
        computed = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_missing or ()]
        places = set(map(layout.place, weights))
        return ledger.unaccounted(t for n, t in held.items() if n in places or not any(p.search(n) for p in computed))
    # A quantised layer's values differ from its file's, so only transformers' own report checks such a layer.
    plain = {n: t for n, t in held.items() if dtype_name(t.dtype) in FLOATS and t.shape == layout.shapes.get(n)}
    for place, module in model.named_modules():
        for leaf in rounded.stacks if (rounded := rounded_of(module)) else ():
            plain.pop(f"{place}.{leaf}")
    names = [
        n for n in weights if layout.place(n) in plain and weights.dtype(n) in FLOATS and not layout.is_converted(n)
    ]
    return ledger.unaccounted((plain[layout.place(name) or name] for name in names), names)


@contextmanager
def _weights_apart() -> Iterator[None]:
    """Make transformers allocate each weight separately while it loads a model.

    It would otherwise cut all weights from one allocation, and the GPU could not free the weights that `packed` moves.
    Do not use this where bitsandbytes quantises at the load: separate weights would then lie among freed temporaries
    and fragment the memory.
    """
    from transformers import modeling_utils

    warm_up = getattr(modeling_utils, "caching_allocator_warmup", None)
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warm_up


@contextmanager
def bars_only_on_a_terminal() -> Iterator[None]:
    """Hide transformers' progress bars unless stderr is a terminal, so that they stay out of logs."""
    switch: Any = transformers.logging
    with ExitStack() as restore:
        if switch.is_progress_bar_enabled() and not sys.stderr.isatty():
            switch.disable_progress_bar()
            restore.callback(switch.enable_progress_bar)
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the reports and warnings that transformers and peft give as they load a model.

    They would name a folder called None, and Handrail raises its own error for the faults that they find.
    """
    report = logging.getLogger("transformers.modeling_utils")

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    report.addFilter(is_error)
    try:
        with warnings.catch_warnings(), bars_only_on_a_terminal():
            warnings.filterwarnings("ignore", module=r"peft\.|torch\.nn\.modules")
            yield
    finally:
        report.removeFilter(is_error)
