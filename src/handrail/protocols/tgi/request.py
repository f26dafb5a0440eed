"""The request bodies of TGI's three routes that generate text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.prompt import RawText
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.base import (
    EndUser,
    GenerationRequest,
    PreparedPrompt,
    StreamEncoder,
    String,
    end_user,
    unknown_field,
)
from handrail.protocols.hints import field_hint, with_advice
from handrail.protocols.images import split_markdown
from handrail.protocols.tgi.parameters import (
    NO_PARAMETERS,
    OTHER_NAMES,
    PARAMETER_NAMES,
    Parameters,
    check_streamable,
    drop_unknown,
)
from handrail.protocols.tgi.response import ERRORS, GenerateResponse, StreamResponse, TokenStream, to_details

_BODY_KEYS = ("inputs", "parameters", "stream", "model", "options", "user")


class TgiRequest(GenerationRequest):
    """The base class of the request bodies of TGI's three routes that generate text."""

    errors = ERRORS
    reads_model = False
    example: ClassVar[Json] = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20, "details": True}}
    return_full_text: ClassVar[bool] = False  # the default, if neither the request nor the settings set it

    inputs: String
    parameters: Parameters | None = None
    stream: bool | None = None
    user: EndUser = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("store") is False:  # a server reads this, and keeps the request out of its captures
            del given["store"]
        if settings.tgi_compat:
            given["parameters"] = drop_unknown(given.get("parameters"))
        elif (name := next((name for name in given if name not in _BODY_KEYS), None)) is not None:
            hint = " Put it inside parameters." if name in PARAMETER_NAMES else field_hint(name, _BODY_KEYS)
            raise unknown_field(name, f"is not a part of the request.{hint}")
        if given.get("inputs", "") == "":
            raise InputError("inputs", 'is missing or empty. Send {"inputs": "Some text"}.')
        return given

    @classmethod
    def own_keys(cls, payload: Mapping[str, Any], settings: Settings) -> dict[str, str]:
        own = with_advice(payload, {*_BODY_KEYS, *PARAMETER_NAMES, *OTHER_NAMES}, {*_BODY_KEYS, *PARAMETER_NAMES})
        return dict.fromkeys(own, "") if settings.tgi_compat else own

    @property
    def params(self) -> SamplingParams:
        return (self.parameters or NO_PARAMETERS).params

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.stream:
            check_streamable(self.params)
        parameters = self.parameters or NO_PARAMETERS
        full_text = self.return_full_text if settings.return_full_text is None else settings.return_full_text
        request = Request(
            RawText(*split_markdown(self.inputs, "inputs", settings, addresses=True)),
            self.params.with_options(return_full_text=self.params.given.get("return_full_text", full_text)),
            parameters.to_grammar(),
            convention="tgi",
            stream=bool(self.stream),
            strip=False,
            fill_context=True,
            if_no_room="refuse" if settings.tgi_compat else "cut_reply",
            cache_salt=parameters.cache_salt,
            user=end_user(self.user),
            adapter_id=parameters.adapter_id,
            free_text=parameters.grammar is not None,
        )
        return [request]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any:
        output = _with_stop_string(outputs[0], outputs[0].echo)
        response: GenerateResponse = {"generated_text": output.text}
        if (self.params.details or self.params.decoder_input_details) and not output.tokens_withheld:
            response["details"] = to_details(output)
        return response

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        return TokenStream(self.params.details, lambda output: _with_stop_string(output).text)


class GenerateRequest(TgiRequest):
    """A request to continue one raw prompt."""

    response_model = GenerateResponse

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.stream:
            raise InputError("stream", "is not available on this route. Post to /generate_stream.")
        return super().to_requests(settings)


class GenerateStreamRequest(TgiRequest):
    """A request to continue one raw prompt, whose reply is streamed whatever `stream` says."""

    event_model = StreamResponse

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return super().normalize(given, settings) | {"stream": True}


class CompatGenerateRequest(TgiRequest):
    """A request to TGI's own `POST /`, which answers with a list of one reply and by default repeats the prompt."""

    return_full_text = True

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any:
        return [super().to_response(outputs, settings)]


def _with_stop_string(output: RequestOutput, echo: str = "") -> RequestOutput:
    """Return the output with `echo` before its text and the stop string after it, in its runners-up too."""
    others = tuple(_with_stop_string(other, echo) for other in output.runners_up)
    return replace(output, text=echo + output.text + output.stop_string, runners_up=others)
