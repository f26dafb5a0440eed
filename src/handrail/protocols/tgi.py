"""TGI's protocol: raw prompts, and a stop string that stays in the text.

The handler's protocol shares its `parameters`, its `details`, its stream and its errors.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NotRequired

from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import FinishReason, RequestOutput, Token
from handrail.core.prompt import RawText
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.base import (
    EndUser,
    ErrorFormat,
    ErrorInfo,
    GenerationRequest,
    PreparedPrompt,
    SamplingModel,
    StreamEncoder,
    String,
    Unsupported,
    encode_event,
    end_user,
    unknown_field,
)
from handrail.protocols.grammars import ResponseFormat
from handrail.protocols.hints import field_hint
from handrail.protocols.images import split_markdown

_BODY_KEYS = ("inputs", "parameters", "stream", "model", "options", "user")
_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop", "stop_strings": "stop"}
# Of transformers and of TGI.
_UNSUPPORTED: Unsupported = {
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
    "candidate_labels": (([],), "Post to the handler's route, /."),
    "watermark": ((False,), ""),
    "use_cache": ((True,), ""),
    "return_text": ((True,), ""),
    "return_tensors": ((False,), "Use details for the token ids."),
    "clean_up_tokenization_spaces": ((False,), ""),
    "tools": (([],), "Use the server's /v1/chat/completions."),
    "tool_choice": (("none",), "Use the server's /v1/chat/completions."),
    "chat_template_kwargs": (({},), "This route takes a raw prompt. Post to / or /v1/chat/completions."),
    "system_prompt": (("",), "This route takes a raw prompt. Post to /."),
    "response_format": (({"type": "text"},), "Send it as grammar."),
    "system": (("",), "Send inputs as a list of messages, the first with the role system."),
    "truncation": ((False,), "Use truncate."),
}


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class GeneratedToken(PrefillToken):
    special: bool


class FinishDetails(TypedDict):
    finish_reason: FinishReason | None
    generated_tokens: int
    seed: int | None


class Details(FinishDetails):
    prefill: list[PrefillToken]
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[list[list[GeneratedToken]]]
    best_of_sequences: NotRequired[list[Json]]  # the details of each loser, and its `generated_text`
    cached_tokens: NotRequired[int]  # in the handler's replies


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(FinishDetails):
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: GeneratedToken
    top_tokens: NotRequired[list[GeneratedToken]]
    generated_text: str | None
    details: StreamDetails | None


class SimpleToken(TypedDict):
    """`start` and `stop` count bytes."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(TypedDict):
    tokenize_response: list[SimpleToken]
    templated_text: str
    input_length: int
    placeholder: NotRequired[str]  # stands in `templated_text` for what is hidden. There are then no tokens.


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    max_client_batch_size: int
    validation_workers: int
    router: str
    version: str
    sha: None
    docker_label: None
    plan: Json
    has_chat_template: bool


class TgiError(TypedDict):
    error: str
    error_type: str


class TgiErrorFormat(ErrorFormat):
    response_model = TgiError
    statuses: ClassVar[Mapping[int, int]] = {404: 422}  # an unknown adapter is a bad parameter here

    def to_response(self, error: ErrorInfo) -> TgiError:
        return {"error": error.message, "error_type": error.error_type}


ERRORS = TgiErrorFormat()


class Parameters(SamplingModel):
    sampling_names = _ALIASES | {name: name for name in SamplingParams.model_fields}
    unsupported = _UNSUPPORTED
    member = "a parameter"

    grammar: ResponseFormat | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        # Nothing is ever padded, and there is one beam, so any value of these is honoured.
        given.pop("pad_token_id", None)
        given.pop("early_stopping", None)
        if given.get("truncate") is False:
            del given["truncate"]
        return super().normalize(given, settings)

    def to_grammar(self) -> Grammar | None:
        return self.grammar.to_grammar("grammar") if self.grammar else None


NO_PARAMETERS = Parameters.model_validate({})
PARAMETER_NAMES = Parameters.known_names()


def drop_unknown(parameters: object) -> object:
    """What is no object comes back as it is, for validation to refuse."""
    if not isinstance(parameters, Mapping):
        return parameters
    return {name: value for name, value in parameters.items() if name in PARAMETER_NAMES}


