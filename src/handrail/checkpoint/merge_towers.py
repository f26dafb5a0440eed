"""Reads the tensors for images and sound, which `MergedWeights` leaves out, with the adapter's changes merged in."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from handrail.checkpoint.adapter import Lora, find_loras
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.extra_weights import read_trained, tower_key, with_trained_towers
from handrail.checkpoint.layout import NOT_FOR_TEXT
from handrail.checkpoint.merge import MERGE_WITH_PEFT, with_lora
from handrail.checkpoint.shards import weight_files
from handrail.checkpoint.weights import Weights, read_headers
from handrail.core.errors import ExportError
from handrail.repo.folder import some
from handrail.repo.stored import FLOATS, Stored, as_float32, from_float32
from handrail.repo.weight_files import adapter_file

_PEFT_PARTS = re.compile(r"\.(default|modules_to_save|base_layer)(?=\.|$)")


def merged_towers(checkpoint: Checkpoint, dtype: str | None = None) -> dict[str, Stored]:
    """Return the towers' tensors under their saved names. Those with a LoRA get `dtype`, or else their saved type.

    They include those that Handrail does not serve, such as a tower for sound, as other programs need them all.
    """
    files, trusted = checkpoint.files, checkpoint.settings.trust_remote_code
    shards = weight_files(files.base, [])
    saved = read_headers(files.base, shards, trusted)[0]
    towers = _only_towers(
        with_trained_towers(saved, read_trained(files, shards, trusted, []), checkpoint.layout), checkpoint
    )
    if checkpoint.config.quantization and (coded := [name for name in towers if _is_codes(towers[name])]):
        raise ExportError(
            f"The tower of {files.base} is stored quantised ({some(coded, 2)}). Give the weights from before they "
            "were quantised: for an adapter, with --base-model."
        )
    if not (config := files.adapter_config):
        return towers
    adapted = _only_towers(read_headers(files.folder, [adapter_file(files.folder) or ""], trusted)[0], checkpoint)
    own = Weights({_PEFT_PARTS.sub("", name): adapted[name] for name in adapted if ".original_module." not in name})
    loras, saved_as = find_loras(own), {tower_key(name): name for name in towers}
    factors = {name for lora in loras.values() for name in lora.names.values()}

    def place(name: str, fits: bool = True) -> str:
        if not (fits and tower_key(name) in saved_as):
            raise ExportError(f"The adapter's {name} cannot be merged into the tower. {MERGE_WITH_PEFT}")
        return saved_as[tower_key(name)]

    towers |= {place(name): stored for name, stored in own.stored.items() if name not in factors}
    for module, lora in loras.items():
        name = place(f"{module}.weight", config.is_plain_in_towers and not lora.lacking(config))
        base = towers[name]
        load = partial(_merged, base, lora.read(own, config), dtype or base.dtype)
        towers[name] = Stored(base.file, base.shape, dtype or base.dtype, None, load=load)
    return towers


def _only_towers(tensors: Mapping[str, Stored], checkpoint: Checkpoint) -> dict[str, Stored]:
    layout = checkpoint.layout
    return {
        name: stored
        for name, stored in tensors.items()
        if not layout.place(layout.loadable(name)) and layout.why_unused(name) == NOT_FOR_TEXT
    }


def _is_codes(stored: Stored) -> bool:
    return stored.dtype not in (*FLOATS, "int64", "bool")


def _merged(stored: Stored, lora: Lora, dtype: str) -> NDArray[Any]:
    matrix = as_float32(stored.read()).reshape(stored.shape[0], -1)  # a convolution's kernel is flattened
    return from_float32(with_lora(matrix, lora), dtype).reshape(stored.shape)
