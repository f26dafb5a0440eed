"""Checks that a model's tensors fit its config, as must any tensors that training saved to replace them."""

from collections.abc import Mapping
from dataclasses import replace

from handrail.checkpoint import tensor_check, versions
from handrail.checkpoint.adapter import Adapter, check_lora, read_adapter
from handrail.checkpoint.classifier import (
    adapter_head,
    check_value_head,
    own_head,
    with_head,
    with_value_head,
    without_output,
)
from handrail.checkpoint.config import CheckpointConfig, without_stale_quantization
from handrail.checkpoint.expert_lora import as_plain_lora
from handrail.checkpoint.expert_names import renamed, stored_shapes
from handrail.checkpoint.extra_weights import with_trained_text
from handrail.checkpoint.layout import Layout, Shape, describe_model, described_layout
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.tower import tower_test
from handrail.checkpoint.weights import Weights
from handrail.core.settings import Settings
from handrail.repo.stored import Stored


def layout_of(config: CheckpointConfig, trusted: bool) -> Layout:
    """Return the tensors that a config calls for.

    transformers is asked if `models` has no description, and about a mixture in version 4, which names them otherwise.
    """
    if (model := describe_model(config, trusted)) and (versions.IS_5 or not model.mixtures):
        return described_layout(model)
    from handrail.hf import dry_run

    return dry_run.built_layout(config, trusted)


def tower_shapes(config: CheckpointConfig, layout: Layout, settings: Settings) -> dict[str, Shape]:
    """Return the tensors of the vision tower that a config calls for, which its `layout` leaves out."""
    from handrail.hf import dry_run

    in_tower = tower_test(config, layout, settings)
    return {name: shape for name, shape in dry_run.shapes_with_towers(config).items() if in_tower(name)}


def check_tensors(
    files: ModelFiles,
    tensors: dict[str, Stored],
    trained: Mapping[str, Stored],
    reward_head: Mapping[str, Stored],
    config: CheckpointConfig,
    layout: Layout,
    trusted: bool,
    notes: list[str],
) -> tuple[CheckpointConfig, Layout, Weights, Adapter | None]:
    """Check the base's tensors, then any that replace them. Return them with the config and layout that they fit."""
    base = str(files.base)
    config = without_stale_quantization(config, tensors, notes)
    if head := own_head(files.base, config, tensors):
        config = with_head(config, head)
        layout = layout_of(config, trusted)
    tensors = tensor_check.with_both_ends(tensor_check.with_model_names(tensors, layout, notes), layout)
    config, layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    quantized = bool(config.quantization)
    repacked = config.quantization.get("quant_method") == "gemma"  # this format renames the embeddings too
    model = describe_model(config, trusted)
    if (model and not model.mixtures and not repacked) or tensors.keys() == layout.shapes.keys():
        tensor_check.compare(tensors, layout, quantized, base)
    elif model and not quantized:
        named = {renamed(model, name): stored for name, stored in tensors.items()}
        tensor_check.compare(named, replace(layout, shapes=stored_shapes(model, named)), quantized, base)
    elif not quantized:  # quantised tensors are checked by what loads them
        from handrail.hf import dry_run

        dry_run.check_weights(config, Weights(tensors), layout, trusted, base)

    if trained:
        tensors = with_trained_text(tensors, trained, layout)
        config, layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    if reward_head:
        config = with_value_head(config, reward_head)
        before, layout = layout, layout_of(config, trusted)
        check_value_head(reward_head, layout)
        tensors = without_output(tensors, before, layout, notes) | dict(reward_head)
    elif head := adapter_head(files, head is not None, trusted):
        config = with_head(config, head)
        before, layout = layout, layout_of(config, trusted)
        tensors = without_output(tensors, before, layout, notes)
    adapter = None
    if files.adapter_config:
        adapter, replaced = read_adapter(files.folder, files.adapter_config, base, layout, notes, trusted)
        tensors = tensor_check.with_replaced(tensors, replaced, layout)
        config, layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    served, config = tensor_check.settle_tie(tensors, layout, config, notes)
    config = tensor_check.with_skipped_layers(config, served, layout)
    if adapter and adapter.plain:
        check_lora(adapter, layout)
    elif adapter and not ((model := describe_model(config, trusted)) and as_plain_lora(adapter, model)):
        from handrail.hf import dry_run

        dry_run.check_adapter(config, adapter, trusted)
    return config, layout, Weights(served), adapter


def _follow_resized_embeddings(
    tensors: Mapping[str, Stored], layout: Layout, config: CheckpointConfig, trusted: bool, notes: list[str]
) -> tuple[CheckpointConfig, Layout]:
    """Return the config and the layout for the saved embeddings, which training may have resized."""
    if (rows := tensor_check.saved_vocab_size(tensors, layout, config.vocab_size)) == config.vocab_size:
        return config, layout
    notes.append(f"The saved embeddings have {rows:,} rows, where config.json has {config.vocab_size:,}.")
    config = config.with_vocab_size(rows)
    return config, layout_of(config, trusted)
