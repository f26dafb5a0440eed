"""From a path to a checked description of the model. No weights are loaded."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError, LoadError
from handrail.core.settings import FILE_NAME, Settings, resolve_settings
from handrail.loading import adapter_config, versions
from handrail.loading.adapter import Adapter, Lora, check_lora, read_adapter
from handrail.loading.architecture import empty_model
from handrail.loading.base import find_base
from handrail.loading.config import drop_stale_quantization, read_config, stored_quantization
from handrail.loading.hub import open_repo
from handrail.loading.layout import Layout, is_tabled, layout_of
from handrail.loading.other_kinds import refuse_other_libraries
from handrail.loading.repo import Folder
from handrail.loading.rope import context_length
from handrail.loading.search import adapter_file, find_model, has_full_weights, weight_files
from handrail.loading.tensor_check import (
    compare,
    settle_skipped_layers,
    settle_tie,
    with_both_ends,
    with_model_names,
    with_replaced,
)
from handrail.loading.tensor_files import Stored
from handrail.loading.tokenizer import load_tokenizer
from handrail.loading.tokens import check_vocabulary, end_tokens
from handrail.loading.weights import Weights, read_headers

__all__ = ["Adapter", "Checkpoint", "Lora", "Weights", "open_checkpoint"]


@dataclass(frozen=True)
class Checkpoint:
    """`config` describes `weights` as they are served: resized or untied, where an adapter did that."""

    name: str
    revision: str | None
    folder: Path
    base_folder: Path  # of the full weights: `folder` itself, unless that holds an adapter
    settings: Settings
    config: Any
    tokenizer: Any
    eos_token_ids: frozenset[int]
    context_length: int
    vocab_size: int
    notes: tuple[str, ...]
    layout: Layout
    weights: Weights
    adapter: Adapter | None


def open_checkpoint(path: str, arguments: Mapping[str, Any], download: bool = True) -> Checkpoint:
    """Without `download`, weights on the Hub are described from their headers: enough to check and to plan."""
    try:
        return _open(path, arguments, download)
    except HandrailError:
        raise
    except Exception as error:
        raise LoadError(
            f"{path or 'The model'} could not be examined under transformers {versions.VERSION}, which may be no fault "
            f"of its files: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        ) from error


def _open(path: str, arguments: Mapping[str, Any], download: bool) -> Checkpoint:
    resolve_settings(arguments)  # a bad argument is refused before anything is downloaded
    notes: list[str] = []
    root = Folder(open_repo(_model_path(path), os.environ.get("HF_REVISION")))
    settings_file = root.file(FILE_NAME) if FILE_NAME in root else None
    settings = resolve_settings(arguments, settings_file)
    trusted = settings.trust_remote_code

    if not settings.subfolder and not has_full_weights(root):
        refuse_other_libraries(root)
    folder = find_model(root, settings.subfolder, notes)
    refuse_other_libraries(folder)
    if folder != root and FILE_NAME in folder:
        if not settings_file:
            raise LoadError(f"{folder}/{FILE_NAME} would not be read. Move it to the repo's root, or delete it.")
        notes.append(f"{folder}/{FILE_NAME} is not read: the one at the repo's root is.")
    if f"{FILE_NAME}.txt" in root:
        notes.append(f"{FILE_NAME}.txt is not read. Rename it to {FILE_NAME}.")
    options = adapter_config.read_adapter_config(folder) if _means_adapter(folder, settings, notes) else None
    base = find_base(folder, options, settings, notes) if options else folder
    places = [*_own_places(folder), *(_own_places(base) if options else ())]

    config = read_config(base, folder if options else None, trusted, notes)
    layout = layout_of(config, trusted)
    tokenizer = load_tokenizer(places, config, trusted, notes)
    generation = next((p.json("generation_config.json") for p in places if "generation_config.json" in p), {})
    settings = resolve_settings(arguments, settings_file, generation)

    tensors, wrapped = read_headers(base, weight_files(base, notes), download)
    if wrapped:
        notes.append("Removed a training wrapper's prefix from the tensors' names.")
    drop_stale_quantization(config, tensors, notes)
    tensors = with_both_ends(with_model_names(tensors, layout, notes), layout)
    layout = _resized(tensors, layout, config, trusted, notes)
    _check_tensors(tensors, layout, config, trusted, str(base))
    adapter = None
    if options:
        adapter, replaced = read_adapter(folder, options, str(base), layout, notes)
        tensors = with_replaced(tensors, replaced, layout)
        layout = _resized(tensors, layout, config, trusted, notes)
    settle_tie(tensors, layout, config, notes)
    settle_skipped_layers(tensors, layout, config)
    if adapter:
        _check_adapter(adapter, layout, config, trusted)

    vocab_size = config.get_text_config().vocab_size
    check_vocabulary(tokenizer, max((vocab_size, *layout.shapes.get(layout.embeddings, ())[:1])), notes)
    return Checkpoint(
        name=root.repo.name,
        revision=root.repo.revision,
        folder=folder.path,
        base_folder=base.path,
        settings=settings,
        config=config,
        tokenizer=tokenizer,
        eos_token_ids=end_tokens(tokenizer, config, generation, vocab_size),
        context_length=context_length(config, settings.runner != "packed", notes),
        vocab_size=vocab_size,
        notes=tuple(notes),
        layout=layout,
        weights=Weights(tensors),
        adapter=adapter,
    )


def _model_path(path: str) -> str:
    if found := os.fspath(path or "") or os.environ.get("HF_MODEL_DIR") or os.environ.get("HF_MODEL_ID"):
        return found
    raise LoadError("No model was named. Give a folder or a Hub id, or set HF_MODEL_DIR or HF_MODEL_ID.")


def _means_adapter(folder: Folder, settings: Settings, notes: list[str]) -> bool:
    file, full, choice = adapter_file(folder), has_full_weights(folder), settings.use_adapter
    if full and choice is None and (file or adapter_config.FILE in folder):
        raise LoadError(
            f"{folder} holds full weights beside an adapter ({file or adapter_config.FILE}), and either could be "
            "the trained model. Set use_adapter to false if the adapter is merged into those weights, or to true to "
            "apply it to its base."
        )
    if choice is not None and not (file if choice else full):
        lacks = "adapter_model.safetensors" if choice else "full weights"
        raise LoadError(
            f"use_adapter is {str(choice).lower()}, but {folder} has no {lacks}. Unset it, or set subfolder."
        )
    adapted = file is not None and choice is not False
    if settings.base_model and not adapted:
        notes.append("base_model is set, and has no effect: full weights are served, with no adapter.")
    return adapted


def _own_places(folder: Folder) -> Iterator[Folder]:
    """A trainer leaves the tokenizer above its checkpoints. Files beside another model's weights are that model's."""
    for place in folder.lineage():
        other = place != folder and (has_full_weights(place) or adapter_file(place))
        if not other or (place.inside == folder.inside.parent and "checkpoint" in folder.inside.name):
            yield place


def _resized(tensors: Mapping[str, Stored], layout: Layout, config: Any, trusted: bool, notes: list[str]) -> Layout:
    """The embeddings' size comes from the saved tensors: a tokenizer may be shorter, and a config out of date."""
    text = config.get_text_config()
    ends = {name: tensors[name].shape for name in (layout.embeddings, layout.output) if name in tensors}
    # Some families have more embeddings than outputs, so it is the growth that must agree.
    growths = {
        shape[0] - layout.shapes[name][0]
        for name, shape in ends.items()
        if len(shape) == 2 and shape[1:] == layout.shapes[name][1:]
    }
    if len(growths) > 1:
        raise LoadError(
            f"The embeddings have {ends[layout.embeddings][0]:,} rows and the output layer has "
            f"{ends[layout.output][0]:,}. Save both after resizing: for an adapter, save_pretrained(folder, "
            "save_embedding_layers=True)."
        )
    if not any(growths):
        return layout
    rows = text.vocab_size + growths.pop()
    notes.append(f"The saved embeddings have {rows:,} rows, where config.json has {text.vocab_size:,}.")
    text.vocab_size = rows
    return layout_of(config, trusted)


def _check_tensors(tensors: Mapping[str, Stored], layout: Layout, config: Any, trusted: bool, place: str) -> None:
    quantized = bool(stored_quantization(config))
    if is_tabled(config, trusted) or tensors.keys() == layout.shapes.keys():
        compare(tensors, layout, quantized, place)
    elif not quantized:  # else only the format's own package can tell, which it does at the load
        from handrail.loading.stock_model import rehearse

        rehearse(config, Weights(tensors), layout, trusted, place)


def _check_adapter(adapter: Adapter, layout: Layout, config: Any, trusted: bool) -> None:
    if adapter.plain:
        check_lora(adapter, layout)
    else:
        from handrail.loading.peft_model import with_adapter

        with_adapter(empty_model(config, trusted), adapter)
