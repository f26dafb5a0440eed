"""The handler's payloads and replies, by themselves or as Vertex AI's `instances` and `predictions`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NotRequired, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field, Tag, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import ClosedError, EngineError, InputError, OverloadedError, suggest
from handrail.core.output import FinishReason, RequestOutput
from handrail.core.prompt import Chat, Text
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.protocols import tgi
from handrail.protocols.base import (
    GenerationRequest,
    Json,
    ServedModel,
    StreamEncoder,
    String,
    input_error,
    one_of,
    unknown_field,
)
from handrail.protocols.hints import route_hint
from handrail.protocols.messages import ChatMessage, Messages, to_messages

_KEYS = ("inputs", "messages", "parameters", "stream")
_IGNORED_KEYS = ("options", "model")  # what Hub and OpenAI-style clients send to whatever serves them
_BOOLEAN = TypeAdapter(bool)


class Reply(TypedDict):
    """The setting `reply_keys` may leave out any key but `generated_text`."""

    generated_text: str
    finish_reason: NotRequired[FinishReason | None]
    generated_tokens: NotRequired[int]
    input_length: NotRequired[int]
    output_length: NotRequired[int]
    details: NotRequired[tgi.Details]


class ErrorReply(TypedDict):
    """With the setting `error_format`."""

    error: str
    generated_text: NotRequired[str]


class VertexResponse(TypedDict):
    predictions: list[Any]


def is_batch(inputs: object) -> TypeGuard[Sequence[object]]:
    """A list of messages is one prompt."""
    return isinstance(inputs, list | tuple) and bool(inputs) and not isinstance(inputs[0], Mapping)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise InputError("", "is empty. Send some text.")
    return text


def _stream_flag(value: object) -> bool:
    try:
        return _BOOLEAN.validate_python(value or False)
    except ValidationError:
        raise ValueError("should be true or false") from None


_PROMPT = "a string or a list of messages"
Prompt = Annotated[
    Annotated[String, AfterValidator(_not_blank), Tag("<string>")] | Annotated[Messages, Tag("<array>")],
    one_of(_PROMPT),
]
Inputs = Annotated[
    Annotated[Prompt, Tag("<one>")] | Annotated[list[Prompt], Field(min_length=1, fail_fast=True), Tag("<batch>")],
    one_of(_PROMPT, lambda inputs: "<batch>" if is_batch(inputs) else "<one>"),
]
_PROMPT_ADAPTER: TypeAdapter[str | list[ChatMessage]] = TypeAdapter(Prompt)


class HandlerRequest(GenerationRequest):
    """A payload. It has `inputs` or `messages`, and parameters may also stand beside them."""

    errors = tgi.ERRORS
    response_model = list[Reply] | list[ErrorReply] | list[str] | str
    event_model = tgi.StreamResponse
    expected = 'an object such as {"inputs": "Hello"}'
    example: ClassVar[Json] = {"inputs": "Hello", "parameters": {"max_new_tokens": 20}}

    inputs: Inputs | None = None
    messages: Messages | None = None
    parameters: tgi.Parameters | None = None
    stream: Annotated[bool, BeforeValidator(_stream_flag)] | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if "messages" in given:
            if given.pop("inputs", None):  # an empty one gets past hosts that insist on the key
                raise InputError("inputs", "came together with messages. Send one of them.")
        elif "inputs" not in given:
            example = '{"inputs": ...} with a string, a list of messages or a list of those'
            sent = next((name for name in ("prompt", "input") if name in given), None)
            other = f" You sent {sent}.{route_hint(sent, ())}" if sent else ""
            raise InputError("inputs", f"is missing. Send {example}.{other}")
        elif is_batch(inputs := given["inputs"]) and len(inputs) > settings.max_inputs:  # before any work on each
            problem = f"asks for {len(inputs):,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
            raise InputError("inputs", f"{problem} Split the call.")
        if isinstance(given.get("parameters", {}), Mapping):
            given["parameters"] = _gather_parameters(given, settings)
        return given

    @property
    def params(self) -> SamplingParams:
        return (self.parameters or tgi.NO_PARAMETERS).params

    def with_stream(self, stream: bool) -> "HandlerRequest":
        return self.model_copy(update={"stream": stream})

    def to_requests(self, settings: Settings) -> list[Request]:
        prompts, parameters = self._prompts(), self.parameters or tgi.NO_PARAMETERS
        params, grammar, salt = parameters.params, parameters.to_grammar(), parameters.cache_salt
        if self.stream:
            if len(prompts) > 1:
                problem = f"has {len(prompts)} prompts, and a stream takes one."
                raise InputError("inputs", f"{problem} Stream each by itself.")
            tgi.check_streamable(params)
        requests = []
        for field, prompt in prompts.items():
            # After the caller's own text, the reply's leading space is part of the sentence.
            strip = settings.strip_reply and not (params.return_full_text and isinstance(prompt, Text))
            requests.append(
                Request(prompt, params, grammar, stream=bool(self.stream), strip=strip, field=field, cache_salt=salt)
            )
        return requests

    def to_response(self, outputs: Sequence[RequestOutput], model: ServedModel) -> Any:
        replies = [to_reply(self.params, output, model.settings) for output in outputs]
        return _shaped(replies, self.batch is not None, model.settings)

    def stream_encoder(self, prepared: Sequence[Request], model: ServedModel) -> StreamEncoder:
        return tgi.TokenStream(self.params.details, lambda output: output.text)

    @property
    def batch(self) -> Sequence[Any] | None:
        """`inputs`, if that is a list of prompts, if only of one."""
        return self.inputs if isinstance(self.inputs, list) and not isinstance(self.inputs[0], ChatMessage) else None

    def _prompts(self) -> dict[str, Text | Chat]:
        """By the name that errors give each."""
        if self.batch:
            return {f"inputs[{index}]": _to_prompt(prompt) for index, prompt in enumerate(self.batch)}
        return {"messages": _to_prompt(self.messages)} if self.messages else {"inputs": _to_prompt(self.inputs)}


def _gather_parameters(payload: Json, settings: Settings) -> Json:
    """Parameters beside `inputs`, where OpenAI-style callers put them, count as well."""
    inner = {name: value for name, value in payload.get("parameters", {}).items() if value is not None}
    outer = {name: value for name, value in payload.items() if name not in _KEYS + _IGNORED_KEYS}
    if settings.ignore_unknown_parameters:
        gathered = {name: value for name, value in (outer | inner).items() if name in tgi.PARAMETER_NAMES}
    else:
        for name, value in outer.items():
            if name not in tgi.PARAMETER_NAMES and (hint := suggest(str(name), _KEYS)):
                raise unknown_field(name, f"is not a part of the payload.{hint}")
            if name in inner and inner[name] != value:
                problem = "is given both in parameters and beside them, with different values."
                raise unknown_field(name, f"{problem} Send one.")
        gathered = inner | outer
    # Before validation, as a clamp also rescues a value that is out of bounds.
    return {name: settings.clamped(name, value) for name, value in gathered.items()}


def _to_prompt(prompt: Any) -> Text | Chat:
    return Text(prompt) if isinstance(prompt, str) else Chat(to_messages(prompt))


def parse_prompt(value: object, field: str) -> Text | Chat:
    try:
        return _to_prompt(_PROMPT_ADAPTER.validate_python(value))
    except ValidationError as error:
        raise input_error(error, field) from None


def parse_payload(payload: object, settings: Settings) -> list[Request]:
    """A request for each input, none of them streamed."""
    return HandlerRequest.parse(payload, settings).with_stream(False).to_requests(settings)


def wants_stream(payload: Mapping[str, Any]) -> bool:
    """For a payload that is not parsed. Also true of a value that cannot be read as a flag."""
    try:
        return _stream_flag(payload.get("stream"))
    except ValueError:
        return True


def to_reply(params: SamplingParams, output: RequestOutput, settings: Settings) -> Json:
    whole: Reply = {
        "generated_text": output.echo + output.text,
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.tokens),
        "input_length": output.num_prompt_tokens,
        "output_length": len(output.tokens),
    }
    reply: Json = {key: whole[key] for key in settings.reply_keys} or dict(whole)
    if params.details or params.decoder_input_details or params.top_n_tokens:
        reply["details"] = {**tgi.to_details(output), "cached_tokens": output.num_cached_tokens}
    return reply


def inline_error(error: Exception, payload: object, settings: Settings) -> Any | None:
    """The reply that stands for `error`, or None if it is to be raised.

    Overload and shutdown are always raised, as only a status makes a caller or a balancer try again. So is whatever
    ends a request to stream: its client would read nothing from a JSON reply.
    """
    if not isinstance(error, InputError | EngineError) or isinstance(error, OverloadedError | ClosedError):
        return None
    body = payload if isinstance(payload, Mapping) else {}
    if settings.error_format == "raise" or wants_stream(body):
        return None
    reply = {
        "error": {"error": str(error)},
        "error_and_text": {"error": str(error), "generated_text": ""},
        "text": {"generated_text": f"Error: {error}"},
    }[settings.error_format]
    batch = is_batch(body.get("inputs"))
    replies = [dict(reply) for _ in range(min(len(body["inputs"]), settings.max_inputs) if batch else 1)]
    return _shaped(replies, batch, settings) if settings.error_format == "text" else replies


def _shaped(replies: list[Json], batch: bool, settings: Settings) -> Any:
    if settings.reply_format == "objects":
        return replies
    texts = [reply["generated_text"] for reply in replies]
    return texts if batch else texts[0]


def _single_prompt(instance: HandlerRequest) -> HandlerRequest:
    check_cancelled()  # the shared parameters are parsed again for each instance
    if instance.stream or len(instance.batch or ()) > 1:
        raise InputError("", "should hold one prompt, and cannot be streamed. Give each prompt its own instance.")
    return instance


class VertexRequest(GenerationRequest):
    """An instance is a prompt or a payload. Its own parameters win over those beside `instances`."""

    errors = tgi.ERRORS
    response_model = VertexResponse

    instances: Annotated[list[Annotated[HandlerRequest, AfterValidator(_single_prompt)]], Field(fail_fast=True)]
    parameters: tgi.Parameters | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return {"instances": instance_payloads(given, settings)}

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        instances = schema["properties"]["instances"]
        instances["items"] = {"anyOf": [instances["items"], {"type": ["string", "array"]}]}

    def to_requests(self, settings: Settings) -> list[Request]:
        requests = (instance.to_requests(settings)[0] for instance in self.instances)
        return [replace(request, field=f"instances[{index}]") for index, request in enumerate(requests)]

    def to_response(self, outputs: Sequence[RequestOutput], model: ServedModel) -> VertexResponse:
        pairs = zip(self.instances, outputs, strict=True)
        return to_predictions([instance.to_response([output], model) for instance, output in pairs])


def instance_payloads(body: Json, settings: Settings) -> list[Json]:
    instances, shared = body.get("instances"), _object(body.get("parameters"), "parameters")
    if not isinstance(instances, list) or not instances:
        raise InputError("instances", f"should be a list of prompts or payloads; got {brief(instances)}.")
    if len(instances) > (most := settings.max_inputs):
        raise InputError("instances", f"has {len(instances):,} items, and the limit (max_inputs) is {most:,}.")
    payloads = []
    for index, instance in enumerate(instances):
        payload = instance if isinstance(instance, dict) else {"inputs": instance}
        own = _object(payload.get("parameters"), f"instances[{index}].parameters")
        inherited = {name: value for name, value in shared.items() if payload.get(name) is None}
        payloads.append(payload | {"parameters": inherited | own})
    return payloads


def to_predictions(replies: Sequence[Any]) -> VertexResponse:
    """An instance has one prompt, so its reply needs no list around it."""
    return {"predictions": [reply[0] if isinstance(reply, list) and len(reply) == 1 else reply for reply in replies]}


def _object(value: object, field: str) -> Json:
    if not isinstance(value, dict | None):
        raise InputError(field, f"should be an object; got {brief(value)}.")
    return value or {}
