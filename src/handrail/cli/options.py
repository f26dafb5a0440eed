"""What every command shares: the model argument, a flag for each setting, and the layout of its help."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from typer.core import TyperArgument, TyperCommand

from handrail.core.errors import InputError, SettingsError
from handrail.core.files import decode_text
from handrail.core.output import Label
from handrail.core.prompt import Image
from handrail.core.settings import GROUPS, ServerSettings, Settings
from handrail.core.settings_sources import SettingsSources, value_from_text

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.", show_default=False)]
Handler = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Run the EndpointHandler subclass in this file.", show_default=False)
]
Images = Annotated[
    list[Path] | None,
    typer.Option("--image", metavar="FILE", help="An image to ask about. May be repeated.", show_default=False),
]
AdapterId = Annotated[str | None, typer.Option(metavar="NAME", help="Which of --adapters answers.", show_default=False)]
Command = Callable[..., None]


_PROMPT = ("system_prompt", "prompt_template", "chat_template")
_WEIGHTS = ("subfolder", "base_model", "trust_remote_code", "quantize")
_ANSWERING = (*_PROMPT, *_WEIGHTS, "max_new_tokens", "temperature", "stop", "adapters")
# The settings that each command's help shows. The flags of its other settings work just the same.
SHOWN_SETTINGS = {
    "generate": (*_ANSWERING, "device"),
    "chat": (*_ANSWERING, "device"),
    "check": (*_PROMPT, *_WEIGHTS, "max_new_tokens", "use_adapter", "adapters", "device", "dtype"),
    "eval": (*_ANSWERING, "candidate_labels"),
    "batch": (*_ANSWERING, "overflow"),
    "tune": (*_ANSWERING, "device"),
    "dataset": ("system_prompt", "prompt_template", "chat_template", "prompt_format", "adapters"),
    "bundle": (*_ANSWERING, "fixed"),
    "export": (*(name for name in _ANSWERING if name != "quantize"), "dtype"),
    "serve": (
        *("host", "port", "api_key", "served_name", "system_prompt", "prompt_template", "fixed"),
        *("max_new_tokens", "temperature", "adapters", "quantize", "max_batch_size"),
    ),
    "bench": (
        *_WEIGHTS,
        *("device", "dtype", "runner", "threads", "compile", "max_batch_size", "cache_tokens", "draft_model"),
    ),
}


class HelpByGroup(TyperCommand):
    """A command whose help shows its own arguments and options, and then its `SHOWN_SETTINGS` by group."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if isinstance(each, TyperArgument)]
        return [*(str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: defaultdict[str, list[Any]] = defaultdict(list)
        not_shown = 0
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((parameter.metavar, parameter.help))
            elif title in GROUPS and parameter.name not in SHOWN_SETTINGS[str(self.name)]:
                not_shown += 1
            else:
                sections[title].append(parameter.get_help_record(ctx))
        own = [str(ServerSettings.__doc__)] if self.name == "serve" else []
        for title in dict.fromkeys(["Arguments", "Options", *own, *GROUPS]):
            if sections[title]:
                with formatter.section(title):
                    formatter.write_dl(sections[title])
        if not not_shown:
            return
        with formatter.section("More settings"):
            formatter.write_text(
                f"This command has flags for {not_shown} more settings, which docs/settings.md in Handrail's repo "
                "lists. A flag is the setting's name with dashes, so cache_tokens is --cache-tokens."
            )


def note(text: str, end: str = "\n") -> None:
    """Print a remark to standard error, so that a pipe from standard output gets only the answers."""
    typer.secho(text + end, err=True, nl=False, dim=True)


def label_scores(labels: Sequence[Label]) -> str:
    return ", ".join(f"{each['label']} {each['score']:.3g}" for each in labels)


def read_images(files: Sequence[Path] | None) -> tuple[Image, ...]:
    """Read image files. Each Image is named by its path, so that an error says which file it is about."""
    images = []
    for file in files or ():
        try:
            images.append(Image(file.expanduser().read_bytes(), str(file)))
        except OSError as error:
            raise InputError(str(file), f"cannot be read: {error.strerror}. Give the path of an image.") from None
    return tuple(images)


def with_settings(*without: type[BaseModel]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each setting outside the groups in `without`.

    The command gets the flags that the user gave in its `settings` dict.
    """

    def decorate(command: Command) -> Command:
        own = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "settings"
        ]
        flags = [
            _flag(name, title) for title, group in GROUPS.items() if group not in without for name in group.model_fields
        ]

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            settings = {name: _value(name, value) for name, value in given.items() if value is not None}
            SettingsSources(settings, warn=False)  # refuses a bad flag before the command's slow imports
            command(**arguments, settings=settings)

        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return run

    return decorate


def _flag(name: str, panel: str) -> inspect.Parameter:
    """Return the keyword parameter from which typer makes a setting's flag.

    Values stay text, so that a flag is validated in the same way as an environment variable.
    """
    field = Settings.model_fields[name]
    switch = field.annotation in (bool, bool | None)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    sentences = [str(field.description).replace("`", "")]
    if choices:
        sentences.append(f"One of: {', '.join(choices)}.")
    if field.default not in (None, (), {}):
        sentences.append(f"Default: {str(field.default).lower() if switch else field.default}.")
    option = typer.Option(
        help=" ".join(sentences), metavar=None if switch else "VALUE", rich_help_panel=panel, show_default=False
    )
    kind: Any = Annotated[bool | None, option] if switch else Annotated[list[str] | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)


def _value(name: str, given: bool | list[str]) -> Any:
    """Return a setting's value from all the uses of its flag.

    Repeats add up for a list, such as `stop`, and for the NAME=PATH pairs of `adapters`. Otherwise the last use wins.
    """
    if isinstance(given, bool):
        return given
    # Skips the warning below, because Jinja itself reads a backslash and an n as a line break.
    if name == "chat_template":
        return given[-1] if "{" in given[-1] else _read_template(Path(given[-1]))
    pairs = name == "adapters" and not given[-1].lstrip().startswith("{")
    repeats = len(given) > 1 and (pairs or "tuple" in str(Settings.model_fields[name].annotation))
    value = given if repeats else value_from_text(name, given[-1])
    if any(isinstance(text, str) and "\\n" in text for text in (value if isinstance(value, list) else [value])):
        flag = name.replace("_", "-")
        note(f"Warning: --{flag} holds a backslash and an n, not a line break. For a break, write $'...\\n' in bash.")
    return value


def _read_template(file: Path) -> str:
    try:
        return decode_text(file.expanduser().read_bytes())
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SettingsError(f"--chat-template {file} cannot be read: {why}.") from None
