"""The handler's payloads and replies, by themselves or as Vertex AI's `instances` and `predictions`."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NotRequired, TypeGuard, cast, get_args

from pydantic import AfterValidator, BeforeValidator, Field, Tag, TypeAdapter, ValidationError
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import ClosedError, EngineError, InputError, OverloadedError, suggest
from handrail.core.json_values import Json, without_fence
from handrail.core.output import FinishReason, Label, RequestOutput
from handrail.core.prompt import Chat, Image, Role, Text
from handrail.core.prompt_template import INPUT, example, field_names, text_field
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import Labels, brief
from handrail.protocols import tgi
from handrail.protocols.api import TemplateArguments
from handrail.protocols.base import (
    EndUser,
    GenerationRequest,
    PreparedPrompt,
    StreamEncoder,
    String,
    end_user,
    one_of,
    parse_text,
    unknown_field,
)
from handrail.protocols.hints import route_hint
from handrail.protocols.images import (
    IMAGE_KEYS,
    attach,
    has_images,
    holds_images,
    is_image,
    split_markdown,
    take_images,
)
from handrail.protocols.messages import ChatMessage, Messages, parse_messages, to_messages

_KEYS = ("inputs", "messages", "parameters", "stream")
_CLIENT_KEYS = ("options", "model", "user")  # what Hub and OpenAI-style clients send to whatever serves them
_TEXT_KEYS = ("text", "prompt", "question", "query", "instruction", "input", "inputs")  # of what comes with an image
_BOOLEAN = TypeAdapter(bool)


class Reply(TypedDict):
    """The setting `reply_keys` may leave keys out, or rename them."""

    generated_text: str
    finish_reason: NotRequired[FinishReason | None]
    generated_tokens: NotRequired[int]
    input_length: NotRequired[int]
    output_length: NotRequired[int]
    labels: NotRequired[list[Label]]
    details: NotRequired[tgi.Details]


class ErrorReply(TypedDict):
    """With the setting `error_format`."""

    error: str
    generated_text: NotRequired[str]


class VertexResponse(TypedDict):
    predictions: list[Any]


class HandlerParameters(tgi.Parameters):
    candidate_labels: Labels | None = None
    system_prompt: String | None = None
    chat_template_kwargs: TemplateArguments | None = None

    @property
    def free_text(self) -> bool:
        """Even a grammar of type `text`, or an empty list of labels, takes the place of the settings'."""
        return self.grammar is not None or self.candidate_labels is not None

    def to_request(self, prompt: Text | Chat, **options: Any) -> Request:
        return Request(
            replace(prompt, system_prompt=self.system_prompt, template_arguments=self.chat_template_kwargs or {}),
            self.params,
            self.to_grammar(),
            cache_salt=self.cache_salt,
            adapter_id=self.adapter_id,
            candidate_labels=self.candidate_labels or (),
            free_text=self.free_text,
            **options,
        )


PARAMETER_NAMES = HandlerParameters.known_names()
_NO_PARAMETERS = HandlerParameters.model_validate({})


def is_batch(inputs: object) -> TypeGuard[Sequence[object]]:
    """Return whether `inputs` is a list of prompts. A list of messages is not, as it is one chat."""
    return isinstance(inputs, list | tuple) and bool(inputs) and not _is_message(inputs[0])


def _is_message(value: object) -> bool:
    """Rather than an object of fields, which may have one of a message's keys too, as an email has `from`."""
    if not isinstance(value, Mapping):
        return False
    if "role" in value:
        return "content" in value or value["role"] in get_args(Role)
    return value.keys() >= {"from", "value"} or value.keys() <= {"content"}


def _not_empty(fields: Json) -> Json:
    if not fields:
        raise InputError("", "is empty. Send some text.")
    return fields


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
    Annotated[String, AfterValidator(_not_blank), Tag("<string>")]
    | Annotated[Messages, Tag("<array>")]
    | Annotated[Json, AfterValidator(_not_empty), Tag("<object>")],
    one_of(_PROMPT),
]
Inputs = Annotated[
    Annotated[Prompt, Tag("<one>")] | Annotated[list[Prompt], Field(min_length=1, fail_fast=True), Tag("<batch>")],
    one_of(_PROMPT, lambda inputs: "<batch>" if is_batch(inputs) else "<one>"),
]


