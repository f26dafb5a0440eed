"""The bundle's handrail.toml: a commented start, or a preset, with the user's settings kept."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import tomlkit

from handrail.core.errors import suggest
from handrail.core.settings import FILE_NAME, FORMAT_VERSION, OPERATOR_ONLY, Settings
from handrail.core.validation import brief
from handrail.deploy.errors import BundleError

STARTER = f"""\
# Handrail's settings for this model. A variable such as HANDRAIL_MAX_NEW_TOKENS overrides its line here.
# `handrail serve --help` lists them all.
format_version = {FORMAT_VERSION}

# Add streaming, /v1/chat/completions and batching across requests to the host's own server.
extend_host = true

# For requests that leave them out. Unset, the model's generation_config.json decides.
# max_new_tokens = 512
# temperature = 0.7

# The system prompt that the model was trained with, if callers do not send it.
# system_prompt = "You are a helpful assistant."

# The prompt that it was trained with, if that is not its chat template.
# prompt_template = "### Instruction:\\n{{input}}\\n\\n### Response:\\n"

# A longer prompt is refused, or with "truncate" loses its oldest part.
# max_input_tokens = 4096
# overflow = "truncate"

# Lighter weights, made at load: "int8" or "int4". Run `handrail bundle` again to update requirements.txt.
# quantize = "int8"
"""
# They say which model is meant, so they outlast a change of preset.
_LOCATORS = ("subfolder", "base_model", "use_adapter")


def presets() -> dict[str, str]:
    """Each preset's handrail.toml, by name."""
    found = sorted(files(__package__).joinpath("presets").iterdir(), key=lambda file: file.name)
    return {file.name[:-5]: file.read_text("utf-8") for file in found if file.name.endswith(".toml")}


def preset_text(name: str) -> str:
    known = presets()
    if name not in known:
        raise BundleError(f"There is no preset {brief(name)}, only {', '.join(known)}.{suggest(name, known)}")
    return known[name]


def is_start_of(text: str, preset: str) -> bool:
    """A preset's first line names it, and stays through the user's edits."""
    return preset.partition("\n")[0] in text.splitlines()


def replaced(old: str, new: str) -> str:
    values = tomllib.loads(old)
    return with_values(new, {name: values[name] for name in _LOCATORS if name in values})


def with_values(text: str, values: Mapping[str, Any]) -> str:
    """`values` are valid, though maybe still as text. What a repo's file may not set is left out."""
    typed = Settings.model_validate(values).model_dump(mode="json", include=set(values))
    document = tomlkit.parse(text)
    for name, value in typed.items():
        if OPERATOR_ONLY in Settings.model_fields[name].metadata or document.get(name) == value:
            continue
        if isinstance(value, dict):  # a [table] would swallow every line that the user adds below it
            table = tomlkit.inline_table()
            table.update(value)
            document[name] = table
        else:
            document[name] = value
    return tomlkit.dumps(document)


def values_of(text: str) -> dict[str, Any]:
    return {name: value for name, value in tomllib.loads(text).items() if name != "format_version"}


def not_extending(text: str) -> list[str]:
    advice = f"Add extend_host = true to {FILE_NAME} for streaming, /v1 and batching across requests."
    return [] if "extend_host" in tomllib.loads(text) else [advice]
