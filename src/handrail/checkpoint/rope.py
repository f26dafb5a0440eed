"""Repairs the RoPE options in config.json's values, which people edit by hand and trainers save beside adapters."""

from collections.abc import Mapping
from typing import Any

from handrail.core.errors import LoadError

CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)
_ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")
# The RoPE options that a model is trained with, as opposed to the scaling that is put on top.
_TRAINED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_added_scaling(saved: Mapping[str, Any], file: str, notes: list[str]) -> dict[str, Any]:
    """Return config.json's values with a `rope_scaling` that was added by hand moved to where it takes effect.

    Model cards advise adding that option. transformers would then drop the `rope_parameters` that it saved itself, and
    the trained `rope_theta` with them. At the top of a multimodal config, it would ignore the addition.
    """
    values, scaling = dict(saved), saved.get("rope_scaling")
    if isinstance(text := saved.get("text_config"), dict):
        if _scales(scaling) and not _scales(text.get("rope_scaling")):
            text = text | {"rope_scaling": values.pop("rope_scaling")}
        return values | {"text_config": with_added_scaling(text, file, notes)}
    if not isinstance(rope := saved.get("rope_parameters"), dict):
        return values
    theta = saved.get("rope_theta")
    if theta is not None and rope.get("rope_theta", theta) != theta:
        notes.append(f"{file} has two values for rope_theta. That in rope_parameters is used, as in transformers 5.")
    if not scaling or not isinstance(scaling, dict) or scaling == rope:
        return values
    del values["rope_scaling"]
    notes.append(f"{file} has rope_scaling beside rope_parameters. It is applied, and the trained rope_theta is kept.")
    if isinstance(full := rope.get("full_attention"), dict):
        return values | {"rope_parameters": rope | {"full_attention": _scaled(full, scaling)}}
    if any(isinstance(each, dict) for each in rope.values()):
        raise LoadError(
            f"{file} has rope_scaling beside rope_parameters for each kind of layer, and does not say which layers it "
            "is for. Move its options into rope_parameters."
        )
    return values | {"rope_parameters": _scaled(rope, scaling)}


def with_rope_of(saved: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    """Return a base's config values with the RoPE options of `trained`, the config.json beside its adapter."""
    if isinstance(text := saved.get("text_config"), dict):
        return dict(saved) | {"text_config": with_rope_of(text, trained)}
    trained = trained["text_config"] if isinstance(trained.get("text_config"), dict) else trained
    if trained.get("model_type") != saved.get("model_type") or not any(map(trained.get, _ROPE_NAMES)):
        return dict(saved)
    if not trained.get("rope_parameters") and not trained.get("rope_theta"):
        replaced: tuple[str, ...] = ("rope_scaling",)  # the adapter's file has no other RoPE option
    else:
        replaced = (*_ROPE_NAMES, "rope_local_base_freq", "partial_rotary_factor")
    taken = (*replaced, *CONTEXT_NAMES, "original_max_position_embeddings")
    kept = {name: value for name, value in saved.items() if name not in replaced}
    return kept | {name: trained[name] for name in taken if name in trained}


def _scales(scaling: Any) -> bool:
    kind = scaling.get("rope_type") or scaling.get("type") if isinstance(scaling, dict) else None
    return kind not in (None, "default", "mrope")


def _scaled(rope: Mapping[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
    """Return the RoPE options `rope` with `scaling` applied, in place of any scaling that they had."""
    kept = {name: rope[name] for name in _TRAINED if name in rope} if _scales(scaling) else dict(rope)
    kind = scaling.get("rope_type") or scaling.get("type") or rope.get("rope_type", "default")
    return kept | {name: value for name, value in scaling.items() if name != "type"} | {"rope_type": kind}
