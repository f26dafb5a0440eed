"""TGI's `/generate`, `/generate_stream` and its `POST /`: raw prompts, and a stop string that stays in the text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.core.errors import InputError, suggest
from handrail.core.output import RequestOutput
from handrail.core.prompt import RawText
from handrail.core.request import Request
from handrail.core.sampling import Convention
from handrail.core.settings import Settings
from handrail.protocols.details import details_json
from handrail.protocols.exchange import Context, Exchange, Json, parse_flag
from handrail.protocols.messages import parse_text
from handrail.protocols.parameters import PARAMETER_NAMES, parse_parameters
from handrail.protocols.tgi_stream import TokenStream

_KEYS = ("inputs", "parameters", "stream", "model", "options")


def parse_generate(body: Mapping[str, Any], context: Context) -> Exchange:
    if parse_flag(body.get("stream"), "stream"):
        raise InputError("stream", "is not available on this route. Post to /generate_stream.")
    return _exchange(body, context.settings, stream=False, echo=False)


def parse_generate_stream(body: Mapping[str, Any], context: Context) -> Exchange:
    return _exchange(body, context.settings, stream=True, echo=False)


def parse_compatible(body: Mapping[str, Any], context: Context) -> Exchange:
    """TGI's own `POST /`, which answers with a list of one, and repeats the prompt unless told not to."""
    single = _exchange(body, context.settings, stream=parse_flag(body.get("stream"), "stream"), echo=True)
    return replace(single, whole=lambda completions: [single.whole(completions)])


def _exchange(body: Mapping[str, Any], settings: Settings, *, stream: bool, echo: bool) -> Exchange:
    if not settings.tgi_compat:
        _check_keys(body)
    if body.get("inputs") in (None, ""):
        raise InputError("inputs", 'is missing or empty. Send {"inputs": "Some text"}.')
    prompt = parse_text(body["inputs"], "inputs")
    given, grammar = parse_parameters(body.get("parameters"), ignore_unknown=settings.tgi_compat)
    # TGI samples when there are no parameters at all, as OpenAI does.
    convention: Convention = "openai" if body.get("parameters") is None else "tgi"
    params = given.replace(return_full_text=given.given.get("return_full_text", echo))
    query = Request(
        RawText(prompt), params, grammar, convention=convention, stream=stream, strip=False, fill_context=True
    )

    def whole(completions: Sequence[RequestOutput]) -> Json:
        completion = _with_stop(completions[0], completions[0].echo)
        if given.details or given.decoder_input_details:
            return {"generated_text": completion.text, "details": details_json(completion)}
        return {"generated_text": completion.text}

    tokens = TokenStream(given, lambda completion: _with_stop(completion).text) if stream else None
    return Exchange((query,), whole, tokens)


def _check_keys(body: Mapping[str, Any]) -> None:
    for name, value in body.items():
        if name not in _KEYS and value is not None:
            hint = " Put it inside parameters." if name in PARAMETER_NAMES else suggest(name, _KEYS) or " Remove it."
            raise InputError(name[:60], f"is not a part of the request.{hint}")


def _with_stop(completion: RequestOutput, start: str = "") -> RequestOutput:
    others = tuple(_with_stop(other, start) for other in completion.runners_up)
    return replace(completion, text=start + completion.text + completion.stop_string, runners_up=others)
