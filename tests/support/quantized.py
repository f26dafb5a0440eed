"""Saves a tiny model in each stored format, and returns the float32 model that holds the very same weights.

bitsandbytes writes its own formats. The other packages are too heavy to install for every run, so their layouts are
written here, in torch, and `tests/check/test_dequantized.py` has them read back by any that is installed.
"""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from handrail.checkpoint.versions import DTYPE_ARGUMENT
from tests.support.uploads import edit_json, upload

# The embeddings, the output layer and a mixture's routers, which quantisers leave as they are.
USUALLY_SKIPPED = ("embed_tokens", "lm_head", ".gate", "_expert_gate", "router", "router.layer", "router.proj")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _bitsandbytes_4(weight, **options):
    functional = pytest.importorskip("bitsandbytes").functional
    codes, state = functional.quantize_4bit(weight, **options)
    parts = {f".weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    state.shape = torch.Size((1, weight.numel()))  # with AVX-512, the package misreads blocks that run across rows
    return parts | {".weight": codes}, functional.dequantize_4bit(codes, state).reshape(weight.shape)


def _bitsandbytes_8(weight):
    functional = pytest.importorskip("bitsandbytes").functional
    codes, absmax, _ = functional.int8_vectorwise_quant(weight.half())
    parts = {".weight": codes, ".SCB": absmax, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, functional.int8_vectorwise_dequant(codes, absmax)


def _largest(weight, block):
    """The largest magnitude in each block. A side of None spans the matrix."""
    block = [side or size for side, size in zip(block, weight.shape[-2:], strict=True)]
    return torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def _spread(values, block, weight):
    """One value for each weight, from one for each block."""
    for axis, side in zip((-2, -1), block, strict=True):
        values = values.repeat_interleave(side or weight.shape[axis], axis).narrow(axis, 0, weight.shape[axis])
    return values


def _integers(weight, bits, block, symmetric, dtype, ordered=False):
    """Unsigned codes, scales, zero points, each input's group, and the weights that they stand for."""
    inputs, seeded = weight.shape[1], torch.Generator().manual_seed(0)
    place = torch.randperm(inputs, generator=seeded) if ordered else torch.arange(inputs)
    scales = (_largest(weight[:, place.argsort()], block) / 2 ** (bits - 1)).to(dtype)
    # Zero points take any value, so that the least and the greatest are read too.
    zeros = torch.randint(2**bits, scales.shape, generator=seeded)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scale, zero = (_spread(each, block, weight)[:, place].float() for each in (scales, zeros))
    codes = ((weight / scale).round() + zero).clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros, (place // (block[1] or inputs)).int(), (codes - zero) * scale


def _words(codes, bits):
    """Pack the last axis into a stream of bits, lowest first, in words of 32."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 32))
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def _write_gptq(weight, bits, group_size, sym, desc_act, checkpoint_format):
    block = (1, group_size if group_size > 0 else None)
    codes, scales, zeros, g_idx, weight = _integers(weight, bits, block, sym, torch.float16, desc_act)
    qzeros = _words(zeros.T, bits)
    if checkpoint_format == "gptq":
        qzeros = _words((zeros.T - 1) % 8, 3) if bits == 3 else qzeros - _words(torch.ones_like(zeros.T), bits)
    return {".qweight": _words(codes, bits).T, ".qzeros": qzeros, ".scales": scales.T, ".g_idx": g_idx}, weight


def _write_awq(weight):
    codes, scales, zeros, _, weight = _integers(weight, 4, (1, 32), False, torch.float16)
    qweight, qzeros = (_words(each.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4) for each in (codes, zeros))
    return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales.T}, weight


def _write_integers(weight, bits, block, symmetric, packed, ordered):
    codes, scales, zeros, g_idx, weight = _integers(weight, bits, block, symmetric, torch.bfloat16, ordered)
    if packed:
        parts = {".weight_packed": _words(codes, bits), ".weight_shape": torch.tensor(weight.shape)}
        zero_point = _words(zeros.T, bits).T
    else:
        parts, zero_point = {".weight": (codes - 2 ** (bits - 1)).char()}, (zeros - 2 ** (bits - 1)).char()
    parts |= {} if symmetric else {".weight_zero_point": zero_point}
    return parts | {".weight_scale": scales} | ({".weight_g_idx": g_idx} if ordered else {}), weight


def _write_fp8(weight, block, dtype, name):
    scales = _largest(weight, block) / 448
    scales = (scales.log2().ceil().exp2() if dtype == torch.float8_e8m0fnu else scales).to(dtype)
    scale = _spread(scales.float(), block, weight)
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {".weight": codes, name: scales.reshape(1) if block == (None, None) else scales}, codes.float() * scale


def _fp4(weight, scales, group):
    """Two codes to a byte, and the weights that they stand for."""
    scale = _spread(scales, (1, group), weight)
    codes = ((weight / scale)[..., None] - E2M1).abs().argmin(-1)
    return _words(codes, 4).view(torch.uint8), E2M1[codes] * scale


def _write_nvfp4(weight):
    divisor = (448 * 6 / weight.abs().max()).reshape(1)
    scales = (_largest(weight, (1, 16)) / 6 * divisor).to(torch.float8_e4m3fn)
    codes, weight = _fp4(weight, scales.float() / divisor, 16)
    return {".weight_packed": codes, ".weight_scale": scales, ".weight_global_scale": divisor}, weight


def _write_mxfp4(weight):
    exponents = (_largest(weight, (1, 32)) / 6).log2().ceil()
    codes, weight = _fp4(weight, exponents.exp2(), 32)
    return {".weight_packed": codes, ".weight_scale": (exponents + 127).byte()}, weight


def _write_mxfp4_experts(weight):
    parts, weight = _write_mxfp4(weight.mT)  # gpt-oss has its plain experts as [expert, input, output]
    return {"_blocks": parts[".weight_packed"].unflatten(-1, (-1, 16)), "_scales": parts[".weight_scale"]}, weight.mT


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


def _gptq(bits, group_size, sym=False, desc_act=False, checkpoint_format="gptq"):
    options = locals()
    return {"quant_method": "gptq", **options}, partial(_write_gptq, **options)


def _compressed(format, block, **weights):
    if block[0] is None or block[1] is None:
        weights["strategy"] = "channel" if block[0] else "tensor"
    elif block[0] == 1:
        weights = {"strategy": "group", "group_size": block[1]} | weights
    else:
        weights |= {"strategy": "block", "block_structure": block}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": format}},
    }


def _compressed_integers(bits, block, symmetric=True, packed=True, actorder=None):
    options = {"type": "int", "num_bits": bits, "symmetric": symmetric, "actorder": actorder}
    config = _compressed("pack-quantized" if packed else "int-quantized", block, **options)
    write = partial(_write_integers, bits=bits, block=block, symmetric=symmetric, packed=packed, ordered=bool(actorder))
    return config, write


def _compressed_fp8(block):
    config = _compressed("float-quantized", block, type="float", num_bits=8)
    return config, partial(_write_fp8, block=block, dtype=torch.bfloat16, name=".weight_scale")


def _block_fp8(block, dtype=torch.float32, **options):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **options}
    return config, partial(_write_fp8, block=block, dtype=dtype, name=".weight_scale_inv")


# Each format's quantization_config, and a function from a matrix to its stored tensors and its dequantised weights.
WRITERS = {
    "nf4": _four_bits("nf4", nested=True),
    "fp4": _four_bits("fp4", nested=False, storage="bfloat16", blocksize=128),
    "llm-int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, _bitsandbytes_8),
    "gptq": _gptq(4, 128, sym=True),
    "gptq-desc-act": _gptq(4, 32, desc_act=True),
    "gptq-8": _gptq(8, -1),
    "gptq-3": _gptq(3, 64),
    "gptq-2-v2": _gptq(2, 16, checkpoint_format="gptq_v2"),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, _write_awq),
    "w4a16": _compressed_integers(4, (1, 32)),
    "w4a16-asymmetric": _compressed_integers(4, (1, 64), symmetric=False),
    "w4a16-actorder": _compressed_integers(4, (1, 32), actorder="group"),
    "w8a16": _compressed_integers(8, (1, None)),
    "w8a8": _compressed_integers(8, (1, None), packed=False),
    "w8a8-asymmetric": _compressed_integers(8, (1, 32), symmetric=False, packed=False),
    "fp8-channel": _compressed_fp8((1, None)),
    "fp8-tensor": _compressed_fp8((None, None)),
    "nvfp4": (
        _compressed("nvfp4-pack-quantized", (1, 16), type="float", num_bits=4, strategy="tensor_group"),
        _write_nvfp4,
    ),
    "mxfp4-linear": (_compressed("mxfp4-pack-quantized", (1, 32), type="float", num_bits=4), _write_mxfp4),
    "fp8": _block_fp8((32, 32)),
    "fp8-ue8m0": _block_fp8((16, 64), torch.float8_e8m0fnu, scale_fmt="ue8m0"),
    "mxfp4": ({"quant_method": "mxfp4"}, _write_mxfp4_experts),
}
FORMATS = tuple(format for format in WRITERS if format != "mxfp4")  # those for any family; "mxfp4" is for gpt-oss
_SKIP_LISTS = {"bitsandbytes": "llm_int8_skip_modules", "compressed-tensors": "ignore"}


def save_quantized(format, model, folder, skip=USUALLY_SKIPPED, **options):
    """Quantise every matrix whose layer's name does not end with one of `skip`. `options` go to `save_pretrained`.

    Sizes should be multiples of 32. Of stacked experts, only "mxfp4" and the formats of `fp8` quantise any.
    """
    config, write = WRITERS[format]
    upload(model, folder, **options)
    method, file = config["quant_method"], folder / "model.safetensors"
    plain, stored, skipped = {name: tensor.clone() for name, tensor in load_file(file).items()}, {}, []
    for name, tensor in plain.items():
        layer = name.removesuffix(".weight")
        is_linear = tensor.ndim == 2 and layer != name
        is_stacked = tensor.ndim == 3 and layer.endswith("_proj") and method in ("fp8", "mxfp4")
        if (is_stacked or (is_linear and method != "mxfp4")) and not layer.endswith(skip):
            parts, plain[name] = write(tensor.float())
            stored |= {layer + (end if layer != name else end.removeprefix(".weight")): t for end, t in parts.items()}
        else:
            stored[name] = tensor
            skipped += [layer] if is_linear else []
    _replace(file, plain)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", **{DTYPE_ARGUMENT: torch.float32}
    )
    _replace(file, stored)
    skip_list = {} if method == "gptq" else {_SKIP_LISTS.get(method, "modules_to_not_convert"): [*skipped, "lm_head"]}
    edit_json(folder / "config.json", quantization_config=config | skip_list)
    return reference


def _replace(file, tensors):
    file.unlink()  # a model that was loaded from the file may have it mapped
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
