"""The `parameters` object that the handler and TGI share: each name is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Any

from handrail.core.errors import InputError, suggest
from handrail.core.request import Grammar
from handrail.core.sampling import SamplingParams
from handrail.core.validation import brief
from handrail.protocols.grammars import parse_grammar

_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop", "stop_strings": "stop"}

# Parameters of transformers and TGI that we do not implement: the values that ask for nothing, and what to do instead.
_UNSUPPORTED: Mapping[str, tuple[tuple[object, ...], str]] = {
    "num_beams": ((1,), "Beam search is not available; best_of picks the likeliest of several samples."),
    "num_beam_groups": ((1,), ""),
    "diversity_penalty": ((0,), ""),
    "length_penalty": ((1,), ""),
    "num_return_sequences": ((1,), "Repeat the prompt in a list of inputs."),
    "n": ((1,), "Repeat the prompt in a list of inputs."),
    "max_length": ((), "Use max_new_tokens."),
    "min_length": ((0,), "Use min_new_tokens."),
    "max_time": ((), "Use max_new_tokens."),
    "penalty_alpha": ((0,), ""),
    "epsilon_cutoff": ((0,), "Use min_p."),
    "eta_cutoff": ((0,), "Use min_p."),
    "guidance_scale": ((1,), ""),
    "encoder_repetition_penalty": ((1,), ""),
    "bad_words_ids": (([],), "Use logit_bias."),
    "suppress_tokens": (([],), "Use logit_bias."),
    "eos_token_id": ((), "The model's own end tokens are used; add stop strings with stop."),
    "watermark": ((False,), ""),
    "adapter_id": (("",), "One endpoint serves one model."),
    "use_cache": ((True,), ""),
    "return_text": ((True,), ""),
    "return_tensors": ((False,), "Use details for the token ids."),
    "skip_special_tokens": ((True,), "Use details to see every token."),
    "clean_up_tokenization_spaces": ((False,), ""),
    "tools": (([],), "Use the server's /v1/chat/completions."),
    "tool_choice": (("none",), "Use the server's /v1/chat/completions."),
    "chat_template_kwargs": (({},), "Use the server's /v1/chat/completions."),
    "response_format": (({"type": "text"},), "Send it as grammar."),
    "system": (("",), "Send inputs as a list of messages, the first with the role system."),
    "truncation": ((False,), "Use truncate."),
}
# Nothing is ever padded, and there is one beam, so any value is honoured.
_WITHOUT_EFFECT = ("pad_token_id", "early_stopping")

PARAMETER_NAMES = frozenset({*SamplingParams.model_fields, *_ALIASES, "grammar"})


def parse_parameters(value: object, *, ignore_unknown: bool = False) -> tuple[SamplingParams, Grammar | None]:
    if not isinstance(value, Mapping | None):
        raise InputError("parameters", f"should be an object; got {brief(value)}.")
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for given, item in (value or {}).items():
        name = _ALIASES.get(given, given)
        if item is None or name in _WITHOUT_EFFECT or (name == "truncate" and item is False):
            continue
        if name not in PARAMETER_NAMES:
            if not ignore_unknown:
                _check_neutral(str(name), item)
        elif name not in values or values[name] == []:
            values[name], names[name] = item, given
        elif item not in ([], values[name]):
            raise InputError(given, f"means the same as {names[name]}, but has another value. Send one of them.")
    grammar = parse_grammar(values.pop("grammar", None), "grammar")
    return SamplingParams.parse(values, names), grammar


def _check_neutral(name: str, value: object) -> None:
    if name not in _UNSUPPORTED:
        raise InputError(name[:60], f"is not a parameter.{suggest(name, PARAMETER_NAMES) or ' Remove it.'}")
    neutral, advice = _UNSUPPORTED[name]
    if _from_string(value) not in neutral:
        raise InputError(name, f"{brief(value)} is not supported. {advice or 'Remove it.'}")


def _from_string(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return {"true": True, "false": False}.get(value.lower(), value)