def check_streamable(params: SamplingParams) -> None:
    if params.best_of > 1:
        raise InputError("best_of", "cannot be streamed, as the best is known only at the end. Remove it.")
    if params.decoder_input_details:
        raise InputError("decoder_input_details", "cannot be streamed. Remove it.")


class TgiRequest(GenerationRequest):
    """What the three routes that generate share."""

    errors = ERRORS
    example: ClassVar[Json] = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20, "details": True}}
    return_full_text: ClassVar[bool] = False  # unless the request or the settings say

    inputs: String
    parameters: Parameters | None = None
    stream: bool | None = None
    user: EndUser = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if settings.tgi_compat:
            given["parameters"] = drop_unknown(given.get("parameters"))
        elif (name := next((name for name in given if name not in _BODY_KEYS), None)) is not None:
            hint = " Put it inside parameters." if name in PARAMETER_NAMES else field_hint(name, _BODY_KEYS)
            raise unknown_field(name, f"is not a part of the request.{hint}")
        if given.get("inputs", "") == "":
            raise InputError("inputs", 'is missing or empty. Send {"inputs": "Some text"}.')
        return given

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
            self.params.replace(return_full_text=self.params.given.get("return_full_text", full_text)),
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
    """One raw prompt."""

    response_model = GenerateResponse

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.stream:
            raise InputError("stream", "is not available on this route. Post to /generate_stream.")
        return super().to_requests(settings)


class GenerateStreamRequest(TgiRequest):
    """One raw prompt, whose reply is streamed whatever `stream` says."""

    event_model = StreamResponse

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return super().normalize(given, settings) | {"stream": True}


class CompatGenerateRequest(TgiRequest):
    """TGI's own `POST /`, which answers with a list of one, and repeats the prompt unless told not to."""

    return_full_text = True

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any:
        return [super().to_response(outputs, settings)]


class TokenStream:
    """An event for each token, the last of them with the whole text.

    A token's `text` is what it adds to the reply, so the texts join up to `final_text(whole)` in any client.
    """

    def __init__(self, details: bool, final_text: Callable[[RequestOutput], str]) -> None:
        self._details = details
        self._final_text = final_text
        self._num_events = 0
        self._num_characters = 0
        self._token = Token(0)  # the latest, which also carries text that a hook adds between tokens

    def __call__(self, output: RequestOutput, whole: RequestOutput | None) -> bytes:
        if not (output.tokens or output.text or (whole and whole.tokens)):
            return b""
        self._token = output.tokens[-1] if output.tokens else self._token
        if whole is None:
            return encode_event(self._event(self._token, output.text))
        text = self._final_text(whole)
        event = self._event(self._token, text[self._num_characters :])
        event["generated_text"] = whole.echo + text
        if self._details:
            event["details"] = {
                "finish_reason": whole.finish_reason,
                "generated_tokens": len(whole.tokens),
                "seed": whole.seed,
                "input_length": whole.num_prompt_tokens,
            }
        return encode_event(event)

    def _event(self, token: Token, text: str) -> StreamResponse:
        self._num_events += 1
        self._num_characters += len(text)
        # Clients skip special tokens, so an end token that releases held text must not be called one.
        shown: GeneratedToken = {**_token(token), "text": text, "special": token.special and not text}
        event: StreamResponse = {"index": self._num_events, "token": shown, "generated_text": None, "details": None}
        if token.top:
            event["top_tokens"] = [_token(other) for other in token.top]
        return event


def to_details(output: RequestOutput) -> Details:
    details: Details = {
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.tokens),
        "seed": output.seed,
        "prefill": [{"id": token.id, "text": token.text, "logprob": token.logprob} for token in output.prefill],
        "tokens": [_token(token) for token in output.tokens],
    }
    if any(token.top for token in output.tokens):
        details["top_tokens"] = [[_token(other) for other in token.top] for token in output.tokens]
    if others := output.runners_up:
        details["best_of_sequences"] = [{"generated_text": other.text, **to_details(other)} for other in others]
    return details


def _token(token: Token) -> GeneratedToken:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def _with_stop_string(output: RequestOutput, echo: str = "") -> RequestOutput:
    others = tuple(_with_stop_string(other, echo) for other in output.runners_up)
    return replace(output, text=echo + output.text + output.stop_string, runners_up=others)
