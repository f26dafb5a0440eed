"""Writes a GGUF file with the gguf package, one tensor at a time."""

import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from handrail.export.gguf.architecture import Architecture, Value
from handrail.export.gguf.encoding import EncodedWeights
from handrail.export.weights import with_progress

_SIGNED = ("general.sampling.top_k", "general.sampling.penalty_last_n")


def write_file(file: Path, architecture: Architecture, weights: EncodedWeights, keys: Mapping[str, Value]) -> None:
    """Write the layers' keys and the weights. `keys` are the file's other keys, under their full names."""
    name, kinds = architecture.facts.architecture, list(weights.types.values())
    main = next(kind for kind in ("Q4_0", "Q8_0", weights.float_type) if kind in kinds)
    with closing(gguf.GGUFWriter(file, name)) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main == "F32" else f"MOSTLY_{main}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in ({f"{name}.{key}": value for key, value in architecture.keys.items()} | dict(keys)).items():
            if type(value) is int and key not in _SIGNED:
                writer.add_uint32(key, value)
            elif value != []:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor, factors in architecture.rope_factors.items():
            writer.add_tensor_info(f"{tensor}.weight", factors.shape, factors.dtype, factors.nbytes)
        for source in weights.sources:
            kind = gguf.GGMLQuantizationType[weights.types[source.name]]
            block, size = gguf.GGML_QUANT_SIZES[kind]
            nbytes = math.prod(source.shape) // block * size
            writer.add_tensor_info(source.name, source.shape, np.dtype(np.float32), nbytes, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for factors in architecture.rope_factors.values():
            writer.write_tensor_data(factors)
        for source in with_progress(weights.sources):
            writer.write_tensor_data(weights.encode(source))