class HandlerRequest(GenerationRequest):
    """A payload. It has `inputs` or `messages`, and parameters or the template's fields may stand beside them."""

    errors = tgi.ERRORS
    response_model = list[Reply] | list[ErrorReply] | list[str] | str | Json
    event_model = tgi.StreamResponse
    expected = 'an object such as {"inputs": "Hello"}'
    example: ClassVar[Json] = {"inputs": "Hello", "parameters": {"max_new_tokens": 20}}
    parameter_names: ClassVar[frozenset[str]] = PARAMETER_NAMES

    inputs: Inputs | None = None
    messages: Messages | None = None
    parameters: HandlerParameters | None = None
    stream: Annotated[bool, BeforeValidator(_stream_flag)] | None = None
    model: Any = Field(None, description="The served name, or an adapter's. Without adapters, any name.")
    user: EndUser = None
    shared_fields: SkipJsonSchema[Json] = Field({}, alias="<fields>")  # gathered by `normalize`

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        names = field_names(settings.prompt_template)
        with_images = _pop_image_fields(given, cls.parameter_names, settings)
        has_text = given.get("messages") or (given.get("inputs") and not isinstance(given["inputs"], Mapping))
        beside = set(names) - {*_KEYS, *([INPUT] if has_text else ())}
        fields = with_images | {name: given.pop(name) for name in names if name in beside and name in given}
        if fields and not (given.get("inputs") or "messages" in given):
            given["inputs"], fields = fields, {}
        if "messages" in given:
            if given.pop("inputs", None):  # an empty one gets past hosts that insist on the key
                raise InputError("inputs", "came together with messages. Send one of them.")
        elif "inputs" not in given:
            wanted = '{"inputs": ...} with a string, a list of messages or a list of those'
            if len(names) > 1:
                wanted = f'{{"inputs": {example(names)}}}'
            sent = next((name for name in ("prompt", "input") if name in given), None)
            other = f" You sent {sent}.{route_hint(sent, ())}" if sent else ""
            raise InputError("inputs", f"is missing. Send {wanted}.{other}")
        elif is_batch(inputs := given["inputs"]) and len(inputs) > settings.max_inputs:  # before any work on each
            problem = f"asks for {len(inputs):,} replies, and the limit (max_inputs) is {settings.max_inputs:,}."
            raise InputError("inputs", f"{problem} Split the call.")
        if isinstance(given.get("parameters", {}), Mapping):
            defaults = {"return_full_text": True} if settings.return_full_text else {}
            given["parameters"] = defaults | _gather_parameters(given, cls.parameter_names, settings)
        return given | {"<fields>": fields}

    @property
    def params(self) -> SamplingParams:
        return (self.parameters or _NO_PARAMETERS).params

    def with_stream(self, stream: bool) -> "HandlerRequest":
        return self.model_copy(update={"stream": stream})

    def to_requests(self, settings: Settings) -> list[Request]:
        prompts, parameters = self._prompts(settings), self.parameters or _NO_PARAMETERS
        params, is_json = parameters.params, settings.reply_format == "json"
        if self.stream:
            if len(prompts) > 1:
                problem = f"has {len(prompts)} prompts, and a stream takes one."
                raise InputError("inputs", f"{problem} Stream each by itself.")
            tgi.check_streamable(params)
        options = {
            "stream": bool(self.stream),
            "strip": settings.strip_reply and not params.return_full_text,  # a space after the prompt is part of it
            "split_reasoning": is_json,
            "model": None if self.model is None else str(self.model),
            "user": end_user(self.user),
        }
        return [parameters.to_request(prompt, field=field, **options) for field, prompt in prompts.items()]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any:
        if settings.reply_format == "string":
            return _shaped([output.echo + output.text for output in outputs], self.batch is not None, settings)
        return _shaped(
            [to_reply(self.params, output, settings) for output in outputs], self.batch is not None, settings
        )

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        return tgi.TokenStream(self.params.details, lambda output: output.text)

    @property
    def batch(self) -> Sequence[Any] | None:
        """`inputs`, if that is a list of prompts, if only of one."""
        return self.inputs if isinstance(self.inputs, list) and not isinstance(self.inputs[0], ChatMessage) else None

    def _prompts(self, settings: Settings) -> dict[str, Text | Chat]:
        """By the name that errors give each."""
        given: Json = {"messages": self.messages} if self.messages else {"inputs": self.inputs}
        if self.batch:
            given = {f"inputs[{index}]": prompt for index, prompt in enumerate(self.batch)}
        return {field: _to_prompt(prompt, self.shared_fields, field, settings) for field, prompt in given.items()}


def _gather_parameters(payload: Json, names: frozenset[str], settings: Settings) -> Json:
    """Parameters beside `inputs`, where OpenAI-style callers put them, count as well."""
    inner = {name: value for name, value in payload.get("parameters", {}).items() if value is not None}
    outer = {name: value for name, value in payload.items() if name not in _KEYS + _CLIENT_KEYS}
    if settings.ignore_unknown_parameters:
        gathered = {name: value for name, value in (outer | inner).items() if name in names}
    else:
        fields = field_names(settings.prompt_template)
        if name := next((name for name in fields if name in inner and name not in names), None):
            raise InputError(name, "is a field of prompt_template, and no parameter. Put it in or beside inputs.")
        for name, value in outer.items():
            if name not in names and (hint := suggest(str(name), (*_KEYS, *fields))):
                raise unknown_field(name, f"is not a part of the payload.{hint}")
            if name in inner and inner[name] != value:
                problem = "is given both in parameters and beside them, with different values."
                raise unknown_field(name, f"{problem} Send one.")
        gathered = inner | outer
    # Before validation, as a clamp also rescues a value that is out of bounds.
    return {name: settings.clamped(name, value) for name, value in gathered.items()}


