"""The bundle's handrail.toml, which starts as a commented template or a preset and keeps the user's settings."""

import ast
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

import tomlkit

from handrail.core.errors import BundleError, suggest
from handrail.core.settings import OPERATOR_ONLY, Settings
from handrail.core.settings_format import FILE_NAME, FORMAT_VERSION
from handrail.core.validation import brief

STARTER = f"""\
# Handrail's settings for this model. A variable such as HANDRAIL_MAX_NEW_TOKENS overrides its line here.
# docs/settings.md in Handrail's repo lists them all.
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
# Release 0.1.0 wrote this file. A preset may replace it without --force, since it holds nothing of the user's.
_RELEASED_STARTER = STARTER.replace("docs/settings.md in Handrail's repo", "`handrail serve --help`")


def presets() -> dict[str, str]:
    """Return the text of each preset's handrail.toml, by the preset's name."""
    found = sorted(files(__package__).joinpath("presets").iterdir(), key=lambda file: file.name)
    return {file.name[:-5]: file.read_text("utf-8") for file in found if file.name.endswith(".toml")}


def _preset_text(name: str) -> str:
    known = presets()
    if name not in known:
        raise BundleError(f"There is no preset {brief(name)}, only {', '.join(known)}.{suggest(name, known)}")
    return known[name]


def _is_start_of(text: str, preset: str) -> bool:
    """Return whether `text` began as `preset`, judging by the preset's first line, which survives a user's edits."""
    return preset.partition("\n")[0] in text.splitlines()


def _with_locators(old: str, new: str) -> str:
    """Return `new` with the settings from `old` that say which model to load, so that a change of preset keeps them."""
    from handrail.checkpoint.run_settings import LOCATORS  # imported late, so that `--help` does not wait for it

    values = tomllib.loads(old)
    return with_values(new, {name: values[name] for name in LOCATORS if name in values})


def with_values(text: str, values: Mapping[str, Any]) -> str:
    """Return the TOML `text` with `values` set in it, except those that only the operator may set.

    The values must be valid, though they may still be strings from the command line.
    """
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


def without(text: str, names: Iterable[str]) -> str:
    """Return the file's text with these settings removed."""
    document = tomlkit.parse(text)
    for name in names:
        document.pop(name, None)
    return tomlkit.dumps(document)


def values_of(text: str) -> dict[str, Any]:
    return {name: value for name, value in tomllib.loads(text).items() if name != "format_version"}


def extend_host_warnings(text: str) -> list[str]:
    advice = f"Add extend_host = true to {FILE_NAME} for streaming, /v1 and batching across requests."
    return [] if "extend_host" in tomllib.loads(text) else [advice]


def choose_settings(old: str | None, preset: str | None, force: bool) -> tuple[str, set[str]]:
    """Return the text for handrail.toml, and a set that holds the file's name if the user's edits would be lost.

    Only a preset replaces the `old` text. If `old` began as that same preset, it is kept unless `force` is set.
    """
    if preset is None:
        return STARTER if old is None else old, set()
    new = _preset_text(preset)
    if old is None:
        return new, set()
    if _is_start_of(old, new) and not force:
        return old, set()
    untouched = old in (STARTER, _RELEASED_STARTER, *presets().values())
    return _with_locators(old, new), set() if untouched else {FILE_NAME}


def keep_system_prompt(text: str, preset: str, handlers: list[bytes | None]) -> tuple[str, list[str]]:
    """Replace a preset's placeholder system prompt with the one in the user's handler. Return the text and warnings.

    `handlers` are the contents of the files to look in, or None for those that do not exist.
    """
    ours = tomllib.loads(_preset_text(preset)).get("system_prompt")
    if ours is None or tomllib.loads(text).get("system_prompt") != ours:
        return text, []
    if found := next(filter(None, map(system_prompt_of, filter(None, handlers))), None):
        return with_values(text, {"system_prompt": found}), []
    return text, [
        f"No system prompt could be read from a handler.py of yours, so {FILE_NAME} has the preset's. "
        "If the model was trained with another, give it with --system-prompt."
    ]


def system_prompt_of(source: bytes) -> str | None:
    """Return the content of the `{"role": "system", ...}` messages in a handler's source, which is never run.

    Return None unless that content is always the same string literal.
    """
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    contents = [content for node in nodes if (content := _system_content(node))]
    texts = {_text(value) for content in contents for value in _assigned(content, nodes) or [content]}
    return texts.pop() if len(texts) == 1 else None


def _system_content(node: ast.AST) -> ast.AST | None:
    if not isinstance(node, ast.Dict):
        return None
    items = {_text(key): value for key, value in zip(node.keys, node.values, strict=True)}
    return items.get("content") if _text(items.get("role")) == "system" else None


def _assigned(variable: ast.AST, nodes: list[ast.AST]) -> list[ast.AST | None]:
    """Return every value assigned to `variable`'s name in `nodes`, with None for an indirect one such as `+=`."""
    if (name := _name(variable)) is None:
        return []
    values: dict[ast.AST, ast.AST | None] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            values |= dict.fromkeys(node.targets if isinstance(node, ast.Assign) else [node.target], node.value)
    stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return [values.get(node) for node in stores if _name(node) == name]


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
