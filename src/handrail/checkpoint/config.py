"""config.json, checked and repaired: as a `PlainConfig` where that will do, and else as a transformers config."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handrail.checkpoint import library, versions
from handrail.checkpoint.other_kinds import refuse_other_architectures
from handrail.checkpoint.plain_config import INERT, PlainConfig
from handrail.checkpoint.rope import with_added_scaling, with_rope_of
from handrail.core.errors import LoadError, OutdatedError, suggest
from handrail.core.validation import brief
from handrail.models import facts_of, is_described
from handrail.repo.folder import Folder

# The most that each size may be. A table of tensors is built from them before any file can contradict them.
_SIZES = {
    "vocab_size": 1 << 26,
    "hidden_size": 1 << 20,
    "num_hidden_layers": 1 << 12,
    "num_attention_heads": 1 << 12,
    "max_position_embeddings": 1 << 31,
}
# Each version has its own place and default for these.
_EXAMPLES = {
    "rope_theta": 1.0, "factor": 1.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, "partial_rotary_factor": 1.0,
    "original_max_position_embeddings": 1, "head_dim": 1, "sliding_window": 1, "tie_word_embeddings": True,
}  # fmt: skip
_PLAIN_EXAMPLES = {**dict.fromkeys(_SIZES, 1), **INERT, "text_config": PlainConfig()}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}


def read_config(folder: Folder, adapter: Folder | None, trusted: bool, notes: list[str]) -> Any:
    """Read, check and repair the config.json in `folder`, which holds the full weights.

    If `adapter` has a config.json too, the RoPE options come from there, as it was trained with them.
    """
    file = f"{folder}/config.json"
    if "config.json" not in folder:
        raise LoadError(f"{folder} has weights but no config.json. Upload the one that was saved with them.")
    saved = {name: value for name, value in folder.json("config.json").items() if not _says_nothing(name, value)}
    code = saved.get("auto_map") if isinstance(saved.get("auto_map"), dict) else {}
    if not (code and trusted and "AutoConfig" in code):
        saved = facts_of(saved.get("model_type")).auto_config(saved, versions.has_family)
    family = saved.get("model_type")
    known = isinstance(family, str) and (_is_described_and_installed(family) or family in library.config_classes())
    if code and trusted:
        folder.fetch(*(name for name in folder.files if name.endswith(".py")))
    elif code and not known:
        raise OutdatedError(
            f"{file} needs the repo's own Python code. Read that code, and if you trust it, set trust_remote_code "
            "where the model runs (HANDRAIL_TRUST_REMOTE_CODE=true)."
        )
    elif code:
        notes.append(f"The repo's own code is not run without trust_remote_code. Using transformers' {family}.")
    if not family:
        raise LoadError(f"{file} has no model_type. Upload the config.json that was saved with the weights.")
    own_config = code.get("AutoConfig") if code and trusted else None
    if not known and not own_config:
        raise OutdatedError(
            f"{file} has model_type {family!r}, which transformers {versions.VERSION} does not know. Install a "
            f"version that does (it was saved by {saved.get('transformers_version', 'an unknown one')})."
        )

    def build(values: Mapping[str, Any], file: str, notes: list[str]) -> Any:
        if _is_described_and_installed(family) and not (code and trusted) and (plain := _plain(values, file, notes)):
            return plain
        kind = library.repo_class(own_config, folder.path) if own_config else library.config_classes()[family]
        return _build(kind, values, file, notes)

    config = build(saved, file, notes)
    refuse_other_architectures(folder, saved, config)
    if adapter and (changed := with_rope_of(saved, adapter.json("config.json"))) != saved:
        before, config = config, build(changed, f"{adapter}/config.json", [])
        if versions.rope_of(before.get_text_config()) != versions.rope_of(config.get_text_config()):
            notes.append(f"The RoPE options are those of {adapter}/config.json, which differ from the base's.")
    config.name_or_path = str(folder.path)
    _check_format(config, saved, file)
    if not isinstance(config, PlainConfig):
        _check_activation(saved, file)
    return config


def for_transformers(config: Any) -> Any:
    """Return a copy of a config from which transformers can build a model."""
    if not isinstance(config, PlainConfig):
        return copy.deepcopy(config)
    return _build(
        library.config_classes()[config.model_type], config.to_dict(), f"{config.name_or_path}/config.json", []
    )


def own_class(config: Any, trusted: bool) -> str | None:
    """Return the reference to the model's class in the repo's own code, or None if no such code is to be run."""
    return (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM") if trusted else None


def _is_described_and_installed(family: str) -> bool:
    return is_described(family) and versions.has_family(family)


def _plain(saved: Mapping[str, Any], file: str, notes: list[str]) -> Any:
    """Build a `PlainConfig`, or return None if a value is unusual or wrong, so that transformers judges it."""
    repairs: list[str] = []
    with suppress(LoadError):
        config = _build(PlainConfig, saved, file, repairs)
        notes += repairs
        return config
    return None


def _build(kind: Any, saved: Mapping[str, Any], file: str, notes: list[str]) -> Any:
    try:
        values = with_added_scaling(_with_types(saved, kind, file), file, notes)
        config = kind.from_dict(versions.config_for_this_version(values, file, notes))
    except LoadError:
        raise
    except ImportError as error:
        raise LoadError(f"{kind.__name__} needs a package that is not installed. {str(error).strip()}") from error
    except Exception as error:
        raise OutdatedError(f"{file} has a bad value: {' '.join(str(error).split())[:300]} Correct it.") from error
    return getattr(config, "thinker_config", config)  # the rest of an "omni" model speaks the text aloud


def _says_nothing(name: str, value: object) -> bool:
    """Return whether a value is left over from training's load arguments. These break a load and change no logit."""
    unset = (name, value) in (("quantization_config", None), ("torch_dtype", "auto"), ("dtype", "auto"))
    return unset or name == "return_dict"


