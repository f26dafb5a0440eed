"""The stored format of handrail.toml: reading it, and migrating a file that an earlier release wrote."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handrail.core.errors import SettingsError
from handrail.core.files import decode_text
from handrail.core.settings import ENV_PREFIX, OPERATOR_ONLY, Settings
from handrail.core.validation import brief

FILE_NAME = "handrail.toml"
FORMAT_VERSION = 1


def read_settings_file(file: Path | str, name: str) -> dict[str, Any]:
    """Return the settings in a handrail.toml, migrated to the current format.

    `file` is a path or the file's text, and errors call it `name`. A setting that only the operator may set raises
    SettingsError.
    """
    try:
        values = tomllib.loads(text := decode_text(file.read_bytes()) if isinstance(file, Path) else file)
    except UnicodeDecodeError:
        raise SettingsError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        hint = ". Put text in quotes, and write true and false in lower case." if "Invalid value" in str(error) else ""
        raise SettingsError(f"{name} cannot be read as TOML: {error}{hint}") from None
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise SettingsError(
            f"{name} has format_version {brief(version)}, and this Handrail reads {FORMAT_VERSION}. Upgrade Handrail."
        )
    values = _migrated(text, values)
    for setting, field in Settings.model_fields.items():
        if setting in values and OPERATOR_ONLY in field.metadata:
            raise SettingsError(
                f"{name} sets {setting}, which a repo's own file may not. "
                f"Remove it there and set {ENV_PREFIX}{setting.upper()} where the model runs."
            )
    return values


def _migrated(text: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with the settings that keep a file written from an older preset behaving as it did.

    Today's presets state these settings. They were the defaults when earlier releases wrote the file.
    """
    added: dict[str, Any] = {}
    if text.startswith("# Preset: ") and "prompt_template" in values:
        added["wrap_chats"] = False
    if text.startswith("# Preset: json_extractor"):
        added["fallback"] = True
    return {**added, **values}
