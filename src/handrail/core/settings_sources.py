"""Where the settings' values come from.

A later source wins: built in, generation_config.json, handrail.toml, HANDRAIL_ variables, arguments.
"""

import json
import logging
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any, Self, cast, get_args, get_origin

from pydantic import (
    ValidationError,
)
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource

from handrail.core.errors import SettingsError, suggest
from handrail.core.sampling import Convention, wants_sampling
from handrail.core.settings import ENV_PREFIX, SAMPLING_SETTINGS, Settings
from handrail.core.settings_format import FILE_NAME, read_settings_file
from handrail.core.validation import brief, first_problem

logger = logging.getLogger(__name__)


class SettingsSources:
    """The sources of settings for one load of a model.

    Each source is read and validated once, so that an error names its source and no warning is repeated. They are added
    in turn, because the arguments locate the repo's handrail.toml, which locates generation_config.json.
    """

    def __init__(self, arguments: Mapping[str, Any], warn: bool = True) -> None:
        """Read the arguments and the environment variables.

        Pass `warn=False` to skip the warning about unknown variables, if a later load will give it.
        """
        self._file: dict[str, Any] = {}
        self._variables = _validated(_read_variables(warn), f"the {ENV_PREFIX} variables")
        self._arguments = _validated(arguments, "the arguments")

    @classmethod
    def empty(cls) -> Self:
        """Return sources without arguments or environment variables, such as for a draft model."""
        sources = cls({}, warn=False)
        sources._variables = {}
        return sources

    def with_file(self, file: Path | str | None) -> Self:
        """Return a copy that includes a handrail.toml, given as a path or as its text. None means no file."""
        sources = copy(self)
        name = str(file) if isinstance(file, Path) else FILE_NAME
        sources._file = {} if file is None else _validated(read_settings_file(file, name), name)
        return sources

    @property
    def file_values(self) -> Mapping[str, Any]:
        """The validated settings of the handrail.toml."""
        return self._file

    @property
    def operator_values(self) -> Mapping[str, Any]:
        """The validated settings of the environment variables and the arguments, unless they only repeat the file."""
        given = self._variables | self._arguments
        return {name: value for name, value in given.items() if name not in self._file or self._file[name] != value}

    def is_from_file(self, name: str) -> bool:
        return name in self._file and name not in self._variables | self._arguments

    def resolve(self, generation_config: Mapping[str, Any] | None = None) -> Settings:
        warn_of_unapplied(generation_config or {})
        model = generation_values(generation_config or {})
        settings = Settings.model_construct(**(model | self._file | self._variables | self._arguments))
        if settings.admin_key in (settings.api_key or ()):
            raise SettingsError("admin_key is the same as api_key, so any caller could load adapters. Change one.")
        return settings


def resolve_settings(
    arguments: Mapping[str, Any], file: Path | str | None = None, generation_config: Mapping[str, Any] | None = None
) -> Settings:
    return SettingsSources(arguments).with_file(file).resolve(generation_config)


def value_from_text(name: str, text: str) -> Any:
    """Return the value that the text of a flag or an environment variable gives the setting `name`.

    The text is parsed as JSON if the setting takes a list or a table, and is otherwise returned as it is.
    """
    if _holds_several(Settings.model_fields[name].annotation) and text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            pass  # a plain string that starts with a bracket, such as "[INST]"
    return text


def _holds_several(annotation: Any) -> bool:
    return get_origin(annotation) in (tuple, dict) or any(map(_holds_several, get_args(annotation)))


def _validated(values: Mapping[str, Any], source: str, convention: Convention = "handler") -> dict[str, Any]:
    """Return one source's values converted to the settings' types, or raise SettingsError that names `source`.

    A value of None counts as not set. `do_sample` is added if the values imply sampling or greedy decoding.
    """
    for name, value in values.items():
        if name not in Settings.model_fields:
            hint = suggest("max_new_tokens" if name == "max_tokens" else name, Settings.model_fields)
            if isinstance(value, dict) and value.keys() & Settings.model_fields.keys():
                hint = " Settings go at the top level, so remove that heading."
            raise SettingsError(f"Unknown setting {brief(name)} in {source}.{hint}")
    given = {name: value for name, value in values.items() if value is not None}
    # Leave `do_sample` to earlier sources, whatever the temperature here is.
    if inherits := given.get("do_sample") == "model":
        del given["do_sample"]
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        name, problem = first_problem(error)
        if name.startswith(("api_key", "admin_key")):  # pydantic's wording quotes the value
            name, problem = name.partition(".")[0], "should be text, and no key may be empty."
        raise SettingsError(f"Setting {name} in {source}: {problem}") from None
    given = {name: getattr(settings, name) for name in given}
    # Decided for each source, so that a later temperature overrides an earlier `do_sample = false`.
    if not inherits and (sampling := wants_sampling(settings.sampling_defaults, convention)) is not None:
        given["do_sample"] = sampling
    return given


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


def warn_of_unapplied(config: Mapping[str, Any]) -> None:
    """Log a warning for each option of a generation_config.json that would change the text in transformers."""
    for name, neutral in _NOT_APPLIED.items():
        if config.get(name) not in (None, neutral):
            logger.warning("generation_config.json sets %s, which Handrail does not apply.", name)


def generation_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated settings that a generation_config.json gives."""
    values = {name: config[name] for name in SAMPLING_SETTINGS if name in config}
    if config.get("stop_strings"):
        values["stop"] = config["stop_strings"]
    return _validated(values, "generation_config.json", "generation_config")


class _Variables(EnvSettingsSource):
    """Reads the HANDRAIL_ environment variables.

    It skips those that Kubernetes sets for a Service named "handrail", which have the same prefix.
    """

    def prepare_field_value(self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool) -> Any:
        return None if value is None or value.startswith("tcp://") else value_from_text(field_name, value)

    def unknown(self) -> list[str]:
        prefix = self.env_prefix.lower()
        names = []
        for variable, text in self.env_vars.items():
            name = variable.removeprefix(prefix)
            from_kubernetes = name.startswith(("service_", "port_")) or str(text).startswith("tcp://")
            if variable.startswith(prefix) and name not in Settings.model_fields and not from_kubernetes:
                names.append(name)
        return names


def _read_variables(warn: bool) -> dict[str, Any]:
    # Settings is not a BaseSettings, because that would read the environment whenever an instance is built.
    variables = _Variables(cast(type[BaseSettings], Settings), env_prefix=ENV_PREFIX, env_ignore_empty=True)
    if warn:
        for name in variables.unknown():
            hint = suggest(name, Settings.model_fields)
            logger.warning("%s%s is no setting, and is ignored.%s", ENV_PREFIX, name.upper(), hint)
    return variables()
