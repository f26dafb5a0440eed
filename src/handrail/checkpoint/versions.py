"""Every difference between transformers 4.51 and 5.x that loading meets, and between the pefts that go with them."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handrail.core.errors import LoadError, OutdatedError

VERSION = importlib.metadata.version("transformers")
IS_5 = int(VERSION.partition(".")[0]) >= 5
_IS_4_51 = VERSION.startswith("4.51.")
DTYPE_ARGUMENT = "dtype" if IS_5 else "torch_dtype"
BITSANDBYTES_ON_CPU = IS_5
# With the `kernels` package, 5.x by default downloads code from the Hub and runs it, which also fails offline.
NO_HUB_KERNELS: Mapping[str, bool] = {"use_kernels": False} if IS_5 else {}
AWQ_PACKAGE = ("gptqmodel", "gptqmodel") if IS_5 else ("awq", "autoawq")
# For each family, the options that 5.x saves under another name, and the name that 4.51 reads.
_NAMES_IN_4 = {
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "vipllava": {"vision_feature_layer": "vision_feature_layers"},
    "phi4_multimodal_audio": {"depthwise_separable_out_channel": "depthwise_seperable_out_channel"},
    "xlm": {"bos_token_id": "bos_index", "eos_token_id": "eos_index", "pad_token_id": "pad_index"},
}


def peft_release(saved: object) -> tuple[int, int] | None:
    """Parse the `peft_version` of an adapter_config.json, or return None if it is no version.

    peft notes its version from 0.18 on, so an adapter without one counts as 0.17.
    """
    found = re.match(r"(\d+)\.(\d+)", "0.17" if saved is None else str(saved))
    return (int(found[1]), int(found[2])) if found else None


def has_older_expert_layout(peft_version: object, file: Path) -> bool:
    """Return whether the adapter predates peft 0.19, which exchanged the two sides of a LoRA on stacked experts."""
    if (release := peft_release(peft_version)) is None:
        raise LoadError(f"{file} has a bad value: peft_version. Correct it.")
    return release < (0, 19)


def has_family(model_type: str) -> bool:
    """Return whether transformers has a family that `models` describes. It avoids the slow import of transformers."""
    spec = importlib.util.find_spec("transformers")
    return bool(spec and Path(str(spec.origin)).with_name("models").joinpath(model_type.removesuffix("_text")).is_dir())


def is_wrapper(config: Any) -> bool:
    """Return whether the model wraps a text model.

    Qwen2.5-VL's files may have the text model's values at the top. 4.51 builds it so, and later versions nest it.
    """
    return config.get_text_config() is not config or (config.model_type == "qwen2_5_vl" and not _IS_4_51)


def name_in_wrapper(name: str) -> str:
    """Return the name that a text model's module has inside a multimodal wrapper.

    Up to 4.51 a wrapper holds the whole text model. Later it holds all but the output layer.
    """
    if _IS_4_51:
        return f"language_model.{name}"
    return name.replace("model", "model.language_model", 1) if name.startswith("model") else name


def wrapper_is_tied(config: Any) -> bool:
    """Return whether a wrapper ties its embeddings. 4.51 asks the text model's config, and 5.x the wrapper's."""
    return bool((config if IS_5 else config.get_text_config()).tie_word_embeddings)


def ignores_layer_types(saved: Mapping[str, Any], built: Any) -> bool:
    """Return whether AutoConfig dropped config.json's layer_types, as it does for a Mistral until it has Ministral."""
    return "layer_types" in saved and saved["model_type"] == built.model_type == "mistral"


def per_layer(config: Any, name: str) -> list[Any]:
    """Return an option's value in each layer, with None where a layer lacks it.

    transformers 5 refuses to give one value for a model whose layers differ.
    """
    if getattr(config, "is_heterogeneous", False):
        return [getattr(layer, name, None) for layer in config.per_layer_config]
    count = getattr(config, "num_hidden_layers", None)
    return [getattr(config, name, None)] * (count if isinstance(count, int) else 1)


def rope_of(config: Any) -> dict[str, Any]:
    """Return the full-attention layers' RoPE options in a flat dict, which always has `rope_type` and `rope_theta`."""
    config = config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    rope = dict(rope.get("full_attention") or rope)
    old_name = rope.pop("type", "default")
    rope.setdefault("rope_type", old_name)
    rope.setdefault("rope_theta", getattr(config, "rope_theta", 10_000.0))
    if (factor := getattr(config, "partial_rotary_factor", None)) is not None:
        rope.setdefault("partial_rotary_factor", factor)
    return rope


