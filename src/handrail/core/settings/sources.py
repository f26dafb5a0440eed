"""Where settings come from. Later wins: built-in, generation_config.json, handrail.toml, variables, arguments."""

import codecs
import functools
import json
import logging
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from handrail.core.errors import SettingsError, suggest
from handrail.core.sampling import Convention, wants_sampling
from handrail.core.settings.generation import GenerationSettings
from handrail.core.settings.group import OPERATOR_ONLY
from handrail.core.settings.model import Settings
from handrail.core.validation import brief, first_problem

FILE_NAME = "handrail.toml"
FORMAT_VERSION = 1
ENV_PREFIX = "HANDRAIL_"

# Options of generation_config.json that would change the text in transformers, with the value that does not.
_NOT_APPLIED: Mapping[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}

logger = logging.getLogger(__name__)


def resolve_settings(
    arguments: Mapping[str, Any], file: Path | None = None, generation_config: Mapping[str, Any] | None = None
) -> Settings:
    """Merge every source. `file` is the repo's handrail.toml, if it has one."""
    sources = {
        "generation_config.json": _from_generation_config(generation_config or {}),
        str(file): _from_file(file) if file else {},
        f"the {ENV_PREFIX} variables": _from_environment(os.environ),
        "the arguments": arguments,
    }
    merged: dict[str, Any] = {}
    for source, values in sources.items():
        given = {
            name: value for name, value in values.items() if value is not None or name not in Settings.model_fields
        }
        if inherits := given.get("do_sample") == "model":  # this source's temperature is not to turn sampling on
            del given["do_sample"]
        checked = _validate(given, source)
        merged |= given
        # Decided for each source, so that a later temperature overrides an earlier `do_sample = false`.
        convention: Convention = "generation_config" if source == "generation_config.json" else "handler"
        if not inherits and (sampling := wants_sampling(checked.sampling_defaults, convention)) is not None:
            merged["do_sample"] = sampling
    return _validate(merged, "the settings")


def value_from_text(name: str, text: str) -> Any:
    """A variable's or a flag's value. Settings that hold several values take JSON."""
    annotation = Settings.model_fields[name].annotation
    if _holds_several(annotation) and text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            pass  # one string that happens to start so, such as "[INST]"
    return text


@functools.cache
def _warn_once(message: str) -> None:
    """One load resolves its settings several times, as it learns where the files are."""
    logger.warning("%s", message)


def _holds_several(annotation: Any) -> bool:
    return get_origin(annotation) in (tuple, dict) or any(map(_holds_several, get_args(annotation)))


def _validate(values: Mapping[str, Any], source: str) -> Settings:
    for name in values:
        if name not in Settings.model_fields:
            raise SettingsError(f"Unknown setting {brief(name)} in {source}.{suggest(name, Settings.model_fields)}")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise SettingsError(f"Setting {name} in {source}: {problem}") from None


def _from_generation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    for name, neutral in _NOT_APPLIED.items():
        if config.get(name) not in (None, neutral):
            _warn_once(f"generation_config.json sets {name}, which Handrail does not apply.")
    values = {name: config[name] for name in GenerationSettings.model_fields if name in config}
    if config.get("stop_strings"):
        values["stop"] = config["stop_strings"]
    return values


def _from_file(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        values = tomllib.loads(
            data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{file} cannot be read as TOML: {error}") from None
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise SettingsError(
            f"{file} has format_version {brief(version)}, and this Handrail reads {FORMAT_VERSION}. Upgrade Handrail."
        )
    for name in values.keys() & Settings.model_fields.keys():
        if OPERATOR_ONLY in Settings.model_fields[name].metadata:
            raise SettingsError(
                f"{file} sets {name}, which a repo's own file may not. "
                f"Remove it there and set {ENV_PREFIX}{name.upper()} where the model runs."
            )
    return values


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for variable, text in environment.items():
        if not variable.startswith(ENV_PREFIX) or not text:
            continue
        name = variable.removeprefix(ENV_PREFIX).lower()
        # Kubernetes describes a Service named "handrail" in variables with our prefix, so none of this is an error.
        if text.startswith("tcp://") or name.startswith(("service_", "port_")):
            continue
        if name in Settings.model_fields:
            values[name] = value_from_text(name, text)
        else:
            _warn_once(f"{variable} is no setting, and is ignored.{suggest(name, Settings.model_fields)}")
    return values
