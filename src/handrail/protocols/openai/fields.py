"""The request fields that chat and text completions share. Each is honoured, or refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from handrail.core.errors import InputError, suggest
from handrail.core.request import Grammar
from handrail.core.sampling import MAX_TOP_TOKENS, SamplingParams
from handrail.core.settings import GenerationSettings, Settings
from handrail.core.validation import Integer, Positive, brief
from handrail.protocols.exchange import parse_flag, parse_object, parse_value
from handrail.protocols.grammars import parse_grammar

MAX_TEMPERATURE = 2
TOP_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[Integer, Field(ge=0, le=MAX_TOP_TOKENS)])

# By the caller's name, ours. Those that OpenAI lacks come through the SDK's `extra_body`.
PARAMETERS: Mapping[str, str] = {
    "max_completion_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    **{name: name for name in (*GenerationSettings.model_fields, "seed", "logit_bias", "ignore_eos", "truncate")},
}
# Labels and hints that cannot change a reply, so any value is honoured.
WITHOUT_EFFECT = (
    "model",
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
)
# The values that ask for nothing, and what to do instead.
UNSUPPORTED: Mapping[str, tuple[tuple[object, ...], str]] = {
    "store": ((False,), "Nothing is stored. Remove it."),
    "suffix": (("",), "Write the model's fill-in-the-middle markers into the prompt."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "modalities": ((["text"],), "Only text is generated."),
    "reasoning_effort": ((), 'Use chat_template_kwargs, such as {"enable_thinking": false}.'),
    "verbosity": (("medium",), "Say so in a system message."),
    "skip_special_tokens": ((True,), "Special tokens never give text."),
    "add_generation_prompt": ((True,), "End the chat with an assistant message to have it continued."),
    "guided_json": ((), "Use response_format."),
    "tool_prompt": (("",), "Put it in a system message."),
}
_SHARED = ("n", "stream", "stream_options", "response_format")
_COUNT: TypeAdapter[int] = TypeAdapter(Positive)


@dataclass(frozen=True, slots=True)
class Common:
    parameters: SamplingParams
    grammar: Grammar | None
    n: int
    stream: bool
    include_usage: bool


def parse_common(body: Mapping[str, Any], settings: Settings, own: Collection[str]) -> Common:
    """`own` names the fields that the route reads itself."""
    known = {*PARAMETERS, *WITHOUT_EFFECT, *_SHARED, *own}
    for name, value in body.items():
        if value is not None and name not in known:
            _check_neutral(name, value, known)
    n = parse_value(_COUNT, body.get("n"), "n") or 1
    if n > settings.max_inputs:
        raise InputError("n", f"is {brief(n)}, and the limit (max_inputs) is {settings.max_inputs:,}.")
    options = parse_object(body.get("stream_options"), "stream_options")
    return Common(
        _parameters(body),
        parse_grammar(body.get("response_format"), "response_format"),
        n,
        parse_flag(body.get("stream"), "stream"),
        parse_flag(options.get("include_usage"), "stream_options.include_usage"),
    )


def _parameters(body: Mapping[str, Any]) -> SamplingParams:
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for given, name in PARAMETERS.items():
        if (value := body.get(given)) is None:
            continue
        if name in values and values[name] != value:
            raise InputError(given, f"means the same as {names[name]}, but has another value. Send one of them.")
        values[name], names[name] = value, given
    parameters = SamplingParams.parse(values, names)
    if parameters.temperature > MAX_TEMPERATURE:
        raise InputError("temperature", f"should be from 0 to {MAX_TEMPERATURE}; got {parameters.temperature}.")
    return parameters


def _check_neutral(name: str, value: object, known: Collection[str]) -> None:
    if name not in UNSUPPORTED:
        raise InputError(name[:60], f"is not a field of this request.{suggest(name, known) or ' Remove it.'}")
    neutral, advice = UNSUPPORTED[name]
    if value not in neutral:
        raise InputError(name, f"{brief(value)} is not supported. {advice}")
