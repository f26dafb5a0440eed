"""Parses config.json's values, with transformers' config class or with `PlainConfig`, which stands in for it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from handrail.checkpoint import versions
from handrail.checkpoint.plain_config import INERT, PlainConfig
from handrail.checkpoint.rope import with_added_scaling
from handrail.core.errors import LoadError, OutdatedError
from handrail.core.validation import brief

# The most that each size may be. The list of expected tensors is built from these sizes before any weights are seen.
_SIZES = {
    "vocab_size": 1 << 26,
    "hidden_size": 1 << 20,
    "num_hidden_layers": 1 << 12,
    "num_attention_heads": 1 << 12,
    "max_position_embeddings": 1 << 31,
}
# Values that show each option's type. A config class cannot, as each version of transformers keeps these elsewhere.
_EXAMPLES = {
    "rope_theta": 1.0, "factor": 1.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, "partial_rotary_factor": 1.0,
    "original_max_position_embeddings": 1, "head_dim": 1, "sliding_window": 1, "tie_word_embeddings": True,
}  # fmt: skip
_PLAIN_EXAMPLES = {**dict.fromkeys(_SIZES, 1), **INERT, "text_config": PlainConfig()}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}


def parse_plain(saved: Mapping[str, Any], file: str, notes: list[str]) -> PlainConfig | None:
    """Build a `PlainConfig`, or return None if a value is unusual or wrong, so that transformers judges it."""
    repairs: list[str] = []
    with suppress(LoadError):
        config: PlainConfig = parse_with(PlainConfig, saved, file, repairs)
        notes += repairs
        return config
    return None


def parse_with(kind: Any, saved: Mapping[str, Any], file: str, notes: list[str]) -> Any:
    """Correct the values' types, adapt them to the installed transformers, and build the config class `kind`."""
    try:
        values = with_added_scaling(_with_types(saved, kind, file), file, notes)
        config = kind.from_dict(versions.config_for_this_version(values, file, notes))
    except LoadError:
        raise
    except ImportError as error:
        raise LoadError(f"{kind.__name__} needs a package that is not installed. {str(error).strip()}") from error
    except Exception as error:
        raise OutdatedError(f"{file} has a bad value: {' '.join(str(error).split())[:300]} Correct it.") from error
    return getattr(config, "thinker_config", config)  # in an "omni" model, only the thinker writes text


def _with_types(saved: Mapping[str, Any], kind: Any, file: str) -> dict[str, Any]:
    """Return the values, each converted to the type that it has in the config class `kind`, and check the sizes.

    transformers 4.51 would take "false" as true, and 5.x refuses 4096.0 as a size.
    """
    try:
        examples = (_PLAIN_EXAMPLES if kind is PlainConfig else vars(kind())) | _EXAMPLES
    except Exception:  # a few families have no complete defaults
        examples = _EXAMPLES
    values = {name: _typed(name, value, examples, file) for name, value in saved.items()}
    for name, most in _SIZES.items():
        if name in values and type(examples.get(name)) is int and not 0 < (values[name] or 0) <= most:
            raise _bad(file, name, values[name], f"from 1 to {most:,}")
    # The config class's default end token may be an ordinary token in this model's vocabulary.
    values.setdefault("eos_token_id", None)
    if isinstance(pad := values.get("pad_token_id"), int) and pad >= values.get("vocab_size", pad + 1):
        values["pad_token_id"] = None  # generation never uses it, and torch refuses an id beyond the vocabulary
    return values


def _typed(name: str, value: Any, examples: Mapping[str, Any], file: str) -> Any:
    """Convert one option's value to the type of its entry in `examples`. Raise LoadError if that is impossible."""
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
