"""The rule that gives a named adapter its settings, from its own files and the server's sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import SettingsError
from handrail.core.fixed import settings_in_conflict
from handrail.core.sampling import SamplingParams
from handrail.core.settings import GenerationSettings, PromptSettings, Settings
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import SettingsSources
from handrail.core.validation import brief

# An adapter may lower these limits, and never raise them.
_LIMITS = ("max_input_tokens", "max_inputs", "max_best_of", "max_stop_sequences", "max_top_tokens", "max_images")
_GUARDS = ("fixed", "reveal_prompt", "clamp", *_LIMITS)
_REPLY_SHAPE = ("reply_format", "reply_keys", "strip_reply", "error_format", "ignore_unknown_parameters")
# An adapter may set these as it likes.
_OWN = frozenset({*GenerationSettings.model_fields, *PromptSettings.model_fields, *_REPLY_SHAPE}) - {*_GUARDS}
# These say how to find or host the adapter when it is served alone, and change none of its answers.
_ONLY_ALONE = (
    "subfolder",
    "base_model",
    "use_adapter",
    "adapters",
    "draft_model",
    "served_name",
    "extend_host",
    "fallback",
)
# An adapter that sets one of these keys does not inherit the setting named beside it, which would overrule its own.
_WOULD_OVERRULE = {"grammar": "candidate_labels", "candidate_labels": "grammar", "chat_template": "prompt_template"}
_TEMPLATES = ("prompt_template", "chat_template", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class AdapterValues:
    """The validated settings that a named adapter's files give, by where they rank."""

    defaults: Mapping[str, Any]  # those that the server's settings outweigh, such as generation_config.json's
    own: Mapping[str, Any]  # its handrail.toml, and the system prompt that its trainer recorded
    has_file: bool  # whether it has a handrail.toml


def adapter_settings(
    server: Settings, sources: SettingsSources, serves_adapter: bool, adapter: AdapterValues
) -> tuple[Settings, list[str]]:
    """Return a named adapter's settings, and a warning for each of its own values that does not apply.

    `server` is the served model's settings, which came from `sources`. A later source wins: the adapter's defaults, the
    server's file, its variables and arguments, and the adapter's own values. There are two exceptions:

    - If the served model is an adapter (`serves_adapter`), the server's file describes that adapter. Another adapter
      that has its own file takes nothing about prompts, generation or replies from it.
    - An adapter can only tighten `fixed`, `reveal_prompt`, `clamp` and the limits.

    Raise SettingsError if the adapter sets what all adapters must share, or changes a value that the server has fixed.
    """
    own = adapter.own
    _check_shared(server, own)
    file = {} if serves_adapter and adapter.has_file else sources.file_values
    for_all = {name: value for name, value in {**file, **sources.operator_values}.items() if name in _OWN}
    displaced = {_WOULD_OVERRULE[name] for name in own if name in _WOULD_OVERRULE}
    inherited = {name: value for name, value in for_all.items() if name not in displaced}
    chosen = {**adapter.defaults, **inherited, **{name: value for name, value in own.items() if name in _OWN}}
    guards, warnings = _tightened(server, own)
    shared = {name: getattr(server, name) for name in server.model_fields_set - _OWN}
    settings = Settings.model_construct(**(shared | guards | chosen))
    _check_fixed_values(server, settings, for_all)
    _check_takes_plain_request(server, settings)
    _check_templates_stay_hidden(server, own, for_all)
    return settings, warnings


def _check_shared(server: Settings, own: Mapping[str, Any]) -> None:
    for name, value in own.items():
        if name not in (*_OWN, *_GUARDS, *_ONLY_ALONE) and value not in (getattr(server, name), "auto"):
            raise SettingsError(
                f"Its {FILE_NAME} sets {name} to {brief(value)}, and the server has {brief(getattr(server, name))}. "
                "All adapters share that setting, so give the server the same value, or remove it from that file."
            )


def _tightened(server: Settings, own: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the stricter of the server's and the adapter's value for each guard, and warn where the server's wins."""
    guards = {name: min(own[name], getattr(server, name) or own[name]) for name in _LIMITS if name in own}
    if "reveal_prompt" in own:
        guards["reveal_prompt"] = own["reveal_prompt"] and server.reveal_prompt
    clamp = {name: _within(ends, server.clamp.get(name, ends)) for name, ends in own.get("clamp", {}).items()}
    looser = [name for name, value in guards.items() if value != own[name]]
    looser += ["clamp"] if clamp != own.get("clamp", {}) else []
    guards |= {"clamp": server.clamp | clamp, "fixed": tuple(dict.fromkeys((*server.fixed, *own.get("fixed", ()))))}
    return guards, [f"Its {FILE_NAME} would loosen {name}, so the server's value holds." for name in looser]


def _within(ends: tuple[float, float], bounds: tuple[float, float]) -> tuple[float, ...]:
    return tuple(min(max(end, bounds[0]), bounds[1]) for end in ends)


def _check_fixed_values(server: Settings, settings: Settings, for_all: Mapping[str, Any]) -> None:
    """Raise SettingsError if the adapter changes a setting that the server both sets for all and lists in `fixed`."""
    for name in server.fixed:
        if name in for_all and _in_effect(settings, name) != _in_effect(server, name):
            raise SettingsError(
                f"Its own files would change {name}, which the server sets for all adapters and lists in fixed. To let "
                f"each adapter have its own, move the server's value into the {FILE_NAME} of those that need it."
            )


def _check_takes_plain_request(server: Settings, settings: Settings) -> None:
    """Raise SettingsError if `fixed` would refuse a bare prompt for the adapter, and not for the served model."""
    if conflicts := settings_in_conflict(settings) - settings_in_conflict(server):
        cause, fixed = min(conflicts)
        raise SettingsError(
            f"Its {cause} would overrule {fixed}, which is listed in fixed, so a plain request would be refused. "
            f"Change {cause}, or take {fixed} out of fixed."
        )


def _in_effect(settings: Settings, name: str) -> Any:
    """Return the value that a plain request gets. One sampling setting can change another, as `top_p` does."""
    if name in settings.sampling_defaults:
        return getattr(SamplingParams().resolve(settings.sampling_defaults, settings.clamp, "handler"), name)
    return getattr(settings, name)


def _check_templates_stay_hidden(server: Settings, own: Mapping[str, Any], for_all: Mapping[str, Any]) -> None:
    """Raise SettingsError if the adapter's `return_full_text` would show callers a template that the server hides."""
    if not own.get("return_full_text") or server.reveal_prompt or server.return_full_text:
        return
    if hidden := next((name for name in _TEMPLATES if for_all.get(name) and name not in own), None):
        raise SettingsError(
            f"Its {FILE_NAME} sets return_full_text, which would show callers the server's {hidden}. Remove it there, "
            "or set reveal_prompt on the server."
        )