def drop_stale_quantization(config: Any, tensor_names: Iterable[str], notes: list[str]) -> None:
    """Remove a quantization_config that no tensor bears out, as a QLoRA merged into 16 bits can keep its base's."""
    claimed = stored_quantization(config).get("quant_method") == "bitsandbytes"
    if claimed and not any(name.endswith((".absmax", ".SCB")) for name in tensor_names):
        del config.quantization_config
        notes.append("config.json says that the weights are quantised, but none is. They are served as they are.")


def _check_format(config: Any, saved: Mapping[str, Any], file: str) -> None:
    """Refuse a quantised format that transformers does not know, as it would load the packed numbers as weights."""
    if not (saved.get("quantization_config") or saved.get("quantization")):
        return
    method = stored_quantization(config).get("quant_method") or ("MLX" if "quantization" in saved else None)
    if method != "bitsandbytes" and str(method) not in library.quantization_methods():
        raise OutdatedError(
            f"{file} names a quantised format ({method}) that transformers {versions.VERSION} cannot load. Upload "
            "the weights from before they were quantised."
        )


def _check_activation(saved: Mapping[str, Any], file: str) -> None:
    if (name := saved.get("hidden_act", "silu")) == "silu" or not is_described(saved["model_type"]):
        return  # the other families are built once before loading, which shows any such fault
    if str(name) not in (known := library.activations()):
        raise LoadError(f"{file} has a bad value: hidden_act is {name!r}. Correct it.{suggest(str(name), known)}")


def stored_quantization(config: Any) -> Mapping[str, Any]:
    """Return how the checkpoint was quantised before it was saved, or an empty mapping if it was not."""
    found = getattr(config, "quantization_config", None) or {}
    values = dict(found) if isinstance(found, dict) else {"quant_method": found}
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        values["quant_method"] = "bitsandbytes"
    return values


def _with_types(saved: Mapping[str, Any], kind: Any, file: str) -> dict[str, Any]:
    """Convert each value to its option's type. 4.51 would take "false" as true, and 5.x refuses 4096.0 as a size."""
    try:
        examples = (_PLAIN_EXAMPLES if kind is PlainConfig else vars(kind())) | _EXAMPLES
    except Exception:  # a few families have no complete defaults
        examples = _EXAMPLES
    values = {name: _typed(name, value, examples, file) for name, value in saved.items()}
    for name, most in _SIZES.items():
        if name in values and type(examples.get(name)) is int and not 0 < (values[name] or 0) <= most:
            raise _bad(file, name, values[name], f"from 1 to {most:,}")
    # The class's own default may be an ordinary token of this vocabulary.
    values.setdefault("eos_token_id", None)
    if isinstance(pad := values.get("pad_token_id"), int) and pad >= values.get("vocab_size", pad + 1):
        values["pad_token_id"] = None  # it has no part in generation, and torch refuses it
    return values


def _typed(name: str, value: Any, examples: Mapping[str, Any], file: str) -> Any:
    if name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
        return {key: _typed(key, each, _EXAMPLES, file) for key, each in value.items()}
    if name == "text_config" and isinstance(value, dict) and examples.get(name) is not None:
        return _with_types(value, type(examples[name]), file)
    wanted = int if name.endswith("_token_id") else type(examples.get(name))
    if wanted not in _WORDS or type(value) in (wanted, list, dict, type(None)) or value == "auto":
        return value
    if wanted is int and isinstance(value, float) and not value.is_integer() and name not in _SIZES:
        return value  # a ratio whose default happens to be whole
    try:
        return TypeAdapter(wanted).validate_python(value)
    except ValidationError:
        if isinstance(value, str) and not value.strip():
            return None
        raise _bad(file, name, value, _WORDS[wanted]) from None


def _bad(file: str, name: str, value: Any, wanted: str) -> LoadError:
    return LoadError(f"{file} has a bad value: {name} is {brief(value)}, and should be {wanted}. Correct it.")
