"""Saves a tiny model in each stored format, and returns the float32 model that holds the very same weights."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.uploads import edit_json, upload


def _bitsandbytes_4(weight, **options):
    functional = pytest.importorskip("bitsandbytes").functional
    codes, state = functional.quantize_4bit(weight, **options)
    parts = {f".weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return parts | {".weight": codes}, functional.dequantize_4bit(codes, state)


def _bitsandbytes_8(weight):
    functional = pytest.importorskip("bitsandbytes").functional
    codes, absmax, _ = functional.int8_vectorwise_quant(weight.half())
    parts = {".weight": codes, ".SCB": absmax, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, functional.int8_vectorwise_dequant(codes, absmax)


def _four_bits(kind, nested, storage="uint8", blocksize=64):
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": kind,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_quant_storage": storage,
        "bnb_4bit_compute_dtype": "bfloat16",
    }
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": getattr(torch, storage)}
    return config, partial(_bitsandbytes_4, blocksize=blocksize, **options)


# Each format's quantization_config, and a function from a matrix to its stored tensors and its dequantised weights.
WRITERS = {
    "nf4": _four_bits("nf4", nested=True),
    "fp4": _four_bits("fp4", nested=False, storage="bfloat16", blocksize=128),
    "llm-int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, _bitsandbytes_8),
}
FORMATS = tuple(WRITERS)


def save_quantized(format, model, folder, skip=("lm_head",)):
    """Quantise every linear layer whose name does not end with one of `skip`."""
    config, write = WRITERS[format]
    reference = copy.deepcopy(upload(model, folder)).float()
    tensors = load_file(folder / "model.safetensors")
    for name, layer in reference.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.endswith(skip):
            parts, layer.weight.data = write(tensors.pop(f"{name}.weight").float())
            tensors |= {name + suffix: tensor.clone() for suffix, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=config)
    return reference
