"""Advice for a caller who sent a field that the route does not know."""

from collections.abc import Collection, Mapping
from typing import Any

from handrail.core.errors import InputError, suggest
from handrail.core.settings import HandlerSettings, PromptSettings

MAX_OWN_KEYS = 256  # each is compared with every parameter's name
_SHORTEST_STEM = 4  # as in `temp` for `temperature`

# The fields that only some routes take, each listed under the first route that takes it.
_FIELDS = {
    "/v1/chat/completions": (
        "messages tools tool_choice parallel_tool_calls response_format reasoning_effort max_tokens "
        "max_completion_tokens min_tokens n logprobs top_logprobs stream_options prompt_cache_options "
        "chat_template_kwargs continue_final_message add_generation_prompt prediction verbosity"
    ),
    "/v1/completions": "prompt echo best_of",
    "/v1/responses": "input instructions max_output_tokens text reasoning include truncation max_tool_calls",
    "/v1/messages": "system stop_sequences thinking output_config output_format",
    "/generate": "inputs parameters grammar details decoder_input_details top_n_tokens return_full_text stop_strings",
    "the handler's route, /": "candidate_labels system_prompt num_return_sequences",
}
# Fields that OpenAI defines for a route, and that Handrail refuses even on that route.
_REFUSED = {
    "/v1/chat/completions": "functions function_call modalities audio web_search_options",
    "/v1/completions": "suffix",
    "/v1/responses": "previous_response_id conversation background",
}
_ROUTE_OF = {name: path for table in (_FIELDS, _REFUSED) for path, names in table.items() for name in names.split()}
# vLLM's parameters. Their callers expect an effect, so they do not pass for keys of a hook's own.
_OF_VLLM = (
    "guided_choice guided_json guided_regex guided_grammar structured_outputs stop_token_ids allowed_token_ids "
    "bad_words use_beam_search add_special_tokens truncate_prompt_tokens include_stop_str_in_output prompt_logprobs"
)
# Settings whose names are one plain word are left out, as a caller's own key may well have such a name.
_SETTINGS = frozenset(name for name in (*PromptSettings.model_fields, *HandlerSettings.model_fields) if "_" in name)
_SYNONYMS = (
    ("input", "inputs", "prompt", "messages"),
    ("instructions", "system", "system_prompt"),
    ("max_output_tokens", "max_tokens", "max_completion_tokens"),
    ("stop_sequences", "stop", "stop_strings"),
    ("response_format", "text", "output_config", "output_format", "grammar"),
    ("reasoning_effort", "reasoning", "thinking"),
    ("n", "num_return_sequences"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
)


def route_hint(name: object, known: Collection[str]) -> str:
    """Return a sentence that names the route to which a field belongs, or "" if it belongs to none.

    If `known`, the fields of the current route, has a synonym of the field, the sentence names that too.
    """
    if name not in _ROUTE_OF:
        return ""
    own = next((own for names in _SYNONYMS if name in names for own in names if own in known), None)
    route = _ROUTE_OF[name]
    refused = ", which refuses it too" if name in _REFUSED.get(route, "").split() else ""
    return f" It belongs to {route}{refused}{f'; here, use {own}' if own else ''}."


def near_miss(name: str, known: Collection[str]) -> str:
    """Return advice if a key looks like one of `known` that is misspelt or cut short, or like another route's field.

    So it does for a setting, and for a parameter of vLLM's.
    """
    if name in _SETTINGS and name not in _ROUTE_OF:
        return " It is a setting, which no request can change."
    if name in _OF_VLLM.split():
        return " It is a parameter of vLLM's, which Handrail does not have."
    longer = sorted(each for each in known if len(name) >= _SHORTEST_STEM and each.startswith(name.lower()))
    return route_hint(name, known) or suggest(name, known) or (f" Did you mean {longer[0]}?" if longer else "")


def with_advice(payload: Mapping[str, Any], taken: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Return each key of a payload that is not `taken`, with its `near_miss` among the `known` names."""
    own = [name for name, value in payload.items() if isinstance(name, str) and name not in taken and value is not None]
    if len(own) > MAX_OWN_KEYS:
        problem = f"has {len(own):,} keys that are no parameters, and the limit is {MAX_OWN_KEYS}."
        raise InputError("payload", f"{problem} Put them in one object.")
    return {name: near_miss(name, known) for name in own}


def field_hint(name: object, known: Collection[str]) -> str:
    """Return advice on an unknown field: the route that takes it, a likely spelling, or else to remove it."""
    return route_hint(name, known) or suggest(str(name), known) or " Remove it."
