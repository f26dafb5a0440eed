"""Checks that a model's tensors, and those that training saved to replace them, fit its config."""

from collections.abc import Mapping
from typing import Any

from handrail.checkpoint import tensor_check
from handrail.checkpoint.adapter import Adapter, check_lora, read_adapter
from handrail.checkpoint.classifier import (
    adapter_head,
    check_value_head,
    own_head,
    set_head,
    set_value_head,
    without_output,
)
from handrail.checkpoint.config import drop_stale_quantization, stored_quantization
from handrail.checkpoint.extra_weights import with_trained_text
from handrail.checkpoint.layout import Layout, describe_model, described_layout
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.weights import Weights
from handrail.repo.stored import Stored


def layout_of(config: Any, trusted: bool) -> Layout:
    """Return the tensors that a config calls for. transformers is asked only if `models` has no description."""
    if model := describe_model(config, trusted):
        return described_layout(model)
    from handrail.hf import dry_run

    return dry_run.built_layout(config, trusted)


def check_tensors(
    files: ModelFiles,
    tensors: dict[str, Stored],
    trained: Mapping[str, Stored],
    reward_head: Mapping[str, Stored],
    config: Any,
    layout: Layout,
    trusted: bool,
    notes: list[str],
) -> tuple[Layout, Weights, Adapter | None]:
    """Check the base's tensors, then those that replace them. A config that is out of date is corrected."""
    base = str(files.base)
    drop_stale_quantization(config, tensors, notes)
    if head := own_head(files.base, config, tensors):
        set_head(head, config)
        layout = layout_of(config, trusted)
    tensors = tensor_check.with_both_ends(tensor_check.with_model_names(tensors, layout, notes), layout)
    layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    quantized = bool(stored_quantization(config))
    repacked = stored_quantization(config).get("quant_method") == "gemma"  # its embeddings have other names too
    if (describe_model(config, trusted) and not repacked) or tensors.keys() == layout.shapes.keys():
        tensor_check.compare(tensors, layout, quantized, base)
    elif not quantized:  # else only the format's own package can tell, which it does at the load
        from handrail.hf import dry_run

        dry_run.check_weights(config, Weights(tensors), layout, trusted, base)

    if trained:
        tensors = with_trained_text(tensors, trained, layout)
        layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    if reward_head:
        set_value_head(reward_head, config)
        before, layout = layout, layout_of(config, trusted)
        check_value_head(reward_head, layout)
        tensors = without_output(tensors, before, layout, notes) | dict(reward_head)
    elif head := adapter_head(files, head is not None, trusted):
        set_head(head, config)
        before, layout = layout, layout_of(config, trusted)
        tensors = without_output(tensors, before, layout, notes)
    adapter = None
    if files.adapter_config:
        adapter, replaced = read_adapter(files.folder, files.adapter_config, base, layout, notes, trusted)
        tensors = tensor_check.with_replaced(tensors, replaced, layout)
        layout = _follow_resized_embeddings(tensors, layout, config, trusted, notes)
    tensor_check.settle_tie(tensors, layout, config, notes)
    tensor_check.settle_skipped_layers(tensors, layout, config)
    if adapter and adapter.plain:
        check_lora(adapter, layout)
    elif adapter:
        from handrail.hf import dry_run

        dry_run.check_adapter(config, adapter, trusted)
    return layout, Weights(tensors), adapter


def _follow_resized_embeddings(
    tensors: Mapping[str, Stored], layout: Layout, config: Any, trusted: bool, notes: list[str]
) -> Layout:
    """If training resized the embeddings, correct the config's vocab_size and return the new layout."""
    text = config.get_text_config()
    if (rows := tensor_check.saved_vocab_size(tensors, layout, text.vocab_size)) == text.vocab_size:
        return layout
    notes.append(f"The saved embeddings have {rows:,} rows, where config.json has {text.vocab_size:,}.")
    text.vocab_size = rows
    return layout_of(config, trusted)
