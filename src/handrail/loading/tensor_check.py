"""Do the stored tensors make the model that the config describes? Decided from headers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from handrail.core.errors import LoadError
from handrail.loading.files import some
from handrail.loading.layout import Layout, Shape
from handrail.loading.tensor_files import Stored

# Constants that old versions saved, and the value head that PPO trains beside a model. None changes the logits.
_UNUSED = re.compile(
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)|v_head\..*|.*\.(attn|attention)\.(masked_)?bias"
)


def with_model_names(tensors: Mapping[str, Stored], layout: Layout) -> dict[str, Stored]:
    """Adds the prefix that a model saved without its head lacks, and drops what is of no use."""
    if lora := [name for name in tensors if ".lora_" in name and name not in layout.shapes]:
        raise LoadError(
            f"{tensors[lora[0]].file} holds an adapter's tensors that were not merged ({some(lora, 2)}). Save the "
            "result of merge_and_unload(), or the adapter alone with the peft model's save_pretrained."
        )
    if not any(name.startswith(layout.prefix) for name in tensors):
        tensors = {(layout.prefix + n if layout.prefix + n in layout.shapes else n): t for n, t in tensors.items()}
    return {name: stored for name, stored in tensors.items() if name in layout.shapes or not _UNUSED.fullmatch(name)}


def with_both_ends(tensors: dict[str, Stored], layout: Layout, config: Any) -> dict[str, Stored]:
    """A tied model's file may hold its one matrix under either name."""
    ends = [name for name in (layout.embeddings, layout.output) if name]
    shared = next((tensors[name] for name in ends if name in tensors), None)
    return dict.fromkeys(ends, shared) | tensors if shared and is_tied(config) else tensors


def is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", getattr(config.get_text_config(), "tie_word_embeddings", False)))


def settle_tie(tensors: dict[str, Stored], layout: Layout, config: Any, notes: list[str]) -> None:
    """Leaves the output layer among the tensors exactly when it is not tied. 4.51 would overwrite a trained one."""
    first, last = tensors.get(layout.embeddings), tensors.get(layout.output)
    if not (first and last and is_tied(config)):
        return
    if first is last or (first.shape == last.shape and torch.equal(first.read(), last.read())):
        del tensors[layout.output]
    else:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        notes.append("config.json ties the output layer to the embeddings, but they differ. Each is served as saved.")


def compare(tensors: Mapping[str, Stored], layout: Layout, quantized: bool, place: str) -> None:
    """For a family whose names on disk are those of its model."""
    expected, found = layout.shapes, set(tensors)
    if quantized:
        # Each format packs a layer's weight, and names its parts, in its own way.
        layers = {name.removesuffix("weight") for name, shape in expected.items() if len(shape) == 2}
        parts = {name: layer for name in found if (layer := _layer_of(name, layers)) and not name.endswith(".bias")}
        found = (found - parts.keys()) | {f"{layer}weight" for layer in parts.values()}
        found -= {f"{layer}bias" for layer in layers} - expected.keys()
    wrong = {
        name: (stored.shape, expected[name])
        for name, stored in tensors.items()
        if name in expected and stored.shape != expected[name] and not (quantized and len(expected[name]) == 2)
    }
    refuse_differences(expected.keys() - found, found - expected.keys(), wrong, place)
    if not quantized and (packed := [name for name, stored in tensors.items() if not _is_plain(stored.dtype)]):
        raise _undeclared(packed, place)


def _is_plain(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _layer_of(name: str, layers: Collection[str]) -> str | None:
    return next((name[: dot.end()] for dot in re.finditer(r"\.", name) if name[: dot.end()] in layers), None)


def _undeclared(names: Collection[str], place: str) -> LoadError:
    return LoadError(
        f"{place} holds quantised tensors ({some(names, 2)}), but config.json has no quantization_config. Upload the "
        "config.json that was saved with them."
    )


def refuse_differences(
    missing: Collection[str], left_over: Collection[str], wrong: Mapping[str, tuple[Shape, Shape]], place: str
) -> None:
    """`wrong` has the stored and the expected shape of each tensor whose two differ."""
    if packed := [name for name in left_over if name.endswith((".absmax", ".SCB", ".qweight", ".weight_scale"))]:
        raise _undeclared(packed, place)
    if heads := [name for name in left_over if name.startswith(("score.", "classifier.", "qa_outputs."))]:
        raise LoadError(f"{place} holds a classifier ({some(heads)}). Handrail serves causal language models.")
    if missing:
        unknown = f" It has these instead: {some(left_over)}." if left_over else ""
        raise LoadError(
            f"{place} lacks tensors that config.json calls for: {some(missing)}.{unknown} They would be random. "
            "Save the whole model again, and upload its config.json with it."
        )
    if left_over:
        raise LoadError(
            f"{place} has tensors that config.json has no place for: {some(left_over)}. They would be ignored. "
            "Upload the config.json that was saved with them."
        )
    for name, (stored, expected) in sorted(wrong.items()):
        fix = "Upload the config.json that was saved with the weights."
        if len(stored) < len(expected) or 0 in stored:
            fix = "It was saved while split among processes: gather the DeepSpeed or FSDP weights, and save again."
        raise LoadError(
            f"{name} in {place} has the shape {list(stored)}, and config.json calls for {list(expected)}. {fix}"
        )