def _pop_image_fields(payload: Json, parameter_names: frozenset[str], settings: Settings) -> Json:
    """Hand-written handlers put an image, its text and their parameters at any level. This sorts them, in place.

    An input that is an image becomes an object. Images and texts that stand outside `inputs` are returned.
    """
    inputs, names = payload.get("inputs"), field_names(settings.prompt_template)
    items = inputs if is_batch(inputs) else [inputs]
    if has_image := any(map(is_image, items)):
        objects = [{"image": item} if is_image(item) else item for item in items]
        payload["inputs"] = objects if is_batch(inputs) else objects[0]
    elif isinstance(inputs, Mapping) and has_images(inputs, settings):
        inner = {name for name in inputs if name in {*parameter_names, "parameters"} - {*names, *payload}}
        payload |= {name: inputs[name] for name in inner if inputs[name] is not None}
        payload["inputs"], has_image = {name: value for name, value in inputs.items() if name not in inner}, True
    levels = [payload]
    if isinstance(payload.get("parameters"), Mapping):
        payload["parameters"] = dict(payload["parameters"])
        levels.append(payload["parameters"])

    def pop(keys: Iterable[str], wanted: Callable[[str, Any], bool]) -> Json:
        return {key: level.pop(key) for level in levels for key in keys if key in level and wanted(key, level[key])}

    fields = pop(IMAGE_KEYS, lambda key, value: holds_images(key, value, settings))
    if has_image or (fields and not (inputs or "messages" in payload)):
        fields |= pop(_TEXT_KEYS, lambda key, value: key != "inputs" and isinstance(value, str))
    return fields


def _to_prompt(prompt: Any, shared: Json, field: str, settings: Settings) -> Text | Chat:
    fields, images = take_images(shared, "", settings)
    if isinstance(prompt, list):
        return Chat(attach(to_messages(prompt, field), images), fields=fields)
    if isinstance(prompt, str):
        text, inline = split_markdown(prompt, field, settings, addresses=bool(settings.image_hosts))
        return Text(text, fields, images=(*images, *inline))
    own, own_images = take_images(prompt, f"{field}.", settings)
    if has_images(shared | prompt, settings):
        return _with_its_text(fields | own, [*images, *own_images], field, settings)
    return Text("", fields | own)


def _with_its_text(fields: Json, images: list[Image], field: str, settings: Settings) -> Text | Chat:
    """An object that has images. Where its other keys have no one meaning, they are left to a template or a hook."""
    template, names = settings.prompt_template, field_names(settings.prompt_template)
    free = {name: value for name, value in fields.items() if name not in names and value not in (None, "")}
    if free.keys() == {"messages"}:
        return Chat(attach(parse_messages(fields.pop("messages"), f"{field}.messages"), images), fields=fields)
    key = next((key for key in _TEXT_KEYS if key in free), None)
    has_place = text_field(template, fields) if template else len(free) == 1
    text = parse_text(free[key], f"{field}.{key}") if key and has_place else ""
    if not (images or free or (template and fields)):
        raise InputError(field, "is empty. Send an image or some text.")
    return Text(text, fields if template else free, images=tuple(images))


def parse_payload(
    payload: object, settings: Settings, protocol: type[HandlerRequest] = HandlerRequest
) -> list[Request]:
    """A request for each input, none of them streamed."""
    return protocol.parse(payload, settings).with_stream(False).to_requests(settings)


def to_payload(request: Request) -> Json:
    """For a handler's own `__call__`, from a command. A first question goes as most handlers take it."""
    prompt = request.prompt
    assert isinstance(prompt, Text | Chat)
    turns = list(prompt.messages) if isinstance(prompt, Chat) else [{"content": prompt.text, "images": prompt.images}]
    messages: list[Json] = []
    for turn in cast(list[Json], turns):
        files = [base64.b64encode(image.source).decode() for image in turn.get("images", ())]
        messages.append({key: value for key, value in (turn | {"images": files}).items() if value != []})
    inputs: Any = messages if len(messages) > 1 else messages[0]["content"]
    if len(messages) == 1 and files:
        inputs = {"text": inputs} | ({"images": files} if len(files) > 1 else {"image": files[0]})
    adapter = {"adapter_id": request.adapter_id} if request.adapter_id else {}
    return {"inputs": inputs, "parameters": request.params.given | adapter}