def config_for_this_version(saved: Mapping[str, Any], file: str, notes: list[str]) -> dict[str, Any]:
    """Convert the values of a config.json that either version saved to the form that the installed version reads."""
    values = {
        name: config_for_this_version(value, file, notes) if name.endswith("_config") and _is_model(value) else value
        for name, value in saved.items()
    }
    if dtype := values.pop("dtype", None) or values.get("torch_dtype"):
        values.pop("torch_dtype", None)
        values[DTYPE_ARGUMENT] = dtype.removeprefix("torch.") if isinstance(dtype, str) else dtype
    if values.get("use_sliding_window") is False:
        values["sliding_window"] = None  # 4.51 masks by this size even when the window is off
    if not IS_5:
        if values.get("model_type") in ("qwen2_vl", "qwen2_5_vl") and (text := values.pop("text_config", None)):
            values = values | text | {"model_type": values["model_type"]}  # 4.51 keeps the text options at the top
        for new, old in _NAMES_IN_4.get(str(values.get("model_type")), {}).items():
            if values.get(new) is not None:
                values.setdefault(old, values[new])
        if values.get("per_layer_config"):
            raise _needs_5(file, "options for single layers")
        if rope := values.pop("rope_parameters", None):
            values |= _rope_for_4(rope, values, file)
            notes.append(f"Read the RoPE options that transformers 5 saved, which {VERSION} would ignore.")
        values |= _layers_for_4(values, file)
    return values


def _is_model(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _rope_for_4(rope: Mapping[str, Any], values: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Convert version 5's `rope_parameters` to the options that 4.51 reads."""
    if "full_attention" in rope:
        local = rope.get("sliding_attention") or {}
        if not values["model_type"].startswith("gemma3") or local.get("rope_type", "default") != "default":
            raise _needs_5(file, "rope_parameters for each kind of layer")
        return _rope_for_4(rope["full_attention"], values, file) | {
            "rope_local_base_freq": local.get("rope_theta", 1e4)
        }
    scaling = dict(rope)
    moved: dict[str, Any] = {n: scaling.pop(n) for n in ("rope_theta", "partial_rotary_factor") if n in scaling}
    if values["model_type"] in ("gpt_neox", "gpt_neox_japanese"):
        old_names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        moved |= {old_names[name]: value for name, value in moved.items()}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if values["model_type"] == "phi3" and kind != "default":
        # Phi-3's config class accepts these three keys and no other.
        return moved | {"rope_scaling": {"type": kind} | {key: scaling[key] for key in ("short_factor", "long_factor")}}
    unscaled = kind == "default" and "mrope_section" not in scaling
    return moved | {"rope_scaling": None if unscaled else scaling | {"rope_type": kind}}


def _layers_for_4(values: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Convert version 5's `layer_types` to options that make the same layers slide in 4.51, or raise LoadError.

    Version 4.51 has no such list. Each family has its own rule for which layers have a sliding window.
    """
    slides = [kind == "sliding_attention" for kind in values.get("layer_types") or ()]
    family, count = values.get("model_type", ""), len(slides)
    if not slides:
        return {}
    if family in ("gemma3_text", "cohere2"):
        period = slides.index(False) + 1 if False in slides else count + 1
        rule, changes = [(n + 1) % period != 0 for n in range(count)], {"sliding_window_pattern": period}
    elif family == "gemma2":
        rule, changes = [n % 2 == 0 for n in range(count)], {}
    elif not any(slides):
        return {"sliding_window": None, "use_sliding_window": False} if "use_sliding_window" in values else {}
    elif family in ("qwen2", "qwen3"):
        first = slides.index(True)
        rule, changes = [n >= first for n in range(count)], {"max_window_layers": first}
    else:
        rule, changes = [True] * count, {}
    if rule != slides:
        raise _needs_5(file, "a list of layer_types")
    return changes


def _needs_5(file: str, what: str) -> LoadError:
    return OutdatedError(f"{file} has {what}, which transformers {VERSION} cannot follow. Install transformers 5.")


def tokenizer_config_for_this_version(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert tokenizer_config.json's values to the form of version 4, which both versions read.

    Version 5 lists unnamed special tokens under the key that version 4 keeps for named tokens.
    """
    values = {name: value for name, value in saved.items() if name not in ("backend", "is_local", "local_files_only")}
    named = values.pop("model_specific_special_tokens", None) or {}
    extra = values.pop("extra_special_tokens", None)
    if isinstance(extra, list):
        values["additional_special_tokens"] = [*(values.get("additional_special_tokens") or ()), *extra]
    elif extra:
        named = named | extra
    if named:
        values["extra_special_tokens"] = named
    return values


def special_tokens_for_this_version(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert special_tokens_map.json's values to the form that the installed version reads.

    Version 5 accepts an object among the unnamed special tokens only if the object states its type.
    """
    values = dict(saved)
    if IS_5 and isinstance(unnamed := values.get("additional_special_tokens"), list):
        typed = {"__type": "AddedToken", "special": True}
        values["additional_special_tokens"] = [each | typed if isinstance(each, dict) else each for each in unnamed]
    return values


def image_options_for_this_version(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an image processor's options to a form that both versions read.

    For Qwen's processor, version 5 saves the limits on pixels in `size`, which 4.51 ignores.
    """
    values = {name: value for name, value in saved.items() if name != "auto_map"}
    if str(values.get("image_processor_type")).startswith("Qwen2"):
        values["image_processor_type"] = "Qwen2VLImageProcessor"  # Qwen2.5-VL's first files name one that was removed
        size = values.pop("size", None) or {}
        for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            values[name] = values.get(name) or size.get(edge) or size.get(name)
    return values