def wants_stream(payload: Mapping[str, Any]) -> bool:
    """For a payload that is not parsed. Also true of a value that cannot be read as a flag."""
    try:
        return _stream_flag(payload.get("stream"))
    except ValueError:
        return True


def to_reply(params: SamplingParams, output: RequestOutput, settings: Settings) -> Any:
    """An object, or the model's own JSON."""
    if settings.reply_format == "json":
        return _parsed(output)
    whole: Json = {
        "generated_text": output.echo + output.text,
        "finish_reason": output.finish_reason,
        "generated_tokens": len(output.tokens),
        "input_length": output.num_prompt_tokens,
        "output_length": len(output.tokens),
    }
    if output.labels:
        whole["labels"] = list(output.labels)
    reply = {name: whole[key] for key, name in settings.reply_names.items() if key in whole}
    if params.shows_tokens and not output.tokens_withheld:
        reply["details"] = {**tgi.to_details(output), "cached_tokens": output.num_cached_tokens}
    return reply


def _parsed(output: RequestOutput) -> Any:
    text = without_fence(output.grammar_prefix + output.text)
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are no JSON
    except (ValueError, RecursionError) as error:
        if output.labels:
            why = 'it is a label. Set reply_format = "object", or build the JSON in postprocess.'
        elif output.finish_reason == "length":
            why = f"it was cut off at token {len(output.tokens):,}. Raise max_new_tokens, or set a grammar."
        else:
            why = f"{error}. Set a grammar, which makes sure of it."
        raise EngineError(f"The reply {brief(output.text)} is not the JSON that reply_format asks for: {why}") from None
    return value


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
    text_key = settings.reply_names.get("generated_text", "generated_text")
    reply = {
        "error": {"error": str(error)},
        "error_and_text": {"error": str(error), text_key: ""},
        "text": {text_key: f"Error: {error}"},
    }[settings.error_format]
    batch = is_batch(body.get("inputs"))
    replies = [dict(reply) for _ in range(min(len(body["inputs"]), settings.max_inputs) if batch else 1)]
    if settings.reply_format != "string":
        return _shaped(replies, batch, settings)
    return _shaped([one[text_key] for one in replies], batch, settings) if settings.error_format == "text" else replies


def _shaped(replies: list[Any], batch: bool, settings: Settings) -> Any:
    return replies if batch or settings.reply_format == "objects" else replies[0]


def single_prompt(instance: HandlerRequest) -> HandlerRequest:
    check_cancelled()  # the shared parameters are parsed again for each instance
    if instance.stream or len(instance.batch or ()) > 1:
        raise InputError("", "should hold one prompt, and cannot be streamed. Give each prompt its own instance.")
    return instance


class VertexRequest(GenerationRequest):
    """An instance is a prompt or a payload. Its own parameters win over those beside `instances`."""

    errors = tgi.ERRORS
    response_model = VertexResponse
    example: ClassVar[Json] = {"instances": ["Hello"], "parameters": {"max_new_tokens": 20}}

    instances: Annotated[list[Annotated[HandlerRequest, AfterValidator(single_prompt)]], Field(fail_fast=True)]
    parameters: HandlerParameters | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        return {"instances": instance_payloads(given, settings)}

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        super().extend_schema(schema)
        instances = schema["properties"]["instances"]
        instances["items"] = {"anyOf": [instances["items"], {"type": ["string", "array"]}]}

    def to_requests(self, settings: Settings) -> list[Request]:
        requests = (instance.to_requests(settings)[0] for instance in self.instances)
        return [replace(request, field=f"instances[{index}]") for index, request in enumerate(requests)]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> VertexResponse:
        pairs = zip(self.instances, outputs, strict=True)
        if settings.reply_format == "json":  # which may itself be a list of one
            return {"predictions": list(map(_parsed, outputs))}
        return to_predictions([instance.to_response([output], settings) for instance, output in pairs])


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
        payload = {"user": body["user"]} | payload if "user" in body else payload
        payloads.append(payload | {"parameters": inherited | own})
    return payloads


def to_predictions(replies: Sequence[Any]) -> VertexResponse:
    return {"predictions": list(map(unlisted, replies))}


def unlisted(reply: Any) -> Any:
    """The reply to one prompt needs no list around it."""
    return reply[0] if isinstance(reply, list) and len(reply) == 1 else reply


def reply_text(reply: Any) -> str:
    """For a terminal: what a handler's own `__call__` returned, whatever its shape."""
    if isinstance(reply := unlisted(reply), Mapping):
        reply = reply.get("generated_text", reply)
    return reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False, default=str)


def _object(value: object, field: str) -> Json:
    if not isinstance(value, dict | None):
        raise InputError(field, f"should be an object; got {brief(value)}.")
    return value or {}
